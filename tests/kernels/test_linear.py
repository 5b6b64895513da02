"""Every candidate of the linear op, run directly."""

import pytest
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings, gates, policy
from comfy_sear.dispatch.environment import Device, describe_device
from comfy_sear.dispatch.ops import linear
from comfy_sear.fused.decode import decode
from comfy_sear.gguf import BLOCK_TYPES
from support import DEVICE, GPU, HALVES, error, noise

CANDIDATES = {candidate.name: candidate for candidate in linear.OP.challengers}
QUANTISED = [name for name, kind in BLOCK_TYPES.items() if kind.plain_dtype is None]
HALF = HALVES[-1]
EXACT = {"gemv": 3, "fused_32": 23, "fused_64": 64, "fused_128": 140, "merge+cublas": 140, "decode+cublas": 5}


def arguments(type_name, m, dtype, n=72, k=768, rank=24):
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


def expected(args):
    x, raw, type_name, bias, down, up = args
    return x[0].double() @ (decode(raw, type_name, torch.float64) + up.double() @ down.double()).T + bias.double()


def assert_within_policy(y, args, lossy):
    reference = expected(args)
    stock = policy.measure(linear.OP.established.run(*args)[0], reference)
    assert policy.violation(policy.measure(y, reference), stock, lossy) is None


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


@pytest.mark.parametrize("type_name", ["F32", "BF16"])
def test_loras_merge_into_plain_types(type_name):
    args = arguments(type_name, 130, HALF, k=256)
    assert_within_policy(run("merge+cublas", args), args, lossy=False)


def test_merging_is_refused_where_cublas_would_round_the_lora_more():
    args, card = arguments("Q4_K", 140, HALF, n=70), Device("cuda", "card", (8, 9), 99 << 10)
    refused = {verdict.name: verdict.reason for verdict in gates.admit(linear.OP, Settings(), args, card).refused}
    assert refused["triton.merge+cublas"] == "needs N to be a multiple of 8, got 70"


def test_rounding_float32_to_bf16_equals_its_emulation():
    args = arguments("Q4_K", 40, torch.float32)
    x, raw, type_name, bias, down, up = args
    product = (x[0].bfloat16() @ decode(raw, type_name, torch.bfloat16).T).float()
    y = linear.linear_in_bf16(decode, *args)[0] if not GPU else run("bf16+cublas", args)
    assert_within_policy(y, args, lossy=True)
    assert error(y, product + bias + x[0] @ down.T @ up.T) < 1e-6


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("kind", ["outliers of 100x", "huge values", "a large mean"])
def test_awkward_activations_meet_strict(name, kind):
    x, *rest = arguments("Q4_K", EXACT[name], HALF, k=512)
    if kind == "outliers of 100x":
        x[..., [5, 300]] *= 100
    x = {"huge values": x * (1e6 if torch.bfloat16 == HALF else 1e3), "a large mean": x + 3}.get(kind, x)
    assert_within_policy(run(name, (x, *rest)), (x, *rest), lossy=False)


@pytest.mark.parametrize("card", [Device("cuda", "Turing", (7, 5), 64 << 10), Device("cuda", "Radeon", None, 64 << 10)])
def test_cards_without_tritons_tensor_cores_get_only_kernels_that_need_none(card):
    admitted = {
        candidate.name
        for m in (1, 23, 64, 512)
        for candidate in gates.admit(linear.OP, Settings("fast"), arguments("Q4_K", m, torch.float16), card).eligible
    }
    assert admitted == {"triton.gemv", "triton.decode+cublas"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["gemv", "fused_32"])
def test_the_far_end_of_more_than_2_31_weights(name):
    x, raw, type_name, *_ = arguments("Q4_K", EXACT[name], HALF, n=64, k=8192)
    huge = raw.flip(0).repeat(4200, 1)
    huge[-64:] = raw
    y = run(name, (x, huge, type_name, None, None, None))
    assert error(y[:, -64:], x[0].double() @ decode(raw, type_name, torch.float64).T) < torch.finfo(HALF).eps / 2
