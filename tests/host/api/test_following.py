"""What follows a prompt, in this process: its meters, its bounds, and its words for machines other than this one."""

import collections
import gc
import time
import weakref

import comfy.model_management
import pytest
import torch
from comfy_execution import progress
from comfy_execution.graph import DynamicPrompt
from comfy_execution.utils import CurrentNodeContext

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.dispatch.records import BlockNote, Choice, Verdict
from comfy_sear.host.api import lines, meters, origins, prompts, summary, verdict
from comfy_sear.host.api.records import Origin, Record, Use
from comfy_sear.host.fusion import dit
from comfy_sear.host.load import diffusion
from support import DEVICE
from support.examples import MODULES
from support.patching import sample

CPU, GIB = torch.device("cpu"), 2**30


def test_a_step_is_timed_from_the_end_of_each_bars_first(monkeypatch):
    steps = meters.Steps(CPU)
    # Later hosts repeat a value to say that a model is loading, and all leave out updates that come too fast.
    for now, value in ((0, 0), (30, 1), (31, 1), (32, 2), (36, 4), (60, 1), (66, 4)):
        monkeypatch.setattr(meters.time, "perf_counter", lambda now=now: float(now))
        steps.reach(value, 4)
        assert value != 1 or now > 31 or steps.seconds_each() is None
    assert (steps.count(), steps.seconds_each()) == (8, 2)


@pytest.mark.gpu
def test_steps_are_timed_on_the_gpu_without_waiting_for_it_or_touching_torchs_peak():
    steps, x = meters.Steps(DEVICE), torch.randn(8192, 8192, device=DEVICE)
    x @ x, torch.empty(GIB, device=DEVICE)
    torch.cuda.synchronize()
    peak, start = torch.cuda.max_memory_allocated(), time.perf_counter()
    for step in range(1, 11):
        for _ in range(10):
            x @ x
        steps.reach(step, 10)
        used = meters.vram_in_use(DEVICE)
    queued = time.perf_counter() - start
    each = steps.seconds_each()
    whole = time.perf_counter() - start
    assert queued < whole / 2 and each == pytest.approx(whole / 10, rel=0.2)
    assert used >= torch.cuda.memory_reserved() and torch.cuda.max_memory_allocated() == peak


@pytest.fixture
def begin(monkeypatch):
    """Starts a prompt as ComfyUI's executor does."""
    monkeypatch.setattr(progress, "global_progress_registry", None)
    monkeypatch.setattr(prompts, "_earlier", collections.OrderedDict())
    monkeypatch.setattr(prompts, "latest", None)

    def start(prompt_id, **values):
        graph = {name: {"class_type": "Any", "inputs": {"value": value}} for name, value in values.items()}
        progress.reset_progress_state(prompt_id, DynamicPrompt(graph))
        with CurrentNodeContext(prompt_id, next(iter(graph))):
            prompts.follow()
        return progress.get_progress_state()

    return start


def test_records_are_bounded(begin, monkeypatch):
    monkeypatch.setattr(prompts, "KEPT_RECORDS", 10)
    for seed in range(50):
        registry = begin(str(seed), a=seed)
        registry.start_progress("a"), registry.finish_progress("a")
    assert len(prompts._earlier) == 11


def test_a_fault_in_following_does_not_reach_the_executor(begin, caplog):
    registry = begin("p", a=1)
    registry.start_progress("unknown"), registry.finish_progress("unknown")
    assert "could not follow" in caplog.text


def test_records_keep_no_model_alive(begin, tmp_path):
    class Loader:
        RETURN_TYPES, FUNCTION = ("MODEL",), "load"
        IS_CHANGED = classmethod(lambda cls: 0)

        def load(self):
            path = weights.write_gguf(tmp_path / "flux.gguf", models.flux(miniature=True), "Q8_0")
            return (dit.fuse_loaded(diffusion.load(str(path), Settings())),)

    origins.watch_node(Loader), origins.watch_node(Loader)
    registry = begin("p", loader=0, sampler=["loader", 0])
    with CurrentNodeContext("p", "loader"):
        (model,) = Loader().load()
    registry.finish_progress("loader")
    with CurrentNodeContext("p", "sampler"):
        sample(model)
    registry.finish_progress("sampler")
    assert not model.get_attachment(origins.KEY).origin.sources
    gone, model = weakref.ref(model.model), None
    comfy.model_management.unload_all_models()
    gc.collect()
    assert gone() is None and summary.of_latest()["models"][0]["line"].startswith("2 of 2 blocks fused")


def choice(op, chosen):
    return Choice(
        op, "", "strict", "auto", chosen, "timed", 1, [Verdict("torch", "passed", ""), Verdict(chosen, "chosen", "")]
    )


FUSED = [BlockNote("Flux", f"blocks.{n}", "fused", "") for n in range(57)]
ATTENTION = BlockNote("Flux", "attention", "fused", "")
IN_8_BITS = BlockNote("Flux", "attention", "fused", "runs in 8 bits in 38 of 40 large layers")
PATCHED = BlockNote("Flux", "blocks.3", "passed through", "another pack has patched it")
NATIVE = BlockNote("Flux", "attention", "native", "is chosen by the model's file")


@pytest.mark.parametrize(
    "blocks, kernels, resident, expected",
    [
        ([*FUSED, ATTENTION], ["cudnn", "torch"], 6.3, ("57 of 57 blocks fused, attention on cuDNN, 6.3 GiB", "good")),
        (
            [*FUSED, IN_8_BITS],
            ["sage", "cudnn"],
            6.3,
            (
                "57 of 57 blocks fused, attention runs in 8 bits in 38 of 40 large layers, otherwise on cuDNN, 6.3 GiB",
                "good",
            ),
        ),
        (
            [*FUSED[1:], PATCHED, ATTENTION],
            ["torch"],
            6.3,
            (
                "56 of 57 blocks fused (blocks.3: another pack has patched it), attention as in ComfyUI, 6.3 GiB",
                "warning",
            ),
        ),
        (
            [*FUSED, NATIVE],
            [],
            4,
            ("57 of 57 blocks fused, attention is chosen by the model's file, 4.0 GiB of 6.3 GiB in VRAM", "info"),
        ),
    ],
)
def test_the_line_of_a_model_on_a_gpu(blocks, kernels, resident, expected):
    origin = Origin("", "diffusion_model", "Flux", "flux.gguf", int(6.3 * GIB), [], [], "auto", ())
    ops = [choice("linear", "triton.gemv"), *(choice("attention", kernel) for kernel in kernels)]
    assert lines.of_use(origin, Use(blocks, dict(enumerate(ops)), resident=int(resident * GIB)), Record("")) == expected


@pytest.mark.parametrize("name", MODULES)
def test_a_line_names_the_library_of_any_kernel_and_not_its_id(name):
    origin = Origin("", "text_encoder", "T5", "t5.gguf", GIB, [], [], "auto", ())
    for candidate in MODULES[name].OP.candidates:
        use = Use([], {0: choice("linear", candidate.name)}, resident=GIB)
        text = lines.of_use(origin, use, Record("")).text
        assert text.startswith("Layers on ") and not text.startswith(f"Layers on {candidate.name},")


@pytest.mark.parametrize(
    "kind, capability, available, reason, state",
    [
        ("cuda", [8, 9], True, None, "on"),
        ("cuda", [7, 5], True, None, "partly"),
        ("cuda", None, True, None, "partly"),
        ("cuda", [12, 0], True, "cannot build", "partly"),
        ("cuda", [8, 6], False, "needs Triton", "off"),
        ("mps", None, False, "needs a CUDA GPU", "off"),
    ],
)
def test_the_verdict(kind, capability, available, reason, state):
    triton = {"available": available, "reason": reason, "remedy": reason and "Mend it"}
    found = verdict.of({"type": kind, "name": "Card", "capability": capability}, {"triton": triton})
    assert (found["state"], found["remedy"]) == (state, triton["remedy"]) and state in found["title"]
