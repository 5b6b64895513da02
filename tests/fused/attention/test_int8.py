"""Sear's 8-bit attention: against an emulation of its own rounding, and against float64 on hard inputs."""

import pytest
import torch

from comfy_sear.fused.attention import arguments
from comfy_sear.fused.attention.arguments import Attention
from comfy_sear.ops.attention import BOUND, OP, PLANS, sampled_errors
from support import DEVICE, GPU, HALVES, error, noise, slow
from support.attention import HALF, emulated, errors, exact, like_trained, refusal

EACH_ROUNDING = [name if GPU or name in ("triton.fp8", "triton.fp16") else slow(name) for name in PLANS]


def run(name, call):
    if reason := refusal(name, call):
        pytest.skip(reason)
    before = [x.clone() for x in call[:3]]
    out = OP.named(name).kernel(call)
    assert out.is_contiguous() and out.dtype == call.q.dtype and all(map(torch.equal, before, call))
    return out


def gaussian(queries=70, keys=300, heads=2, d=128, dtype=HALF):
    shapes = [(1, tokens, heads, d) for tokens in (queries, keys, keys)]
    return Attention(*(noise(*shape, dtype=dtype, seed=i) for i, shape in enumerate(shapes)), None, d**-0.5)


def assert_as_emulated(name, call):
    """A tenth of what 8 bits cost on noise, plus the result's own rounding. A few codes round the other way."""
    out, expected = run(name, call), emulated(call, PLANS[name])
    assert error(out, expected) < (4e-3 if PLANS[name].fp8 else 1e-3) + error(expected.to(out.dtype), expected)
    return out


def assert_within_bound(out, call):
    overall, worst = errors(out, exact(call))
    assert overall <= BOUND.overall and worst <= BOUND.row, (overall, worst)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", PLANS)
def test_on_noise_it_rounds_as_designed_and_the_layer_check_sees_what_that_costs(name, dtype):
    call = gaussian(dtype=dtype)
    out = assert_as_emulated(name, call)
    true, sampled = errors(out, exact(call))[0], sampled_errors(call, out, 0)[0]
    assert sampled == pytest.approx(true, rel=0.1) and (sampled > BOUND.overall) == PLANS[name].fp8


@pytest.mark.parametrize(
    "sizes",
    [
        {"queries": 1, "keys": 1},
        {"queries": 129, "keys": 128, "d": 64, "heads": 1},
        {"queries": 3, "keys": 257, "d": 40, "batch": 2},
        {"queries": 65, "keys": 139, "d": 80, "heads": 4, "k_heads": 2, "batch": 2},
        {"queries": 400, "keys": 77, "d": 120, "heads": 3, "k_heads": 1},
        {"queries": 9, "keys": 2200, "d": 64, "heads": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", EACH_ROUNDING)
def test_ragged_lengths_grouped_heads_and_every_head_size(name, sizes):
    call = like_trained(**sizes)
    assert_within_bound(assert_as_emulated(name, call), call)


@pytest.mark.parametrize("name", EACH_ROUNDING)
def test_views_and_rounds_of_heads_give_the_same_bytes(name, monkeypatch):
    call = like_trained(70, 70, heads=3, d=64, batch=2)
    expected = run(name, call)
    joined = torch.stack(call[:3], 2).unbind(2)
    heads_first = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in call[:3]]
    assert torch.equal(run(name, Attention(*heads_first, *call[3:])), expected)
    monkeypatch.setattr(arguments, "AT_ONCE_BYTES", 0)
    assert torch.equal(run(name, Attention(*joined, *call[3:])), expected)


@pytest.mark.parametrize("scale", [-0.05, 0.0, 0.2])
@pytest.mark.parametrize("name", EACH_ROUNDING)
def test_any_scale(name, scale):
    assert_as_emulated(name, like_trained(20, 140, heads=1)._replace(scale=scale))


@pytest.mark.parametrize("name", EACH_ROUNDING)
def test_keys_that_carry_their_signal_in_a_few_channels_on_a_large_offset(name):
    q, k, v = like_trained(64, 256, heads=1)[:3]
    k[..., :3] *= 60
    q[..., :3] /= 60
    call = Attention(q, k + 20 * noise(128, dtype=HALF), v, None, 128**-0.5)
    assert_as_emulated(name, call)
    q, k, v = like_trained(64, 256, heads=1)[:3]
    for x in (q, k):
        x[..., 3:] /= 6
        x[..., :3] *= 4
    call = Attention(q, k + 20 * noise(128, dtype=HALF), v, None, 128**-0.5)
    out = run(name, call)
    assert_within_bound(out, call)
    if not PLANS[name].fp8:  # whose own error would hide the difference
        assert error(out, exact(call)) < error(emulated(call, PLANS[name], lambda x: x), exact(call)) / 1.5


@pytest.mark.parametrize(
    "dtype, largest", [(torch.float16, 6e4), *[(torch.bfloat16, 1e5), (torch.bfloat16, 1e30)] * GPU]
)
@pytest.mark.parametrize("name", PLANS)
def test_values_near_the_end_of_fp16_overflow_nothing(name, dtype, largest):
    q, k, v = like_trained(16, 384, heads=1, dtype=dtype)[:3]
    v = v * (largest / float(v.abs().max()))
    call = Attention(q, k, v, None, 128**-0.5)
    assert_within_bound(run(name, call), call)
    # A whole tile's sum, with all weights alike. Equal values round alike, so this is for the layer check to decline.
    v[:, :128, :, :64], v[:, 128:, :, :64] = -largest, largest
    assert_as_emulated(name, call._replace(q=torch.cat([q, torch.zeros_like(q)], 1)))


@pytest.mark.parametrize("name", EACH_ROUNDING)
def test_large_values_that_the_sample_misses_are_not_clipped(name):
    call = like_trained(32, 512, heads=1)
    call.v[..., :8] = 0
    call.v[:, 201, :, :4], call.v[:, 331], call.k[:, 331] = 5, 200 * call.v[:, 331], 2 * call.k[:, 331]
    out, expected = assert_as_emulated(name, call), exact(call)
    assert error(out, expected) < 0.06 and error(out[..., :4], expected[..., :4]) < 0.1


@pytest.mark.parametrize("name", EACH_ROUNDING)
def test_constant_inputs_and_scores_far_apart(name):
    zeros = torch.zeros(1, 140, 1, 64, dtype=HALF, device=DEVICE)
    assert torch.equal(run(name, Attention(zeros, zeros, zeros + 3, None, 0.125)), zeros + 3)
    k, v = gaussian(keys=300, heads=1, d=64)[1:3]
    call = Attention(k[:, ::7] * 50, k * 50, v, None, 0.125)  # each query takes one key's value
    assert_within_bound(run(name, call), call)


@pytest.mark.parametrize("name", EACH_ROUNDING)
def test_many_faint_keys_beside_a_strong_one_are_not_dropped(name):
    """Each is below the least fp8 weight, if that were taken against the strong one."""
    keys = 1 << 18 if GPU else 1 << 12
    k, v = torch.zeros(2, 1, keys, 1, 64, dtype=HALF, device=DEVICE)
    k[:, 0], v[:, keys // 2 :] = 1, 1
    call = Attention(torch.ones_like(k[:, :2]), k, v, None, 13.5 / 64)
    assert error(run(name, call), exact(call)) < (0.03 if GPU else 0.15)


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLANS)
def test_300000_tokens_in_views_that_pass_32_bits(name):
    if reason := refusal(name, like_trained(1, 1)):
        pytest.skip(reason)
    wide = torch.empty(1, 300_001, 7424, dtype=HALF, device=DEVICE)
    views = wide[..., :384].unflatten(2, (3, 1, 128)).unbind(2)
    for view, values in zip(views, like_trained(300_001, 300_001, heads=1), strict=False):
        view.copy_(values)
    call = Attention(*views, None, 128**-0.5)
    ends = slice(None, None, 10_000)
    assert_within_bound(run(name, call)[:, ends], call.cut(queries=ends))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PLANS)
def test_at_a_models_size_it_repeats_its_bytes_in_little_memory(name):
    call = like_trained(16_001, 16_001, heads=24)
    out = run(name, call)
    some = slice(None, None, 500)
    assert_within_bound(out[:, some], call.cut(queries=some))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    again = OP.named(name).kernel(call)
    assert torch.cuda.max_memory_allocated() - before < 1.8 * out.nbytes and torch.equal(out, again)
