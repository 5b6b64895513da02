"""Every VAE adapter gives ComfyUI's own result after an edit to ComfyUI, or a patch from another pack."""

import functools
import itertools
import json
import pkgutil
import re
import time

import comfy.ldm.minimax.vae as h3
import comfy.ldm.modules.diffusionmodules.model as ldm
import comfy.sd
import comfyui_version
import pytest
import torch

from comfy_sear.bench import vaes
from comfy_sear.dispatch import DISPATCHER
from comfy_sear.host.fusion import adapters, refusals
from comfy_sear.host.fusion.vae import families, race, transfer
from comfy_sear.ops import conv3d
from support import DEVICE, error, ops, slow
from support.drift import as_if_restarted, mirrored, nudges, prefixed, replaced, replacements, rewrite
from support.vaes import calls, decoded, fused, miniature, notes, photograph

pytestmark = pytest.mark.usefixtures("exact_float32")
FAMILIES = [name for name in vaes.FAMILIES if name != "flux2"]  # which is SD's network
every_family = pytest.mark.parametrize("case", FAMILIES, indirect=True)


class Case:
    def __init__(self, family, dtype=torch.float32):
        self.stock = miniature(family, dtype)
        self.pixels = photograph(*{"sd": (1, 32, 32), "ltx": (9, 64, 64)}.get(family, (5, 32, 32)))
        self.latent = self.stock.encode(self.pixels)
        self.before = self.results(self.stock)
        self.parts = replacements(fused(self.stock).patcher)

    def results(self, vae):
        results = vae.encode(self.pixels), decoded(vae, self.latent)
        as_if_restarted(vae.patcher)
        return results

    def change(self, tolerance=1e-4):
        """How far the host's results have moved. Sear's must have followed."""
        expected = self.results(self.stock)
        assert max(map(error, self.results(fused(self.stock, "torch")), expected)) <= tolerance
        return max(map(error, expected, self.before))

    def functions(self):
        return list(dict.fromkeys(function for part in self.parts for function in mirrored(*part)))


@pytest.fixture
def case(request):
    return Case(request.param)


def test_every_adapter_imports_and_has_a_miniature_whose_code_is_known():
    known, faults = adapters.load(families)
    assert not faults and len(known) >= len(list(pkgutil.iter_modules(families.__path__)))
    models = [miniature(family) for family in FAMILIES]
    assert all(any(adapter.family(vae.first_stage_model) for vae in models) for adapter in known)
    surveys = [refusals.survey(*part) for vae in models for part in replacements(fused(vae).patcher)]
    assert all(survey.mirrored.known for survey in surveys) or comfyui_version.__version__ not in ("0.30.0", "0.33.0")


@every_family
@pytest.mark.parametrize("which", ["last", pytest.param("all", marks=[pytest.mark.slow, pytest.mark.cpu])])
def test_a_statement_of_any_function_that_is_mirrored_may_change(case, which):
    caught = 0
    for function in case.functions():
        for edit in nudges(function, last=which == "last"):
            with pytest.MonkeyPatch.context() as monkeypatch:
                rewrite(monkeypatch, function, edit)
                caught += case.change() > 1e-4 and bool(notes("passed through"))
    assert caught >= 4


@every_family
def test_an_unused_new_parameter_on_every_function_unfuses_nothing(case, monkeypatch):
    for function in case.functions():
        rewrite(monkeypatch, function, prefixed(parameter="unused"))
    assert case.change() == 0 and ops() and not notes("passed through")


@every_family
def test_a_block_that_a_pack_has_wrapped_runs_as_it_is_with_no_trial(case):
    forwards = [function for function in case.functions() if re.search(r"Block\w*\.forward$", function.__qualname__)]
    for forward in forwards:
        seen = []

        @functools.wraps(forward)
        def wrapper(*args, _forward=forward, _seen=seen, **kwargs):
            result = _seen.append(None) or _forward(*args, **kwargs)
            return result * 1.03 if isinstance(result, torch.Tensor) else result

        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setattr(forward.__globals__[forward.__qualname__.partition(".")[0]], "forward", wrapper)
            case.results(case.stock)
            count = len(seen)
            case.change()
        assert len(seen) == 3 * count
        assert f"another pack has replaced {forward.__qualname__}" in notes("passed through").values()
    assert forwards


@every_family
def test_a_layer_may_be_renamed(case, monkeypatch):
    old = "residual" if "wan" in type(case.stock.first_stage_model).__module__ else "conv2"
    for function in case.functions():
        rewrite(monkeypatch, function, lambda text: re.sub(rf"self\.{old}\b", "self.renamed", text))
    for module in list(case.stock.first_stage_model.modules()):
        if old in module._modules:
            module._modules["renamed"] = module._modules.pop(old)
    assert case.change() == 0 and any("built differently" in reason for reason in notes("passed through").values())


def test_a_change_that_only_a_short_clip_reaches_is_noticed_after_a_long_one(monkeypatch):
    case = Case("hunyuan1.5")
    rewrite(monkeypatch, ldm.torch_cat_if_needed, replaced("return xl[0]", "return xl[0] * 1.03"))
    ours, expected = fused(case.stock, "torch"), case.stock.decode(case.latent)
    ours.decode(case.latent.repeat(1, 1, 3, 1, 1))
    assert not notes("passed through")
    assert torch.equal(ours.decode(case.latent), expected) and error(expected, case.before[1]) > 1e-3


def test_what_an_adapter_reads_to_choose_may_be_renamed(monkeypatch):
    case = Case("sd")
    rewrite(monkeypatch, ldm.Encoder.forward, replaced("self.carried", "self.renamed"))
    encoder = case.stock.first_stage_model.encoder
    encoder.renamed = vars(encoder).pop("carried")
    assert case.change() == 0 and "no attribute 'carried'" in notes("passed through")[""]


@pytest.mark.parametrize("process", ["x * 2 - x.mean()", "x.flip(-2)", "x[..., ::2, :]"])
def test_pixels_that_the_host_must_prepare_as_a_whole_are_not_cut_up(process, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE", 1000)
    case = Case("sd")
    case.stock.process_input = eval(compile(f"lambda x: {process}", comfy.sd.__file__, "eval"))
    assert error(fused(case.stock).encode(case.pixels), case.stock.encode(case.pixels)) < 1e-4 and ops()


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.gpu), slow(torch.bfloat16)]
)
def test_another_activation_in_h3s_decoder_is_noticed_in_any_dtype(dtype, monkeypatch):
    case = Case("h3", dtype)
    rewrite(monkeypatch, h3.FeedForward.forward, replaced("F.silu", "F.gelu"))
    ours = decoded(fused(case.stock, "torch"), case.latent)
    assert torch.equal(ours, decoded(case.stock, case.latent)) and error(ours, case.before[1]) > 0.005
    assert list(notes("passed through")) == ["decoder"]


def test_a_change_that_is_smaller_than_the_rounding_of_bfloat16_is_noticed(monkeypatch):
    case = Case("sd", torch.bfloat16)
    rewrite(monkeypatch, ldm.ResnetBlock.forward, replaced("return x + h", "return x + h * 1.004"))
    assert case.change(tolerance=0) < 0.02 and len(notes("passed through")) == 2


# A CPU without bfloat16 instructions takes minutes over the larger ones.
@pytest.mark.parametrize("family", [slow(name, when=name in ("h3", "hunyuan", "ltx")) for name in FAMILIES])
def test_rounding_alone_unfuses_nothing_in_code_that_is_new_to_sear(family, monkeypatch):
    case = Case(family, torch.bfloat16)
    for block, replacement in case.parts:
        rewrite(monkeypatch, getattr(type(block), replacement.method), prefixed())
    layers = [module for module in case.stock.first_stage_model.modules() if hasattr(module, "comfy_cast_weights")]
    flags = [layer.comfy_cast_weights for layer in layers]
    assert case.change(tolerance=0.03) == 0 and not notes("passed through")
    assert flags == [layer.comfy_cast_weights for layer in layers]


def test_a_trial_in_float32_that_does_not_fit_is_left_out(monkeypatch):
    case = Case("sd", torch.bfloat16)
    exhausted = "if z.dtype == torch.float32: raise torch.OutOfMemoryError"
    rewrite(monkeypatch, ldm.Decoder.forward, prefixed(exhausted))
    assert case.change(tolerance=0.03) == 0 and not notes("passed through")


class TestAHostThatMayBeFaster:
    @pytest.fixture
    def case(self, monkeypatch):
        monkeypatch.setattr(race, "DEVICES", (DEVICE.type,))
        return Case("sd")

    @staticmethod
    def slow_down(monkeypatch, loser):
        pause = "__import__('time').sleep(0.3)" if loser == "ComfyUI" else "pass"
        rewrite(monkeypatch, ldm.Decoder.forward, prefixed(pause))
        if loser == "Sear":
            run = conv3d.run
            monkeypatch.setattr(conv3d, "run", lambda *args: time.sleep(0.005) or run(*args))

    @pytest.mark.parametrize("loser, status", [("ComfyUI", "fused"), ("Sear", "native")])
    def test_the_two_are_timed_once_and_the_faster_runs(self, case, loser, status, monkeypatch, tmp_path):
        self.slow_down(monkeypatch, loser)
        ours = fused(case.stock)
        assert error(ours.decode(case.latent), case.before[1]) < 1e-4 and "decoder" in notes(status)
        (saved,) = (json.loads(path.read_bytes()) for path in tmp_path.glob("choices/*/vae-*.json"))
        assert max(saved["candidates"], key=lambda each: each["us"])["name"] == loser

        monkeypatch.setattr(race, "_decided", {})  # as after a restart
        monkeypatch.setattr(race, "_verdicts", None)
        count = calls()
        fused(case.stock).decode(case.latent)
        assert (calls() > count) == (status == "fused") and "decoder" in notes(status)
        assert "vae" in {entry["op"] for entry in DISPATCHER.saved(DEVICE)["saved"]}

    @pytest.mark.parametrize("share, winner", [(1.2, "ComfyUI"), (0.95, "ComfyUI"), (0.9, "Sear")])
    def test_a_busy_spell_of_the_cpu_does_not_decide_for_a_small_input(self, share, winner, monkeypatch):
        times = {"host": itertools.chain([2.0] * 5, itertools.repeat(1.0)), "ours": itertools.repeat(share)}
        monkeypatch.setattr(race, "_microseconds", lambda method, *_: next(times[method]))
        assert race.winner(race._verdicts("host", "ours", None, DEVICE, small=True)) == winner

    def test_known_code_and_a_back_end_that_the_user_chose_are_not_timed(self, case, monkeypatch):
        monkeypatch.setattr(race, "_verdicts", None)
        if refusals.survey(*case.parts[1]).mirrored.known:
            case.results(fused(case.stock))
        self.slow_down(monkeypatch, "Sear")
        fused(case.stock, "torch").decode(case.latent)
        assert not notes("native") and not notes("passed through")

    def test_known_code_is_timed_on_a_small_input_and_runs_only_there(self, case, monkeypatch):
        monkeypatch.setattr(race, "SMALL_PIXELS", case.before[1][..., 0].numel())
        run, ours = conv3d.run, fused(case.stock)
        monkeypatch.setattr(conv3d, "run", lambda *args: time.sleep(0.005) or run(*args))
        assert torch.equal(ours.decode(case.latent), case.before[1]) and "decoder" in notes("native")
        if refusals.survey(*case.parts[1]).mirrored.known:
            ours.decode(torch.cat([case.latent] * 2, 3))
            assert "decoder" in notes("fused")
        monkeypatch.setattr(refusals, "survey", None)  # which would take a tenth of the host's time
        assert torch.equal(ours.decode(case.latent), case.before[1]) and "decoder" in notes("native")

    def test_it_runs_where_sear_needs_more_memory_than_it_has_reserved(self, case, monkeypatch, caplog):
        def exhausted(*args):
            raise torch.OutOfMemoryError

        rewrite(monkeypatch, ldm.Decoder.forward, prefixed())
        monkeypatch.setattr(conv3d, "run", exhausted)
        for backend in ("torch", "auto"):
            assert torch.equal(fused(case.stock, backend).decode(case.latent), case.before[1])
            assert "memory" in notes("passed through")["decoder"] and "tiled" not in caplog.text
