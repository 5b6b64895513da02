"""A fused step holds no more memory than one with ComfyUI's own blocks."""

import dataclasses

import pytest
import torch
from comfy.ldm.krea2.model import SingleStreamDiT
from comfy.ldm.modules.attention import attention_pytorch
from comfy.patcher_extension import WrappersMP

from comfy_sear.bench import weights
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.attention import OVERRIDE
from comfy_sear.host.fusion.dit import epilogues
from support import diffusion as families
from support.memory import Peak

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("float32_models")]
KREA = {"features": 256, "heads": 2, "kvheads": 1, "layers": 1, "txtdim": 160, "txtlayers": 2}
FAMILIES = families.FAMILIES | {"Krea 2": families.Family("Krea2", SingleStreamDiT, KREA, (), 320)}
# The pictures have about as many tokens for their width as at 1024x1024, so that a decoded weight has its true share.
LATENTS = {
    "Flux 1": [(1, 16, 32, 48)], "Flux 2": [(1, 128, 16, 24)], "Qwen-Image": [(1, 16, 1, 32, 48)],
    "Z-Image": [(1, 16, 32, 32)], "Krea 2": [(1, 16, 1, 24, 28)], "SDXL": [(1, 4, 32, 32)], "Wan": [(1, 16, 4, 32, 32)],
    "MiniMax H3": [(1, 24, 2, 32, 32), (1, 32, 2, 8)], "LTX 2": [(1, 128, 2, 16, 16), (1, 8, 3, 16)],
}  # fmt: skip
VECTORS = 1.005  # a block holds its modulation for longer than ComfyUI's does


def with_epilogues(monkeypatch):
    monkeypatch.setattr(epilogues, "LEAST_TOKENS", 64)
    monkeypatch.setattr(epilogues, "HALVES", (torch.float32,))


@pytest.fixture
def models(name, tmp_path, monkeypatch):
    """The stock one, the packed one, and what measures a step."""
    family = dataclasses.replace(FAMILIES[name], latents=LATENTS[name])
    family.narrow(monkeypatch)
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0", metadata=family.metadata)

    def peak(model):
        counted, model = Peak(), model.clone()
        # The CPU's own attention would hold its scores.
        model.model_options["transformer_options"][OVERRIDE] = lambda _, *a, **k: attention_pytorch(*a, **k)
        families.sample(model, family, steps=1)  # with the trials
        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "peak", counted.around)
        families.sample(model, family, steps=1)
        return counted

    return families.twin(path, family), families.load(path), peak


@pytest.mark.parametrize("name", LATENTS)
def test_with_dense_and_packed_weights_and_with_the_activation_in_the_gemm(models, monkeypatch):
    *unfused, peak = models
    limits = [VECTORS * peak(model).nbytes for model in unfused]
    for _ in range(2):
        for model, limit in zip(unfused, limits, strict=True):
            ours = peak(dit.fuse(model))
            assert 0 < ours.nbytes <= limit and "add_norm" in ours.ops
        with_epilogues(monkeypatch)


@pytest.mark.parametrize("name", ["Flux 1", "Qwen-Image"])
def test_a_large_pictures_decoded_weights_fit_in_what_fusion_saves(models, monkeypatch):
    stock, packed, peak = models
    with_epilogues(monkeypatch)
    ours = peak(dit.fuse(packed))
    assert ours.nbytes < peak(stock).nbytes and "dense" in ours.ops
