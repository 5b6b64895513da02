"""What is particular to MiniMax H3's VAE: its tiles, clips and transformer."""

import comfy.memory_management
import comfy.ops
import pytest
import torch

from comfy_sear.dispatch import DISPATCHER, HostHooks
from support import error, noise, ops
from support.vaes import fused, miniature, notes, photograph

pytestmark = pytest.mark.usefixtures("exact_float32")


@pytest.fixture
def stock():
    return miniature("h3")


@pytest.mark.parametrize("size", [(2, 32, 32), (17, 32, 32), (19, 32, 32), (1, 32, 304)])
def test_matches_stock_however_the_last_clip_is_filled_and_across_tiles(stock, size):
    pixels, ours = photograph(*size), fused(stock)
    latent = stock.encode(pixels)
    assert error(ours.encode(pixels), latent) < 1e-5 and error(ours.decode(latent), stock.decode(latent)) < 1e-5
    assert {op["op"] for op in ops()} == {"norm_pad", "conv3d", "rms_rope", "add_norm", "activate", "attention"}
    assert not notes("passed through")


def test_frames_whose_tokens_are_dropped_are_not_encoded(stock):
    seen = []
    stock.first_stage_model.quant_conv.register_forward_pre_hook(lambda module, args: seen.append(args[0].shape[2]))
    assert fused(stock).encode(photograph(22, 32, 32)).shape[2] == 7 and seen == [5, 2]


def test_a_decoder_whose_linear_layers_are_of_another_kind_is_fused(stock):
    """As those of the int8 file are."""
    for layer in stock.first_stage_model.decoder.transformer_blocks.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = comfy.ops.manual_cast.Linear
    latent = noise(1, 24, 2, 2, 2).cpu()
    assert error(fused(stock).decode(latent), stock.decode(latent)) < 1e-5
    assert ops("add_norm") and not notes("passed through")


def test_switches_belong_to_the_returned_vae(stock):
    pixels = photograph(1, 32, 32)
    everything = fused(stock, "kitchen")
    only_conv = fused(everything, "kitchen", norm=False, rope=False)
    only_conv.decode(only_conv.encode(pixels))
    assert {(op["op"], op["backend"]) for op in ops()} == {("norm_pad", "torch"), ("conv3d", "kitchen")}
    DISPATCHER.forget()
    everything.decode(everything.encode(pixels))
    assert {op["backend"] for op in ops()} == {"kitchen"} and len({op["op"] for op in ops()}) == 6


def test_the_rotation_table_is_built_once_per_decode(stock):
    ours, latent, built = fused(stock), torch.ones(1, 24, 12, 2, 30), []
    stock.first_stage_model.decoder.pos_embed.register_forward_pre_hook(lambda module, args: built.append(None))
    stock.decode(latent)
    assert len(built) == 6
    ours.decode(latent)
    assert len(built) == 7
    # As many tokens as before, on another grid.
    assert error(ours.decode(latent.transpose(-1, -2)), stock.decode(latent.transpose(-1, -2))) < 1e-5


@pytest.mark.parametrize(
    "height, width, free, batches",
    [(2, 20, 9e9, [2]), (2, 30, 9e9, [3]), (18, 30, 9e9, [4, 2]), (2, 20, 5e8, [1, 1])],
)
def test_tiles_are_decoded_in_groups_where_memory_allows(stock, height, width, free, batches, monkeypatch):
    monkeypatch.setattr(DISPATCHER, "hooks", HostHooks(scratch_budget=lambda device: free))
    latent, seen = noise(1, 24, 1, height, width).cpu(), []
    expected = stock.decode(latent)
    stock.first_stage_model.decoder.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    assert error(fused(stock).decode(latent), expected) < 1e-5
    assert seen == batches


def test_the_miniature_is_complete_under_dynamic_vram(stock, monkeypatch):
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    lazy = miniature("h3")
    assert torch.equal(lazy.get_sd()["decoder.x_embedder.weight"].float(), stock.get_sd()["decoder.x_embedder.weight"])
