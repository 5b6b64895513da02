"""The attention op: its reference, its gates, and other people's kernels behind it."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F

from comfy_sear.dispatch import DISPATCHER, Settings, backends
from comfy_sear.dispatch.backends import attention_packages, record
from comfy_sear.dispatch.op import Candidate, Needs
from comfy_sear.fused.attention import arguments, libraries
from comfy_sear.ops import attention
from comfy_sear.ops.attention import BOUND, OP, sampled_errors
from support import DEVICE, error, noise, ops, verdicts
from support.attention import HALF, errors, exact, like_trained, offer, refusal


def masked(call, kind):
    (batch, queries, heads, _), keys = call.q.shape, call.k.shape[1]
    shape = {"padding": (batch, 1, 1, keys), "regions": (1, 1, queries, keys), "bias": (batch, heads, queries, keys)}
    if kind == "none":
        return call
    return call._replace(mask=noise(*shape[kind], dtype=call.q.dtype) if kind == "bias" else noise(*shape[kind]) > -1)


MASKS = ["none", "padding", "regions", "bias"]


@pytest.mark.parametrize("kind", MASKS)
def test_the_reference_and_the_sampled_check_agree_with_the_whole_in_float64(kind, monkeypatch):
    monkeypatch.setattr(attention, "REFERENCE_CHUNK", 4000)
    call = masked(like_trained(200, 90, heads=4, k_heads=2, d=40, batch=3, dtype=torch.float32), kind)
    probe, expected = OP.probe(call), exact(call)
    assert error(probe.sample(expected), probe.reference) < 1e-12
    assert error(OP.baseline.kernel(call), expected) < 1e-5
    assert sampled_errors(call, 1.02 * expected.float(), 3) == pytest.approx((0.02, 0.02), rel=1e-2)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_the_sampled_check_fails_for_one_bad_number_in_a_token_that_it_does_not_sample(value):
    call = like_trained(640, 8, heads=1, d=40)
    out = exact(call).to(HALF).contiguous()
    assert sampled_errors(call, out, 0)[0] < 5e-3
    out[0, 1, 0, 0] = value
    assert not sampled_errors(call, out, 0)[0] <= BOUND.overall


def test_the_sampled_check_takes_large_values_for_what_they_are():
    call = like_trained(64, 64, heads=1, d=40, dtype=torch.bfloat16)
    call = call._replace(v=call.v * 1e5)
    assert sampled_errors(call, exact(call).bfloat16(), 0)[0] < 5e-3


@pytest.mark.parametrize(
    "change, reason",
    [
        (lambda call: masked(call, "padding"), "cannot fuse the mask"),
        (lambda call: like_trained(8, 8, d=32), "needs head size to be at least 40, got 32"),
        (lambda call: like_trained(8, 8, d=512), "needs head size to be at most 128, got 512"),
        (lambda call: like_trained(8, 8, d=44), "needs head size to be a multiple of 8, got 44"),
        (lambda call: like_trained(8, 8, dtype=torch.float32), "needs float16 or bfloat16, got float32"),
        (lambda call: call._replace(v=call.v.mT.contiguous().mT), "needs contiguous rows"),
        (lambda call: call._replace(q=F.pad(call.q, (4, 0))[..., 4:]), "needs 16-byte alignment"),
    ],
)
def test_our_kernels_decline_with_a_reason(change, reason):
    assert refusal("triton.fp16", like_trained(8, 8)) is None
    assert refusal("triton.fp16", change(like_trained(8, 8))) == reason


@pytest.mark.parametrize(
    "change",
    [
        lambda call: call._replace(v=call.v[:, 1:]),
        lambda call: call._replace(k=call.k.float()),
        lambda call: call._replace(q=call.q.repeat(1, 1, 2, 1)[:, :, :3]),
        lambda call: call._replace(mask=torch.ones(1, 1, 8, 7, dtype=torch.bool, device=DEVICE)),
    ],
)
def test_arguments_that_do_not_fit_reach_no_kernel(change):
    with pytest.raises(ValueError, match=r"must be|cannot share|does not fit"):
        attention.run(Settings(), *change(like_trained(8, 8)))


def test_a_long_call_is_rehearsed_on_a_part_and_lossy_kernels_never_see_its_values(monkeypatch):
    seen = []

    def lossy(call):
        seen.append(call)
        return OP.baseline.kernel(call)

    offer(monkeypatch, Candidate("other", lossy, Needs(gpu=False), BOUND))
    call = like_trained(64, 48, heads=4, d=40, batch=2)
    call.v.fill_(torch.nan)
    monkeypatch.setattr(attention, "REHEARSED_OPERATIONS", call.operations // 16)
    choice = DISPATCHER.choose(OP, Settings("fast"), call)
    assert choice.source == "timed" and {each.status for each in choice.candidates} == {"chosen", "passed"}
    assert {(each.q.shape, each.k.shape) for each in seen} == {((1, 32, 1, 40), (1, 48, 1, 40))}


def test_a_baseline_that_computes_something_else_is_kept(monkeypatch):
    offer(monkeypatch, Candidate("other", libraries.by_torch, Needs(gpu=False)))
    monkeypatch.setitem(libraries.BASELINES, "windowed", lambda call: libraries.by_torch(call).flip(1))
    monkeypatch.setenv("SEAR_TUNE", "off")
    call = like_trained(64, 48)
    assert torch.equal(attention.run(Settings(), *call[:5], "windowed"), libraries.by_torch(call).flip(1))
    assert "computes something else" in verdicts(ops()[0])["other"]["reason"]
    attention.run(Settings(), *call)
    assert ops()[1]["chosen"] == "other"


@pytest.fixture
def packages(monkeypatch):
    """Stand-ins with their documented arguments. SageAttention 1 changes its k."""

    def flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False):
        return exact(arguments.Attention(q, k, v, None, softmax_scale)).to(q.dtype)

    def sageattn(q, k, v, tensor_layout="HND", is_causal=False, sm_scale=None):
        assert tensor_layout == "NHD"
        return flash_attn_func(q, k.sub_(k.mean(1, keepdim=True)), v, softmax_scale=sm_scale)

    for name, function in {"flash_attn": flash_attn_func, "sageattention": sageattn}.items():
        monkeypatch.setitem(sys.modules, name, types.SimpleNamespace(**{function.__name__: function}))
    monkeypatch.setattr("importlib.metadata.version", lambda name: "1.0")
    caches = attention_packages.installed_version, record.load
    for cache in caches:
        cache.cache_clear()
    yield
    for cache in caches:
        cache.cache_clear()


@pytest.mark.parametrize("name", ["flash", "sage"])
def test_a_package_is_used_and_shown_once_it_is_installed(name, request, monkeypatch):
    if backends.TABLE[name].version():
        pytest.skip("the real package is installed")
    assert name not in DISPATCHER.report(DEVICE)["backends"] and "package" in backends.TABLE[name].problem().reason
    request.getfixturevalue("packages")
    monkeypatch.setattr(arguments, "AT_ONCE_BYTES", 0)
    assert DISPATCHER.report(DEVICE)["backends"][name]["version"] == "1.0" and not backends.TABLE[name].problem()
    assert backends.TABLE[name].self_test(DEVICE) < 2e-3
    call = like_trained(30, 50, heads=6, k_heads=3)._replace(scale=0.05)
    k = call.k.clone()
    assert error(OP.named(name).kernel(call), exact(call)) < 1e-2 and torch.equal(k, call.k)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MASKS)
@pytest.mark.parametrize("sizes", [{"d": 40}, {"d": 64, "batch": 2}, {"d": 128, "k_heads": 2}, {"d": 256}], ids=str)
def test_every_library_kernel_that_the_gates_admit_is_right(sizes, kind):
    call = masked(like_trained(1031, 1157, heads=8, **sizes), kind)
    names = [each.name for each in OP.candidates if each.backend != "triton" and not refusal(each.name, call)]
    assert names or (kind != "none" and call.grouped)
    for name in names:
        overall, worst = errors(OP.named(name).kernel(call), exact(call))
        limits = (BOUND.overall, BOUND.row) if OP.named(name).lossy else (4e-3, 8e-3)
        assert overall <= limits[0] and worst <= limits[1], name


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["strict", "fast"])
def test_at_fluxs_size_nothing_that_is_tried_is_wrong_or_raises(precision):
    choice = DISPATCHER.choose(OP, Settings(precision), like_trained(4608, 4608, heads=24))
    assert choice.source == "timed" and not [each for each in choice.candidates if each.status in ("wrong", "raised")]
    timed = {each.name for each in choice.candidates if each.us is not None}
    assert ("triton.fp16" in timed) == any(OP.named(name).lossy for name in timed) == (precision == "fast")
