"""Every candidate of the linear op, run directly."""

import pytest
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings, gates, policy
from comfy_sear.dispatch.environment import Device, describe_device
from comfy_sear.dispatch.ops import linear
from comfy_sear.fused import gemv_triton, int8, rotated_triton
from comfy_sear.fused.decode import decode
from comfy_sear.gguf import BLOCK_TYPES
from support import DEVICE, GPU, HALVES, error, noise

CANDIDATES = {candidate.name: candidate for candidate in linear.OP.challengers}
QUANTISED = [name for name, kind in BLOCK_TYPES.items() if kind.plain_dtype is None]
HALF = HALVES[-1]
EXACT = {"gemv": 3, "fused_32": 23, "fused_64": 64, "fused_128": 140, "merge+cublas": 140, "decode+cublas": 5}
LOSSY = {"gemv_int8": 11, "int8": 150, "int8_tma": 150}


def arguments(type_name, m, dtype, n=70, k=768, rank=24):
    x = noise(1, m, 2 * k, dtype=dtype)[..., ::2]  # batched and strided
    extras = [noise(*shape, dtype=dtype, seed=1) / 12 for shape in ((n,), (rank, k), (n, rank))]
    return x, random_packed("w", (n, k), type_name, DEVICE), type_name, *extras


def run(name, args):
    candidate, traits = CANDIDATES[f"triton.{name}"], linear.OP.describe(*args)
    if reason := gates.refusal(candidate, [], traits, describe_device(DEVICE), Settings("fast", "triton")):
        assert "sm_" in reason or "shared memory" in reason, reason
        pytest.skip(reason)
    y = candidate.run(*args)
    assert y.dtype == args[0].dtype and y.is_contiguous() and y.shape[:-1] == args[0].shape[:-1]
    return y[0]


def expected(args, operands=lambda x, weight: (x, weight)):
    x, raw, type_name, bias, down, up = args
    a, b = operands(x[0].double(), decode(raw, type_name, torch.float64))
    return a @ b.T + bias.double() + x[0].double() @ down.double().T @ up.double().T


def assert_within_policy(y, args, lossy):
    reference = expected(args)
    stock = policy.measure(linear.OP.established.run(*args)[0], reference)
    assert policy.violation(policy.measure(y, reference), stock, lossy) is None


def emulated(name):
    def operands(x, weight):
        if name == "gemv_int8":
            return int8.dequantise(*int8.quantise_groups(x)), weight
        return int8.dequantise(*int8.rotate_rows(x)), int8.dequantise(*int8.rotate_rows(weight))

    return operands


@pytest.mark.parametrize("type_name", QUANTISED)
@pytest.mark.parametrize("name", ["gemv", "fused_32"])
def test_every_type_meets_strict(name, type_name):
    args = arguments(type_name, EXACT[name], HALF, n=21)
    assert_within_policy(run(name, args), args, lossy=False)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("type_name", ["Q4_K", "Q8_0"])
@pytest.mark.parametrize("name", EXACT)
def test_every_exact_kernel_meets_strict(name, type_name, dtype):
    args = arguments(type_name, EXACT[name], dtype, rank=72)
    y = run(name, args)
    assert_within_policy(y, args, lossy=False)
    assert torch.equal(run(name, args), y)


@pytest.mark.parametrize("type_name, m, k", [("Q4_K", 1, 1280), ("PTQ1_0", 2, 128), ("Q4_0", 8, 32), ("Q8_0", 1, 576)])
def test_gemv_in_float32_at_ragged_widths(type_name, m, k):
    args = arguments(type_name, m, torch.float32, n=9, k=k)
    assert error(run("gemv", args), expected(args)) < 1e-6


@pytest.mark.parametrize("name, type_name", [("merge+cublas", "F32"), ("merge+cublas", "BF16"), ("int8", "F16")])
def test_plain_types(name, type_name):
    args = arguments(type_name, 130, HALF, k=256)
    assert_within_policy(run(name, args), args, lossy=name in LOSSY)


@pytest.mark.parametrize("dtype", [torch.float32, HALF])
@pytest.mark.parametrize("type_name, k", [("Q4_K", 768), ("Q5_0", 576)])
@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_kernel_equals_its_emulation(name, type_name, k, dtype):
    """The 2% bound would miss a dropped bias or LoRA; this does not."""
    args = arguments(type_name, LOSSY[name], dtype, k=k)
    y = run(name, args)
    assert_within_policy(y, args, lossy=True)
    # Beside the output's rounding, a value at a tie may land on the next code, and a GPU adds fp32 LoRAs in tf32.
    assert error(y, expected(args, emulated(name))) < 1e-3 + torch.finfo(dtype).eps / 2


def test_rounding_float32_to_bf16_equals_its_emulation():
    args = arguments("Q4_K", 40, torch.float32)
    x, raw, type_name, bias, down, up = args
    product = (x[0].bfloat16() @ decode(raw, type_name, torch.bfloat16).T).float()
    y = linear.linear_in_bf16(decode, *args)[0] if not GPU else run("bf16+cublas", args)
    assert_within_policy(y, args, lossy=True)
    assert error(y, product + bias + x[0] @ down.T @ up.T) < 1e-6


def test_the_quantisers_give_their_emulations_codes():
    x, raw = noise(9, 768), random_packed("w", (5, 768), "Q6_K", DEVICE)
    x[0, :64] = x[1] = 0
    assert all(map(torch.equal, gemv_triton.quantise(x), int8.quantise_groups(x)))
    codes, scales = rotated_triton.rotate(x, raw, "Q6_K")
    their_codes, their_scales = int8.rotate_rows(torch.cat([decode(raw, "Q6_K", torch.float32), x]))
    assert (codes.int() - their_codes).abs().max() <= 1 and (codes != their_codes).float().mean() < 0.01
    assert error(scales, their_scales) < 1e-3


@pytest.mark.parametrize("name", LOSSY)
@pytest.mark.parametrize("kind", ["outliers of 100x", "values near 1e6", "a large mean"])
def test_awkward_activations_stay_within_the_bound(name, kind):
    x, *rest = arguments("Q4_K", LOSSY[name], torch.bfloat16 if GPU else torch.float32, n=256, k=1024)
    if kind == "outliers of 100x":
        x[..., [5, 700]] *= 100
    x = {"values near 1e6": x * 1e6, "a large mean": x + 3}.get(kind, x)
    assert_within_policy(run(name, (x, *rest)), (x, *rest), lossy=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", ["gemv_int8", "int8"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_quantising_does_not_hide_a_non_finite_input(name, value):
    x, raw, type_name, bias, *_ = arguments("Q4_K", LOSSY[name], torch.float32, n=8, k=256)
    x[0, 1, 7] = value
    assert run(name, (x, raw, type_name, bias, None, None)).isfinite().all(1).tolist() == [
        i != 1 for i in range(x.shape[1])
    ]


@pytest.mark.parametrize("card", [Device("cuda", "Turing", (7, 5), 64 << 10), Device("cuda", "Radeon", None, 64 << 10)])
def test_cards_without_tritons_tensor_cores_get_only_kernels_that_need_none(card):
    admitted = {
        candidate.name
        for m in (1, 23, 64, 512)
        for candidate in gates.admit(linear.OP, Settings("fast"), arguments("Q4_K", m, torch.float16), card).eligible
    }
    assert admitted == {"triton.gemv", "triton.gemv_int8", "triton.decode+cublas"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["int8", "int8_tma"])
def test_the_far_end_of_more_than_2_31_outputs(name):
    _, *rest = arguments("Q4_K", 1, torch.bfloat16, n=8192, k=256)
    x = torch.randn((1, 270_000, 256), dtype=torch.bfloat16, device=DEVICE)
    y = run(name, (x, *rest))
    assert y.numel() > 2**31
    assert_within_policy(y[-50:], (x[:, -50:], *rest), lossy=True)
