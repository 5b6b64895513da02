"""The int8 kernels, each held to a torch emulation of its own rounding: the 2% bound alone would miss a lot."""

import dataclasses

import pytest
import torch

from comfy_sear.bench import outliers
from comfy_sear.dispatch import Settings, gates, policy
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.dispatch.op import FLOATS
from comfy_sear.fused.linear import int8_inputs, int8_quantize_triton, int8_reference, int8_triton
from comfy_sear.fused.linear.int8_balance import balanced, neutral
from comfy_sear.fused.linear.int8_balance_triton import balance_
from comfy_sear.fused.linear.int8_inputs import Activated
from comfy_sear.fused.linear.int8_quantize_triton import quantize_input, quantize_weight
from comfy_sear.fused.linear.reference import Codes, Int8Linear, Linear, with_dense
from comfy_sear.fused.quant.decode import decode
from comfy_sear.fused.transformer.add_norm import AddNorm
from comfy_sear.ops import int8_linear, linear
from comfy_sear.ops.common import ROW_BOUND
from comfy_sear.ops.int8_linear import PLANS, WIDE_BOUND
from support import DEVICE, HALVES, assert_triton_ran, error, int8, noise, ops, slow
from support.layers import HALF, QUANTISED, arguments, expected, run


def plan_for(name, call):
    """The CUDA kernel's plan hands other dtypes and widths to Triton."""
    traits, card, own = (
        int8_linear.OP.describe(Int8Linear(*call[:6])),
        describe_device(DEVICE),
        int8_linear.OP.named(name),
    )
    own = dataclasses.replace(own, needs=dataclasses.replace(own.needs, dtypes=FLOATS, multiples={}))
    if reason := gates.refusal(own, [], traits, card, Settings("fast", "triton")):
        assert any(word in reason for word in ("sm_", "shared memory", "CUDA GPU", "NVRTC", "Hopper")), reason
        pytest.skip(reason)
    return PLANS[name]


def whole(name, call, balance=None):
    return int8_triton.int8_linear(plan_for(name, call), Int8Linear(*call[:6]), balance)[0]


def uneven(k):
    """A balance none of whose rows could be left out."""
    return balanced(noise(8, k, seed=3) * noise(k, seed=4).exp() + 1, noise(k, seed=5).exp())


def assert_alike(codes, emulated):
    # A rare tie that rounds the other way in bf16 moves 16 values by up to a quarter of a step.
    torch.testing.assert_close(codes.terms[0], emulated.terms[0], rtol=4e-3, atol=0)
    assert ((codes.terms[1] - emulated.terms[1]).abs() <= codes.terms[0] / 4).all()
    # The kernel has its own order of columns.
    distance = (codes.values.sort().values.int() - emulated.values.sort().values).abs()
    assert distance.max() <= 1 and distance.float().mean() < 0.1


def quantized(quantize, call, balance):
    codes = Codes.empty(len(call.raw), balance.shape[1], DEVICE)
    codes.values.fill_(99), codes.terms.fill_(torch.nan)
    quantize(codes, balance, call)
    return codes


def assert_weights_alike(call, k):
    codes, emulated = (quantized(each, call, uneven(k)) for each in (quantize_weight, int8.quantize_weight))
    assert_alike(codes, emulated)
    assert torch.equal(codes.terms[2], emulated.terms[2])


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
def test_quantising_every_type_equals_its_emulation(type_name):
    assert_weights_alike(Linear(*arguments(type_name, 2, HALF, n=3)[:4]), 768)


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize("k", [64, 576, 3328, 15360])
def test_quantising_any_width_equals_its_emulation(k, dtype):
    x, balance = noise(1, 2, k, dtype=dtype), uneven(k)
    assert_weights_alike(with_dense(x, noise(3, k, dtype=dtype, seed=1), None), k)
    assert_alike(quantize_input(Activated(x), balance)[0], int8.quantize_input(Activated(x), balance)[0])


@pytest.mark.parametrize("k", [256, 576])
def test_loras_are_merged_a_part_at_a_time(k, monkeypatch):
    monkeypatch.setattr(int8_quantize_triton, "MERGED_WEIGHTS", 64 * k)
    assert_weights_alike(arguments("Q8_0", 2, HALF, n=72, k=k), k)


def test_a_weight_of_another_size_than_its_layer_is_refused():
    with pytest.raises(ValueError, match="a layer of 8x768 has a weight of 9x768"):
        quantize_weight(Codes.empty(8, 768, DEVICE), neutral(768, DEVICE), arguments("Q8_0", 2, HALF, n=9))


def test_a_lora_far_below_one_step_keeps_its_effect():
    call = arguments("Q4_K", 8, HALF, n=64, k=1024)
    faint, balance = call._replace(bias=None, up=call.up / 40), neutral(1024, DEVICE)
    change = faint.x[0].double() @ (faint.up.double() @ faint.down.double()).T
    codes = quantize_input(Activated(faint.x), balance)[0]
    with_it, without = (
        int8.product(codes, quantized(quantize_weight, each, balance)) for each in (faint, Linear(*faint[:3]))
    )
    assert change.norm() < 0.03 * without.norm()
    assert float(((with_it - without) * change).sum() / change.square().sum()) == pytest.approx(1, abs=0.1)


def inputs(name, dtype, k=1088):
    """Views with strides and offsets, as a block has them."""
    x, other = noise(2, 4, 2 * k + 16, dtype=dtype)[:, 1:, 16:].chunk(2, dim=2)
    gate, scale, shift = noise(2, 1, 3 * k, dtype=dtype, seed=1).chunk(3, dim=2)
    return {
        "unaligned": Activated(noise(2, 3, k + 1, dtype=dtype)[..., 1:]),
        "GELU": Activated(x, None, "gelu_tanh"),
        "GEGLU": Activated(x, other, "gelu"),
        "gate": Activated(x, other, "sigmoid"),
        "joined": Activated(x[..., 64:], other[..., 64:], "silu", other[..., :64]),
        "joined late": Activated(x[..., 576:], None, "gelu_tanh", other[..., :576]),
        "LayerNorm": AddNorm(x + 3, None, None, scale, shift, plus_one=True),
        "with a branch": AddNorm(x, other, gate, scale[:1], shift[:1], 0.3),
        "for each token": AddNorm(x, other, None, other, x, plus_one=True),
        "RMSNorm": AddNorm(x + 3, other, gate, scale, None, 1e-6, False, True, noise(k, seed=2)),
    }[name]


@pytest.mark.parametrize("dtype", [*HALVES, slow(torch.float32)])
@pytest.mark.parametrize(
    "name",
    [
        "unaligned",
        "GELU",
        "GEGLU",
        "gate",
        "joined",
        "joined late",
        "LayerNorm",
        "with a branch",
        "for each token",
        "RMSNorm",
    ],
)
def test_an_input_is_made_as_it_is_quantised(name, dtype):
    """Its product shows the order of the columns too, which is the weight's."""
    given, balance = inputs(name, dtype), uneven(1088)
    wide = type(given)(*(each.float() if isinstance(each, torch.Tensor) else each for each in given))
    codes, total = quantize_input(given, balance)
    if total is not None:
        assert error(total, int8_inputs.made(wide)[1]) < torch.finfo(dtype).eps and total.is_contiguous()
        wide = wide._replace(x=total.float(), branch=None, gate=None)
    assert (total is None) == (getattr(given, "branch", None) is None)
    assert_alike(codes, int8.quantize_input(wide, balance)[0])
    rows, weight = int8_inputs.made(wide)[0].flatten(0, 1), noise(16, 1088, seed=7)
    y = int8.product(codes, quantized(quantize_weight, with_dense(rows, weight, None), balance))
    emulated = int8_reference.rotated_product(rows, weight, balance)
    assert error(y, emulated) < error(emulated, rows @ weight.T) / 4


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(
    "m, n, k", [(9, 136, 768), (130, 61, 576), pytest.param(2300, 4104, 3072, marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("name", PLANS)
def test_the_gemm_is_exact_on_its_operands_and_stays_in_its_place(name, m, n, k, dtype):
    call, balance = with_dense(noise(1, m, k) + 1, noise(n, k, seed=1) / 30, noise(n, seed=2)), uneven(k)
    codes, weight = int8.quantize_input(Activated(call.x), balance)[0], quantized(int8.quantize_weight, call, balance)
    buffer, exact = torch.full((m + 1, n + 16), torch.nan, dtype=dtype, device=DEVICE), int8.product(codes, weight)
    int8_triton.multiply(plan_for(name, call), buffer[:m, :n], codes, weight)
    assert buffer[m].isnan().all() and buffer[:, n:].isnan().all()
    assert ((buffer[:m, :n] - exact).abs() <= torch.finfo(dtype).eps / 2 * exact.abs() + 2e-6 * exact.abs().max()).all()
    out, gate = buffer[:m, :n].copy_(before := noise(m, n, dtype=dtype, seed=3)), noise(n, dtype=dtype, seed=4)
    int8_triton.multiply(plan_for(name, call), out, codes, weight, out, gate)
    assert error(out, before + exact * gate) < max(torch.finfo(dtype).eps / 4, 1e-6) and buffer[:, n:].isnan().all()
    if not PLANS[name].cuda:  # whose tiles have other widths
        assert error(codes.terms[2], exact[:, : PLANS[name].block_n].norm(dim=1)) < 1e-5


@pytest.mark.parametrize("name", PLANS)
def test_all_stages_together_equal_their_emulation(name):
    call, balance = arguments("Q4_K", 5, HALF, n=24, rank=72), uneven(768)
    emulated = int8_reference.rotated_product(call.x[0], int8.merged(call), balance) + call.bias
    y = whole(name, call, balance)
    assert error(y, emulated) < error(emulated, expected(call)) / 8 + error(emulated.to(HALF), emulated)


@pytest.mark.parametrize("family", outliers.FAMILIES)
def test_the_balance_brings_published_outliers_within_the_bound(family):
    """But for a part that cancels across many channels, which only the looser bound admits."""
    k = {"Qwen-Image": 12288, "Wan": 8960}.get(family, 3072)
    x, weight = outliers.layer(outliers.FAMILIES[family], 256, 128, k, DEVICE)
    crest = (x.abs().amax(1) / x.square().mean(1).sqrt()).quantile(0.99)
    published = {"Qwen-Image": 106, "Wan": 37}.get(family)
    assert published is None or float(crest) == pytest.approx(published, rel=0.15)
    tables, exact = (neutral(k, DEVICE), balanced(x[1::2], weight.square().sum(0))), x[::2].double() @ weight.double().T
    plain, ours = (policy.measure(int8_reference.rotated_product(x[::2], weight, each), exact) for each in tables)
    bound = int8_linear.NARROW_BOUND if family.startswith("Hunyuan") else WIDE_BOUND
    assert policy.violation(ours, ours, bound) is None
    assert (plain.l2 > WIDE_BOUND.overall) == (family not in ("Wan",))


def test_an_offset_that_the_weights_do_not_ignore_is_taken_out():
    x, weight = noise(256, 1024) + 4 * noise(1024, seed=1), noise(64, 1024, seed=2)
    balance, exact = balanced(x[1::2], weight.square().sum(0)), x.double() @ weight.double().T
    without_it = error(int8_reference.rotated_product(x, weight, balance), exact)
    balance[2] = 0
    assert error(int8_reference.rotated_product(x, weight, balance), exact) > 2 * without_it


@pytest.mark.parametrize("dead", ["none", "x", "weight", "most"])
def test_the_balance_equals_torchs_and_is_finite_where_channels_are_zero(dead):
    x = ((noise(8, 4160) + 1) * (3 * noise(4160, seed=1)).exp().clamp(max=1e3) * (dead != "x")).to(HALF)
    x[:, : 3000 * (dead == "most")], squares = 0, (4 * noise(4160, seed=2)).exp() * (dead != "weight")
    balance_(table := torch.full((3, 4160), torch.nan, dtype=torch.float16, device=DEVICE), x[1::2], squares)
    torch.testing.assert_close(table, balanced(x[1::2], squares))
    assert ((table[0].float() * table[1] - 1).abs() < 1e-3).all()


@pytest.mark.parametrize("name", [*PLANS, "gemv_int8"])
def test_zero_rows_stay_zero_and_bad_values_stay_in_their_rows(name):
    call = Linear(*arguments("Q4_K", 4, HALF, n=8, k=256)[:3])
    call.x[0, 0], call.x[0, 1, 9], call.x[0, 2, 200] = 0, torch.nan, torch.inf
    balance = balanced(noise(8, 256) + 1, torch.ones(256, device=DEVICE))
    y = run(name, call) if name not in PLANS else whole(name, call, balance)
    assert not y[0].any() and not y[1:3].isfinite().any()
    assert error(y[3], call.x[0, 3].double() @ decode(call.raw, "Q4_K", torch.float64).T) < ROW_BOUND.row


@pytest.mark.parametrize("m", [5, 200])
def test_a_reading_is_the_largest_so_far_and_infinite_for_a_bad_row(m):
    y, codes = noise(m, 5000, dtype=HALF)[:, :4500], Codes.empty(m, 64, DEVICE)
    codes.terms.copy_(noise(3, m).abs())
    y[0, 4400], readings = torch.nan, torch.full((2, 32), 0.01, device=DEVICE)
    int8_triton.read_noise(readings[0], y, codes), int8.read_noise(readings[1], y, codes)
    torch.testing.assert_close(readings[0], readings[1])
    assert readings[0, 0].isinf() and (readings[0] == 0.01).any() and (readings[0, 1:] > 0.01).any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLANS)
def test_the_far_end_of_more_than_2_31_values(name):
    call = arguments("Q4_K", 64, HALF, n=1024, k=8192)
    huge = call.x.flip(1).repeat(1, 4200, 1)
    huge[:, -64:] = call.x
    y = whole(name, call._replace(x=huge))
    assert torch.equal(y[-64:], y[:64].flip(0)) and error(y[-64:], expected(call)) < WIDE_BOUND.overall


@pytest.mark.gpu
@pytest.mark.parametrize("op, m, n, k", [(int8_linear, 8192, 8192, 4096), (linear, 1, 17408, 5120)])
def test_fast_chooses_int8_where_it_pays_and_strict_never_does(op, m, n, k):
    x, raw, *_ = arguments("Q4_K", m, HALF, n=n, k=k)
    for precision in ("fast", "strict"):
        op.run(Settings(precision), x.contiguous(), raw, "Q4_K", None, None, None)
    assert_triton_ran(ops(op.OP.name)[:1])
    assert [op.OP.named(each["chosen"]).lossy for each in ops(op.OP.name)] == [True, False]
