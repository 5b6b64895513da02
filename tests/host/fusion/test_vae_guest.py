"""A fused VAE beside the stock one, other packs, other versions of ComfyUI, and too little memory."""

import copy
import sys

import comfy.ldm.modules.diffusionmodules.model as host_ldm
import comfy.ldm.wan.vae as host_wan
import comfy.model_management
import comfy.sd
import pytest
import torch

from comfy_sear.bench import vaes
from comfy_sear.host.fusion import source
from comfy_sear.host.fusion.vae import transfer, trial
from comfy_sear.ops import conv3d
from support import DEVICE, error, ops
from support.drift import replaced, rewrite
from support.vaes import calls, decoded, fused, miniature, notes, photograph

pytestmark = pytest.mark.usefixtures("exact_float32")
CONV = "encoder.down.1.block.0.conv1"
PIXELS = photograph(1, 32, 32)


@pytest.fixture
def stock():
    return miniature("sd")


@pytest.mark.parametrize("family", vaes.FAMILIES)
def test_the_input_vae_behaves_as_before(family):
    stock, pixels = miniature(family), photograph(1, 64, 64)
    latent, ours = stock.encode(pixels), fused(stock)
    image, weights = decoded(stock, latent), copy.deepcopy(stock.get_sd())
    for _ in range(2):
        decoded(ours, ours.encode(pixels))
        count = calls()
        # The fused copy was loaded last, so its patches are still on the shared modules.
        stock.first_stage_model.decode(latent.to(DEVICE))
        assert torch.equal(stock.encode(pixels), latent) and torch.equal(decoded(stock, latent), image)
        assert calls() == count > 0
    assert not stock.patcher.object_patches and type(stock) is comfy.sd.VAE
    assert all(torch.equal(weights[key], weight) for key, weight in stock.get_sd().items())
    fused(stock)
    assert not notes("passed through")


@pytest.mark.parametrize("family", ["sd", "wan2.1"])
def test_pixels_travel_in_pieces_and_arrive_as_the_host_would_bring_them(family, monkeypatch):
    monkeypatch.setattr(transfer, "PIECE", 1000)
    stock, pixels = miniature(family), photograph(5, 35, 43)
    ours, latent = fused(stock, norm=False, conv=False), stock.encode(pixels)
    assert torch.equal(ours.encode(pixels), latent) and not ops()
    image, expected = ours.decode(latent), stock.decode(latent)
    assert torch.equal(image, expected) and image.stride() == expected.stride()


@pytest.mark.parametrize("family", ["sd", "wan2.1"])
@pytest.mark.parametrize("watched", [False, True])
def test_each_of_several_batches_is_brought_to_its_range_once(family, watched, monkeypatch):
    stock, early, download = miniature(family), [], transfer._Download
    latent = torch.cat([stock.encode(photograph(1, 32, 32)) * scale for scale in (1, -1, 2)])
    ours, model, seen = fused(stock), stock.first_stage_model, []
    expected, _ = stock.decode(latent), ours.decode(latent)
    ours.memory_used_decode = lambda *_: 1 << 50
    monkeypatch.setattr(comfy.model_management, "load_models_gpu", lambda *_, **__: None)
    monkeypatch.setattr(transfer, "_Download", lambda *args: early.append(args[2] is not None) or download(*args))
    if watched:  # by another pack, around Sear's own method
        inner = model.decode
        monkeypatch.setitem(vars(model), "decode", lambda z: seen.append(inner(z).clone()) or seen[-1])
    assert error(ours.decode(latent), expected) < 1e-5
    assert set(early) == {not watched} and len(seen) == 3 * watched and all(raw.min() < 0 for raw in seen)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["ltx", "h3"])
def test_a_model_that_fills_the_hosts_buffer_itself_also_downloads_in_pieces(family, monkeypatch):
    stock, pieces, download = miniature(family), [], transfer._Download
    stock.first_stage_model.decode_noise_scale = 0
    monkeypatch.setattr(transfer, "_Download", lambda *args: pieces.append(None) or download(*args))
    latent = stock.encode(photograph(9, 64, 64))
    image = fused(stock, norm=False, conv=False, rope=False).decode(latent)
    assert pieces and type(image) is torch.Tensor and torch.equal(image, stock.decode(latent))


def test_a_decoder_that_another_pack_made_to_upscale_still_works(stock):
    decoder, seen = stock.first_stage_model.decoder, []
    decoder.register_forward_hook(lambda module, args, out: seen.append(None) or out.repeat_interleave(2, -1))
    latent = stock.encode(PIXELS)
    assert error(fused(stock).decode(latent), stock.decode(latent)) < 1e-5
    assert len(seen) == 2 and list(notes("passed through")) == ["download"]


@pytest.mark.parametrize("family", ["sd", "wan2.1", "ltx", "hunyuan"])
def test_running_out_of_memory_ends_in_the_hosts_tiled_retry(family, monkeypatch, caplog):
    stock, pixels = miniature(family), photograph(1 if family == "sd" else 9, 64, 64)
    stock.first_stage_model.decode_noise_scale = 0
    ours, latent, run, left = fused(stock), stock.encode(pixels), conv3d.run, []

    def failing_once(*args):
        if left and not left.pop():
            raise torch.OutOfMemoryError
        return run(*args)

    monkeypatch.setattr(conv3d, "run", failing_once)
    for work, reference in ((lambda: ours.encode(pixels), latent), (lambda: ours.decode(latent), stock.decode(latent))):
        left[:] = range(6)  # mid-way, with frames in the history
        caplog.clear()
        assert error(work(), reference) < 1e-4 and "retrying with tiled" in caplog.text


@pytest.mark.parametrize("family", ["sd", "wan2.1", "ltx"])
def test_cancel_stops_an_encode_and_leaves_nothing_behind(family, monkeypatch):
    stock, pixels, run = miniature(family), photograph(9, 64, 64), conv3d.run
    ours, done = fused(stock), []

    def cancelling(*args):
        done.append(None)
        if len(done) == 4:
            comfy.model_management.interrupt_current_processing()
        return run(*args)

    monkeypatch.setattr(conv3d, "run", cancelling)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        ours.encode(pixels)
    assert len(done) == 4 and error(ours.encode(pixels), stock.encode(pixels)) < 1e-4


def test_a_clone_onto_other_modules_runs_those(stock):
    other, moved = miniature("sd"), fused(stock)
    other.first_stage_model.encoder.conv_in.bias += 1
    # What the host's Select VAE Device node does.
    moved.patcher = moved.patcher.clone(model_override=other.patcher.get_clone_model_override())
    moved.first_stage_model = other.first_stage_model
    assert error(moved.encode(PIXELS), other.encode(PIXELS)) < 1e-5 and ops("conv3d")


def test_a_deep_copy_made_to_tile_seamlessly_does_so(stock):
    def seamless(vae):
        vae = copy.deepcopy(vae)
        for module in vae.first_stage_model.modules():
            if isinstance(module, torch.nn.Conv2d):
                module.padding_mode = "circular"
        return vae

    expected, ours = seamless(stock).encode(PIXELS), fused(stock)
    assert error(ours.encode(PIXELS), expected) > 0.01
    assert error(seamless(ours).encode(PIXELS), expected) < 1e-5
    assert notes("passed through") == {"encoder": "encoder.conv_in has circular padding"}


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", ["object patch", "hook", "assignment", "inner method"])
def test_a_network_that_another_pack_patched_passes_through(stock, how, when):
    plain, conv = stock.encode(PIXELS), stock.first_stage_model.get_submodule(CONV)
    ours = fused(stock) if when == "after" else None
    if how == "object patch":
        for vae in filter(None, (stock, ours)):
            vae.patcher.add_object_patch(f"{CONV}.forward", lambda x: type(conv).forward(conv, x) * 2 + x[:, :1])
    elif how == "hook":
        conv.register_forward_hook(lambda module, args, out: out.square())
    elif how == "assignment":
        conv.forward = lambda x: type(conv).forward(conv, x).square()
    else:
        conv._conv_forward = lambda *args: type(conv)._conv_forward(conv, *args).square()
    ours = ours or fused(stock)
    result = ours.encode(PIXELS)
    assert error(result, stock.encode(PIXELS)) < 1e-5 and error(result, plain) > 0.01
    ours.decode(result)
    assert notes("passed through") == {"encoder": f"another pack has patched {CONV}"} and ops("conv3d")


def test_a_method_that_a_library_gave_every_module_is_no_patch(stock, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "smart_apply", lambda self: self, raising=False)  # as transformers does
    monkeypatch.setattr(source, "_traced", {})
    fused(stock).encode(PIXELS)
    assert not notes("passed through") and ops("conv3d")


def test_another_packs_forward_on_the_network_itself_stays(stock):
    encoder = stock.first_stage_model.encoder
    encoder.forward = lambda x: type(encoder).forward(encoder, x) + 1
    assert torch.equal(fused(stock).encode(PIXELS), stock.encode(PIXELS))
    assert notes("passed through") == {"encoder": "another pack has patched it"}


@pytest.mark.parametrize("family", ["hunyuan", "wan2.1"])
def test_maths_that_changed_under_the_same_signatures_passes_through(family, monkeypatch):
    stock, pixels = miniature(family), photograph(9, 32, 32)
    rewrite(monkeypatch, host_ldm.conv_carry_causal_3d, replaced("if conv_carry_in is None:", "if True:"))
    monkeypatch.setattr(host_wan, "CACHE_T", 1)
    ours, latent, state = fused(stock), stock.encode(pixels), torch.get_rng_state()
    assert torch.equal(ours.encode(pixels), latent) and torch.equal(ours.decode(latent), stock.decode(latent))
    assert list(notes("passed through").values()) == ["computes something else in this ComfyUI than Sear knows"] * 2
    assert torch.equal(torch.get_rng_state(), state) and not ops()


@pytest.mark.parametrize("method", ["decode", "decode_tiled"])
@pytest.mark.parametrize("family, size", [("sd", (4, 4)), ("wan2.1", (2, 4, 4))])
def test_another_models_latent_is_named_as_the_cause(family, size, method):
    ours = fused(miniature(family))
    with pytest.raises(ValueError, match=r"latent has 4 channels, and this VAE takes 16: use the VAE"):
        getattr(ours, method)(torch.ones(1, 4, *size), **({"overlap": 1} if method == "decode_tiled" else {}))


def test_a_call_that_the_host_refuses_does_not_count_as_the_trial(stock, monkeypatch):
    monkeypatch.setattr(trial, "TOLERANCES", {torch.float32: -1})
    monkeypatch.setattr(trial, "MOST", -1)
    ours, latent = fused(stock), stock.encode(PIXELS)
    with pytest.raises(ValueError, match="4 channels"):
        ours.decode(latent[:, :4])
    assert torch.equal(ours.decode(latent), stock.decode(latent))
    assert "computes something else" in notes("passed through")["decoder"]


def test_a_failed_trial_leaves_nothing_in_the_caches_of_ltx(monkeypatch):
    monkeypatch.setattr(trial, "TOLERANCES", {torch.float32: -1})
    monkeypatch.setattr(trial, "MOST", -1)
    stock, pixels = miniature("ltx"), photograph(17, 64, 64)
    ours, latent = fused(stock), stock.encode(pixels)
    assert torch.equal(ours.encode(pixels), latent) and torch.equal(decoded(ours, latent), decoded(stock, latent))
    assert len(notes("passed through")) == 2


def test_a_network_on_which_the_adapter_would_fail_passes_through():
    stock = miniature("wan2.1")
    stock.first_stage_model.encoder.head.insert(0, torch.nn.Identity())
    assert torch.equal(fused(stock).encode(PIXELS), stock.encode(PIXELS))
    assert "is built differently in this ComfyUI (AttributeError" in notes("passed through")["encode"]


def test_an_adapter_whose_classes_the_host_lacks_leaves_the_others_working(monkeypatch):
    stock = miniature("wan2.1")
    monkeypatch.delitem(sys.modules, "comfy_sear.host.fusion.vae.families.autoencoder_kl", raising=False)
    monkeypatch.delattr(host_ldm, "Upsample")
    assert error(fused(stock).encode(PIXELS), stock.encode(PIXELS)) < 1e-5 and ops("conv3d")
    assert not notes("passed through")
    other = miniature("ltx")
    other.first_stage_model = torch.nn.Identity()
    assert fused(other) is other and "no attribute 'Upsample'" in notes("passed through")[""]


def test_a_device_without_kernels_passes_through(stock):
    stock.device = torch.device("mps")
    assert fused(stock) is stock and "is on mps" in notes("passed through")[""]


def test_a_replaced_helper_or_layer_passes_through(stock, monkeypatch):
    stock.first_stage_model.decoder.norm_out = torch.nn.InstanceNorm2d(32)
    latent = stock.encode(PIXELS)
    assert torch.equal(fused(stock).decode(latent), stock.decode(latent))
    assert "decoder.norm_out is a InstanceNorm2d" in notes("passed through")["decoder"]
    monkeypatch.setattr(host_ldm, "nonlinearity", lambda x: x.relu())
    assert torch.equal(fused(stock).encode(PIXELS), stock.encode(PIXELS))
    assert "has replaced comfy.ldm.modules.diffusionmodules.model.nonlinearity" in notes("passed through")["encoder"]


def test_another_family_passes_through():
    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.ones(1)})
    assert fused(vae) is vae and "is not a family that Sear fuses" in notes("passed through")[""]


def test_gradients_reach_the_pixels():
    with torch.inference_mode(False):
        stock, gradients = miniature("sd"), []
        for vae in (stock, fused(stock)):
            pixels = PIXELS.clone().requires_grad_()
            vae.encode(pixels).square().sum().backward()
            gradients.append(pixels.grad)
        assert error(*gradients) < 1e-5
