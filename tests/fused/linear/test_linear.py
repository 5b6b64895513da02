"""Every candidate of the linear op, run directly."""

import pytest
import torch

from comfy_sear.dispatch import Settings, gates
from comfy_sear.dispatch.environment import Device
from comfy_sear.fused.quant.decode import decode
from comfy_sear.ops import linear
from support import GPU, HALVES, error, slow
from support.layers import CANDIDATES, HALF, QUANTISED, arguments, assert_within_policy, expected, refusal, run

EXACT = {
    "gemv": 3, "fused_32": 23, "fused_64": 64, "fused_128": 140, "merge+cublas": 140, "decode+cublas": 5,
    "fused_tma_32": 23, "fused_tma_64": 64, "fused_tma_128": 140, "fused_tma_256": 270, "fused_tma_320": 300,
}  # fmt: skip
FUSED = [name for name in EXACT if name.startswith("fused")]
LOSSY = {"gemv_int8": 3}


def test_every_candidate_is_tested_here():
    bounds = {name: candidate.bound for name, candidate in CANDIDATES.items() if candidate.lossy}
    assert bounds == {f"triton.{name}": (2e-2, None) for name in (*LOSSY, "bf16+cublas")}
    assert {f"triton.{name}" for name in (*EXACT, *LOSSY, "bf16+cublas")} == CANDIDATES.keys() - {"cuda.sparse"}


@pytest.mark.parametrize("type_name", QUANTISED)
@pytest.mark.parametrize("name", ["gemv", "fused_32", pytest.param("fused_tma_128", marks=pytest.mark.gpu)])
def test_every_type_meets_strict(name, type_name):
    args = arguments(type_name, EXACT[name], HALF, n=21 if name == "gemv" else 24)
    assert_within_policy(run(name, args), args, lossy=False)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("type_name", [slow("Q4_K"), "Q8_0"])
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


@pytest.mark.parametrize("type_name, k", [("Q8_0", 64), ("Q5_0", 704), ("MXFP4", 320), ("Q1_0", 384)])
def test_fused_rows_that_end_inside_a_span_or_start_unaligned(type_name, k):
    args = arguments(type_name, 40, HALF, n=72, k=k)
    assert_within_policy(run("fused_128", args), args, lossy=False)


@pytest.mark.gpu
@pytest.mark.parametrize("type_name", ["Q4_K", "Q6_K"])
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(
    "n, k", [(9216 + 40, 2560), (2560, 9216), (4096, 2560)], ids=["over a wave", "long", "one wave"]
)
def test_fused_kernels_on_a_full_card_never_race(name, type_name, n, k):
    """Whole and shared tiles, and launches back to back. Registers or buffers that are reused early show only here."""
    args = arguments(type_name, EXACT[name], HALF, n=n, k=k)
    results = [run(name, args) for _ in range(20)]
    assert_within_policy(results[0], args, lossy=False)
    assert all(torch.equal(y, results[0]) for y in results)


@pytest.mark.parametrize("type_name", ["F32", "BF16"])
def test_loras_merge_into_plain_types(type_name):
    args = arguments(type_name, 130, HALF, k=256)
    assert_within_policy(run("merge+cublas", args), args, lossy=False)


def test_merging_is_refused_where_cublas_would_round_the_lora_more():
    args, card = arguments("Q4_K", 140, HALF, n=70), Device("cuda", "card", (8, 9), 99 << 10)
    refused = {verdict.name: verdict.reason for verdict in gates.admit(linear.OP, Settings(), args, card).refused}
    assert refused["triton.merge+cublas"] == "needs N to be a multiple of 8, got 70"


def test_the_fused_kernels_refuse_a_weight_past_whose_end_they_would_read():
    assert refusal("fused_32", arguments("Q2_K", 23, HALF, n=21)).startswith(
        "needs packed bytes to be a multiple of 16"
    )


def test_rounding_float32_to_bf16_equals_its_emulation():
    args = arguments("Q4_K", 40, torch.float32)
    x, raw, type_name, bias, down, up = args[:6]
    product = (x[0].bfloat16() @ decode(raw, type_name, torch.bfloat16).T).float()
    y = linear.linear_in_bf16(decode, args)[0] if not GPU else run("bf16+cublas", args)
    assert_within_policy(y, args, lossy=True)
    assert error(y, product + bias + x[0] @ down.T @ up.T) < 1e-6


@pytest.mark.parametrize("name", [slow(name, when="tma" in name) for name in EXACT | LOSSY])
@pytest.mark.parametrize("kind", ["outliers of 100x", "huge values", "a large mean"])
def test_awkward_activations_meet_the_policy(name, kind):
    x, *rest = arguments("Q4_K", (EXACT | LOSSY)[name], HALF, k=512)
    if kind == "outliers of 100x":
        x[..., [5, 300]] *= 100
    x = {"huge values": x * (1e6 if torch.bfloat16 == HALF else 1e3), "a large mean": x + 3}.get(kind, x)
    assert_within_policy(run(name, (x, *rest)), (x, *rest), lossy=name in LOSSY)


@pytest.mark.parametrize("card", [Device("cuda", "Turing", (7, 5), 64 << 10), Device("cuda", "Radeon", None, 64 << 10)])
def test_cards_without_tritons_tensor_cores_get_only_kernels_that_need_none(card):
    admitted = {
        candidate.name
        for m in (1, 23, 64, 512, 4096)
        for args in [arguments("Q4_K", m, torch.float16, k=4096)]
        for candidate in gates.admit(linear.OP, Settings("fast"), args, card).eligible
    }
    assert admitted == {"triton.gemv", "triton.gemv_int8", "triton.decode+cublas"}


def test_kernels_with_hoppers_own_instructions_are_refused_on_later_cards():
    args, card = arguments("Q4_K", 100, torch.float16), Device("cuda", "card", (10, 0), 227 << 10)
    refused = {verdict.name: verdict.reason for verdict in gates.admit(linear.OP, Settings(), args, card).refused}
    assert refused["triton.fused_tma_128"] == "needs an NVIDIA GPU of sm_90, got sm_100"


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in (*EXACT, "gemv_int8") if name != "merge+cublas"])
def test_the_far_end_of_more_than_2_31_weights(name):
    x, raw, type_name, *_ = arguments("Q4_K", (EXACT | LOSSY)[name], HALF, n=64, k=8192)
    huge = raw.flip(0).repeat(4200, 1)
    huge[-64:] = raw
    y = run(name, (x, huge, type_name, None, None, None))
    assert error(y[:, -64:], x[0].double() @ decode(raw, type_name, torch.float64).T) < torch.finfo(HALF).eps / 2


@pytest.mark.gpu
def test_the_far_end_of_a_merge_ten_times_as_large_as_wans():
    args = x, raw, type_name, bias, down, up, *_ = arguments("Q4_K", 140, HALF, n=138_240, k=5120)
    y = run("merge+cublas", args)[:, -64:]
    assert_within_policy(y, (x, raw[-64:], type_name, bias[-64:], down, up[-64:]), lossy=False)
