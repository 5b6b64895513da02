"""Which pages of dynamic VRAM a call keeps in place. A CPU has none, so the layers here only name theirs."""

from types import SimpleNamespace

import pytest
import torch

from comfy_sear.dispatch import Settings
from comfy_sear.fused.linear import ahead
from comfy_sear.host import compat
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.dit.schedule import Schedule
from comfy_sear.host.fusion.forward.inputs import Inputs
from comfy_sear.host.fusion.forward.residence import Residence
from comfy_sear.host.fusion.forward.room import Room
from comfy_sear.host.fusion.forward.run import Call, Run
from comfy_sear.host.load import diffusion
from comfy_sear.host.packed import at_hand
from support import DEVICE

PAGE = 1 << 30


@pytest.fixture
def paged(packed_file, monkeypatch):
    """Six of the eight layers are on the card."""
    model, pinned = dit.fuse(diffusion.load(str(packed_file), Settings())).model, []
    layers = [module for module in model.diffusion_model.modules() if isinstance(module, torch.nn.Linear)][:8]
    for at, layer in enumerate(layers):
        layer._v, layer._v_signature = (None, (at + 5) * PAGE, PAGE), b"loaded" if at < 6 else None
    monkeypatch.setattr("comfy_aimdo.model_vbar.vbar_fault", lambda place: pinned.append(place) or b"loaded")
    monkeypatch.setattr("comfy_aimdo.model_vbar.vbar_unpin", pinned.remove)
    return model, layers, pinned


def test_on_a_full_card_as_much_stays_evictable_as_the_call_may_need(paged, monkeypatch):
    model, layers, pinned = paged
    monkeypatch.setattr(model, "memory_required", lambda latent: latent[0] * PAGE - ahead.SCRATCH_BYTES)
    monkeypatch.setattr(Room, "_free", lambda _: 0)
    patcher = SimpleNamespace(model=model, load_device=DEVICE, loaded_size=lambda: 6 * PAGE, is_dynamic=lambda: False)
    run = Run(patcher, {}, None)
    schedule = Schedule(SimpleNamespace(**vars(patcher), hook_patches={}, weight_wrapper_patches={}), ())

    def network(_):
        assert sum(size for *_, size in pinned) == compat.PINNED_BYTES.get()
        return list(at_hand.CURRENT.get() or ()), compat.PINNED_BYTES.get()

    def held(needed):
        inputs = Inputs((torch.zeros(needed),), {}, torch.device("cpu"), None)
        return run.result_of(Call(network, inputs, None, None, schedule, object(), 20))

    for needed, count in ((2, 4), (5, 1), (7, 0)):
        assert held(needed) == ([], 0)  # a first call may choose kernels, which takes more memory
        assert held(needed) == (layers[:count], count * PAGE)
    assert not pinned and not compat.PINNED_BYTES.get()


def test_a_graph_needs_every_layer_on_the_card_but_for_those_whose_results_are_looked_up(paged):
    model, layers, _ = paged
    residence = Residence(model, model.diffusion_model, DEVICE)
    assert residence.extent(()) is None and residence.extent(layers[7:]) is None
    assert residence.extent(layers[6:]) == 6 * PAGE
    with residence.held(residence.extent(layers[4:])):
        assert list(at_hand.CURRENT.get()) == layers[:4]


def test_the_same_holds_without_dynamic_vram(packed_file):
    model = diffusion.load(str(packed_file), Settings()).model.to(DEVICE)
    residence, layer = Residence(model, model.diffusion_model, DEVICE), model.diffusion_model.final_layer.linear
    assert residence.extent(()) == 0
    layer.to("meta")
    assert residence.extent(()) is None and residence.extent([layer]) == 0
