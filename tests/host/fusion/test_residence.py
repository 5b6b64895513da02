"""Which pages of dynamic VRAM a call keeps in place. A CPU has none, so the layers here only name theirs."""

from types import SimpleNamespace

import torch

from comfy_sear.dispatch import Settings
from comfy_sear.fused.linear import ahead
from comfy_sear.host import compat
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.forward.run import Run
from comfy_sear.host.load import diffusion
from comfy_sear.host.packed import at_hand
from support import DEVICE

PAGE = 1 << 30


def test_on_a_full_card_as_much_stays_evictable_as_the_call_may_need(packed_file, monkeypatch):
    model, pinned = dit.fuse(diffusion.load(str(packed_file), Settings())).model, []
    layers = [module for module in model.diffusion_model.modules() if isinstance(module, torch.nn.Linear)][:8]
    for at, layer in enumerate(layers):  # the last two are streamed
        layer._v, layer._v_signature = (None, (at + 5) * PAGE, PAGE), b"loaded" if at < 6 else None
    monkeypatch.setattr("comfy_aimdo.model_vbar.vbar_fault", lambda place: pinned.append(place) or b"loaded")
    monkeypatch.setattr("comfy_aimdo.model_vbar.vbar_unpin", pinned.remove)
    monkeypatch.setattr(model, "memory_required", lambda latent: latent[0] * PAGE - ahead.SCRATCH_BYTES)
    run = Run(SimpleNamespace(model=model, load_device=DEVICE, loaded_size=lambda: 6 * PAGE), {}, None)
    with run.unreplayed([2], object()):
        assert not pinned
    for needed, held in ((2, 4), (5, 1), (7, 0)):
        with run.unreplayed([needed], object()):
            assert list(at_hand.CURRENT.get()) == layers[:held]
            assert sum(size for *_, size in pinned) == compat.PINNED_BYTES.get() == held * PAGE
    assert not pinned and not compat.PINNED_BYTES.get()
