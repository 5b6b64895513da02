"""The int8 kernels, each held to a torch emulation of its own rounding: the 2% bound alone would miss a lot."""

import pytest
import torch

from comfy_sear.dispatch import Settings, policy
from comfy_sear.fused.linear import int8_reference
from comfy_sear.fused.linear.int8_quantize_triton import rotate
from comfy_sear.fused.quant.decode import decode
from comfy_sear.ops import linear
from comfy_sear.ops.common import ROW_BOUND
from support import DEVICE, HALVES, assert_triton_ran, error, noise, ops, slow
from support.layers import HALF, QUANTISED, arguments, assert_within_policy, expected, refusal, run

ROTATED = ["int8", "int8_tma"]


def with_lists(name, args, dtype=torch.float32):
    """The result, and the numbers of the rows that were redone."""
    if reason := refusal(name, args):
        pytest.skip(reason)
    x, raw, *rest = args
    out = torch.full((x.shape[1], len(raw)), torch.nan, dtype=dtype, device=DEVICE)
    lists = linear.KERNELS[f"triton.{name}"](out, x[0].contiguous(), raw, *rest)
    return out, [row for entries in lists.tolist() for row in entries[1 : 1 + entries[0]]]


def cancelling(args, rows):
    """Give these rows of x a large part that W maps to nothing, as trained models' outliers often are."""
    x, raw, type_name, *_ = args
    weight, extra = decode(raw, type_name, torch.float64), noise(len(rows), x.shape[-1], seed=2).double()
    extra -= torch.linalg.solve(weight @ weight.T, weight @ extra.T).T @ weight
    x[0, rows] += (7 * extra / extra.std()).to(x)  # much more, and bf16 weights would miss the bound too
    return args


@pytest.mark.parametrize("type_name", QUANTISED)
def test_gemv_on_every_type_equals_its_emulation(type_name):
    x, raw, _, bias, *_ = arguments(type_name, 1, torch.float32, n=5, k=1280)
    x[..., 32:64] = 0
    y = run("gemv_int8", (x, raw, type_name, bias, None, None))
    rows, weight = int8_reference.in_groups(x[0]), decode(raw, type_name, torch.float64)
    assert ((y - rows @ weight.T - bias).abs() <= 2e-6 * (rows.abs() @ weight.abs().T)).all()
    assert error(rows, x[0]) > 1e-5, "the emulation rounds nothing"


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("m, k", [(2, 32), (7, 576)])
def test_gemv_with_loras_at_ragged_sizes(m, k, dtype):
    args = arguments("Q8_0", m, dtype, n=9, k=k)
    assert error(run("gemv_int8", args), expected(args)) < torch.finfo(dtype).eps


@pytest.mark.parametrize("type_name", QUANTISED)
def test_rotating_every_type_equals_its_emulation(type_name):
    x, raw, *_ = arguments(type_name, 2, HALF, n=3)
    assert_rotated_alike(x[0].contiguous(), raw, type_name)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("k", [64, 576, 3072, 3328, 15360])
def test_rotating_any_width_equals_its_emulation(k, dtype):
    x, raw, *_ = arguments("Q8_0", 2, dtype, n=3, k=k)
    assert_rotated_alike(x[0].contiguous(), raw, "Q8_0")


def assert_rotated_alike(x, raw, type_name):
    codes, sizes = rotate(x, raw, type_name)
    rotated = int8_reference.rotate(torch.cat([decode(raw, type_name, torch.float32), x.float()]))
    torch.testing.assert_close(sizes[:, 0], rotated.abs().amax(1) / 127, rtol=2e-3, atol=0)
    torch.testing.assert_close(sizes[:, 1], rotated.square().sum(1), rtol=1e-3, atol=0)
    # The kernel has its own order of columns. Sorted, each value is within half a step. A rare tie that rounds the
    # other way in bf16 moves 16 of them by up to 127 * 2 ** -7 / 4 more.
    padded = torch.nn.functional.pad(rotated / sizes[:, :1], (0, codes.shape[1] - x.shape[1]))
    distance = (codes.sort().values - padded.sort().values).abs()
    assert distance.max() < 0.75 and (distance > 0.51).float().mean() < 0.01


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    "type_name, m, n, k",
    [("Q4_K", 9, 136, 768), ("Q8_0", 5, 61, 576), pytest.param("Q6_K", 2300, 4104, 3072, marks=pytest.mark.gpu)],
)
@pytest.mark.parametrize("name", ["int8", slow("int8_tma")])
def test_the_gemm_equals_its_emulation(name, type_name, m, n, k, dtype):
    x, raw, _, bias, down, up = args = arguments(type_name, m, dtype, n=n, k=k, rank=72)
    extras = bias.double() + (x[0] @ down.T).double() @ up.double().T
    emulated, noisy = int8_reference.rotated_product(x[0], decode(raw, type_name, torch.float32), extras)
    y, redone = with_lists(name, args)
    assert not redone and not noisy.any()
    assert error(y, emulated) < error(emulated, expected(args)) / 8
    assert torch.equal(run(name, args), y.to(dtype))


@pytest.mark.parametrize(
    "name, m, n, rows",
    [
        ("int8_tma", 20, 64, range(3, 20, 8)),
        ("int8", 260, 40, range(1, 260, 2)),
        pytest.param("int8_tma", 9000, 1000, range(5, 9000, 3), marks=pytest.mark.gpu),
        pytest.param("int8", 9000, 1000, range(5, 9000, 700), marks=pytest.mark.gpu),
    ],
)
def test_rows_whose_terms_cancel_are_redone(name, m, n, rows):
    rows = list(rows)
    x, raw, _, bias, down, up = cancelling(arguments("Q4_K", m, HALF, n=n, k=1536 if n > 64 else 256, rank=8), rows)
    args = x, raw, "Q4_K", 12 * bias, down / 8, up
    reference, weight = expected(args), decode(raw, "Q4_K", torch.float32)
    unguarded, noisy = int8_reference.rotated_product(x[0], weight, reference - x[0].double() @ weight.double().T)
    assert policy.measure(unguarded, reference).worst_row > 2 * ROW_BOUND.row
    y, redone = with_lists(name, args, HALF)
    assert redone == rows == noisy.nonzero().flatten().tolist()
    assert_within_policy(y, args, lossy=True)
    rounded = reference + x[0].double() @ (weight.to(HALF) - weight).double().T
    assert error(y[rows], rounded[rows]) < torch.finfo(HALF).eps


@pytest.mark.parametrize("name", [*ROTATED, "gemv_int8"])
def test_zero_rows_stay_zero_and_bad_values_stay_in_their_rows(name):
    x, raw, *_ = arguments("Q4_K", 4, HALF, n=8, k=256)
    x[0, 0], x[0, 1, 9], x[0, 2, 200] = 0, torch.nan, torch.inf
    y = run(name, (x, raw, "Q4_K", None, None, None))
    assert not y[0].any() and not y[1:3].isfinite().any()
    assert error(y[3], x[0, 3].double() @ decode(raw, "Q4_K", torch.float64).T) < ROW_BOUND.row


@pytest.mark.gpu
@pytest.mark.parametrize("name", ROTATED)
def test_the_far_end_of_more_than_2_31_values(name):
    x, raw, *_ = args = cancelling(arguments("Q4_K", 64, HALF, n=1024, k=8192), [1, 63])
    huge = x.flip(1).repeat(1, 4200, 1)
    huge[:, -64:] = x
    y = run(name, (huge, raw, "Q4_K", None, None, None))
    assert torch.equal(y[-64:], y[:64].flip(0))
    assert_within_policy(y[-64:], (*args[:3], *(torch.zeros_like(extra) for extra in args[3:])), lossy=True)


@pytest.mark.gpu
@pytest.mark.parametrize("m, n, k", [(8192, 8192, 4096), (1, 17408, 5120)])
def test_fast_chooses_int8_where_it_pays_and_strict_never_does(m, n, k):
    x, raw, *_ = arguments("Q4_K", m, HALF, n=n, k=k)
    for precision in ("fast", "strict"):
        linear.run(Settings(precision), x.contiguous(), raw, "Q4_K", None, None, None)
    assert_triton_ran(ops())
    assert ["int8" in op["chosen"] for op in ops()] == [True, False]
