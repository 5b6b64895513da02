"""What keeps a call from being replayed, as far as that shows without a GPU."""

import sys
import uuid

import pytest
import torch

from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.forward.inputs import Inputs
from comfy_sear.host.fusion.forward.rehearsal import Rehearsal
from support import DEVICE, noise
from support.blocks import build, step


def rehearsed(name, change=lambda network: None):
    model = dit.fuse(build(name), backend="torch")
    step(model, name)
    network = model.model.diffusion_model
    change(network)
    rehearsal, forward = Rehearsal(list(network.modules())), network._forward

    def watched(*args, **kwargs):
        for options in (each for each in (*args, *kwargs.values()) if isinstance(each, dict)):
            options.pop("optimized_attention_override", None)
        with rehearsal.watching(DEVICE):
            return forward(*args, **kwargs)

    network._forward = watched
    step(model, name)
    return rehearsal, network


@pytest.mark.cpu  # where ComfyUI's attention asks psutil, and so is not known
@pytest.mark.parametrize("name", ["Flux", "Qwen-Image", "Z-Image", "Krea 2", "SDXL", "Wan"])
def test_only_known_code_runs_in_a_fused_model(name, monkeypatch):
    monkeypatch.setattr("comfy_sear.host.fusion.forward.rehearsal._PACKAGES", {"psutil", *known_packages()})
    assert rehearsed(name)[0].obstacle() is None and sys.gettrace() is None


def known_packages():
    return sys.modules[Rehearsal.__module__]._PACKAGES


def test_a_hook_is_named():
    def nudge(*_):
        return None

    obstacle = rehearsed("Flux", lambda network: network.img_in.register_forward_hook(nudge))[0].obstacle()
    assert obstacle == f"it runs nudge of {__name__}, which may change from step to step"


def test_what_is_collected_meanwhile_is_no_part_of_the_call():
    class Litter:
        def __del__(self):
            pass

    rehearsal, litter = Rehearsal([]), Litter()
    litter.cycle = litter
    with rehearsal.watching(DEVICE):
        del litter
        list(map(list, [()] * 200_000))
    assert rehearsal.obstacle() is None


def test_a_network_that_keeps_a_tensor_is_not_replayed():
    rehearsal = Rehearsal([layer := torch.nn.Linear(2, 2)])
    with rehearsal.watching(DEVICE):
        layer.cache = torch.ones(1)
    assert rehearsal.obstacle() == "it keeps something from one step to the next"


@pytest.mark.parametrize(
    "change",
    [
        lambda network, patch: patch.setitem(network.img_in._forward_pre_hooks, -1, print),
        lambda network, patch: patch.setattr(network.single_blocks[0].pre_norm, "eps", 0.5),
        lambda network, patch: patch.setattr(network, "img_in", torch.nn.Identity()),
        lambda network, patch: patch.setattr(type(network.final_layer), "forward", print),
        lambda network, patch: patch.setattr("comfy.ldm.flux.math.optimized_attention", print),
        lambda network, patch: patch.setattr("torch.nn.functional.silu", print),
    ],
)
def test_a_later_change_shows(change):
    rehearsal, network = rehearsed("Flux")
    state = rehearsal.state()
    assert state.is_unchanged()
    with pytest.MonkeyPatch.context() as patch:
        change(network, patch)
        assert not state.is_unchanged()


def inputs(x=None, **options):
    given = noise(1, 4, 8) if x is None else x
    return Inputs((given, {"sigmas": noise(1), "wrappers": {"a": [print]}, **options}), {"y": None}, DEVICE, print)


def test_only_the_tensors_values_may_differ_within_a_key():
    first, name = inputs(shift=1.5), uuid.uuid4()
    assert first.obstacle is None and first.key == inputs(noise(1, 4, 8, seed=1), shift=1.5).key
    others = (
        inputs(shift=2.5),
        inputs(noise(1, 8, 4).mT, shift=1.5),
        inputs(shift=1.5, uuids=[name]),
        inputs(shift=[1.5]),
    )
    assert len({first.key, *(other.key for other in others)}) == 5
    assert inputs(step=1).key != inputs(step=1.0).key != inputs(step=True).key


@pytest.mark.parametrize(
    "value", [object(), [len], torch.ones(2, device="meta"), noise(4, 4)[:, :2], noise(9)[1:].view(2, 4)]
)
def test_what_cannot_be_copied_in_is_named(value):
    assert inputs(extra=value).obstacle == "it is given extra, which may change from step to step"


def test_the_arguments_are_rebuilt_on_other_tensors():
    given = inputs(control={"input": [noise(2, 2), None]}, own=print)
    buffers = [torch.empty_like(tensor) for tensor in given.tensors]
    (x, options), kwargs = given.on(buffers)
    assert [x, options["sigmas"], options["control"]["input"].pop(0)] == buffers and kwargs == {"y": None}
    assert len(given.args[1]["control"]["input"]) == 2 and options["wrappers"] is given.args[1]["wrappers"]
