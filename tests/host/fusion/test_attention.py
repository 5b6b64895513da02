"""Attention through ComfyUI's override, in real sampling runs."""

import functools
import sys

import comfy.ldm.modules.attention as host
import comfy.ldm.wan.model as wan
import comfy.model_management
import comfy.sample
import comfy.sd
import pytest
import torch
import torch.nn.functional as F

from comfy_sear.bench import weights
from comfy_sear.dispatch import each_layer
from comfy_sear.dispatch.op import Candidate, Needs
from comfy_sear.fused.attention import libraries
from comfy_sear.host.fusion import attention, dit
from comfy_sear.host.fusion.attention import calls
from comfy_sear.ops.attention import BOUND, OP
from support import GPU, diffusion, error, noise, ops, slow, verdicts
from support.attention import offer
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("exact_float32", "float32_models")
WAN = diffusion.Family("WAN21_T2V", wan.WanModel, {**diffusion.WAN, "num_layers": 3}, diffusion.CLIP, 4096)
OVERRIDE = "optimized_attention_override"


def stock_model(family):
    values = {name: weights.random_dense(name, shape) for name, shape in family.shapes.items()}
    return comfy.sd.load_diffusion_model_state_dict(values, metadata=family.metadata)


def fused(model, **options):
    """Attention alone."""
    return dit.fuse(model, rope=False, elementwise=False, **options)


def sample(model, steps=2, latent=WAN.latents[0]):
    prompts = [[[5 * weights.random_dense("text", (1, 5, 4096)), {}]]] * 2
    start = 5 * weights.random_dense("noise", latent)
    return comfy.sample.sample(model, start, steps, 1.0, "euler", "simple", *prompts, start * 0, disable_pbar=True)


class Kernel:
    """Exact, but for what `spoil(out, place)` does to it. Notes the sampler's calls, and not the tuner's."""

    def __init__(self, name, bound=None, spoil=lambda out, place: out):
        self.places, self._spoil = [], spoil
        self.candidate = Candidate(name, self, Needs(gpu=False, epilogues=("mask",)), bound)

    def __call__(self, call):
        out = libraries.by_torch(call)
        if Kernel.place is not None:
            self.places.append(Kernel.place)
            out = self._spoil(out, Kernel.place)
        return out

    place = None


@pytest.fixture
def kernels(monkeypatch):
    """Offers those kernels, each faster than the next and than the host's. A place is a step, a block and the keys."""
    steps = {}
    attend, choose = attention.Run.attend, attention.Run._choose

    def placed(run, call, options, lossy):
        step = steps.setdefault(float(options["sigmas"][0]), len(steps)) if "sigmas" in options else 0
        Kernel.place = step, options.get("block_index"), call.k.shape[1]
        return attend(run, call, options, lossy)

    def tuning(*args):
        place, Kernel.place = Kernel.place, None
        try:
            return choose(*args)
        finally:
            Kernel.place = place

    def install(*made):
        offer(monkeypatch, *(kernel.candidate for kernel in made))
        speeds = {kernel.candidate.name: 300.0 * (1 + i) for i, kernel in enumerate(made)}
        timed = lambda timers: {name: speeds.get(name, 1e4) for name in timers}  # noqa: E731
        monkeypatch.setattr("comfy_sear.dispatch.tuning.selection.compare", timed)
        return made

    monkeypatch.setattr(attention.Run, "attend", placed)
    monkeypatch.setattr(attention.Run, "_choose", tuning)
    monkeypatch.setattr(Kernel, "place", None)
    return install


@pytest.fixture
def pytorch(monkeypatch):
    """As on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        usual = host.optimized_attention
        for module in [each for name, each in list(sys.modules.items()) if name.startswith("comfy.ldm")]:
            for name in ("optimized_attention", "optimized_attention_masked"):
                if vars(module).get(name) is usual:
                    patch.setattr(module, name, host.attention_pytorch)
        yield


@pytest.mark.usefixtures("pytorch")
@pytest.mark.parametrize("name", diffusion.FAMILIES)
def test_it_reaches_every_family_and_leaves_the_input_model_alone(name, kernels, monkeypatch):
    (ours,), family = kernels(Kernel("exact")), diffusion.FAMILIES[name]
    family.narrow(monkeypatch)
    stock = stock_model(family)
    expected = diffusion.sample(stock, family)
    assert error(diffusion.sample(fused(stock), family), expected) < 1e-5
    count = len(ours.places)
    assert count >= 2 and count == sum(op["calls"] for op in ops("attention")) and "attention" in notes("fused")
    assert torch.equal(diffusion.sample(stock, family), expected) and len(ours.places) == count


def test_where_nothing_beats_the_host_its_own_call_runs_as_it_was_made():
    stock = stock_model(WAN)
    assert torch.equal(sample(fused(stock)), sample(stock))
    assert {op["chosen"] for op in ops("attention")} == {"torch"}
    assert host.optimized_attention.__name__ in ops("attention")[0]["key"]


@pytest.mark.parametrize("options", [{"attention": False}, {"backend": "torch"}])
def test_switching_it_off_undoes_an_earlier_node(options, kernels):
    (ours,), stock = kernels(Kernel("exact")), stock_model(WAN)
    assert torch.equal(sample(fused(fused(stock), **options)), sample(stock)) and not ours.places
    sample(fused(fused(stock)))
    assert len(ours.places) == 2 * 3 * 2


def with_override(model, override):
    model = model.clone()
    model.model_options["transformer_options"][OVERRIDE] = override
    return model


def guiding(function, q, k, v, *args, **kwargs):
    """Like NAG, it calls the host's function twice."""
    return 2 * function(q, k, v, *args, **kwargs) - function(q, k, v.flip(2), *args, **kwargs)


def sparse(function, q, k, v, *args, **kwargs):
    """It takes some calls for itself, and hands on the others."""
    return v * 1 if q.shape == v.shape else function(q, k, v, *args, **kwargs)


@pytest.mark.parametrize("override, each_step", [(guiding, 12), (sparse, 3)])
@pytest.mark.parametrize("ours_first", [True, False])
def test_another_override_keeps_its_effect_in_either_order_and_hands_calls_to_sear(
    override, each_step, ours_first, kernels
):
    (ours,), stock = kernels(Kernel("exact")), stock_model(WAN)
    expected = sample(with_override(stock, override))
    both = with_override(fused(stock), override) if ours_first else fused(with_override(stock, override))
    assert error(sample(both), expected) < 1e-5 < 1e-3 < error(sample(stock), expected)
    assert len(ours.places) == 2 * each_step and both.model_options["transformer_options"][OVERRIDE] is override


def test_an_override_that_takes_over_its_inputs_still_does():
    def theirs(*args, **kwargs):
        raise AssertionError

    theirs.container_function = object()
    assert attention._Override(dit.Settings()).beneath(theirs).container_function is theirs.container_function


def test_a_checkpoints_own_choice_is_not_outranked(kernels):
    (ours,), stock = kernels(Kernel("exact")), stock_model(WAN)
    choice = stock.model.diffusion_model.blocks[1].self_attn.comfy_attention = torch.nn.Module()
    choice.function = None
    model, seen = fused(stock), []
    stock.model.diffusion_model.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append(OVERRIDE in kwargs["transformer_options"]), with_kwargs=True
    )
    sample(model, 1)
    choice.function = host.attention_basic
    sample(model, 1)
    assert seen == [True, False] and len(ours.places) == 6 and "model's file" in notes("native")["attention"]


@pytest.mark.parametrize("where", ["the function", "torch beneath it", "a new keyword", "no options"])
def test_what_sear_does_not_know_runs_as_it_is(where, kernels, monkeypatch):
    (ours,), stock, attend = kernels(Kernel("exact")), stock_model(WAN), F.scaled_dot_product_attention
    original = host.attention_pytorch.__wrapped__
    if where == "the function":
        theirs = functools.wraps(original)(lambda *args, **kwargs: original(*args, **kwargs).flip(1))
        function = host.wrap_attn(theirs)
        monkeypatch.setattr(host, "attention_pytorch", function)
    elif where == "torch beneath it":
        function = host.attention_pytorch
        monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *args, **kw: attend(*args, **kw).flip(2))
    elif where == "a new keyword":
        function = functools.partial(host.attention_pytorch, window=3)
    else:
        function = original
    monkeypatch.setattr(wan, "optimized_attention", function)
    assert torch.equal(sample(fused(stock)), sample(stock)) and not ours.places
    assert "attention" in notes("passed through")


@pytest.mark.parametrize("mask", [None, (9, 11), (2, 9, 11), (2, 1, 1, 11), (2, 4, 9, 11)])
@pytest.mark.parametrize(
    "split, split_out, k_heads, scale", [(False, False, 4, None), (True, True, 2, 0.3), (False, True, 1, 0.1)]
)
def test_each_form_of_call_means_the_same_to_the_op_as_to_the_host(mask, split, split_out, k_heads, scale):
    q, k, v = (noise(2, tokens, n, 8, seed=i) for i, (tokens, n) in enumerate([(9, 4), (11, k_heads), (11, k_heads)]))
    args = (*(x.transpose(1, 2) if split else x.flatten(2) for x in (q, k, v)), 4, mask and noise(*mask))
    options = {"skip_reshape": split, "skip_output_reshape": split_out, "enable_gqa": k_heads < 4}
    options |= {"scale": scale} if scale else {}
    given, expected = calls.named(args, options), host.attention_pytorch(*args, **options)
    calls.known_functions()
    for kernel in (libraries.by_torch, OP.baseline.kernel):
        assert error(calls.from_op(kernel(calls.to_op(calls.EXACT, given)), given), expected) < 1e-6


def off_by(factor, where):
    return lambda out, place: out * factor if where(*place) else out


def test_a_run_that_is_cancelled_before_its_first_attention_says_nothing_against_it():
    model = fused(stock_model(WAN))
    model.get_model_object("diffusion_model.patch_embedding").register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        sample(model)
    assert "attention" in notes("fused") and not notes("passed through")


def test_under_strict_no_lossy_kernel_runs(kernels):
    lossy, _ = kernels(Kernel("lossy", BOUND), Kernel("exact"))
    sample(fused(stock_model(WAN)))
    assert not lossy.places and "precision fast" in verdicts(ops("attention")[0])["lossy"]["reason"]


@pytest.mark.parametrize("factor", [1.04, torch.nan])
def test_a_layer_that_misses_takes_the_next_kernel_or_runs_exactly_and_no_miss_reaches_the_result(factor, kernels):
    coarse, fine, exact = kernels(
        Kernel("coarse", BOUND, off_by(factor, lambda step, block, keys: block < 2 and keys == 12)),
        Kernel("fine", BOUND, off_by(factor, lambda step, block, keys: block == 0)),
        Kernel("exact"),
    )
    stock = stock_model(WAN)
    model = fused(stock, precision="fast")
    assert error(sample(model, 3), sample(stock, 3)) < 1e-5
    assert exact.places == [(step, 0, 12) for step in range(3)]
    assert fine.places == [(0, 0, 12), (0, 1, 12), (1, 1, 12), (2, 1, 12)]
    assert [place for place in coarse.places if place[0] == 1] == [(1, 0, 5), (1, 1, 5), (1, 2, 12), (1, 2, 5)]
    assert notes("fused")["attention"] == "runs in 8 bits in 5 of 6 large layers"
    assert attention.share_in_8_bits(model) == pytest.approx(5 / 6)


def test_one_bad_token_is_a_miss(kernels):
    def spoil(out, place):
        out[:, 3] *= 1.07
        return out

    kernels(Kernel("lossy", BOUND, spoil))
    model = fused(stock_model(WAN), precision="fast")
    sample(model)
    assert attention.share_in_8_bits(model) == 0


@pytest.mark.parametrize("steps, found_at", [(4, 2), (24, 10)])
def test_a_layer_that_goes_wrong_later_is_found_and_the_next_run_starts_afresh(steps, found_at, kernels):
    (lossy,) = kernels(Kernel("lossy", BOUND, off_by(1.1, lambda step, block, keys: step >= found_at and block == 1)))
    model = fused(stock_model(WAN), precision="fast")
    first, places = sample(model, steps), list(lossy.places)
    assert max(step for step, block, _ in places if block == 1) == found_at
    assert torch.equal(sample(model, steps), first) and lossy.places == places * 2


def test_a_kernel_that_raises_in_the_run_is_left_out_and_said_so(kernels, caplog):
    def spoil(out, place):
        raise RuntimeError("no compiler")

    each_layer._warn_once.cache_clear()
    kernels(Kernel("lossy", BOUND, spoil))
    stock = stock_model(WAN)
    assert torch.equal(sample(fused(stock, precision="fast")), sample(stock))
    assert caplog.text.count("lossy failed and is left out: RuntimeError: no compiler") == 1


def test_a_model_that_asks_for_full_precision_gets_it(kernels, monkeypatch):
    lossy, exact = kernels(Kernel("lossy", BOUND), Kernel("exact"))
    careful = functools.partial(host.optimized_attention, low_precision_attention=False)
    monkeypatch.setattr(wan, "optimized_attention", careful)
    sample(fused(stock_model(WAN), precision="fast"))
    assert not lossy.places and len(exact.places) == 12


def test_the_users_own_sage_attention_is_the_baseline_and_under_fast_is_checked_too(monkeypatch):
    def sageattn(q, k, v, tensor_layout, **options):
        q, k, v = (x if tensor_layout == "HND" else x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(q, k, v) * (1.05 if k.shape[2] == 12 else 1)
        return out if tensor_layout == "HND" else out.transpose(1, 2)

    stock = stock_model(WAN)
    expected = sample(stock)
    offer(monkeypatch)
    monkeypatch.setattr(host, "sageattn", sageattn, raising=False)
    monkeypatch.setattr(wan, "optimized_attention", host.attention_sage)
    spoiled = sample(stock)
    assert torch.equal(sample(fused(stock)), spoiled) and "against attention_sage" in ops("attention")[0]["key"]
    assert error(sample(fused(stock, precision="fast")), expected) < 1e-5 < 1e-4 < error(spoiled, expected)


@pytest.mark.usefixtures("pytorch")
@pytest.mark.parametrize("precision", ["strict", slow("fast")])
def test_under_torch_compile_it_is_exact_and_breaks_no_graph(precision, kernels):
    lossy, _ = kernels(Kernel("lossy", BOUND), Kernel("exact"))
    stock = stock_model(WAN)
    expected, model = sample(stock), fused(stock, precision=precision)
    attend = torch.compile(stock.model.diffusion_model.blocks[0].cross_attn.forward, backend="eager", fullgraph=True)
    model.add_object_patch("diffusion_model.blocks.0.cross_attn.forward", attend)
    torch.compiler.reset()
    assert error(sample(model), expected) < 1e-5
    assert (0, 0, 5) not in lossy.places and sum(op["calls"] for op in ops("attention")) == 12


@pytest.mark.usefixtures("pytorch")
def test_our_own_kernels_serve_a_sampling_run(monkeypatch):
    monkeypatch.setattr(comfy.model_management.args, "fp32_unet", False)
    monkeypatch.setattr(comfy.model_management.args, "fp16_unet", True)
    monkeypatch.setattr(comfy.model_management, "should_use_fp16", lambda *args, **kwargs: True)
    latent = (1, 16, 3, 96, 96) if GPU else WAN.latents[0]
    if not GPU:
        monkeypatch.setenv("SEAR_TUNE", "off")
        offer(monkeypatch, "triton.fp8")
    stock = stock_model(WAN)
    model, expected = fused(stock, precision="fast", backend="triton"), sample(stock, latent=latent)
    result = sample(model, latent=latent)
    assert 0 < error(result, expected) < 1e-2 and torch.equal(result, sample(model, latent=latent))
    kept = model.get_attachment(attention.KEY).layers
    assert sum(count for name, count in kept.items() if name.startswith("triton")) >= 3, kept
