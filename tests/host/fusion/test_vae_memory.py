"""What ComfyUI is told that a fused VAE needs."""

import types

import comfy.model_management
import pytest
import torch

from comfy_sear.host.fusion import source
from comfy_sear.host.fusion.vae import memory
from support.vaes import fused, miniature, photograph


@pytest.fixture(autouse=True)
def with_kernels(monkeypatch):
    monkeypatch.setattr(memory, "TRITON", types.SimpleNamespace(state=lambda _: (True, None)))


def shares(vae, stock, monkeypatch):
    """Of stock's, as each reaches ComfyUI's memory manager in an encode and a decode."""
    asked, load = [], comfy.model_management.load_models_gpu

    def watched(models, memory_required=0, **rest):
        asked.append(memory_required)
        return load(models, memory_required, **rest)

    with monkeypatch.context() as patch:
        patch.setattr(comfy.model_management, "load_models_gpu", watched)
        for each in (vae, stock):
            each.decode(each.encode(photograph(1, 64, 64)))
    return pytest.approx([ours / theirs for ours, theirs in zip(asked[:2], asked[2:], strict=True)])


@pytest.mark.parametrize("family", ["sd", "wan2.1", "hunyuan", "ltx"])
def test_it_is_less_from_the_first_call_and_fusing_twice_does_not_lower_it_again(family, monkeypatch):
    stock = miniature(family)
    assert shares(fused(fused(stock)), stock, monkeypatch) == [memory.SHARE] * 2


@pytest.mark.parametrize("options", [{"backend": "torch"}, {"conv": False}, {"norm": False}], ids=str)
def test_without_the_kernels_it_is_comfyuis(options, monkeypatch):
    stock = miniature("sd")
    assert shares(fused(fused(stock), **options), stock, monkeypatch) == [1, 1]


def test_a_half_that_another_pack_has_patched_needs_what_comfyui_says(monkeypatch):
    stock = miniature("sd")
    stock.first_stage_model.decoder.conv_in.register_forward_hook(lambda *_: None)
    assert shares(fused(stock), stock, monkeypatch) == [memory.SHARE, 1]


def test_so_does_a_comfyui_whose_code_is_new(monkeypatch):
    monkeypatch.setattr(source, "KNOWN_DIGESTS", {})
    monkeypatch.setattr(source, "_traced", {})
    stock = miniature("sd", torch.float32)
    assert shares(fused(stock), stock, monkeypatch) == [1, 1]
