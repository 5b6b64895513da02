"""Every diffusion adapter gives ComfyUI's own result after an edit to ComfyUI, or a patch from another pack."""

import functools
import inspect
import logging
import re
from pathlib import Path

import comfy.ldm.flux.layers as flux
import comfy.ldm.wan.model as wan
import comfy.model_management
import comfy.ops
import comfyui_version
import pytest
import torch

from comfy_sear.bench.miniatures import MODELS
from comfy_sear.dispatch import DISPATCHER
from comfy_sear.host.fusion import adapters, dit, refusals
from comfy_sear.host.fusion.dit import families, trial
from support import DEVICE, error, ops
from support.blocks import build, step
from support.drift import NUDGE, mirrored, nudges, prefixed, replaced, replacements, rewrite
from support.vaes import notes

pytestmark = pytest.mark.usefixtures("exact_float32")
ADAPTERS = adapters.load(families)[0]


def cases(chosen):
    names = [f"{adapter.block.__module__.split('.')[2]}.{adapter.block.__name__}" for adapter in chosen]
    return pytest.mark.parametrize("case", chosen, ids=names, indirect=True)


every_adapter = cases(ADAPTERS)
# The host gives the others none.
with_options = cases([each for each in ADAPTERS if "transformer_options" in inspect.signature(each.forward).parameters])


@functools.cache
def classes_in(name):
    return set(map(type, build(name).model.modules()))


class Case:
    """The first miniature that holds an adapter's block."""

    def __init__(self, adapter, dtype=torch.float32):
        self.adapter, self.cls = adapter, adapter.block
        self.name = next(name for name in MODELS if self.cls in classes_in(name))
        self.stock = build(self.name, dtype)
        self.ours = dit.fuse(self.stock, backend="torch")
        self.blocks = {path: m for path, m in self.stock.model.named_modules() if type(m) is self.cls}
        self.before = step(self.stock, self.name)

    def change(self, **call):
        """How far the host's result has moved. Sear's must have followed."""
        expected = step(self.stock, self.name, **call)
        result = step(self.ours, self.name, **call)
        assert error(result, expected) < 1e-5
        return error(expected, self.before)

    def reasons(self):
        return {reason for path, reason in notes("passed through").items() if path in self.blocks}


@pytest.fixture
def case(request):
    return Case(request.param)


def case_of(cls, dtype=torch.float32):
    return Case(next(adapter for adapter in ADAPTERS if adapter.block is cls), dtype)


@every_adapter
def test_any_one_statement_of_the_hosts_maths_may_change(case):
    block, replacement = next(pair for pair in replacements(case.ours) if type(pair[0]) is case.cls)
    caught = 0
    for function in mirrored(block, replacement):
        for edit in nudges(function):
            with pytest.MonkeyPatch.context() as monkeypatch:
                rewrite(monkeypatch, function, edit)
                caught += case.change() > 1e-4 and bool(case.reasons())
    assert caught >= (1 if case.cls.__name__ == "GEGLU" else 4)  # which has one statement that gives a tensor
    assert case.change() == 0 and not notes("passed through")


def test_the_gate_of_flux_may_change_under_the_same_signature(monkeypatch, caplog):
    case = case_of(flux.SingleStreamBlock)
    rewrite(monkeypatch, case.cls.forward, replaced("mod.gate", "mod.gate.tanh() * 2"))
    for _ in range(2):
        assert case.change() > 0.01 and case.reasons() == {"computes something else in this ComfyUI than Sear knows"}
    (record,) = [record for record in caplog.records if record.name == "sear"]
    assert record.levelno == logging.WARNING and "single_blocks.0 of Flux: computes something else" in record.message
    assert "diffusion_model.double_blocks.0" in notes("fused")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_change_that_only_one_dtype_sees_counts_for_that_one(dtype, monkeypatch):
    half, full = case_of(flux.SingleStreamBlock, dtype), case_of(flux.SingleStreamBlock)
    only = f"mod.gate * (1.03 if x.dtype == {dtype} else 1)"
    rewrite(monkeypatch, full.cls.forward, replaced("mod.gate", only))
    assert full.change() == 0 and not notes("passed through")
    step(half.ours, half.name)
    assert len(half.reasons()) == 1


@with_options
@pytest.mark.parametrize("key", ["'late_patch'", "'_'.join(['late', 'patch'])"])
def test_a_new_patch_point_is_honoured_and_its_patch_is_called_once(case, key, monkeypatch):
    code = f"for patch in transformer_options.get('patches', dict()).get({key}, ()): {{x}} = patch({{x}})"
    rewrite(monkeypatch, case.cls.forward, prefixed(code))
    assert case.change() == 0 and not notes("passed through")
    seen = []
    assert case.change(patches={"late_patch": [lambda x: seen.append(None) or x.flip(1)]}) > 0.01
    assert len(seen) == 2 * len(case.blocks) and "a patch at late_patch" in case.reasons().pop()


@with_options
def test_a_new_option_is_honoured(case, monkeypatch):
    rewrite(monkeypatch, case.cls.forward, prefixed("if transformer_options.get('mirror'): {x} = {x}.flip(1)"))
    assert case.change(options={"mirror": True}) > 0.01 and "the option mirror" in case.reasons().pop()
    assert case.change(options={"another_packs": True}) == 0 and not notes("passed through")


@every_adapter
def test_a_patch_point_that_known_code_never_reads_unfuses_nothing(case):
    if comfyui_version.__version__ not in ("0.30.0", "0.33.0"):
        pytest.skip("needs a ComfyUI whose digests are recorded")
    assert all(refusals.survey(*pair).mirrored.known for pair in replacements(case.ours))
    assert case.change(patches={"another_packs": [None]}) == 0 and not notes("passed through")


def _counting(function, seen):
    @functools.wraps(function)
    def wrapper(self, *args, **kwargs):
        seen.append(None)
        result = function(self, *args, **kwargs)
        return tuple(part.flip(1) for part in result) if isinstance(result, tuple) else result.flip(1)

    return wrapper


@every_adapter
def test_a_method_that_a_pack_has_wrapped_runs_as_it_is_with_no_trial(case, monkeypatch):
    seen = []
    monkeypatch.setattr(case.cls, "forward", _counting(case.cls.forward, seen))
    assert case.change() > 0.01 and case.reasons() == {"another pack has patched it"}
    assert len(seen) == 2 * len(case.blocks)


def test_a_wrapper_that_a_pack_adds_during_a_run_or_takes_from_torch_runs_too(monkeypatch):
    case, seen = case_of(flux.SingleStreamBlock), []
    forward = case.cls.forward
    with monkeypatch.context() as during:
        hook = case.stock.model.diffusion_model.register_forward_pre_hook(
            lambda *_: during.setattr(case.cls, "forward", _counting(forward, seen))
        )
        step(case.ours, case.name)
        hook.remove()
    assert len(seen) == len(case.blocks)
    monkeypatch.setattr(case.cls, "forward", torch.no_grad()(forward))
    assert case.change() == 0 and case.reasons() == {"another pack has patched it"}


@every_adapter
def test_each_helper_may_be_wrapped_by_a_pack(case):
    block, replacement = next(pair for pair in replacements(case.ours) if type(pair[0]) is case.cls)
    helpers = [each for each in refusals.survey(block, replacement).mirrored.bindings if isinstance(each[0], dict)]
    for namespace, name, helper in helpers:
        seen = []
        with pytest.MonkeyPatch.context() as monkeypatch:
            wrapper = lambda *args, _run=helper, _seen=seen, **kwargs: _seen.append(None) or _run(*args, **kwargs)  # noqa: E731
            monkeypatch.setitem(namespace, name, functools.wraps(helper)(wrapper))
            step(case.stock, case.name)
            count = len(seen)
            step(case.ours, case.name)
        assert len(seen) == 2 * count and f"{namespace['__name__']}.{name}" in case.reasons().pop()
    assert helpers or case.cls.__module__.endswith(("qwen_image.model", "krea2.model", "modules.attention"))


@every_adapter
def test_hooks_on_what_sear_only_calls_are_not_run_by_the_trial(case, monkeypatch):
    monkeypatch.setattr(trial, "_outcomes", {})
    seen = []
    for layer in case.stock.model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda *_: seen.append(None))
    step(case.stock, case.name)
    count, state = len(seen), torch.get_rng_state()
    step(case.ours, case.name)
    assert len(seen) == 2 * count and not notes("passed through") and torch.equal(torch.get_rng_state(), state)


@every_adapter
def test_any_child_may_be_renamed(case):
    names = {name for name, _ in next(iter(case.blocks.values())).named_children()}
    classes = [cls for cls in case.cls.__mro__ if cls.__module__.startswith("comfy.ldm") and "forward" in vars(cls)]
    for name in names:
        with pytest.MonkeyPatch.context() as monkeypatch:
            for method in (vars(cls)[key] for cls in classes for key in ("forward", "_forward") if key in vars(cls)):
                rewrite(monkeypatch, method, lambda text: re.sub(rf"self\.{name}\b", "self.renamed", text))  # noqa: B023
            for block in [m for m in case.stock.model.modules() if type(m) in classes and name in m._modules]:
                monkeypatch.setitem(block._modules, "renamed", block._modules[name])
                monkeypatch.delitem(block._modules, name)
            case.ours = dit.fuse(case.stock, backend="torch")
            assert case.change() == 0 and case.reasons(), name
    assert names


def test_a_setting_may_be_renamed(monkeypatch):
    case = case_of(flux.SingleStreamBlock)
    rewrite(monkeypatch, case.cls.forward, replaced("self.num_heads", "self.heads"))
    for block in case.blocks.values():
        block.heads = vars(block).pop("num_heads")
    assert case.change() == 0 and "no attribute 'num_heads'" in case.reasons().pop()


@every_adapter
def test_a_new_child_is_honoured_though_the_trial_does_not_reach_it(case, monkeypatch):
    rewrite(monkeypatch, case.cls.forward, prefixed("if {x}.shape[1] > 1000: {x} = self.extra({x})"))
    for block in case.blocks.values():
        block.extra = torch.nn.Tanh()
    assert case.change() == 0 and case.reasons() == {"has a extra in this ComfyUI, which Sear does not know"}


@every_adapter
def test_a_new_setting_is_tried_for_each_of_its_values(case, monkeypatch):
    rewrite(monkeypatch, case.cls.forward, prefixed(f"if self.nudged: {{x}} = {NUDGE.format(0.2)}({{x}})"))
    for block in case.blocks.values():
        block.nudged = False
    assert case.change() == 0 and not notes("passed through")
    block.nudged = True
    assert case.change() > 1e-4 and (
        case.name == "LTX 2, with sound" or list(notes("passed through")) == [list(case.blocks)[-1]]
    )


@every_adapter
@pytest.mark.parametrize("code", ["pass", "if boost: {x} = {x}.flip(1)"], ids=["unused", "used"])
def test_a_new_parameter_unfuses_only_the_calls_that_it_could_change(case, code, monkeypatch):
    rewrite(monkeypatch, case.cls.forward, prefixed(code, "boost"))
    assert case.change() == 0 and not notes("passed through") and ops()
    for block in case.blocks.values():
        block.register_forward_pre_hook(lambda _, args, kwargs: (args, {**kwargs, "boost": 2}), with_kwargs=True)
    if code == "pass":
        assert case.change() == 0 and not notes("passed through")
    else:
        assert case.change() > 0.01 and case.reasons() == {"is called with boost, which Sear does not know"}


def test_what_the_host_asks_of_the_attention_is_asked_of_it(monkeypatch):
    case = case_of(wan.WanSelfAttention)
    rewrite(
        monkeypatch,
        case.cls.forward,
        replaced("heads=self.num_heads", "heads=self.num_heads, low_precision_attention=False"),
    )
    assert case.change() == 0 and case.reasons()


@pytest.mark.parametrize("cls, name", [(wan.WanAttentionBlock, "norm1"), (flux.SingleStreamBlock, "pre_norm")])
@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_a_modulated_norm_may_have_weights(cls, name, kind):
    case = case_of(cls)
    for block in case.blocks.values():
        norm = getattr(comfy.ops.disable_weight_init, kind)(getattr(block, name).normalized_shape[0], device=DEVICE)
        for weight in norm.parameters():
            weight.data.copy_(torch.linspace(0.5, 1.5, len(weight)))
        setattr(block, name, norm)
    assert case.change() > 0.01 and not notes("passed through")


def test_the_hosts_code_is_its_own_under_another_spelling_of_its_folder(monkeypatch):
    case = case_of(flux.SingleStreamBlock)
    forward = rewrite(monkeypatch, case.cls.forward, prefixed())
    root = Path(comfy.ops.__file__).parent.parent
    detour = root / "custom_nodes" / ".." / Path(forward.__code__.co_filename).relative_to(root)
    forward.__code__ = forward.__code__.replace(co_filename=str(detour))
    assert case.change() == 0 and not notes("passed through")


def test_a_cancel_during_the_trial_is_no_verdict(monkeypatch):
    monkeypatch.setattr(trial, "_outcomes", {})
    case = case_of(flux.SingleStreamBlock)
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        case.ours.pre_run()
    assert case.change() == 0 and not notes("passed through")


def test_one_models_notes_do_not_hide_anothers():
    first, second = case_of(wan.WanAttentionBlock), case_of(wan.WanAttentionBlock)
    first.blocks["diffusion_model.blocks.0"].norm1.register_forward_hook(lambda *_: None)
    assert first.change() == second.change() == 0
    rows = [note for note in DISPATCHER.report(DEVICE)["blocks"] if note["block"] == "diffusion_model.blocks.0"]
    assert [row["status"] for row in rows] == ["passed through", "fused"] and rows[0]["instance"] != rows[1]["instance"]


@every_adapter
def test_rounding_alone_stays_well_within_the_trials_limits(case, monkeypatch):
    """Or another CPU's rounding could unfuse it."""
    monkeypatch.setattr(trial, "_outcomes", {})
    monkeypatch.setattr(trial, "TOLERANCES", {dtype: 0.75 * limit for dtype, limit in trial.TOLERANCES.items()})
    for dtype in (torch.float16, torch.bfloat16):
        step(dit.fuse(build(case.name, dtype), backend="torch"), case.name)
    assert notes("fused") and not notes("passed through")
