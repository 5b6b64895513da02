import comfy.ldm.minimax.vae as host_h3
import comfy.memory_management
import comfy.model_management
import comfy.sd
import pytest
import skimage.data
import torch
import torch.nn.functional as F

from comfy_sear.bench import measure, models
from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.host.vae import Fusion, fuse
from support import DEVICE, GPU, assert_triton_ran, error, noise, ops
from support.workflows import node

BLOCK = "encoder.down.1.block.0"


@pytest.fixture(autouse=True)
def exact_float32():
    with measure.exact_float32():
        yield


@pytest.fixture
def stock():
    return models.h3_vae(miniature=True, dtype=torch.float32)


def photograph(frames, height, width):
    """A slow pan across NASA's public-domain portrait of Eileen Collins, as scikit-image ships it."""
    image = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    image = F.interpolate(image, (height + frames, width + frames), mode="area")[0].permute(1, 2, 0)
    return torch.stack([image[i : i + height, i : i + width] for i in range(frames)])


def fused(vae, backend="auto", precision="strict", **switches):
    return fuse(vae, Fusion(Settings(precision, backend), **switches))


def notes(status):
    return {note["block"]: note["reason"] for note in DISPATCHER.report(DEVICE)["blocks"] if note["status"] == status}


def calls():
    return sum(op["calls"] for op in ops())


@pytest.mark.parametrize("size", [(1, 48, 80), (22, 32, 48), (1, 32, 304)], ids=["image", "two clips", "two tiles"])
def test_matches_stock_in_float32(stock, size):
    pixels, ours = photograph(*size), fused(stock)
    latent = stock.encode(pixels)
    assert error(ours.encode(pixels), latent) < 1e-5
    batch = torch.cat([latent, latent.flip(-1)])
    assert error(ours.decode(batch), stock.decode(batch)) < 1e-5
    assert {op["op"] for op in ops()} == {"norm_pad", "conv3d", "rms_rope"} and not notes("passed through")


def within_strict(exact, half, ours, pixels):
    latent = exact.encode(pixels)
    images = exact.decode(latent)
    for what, reference, work in (
        ("latents", latent, lambda v: v.encode(pixels)),
        ("pixels", images, lambda v: v.decode(latent)),
    ):
        result, stock_error = work(ours), error(work(half), reference)
        print(f"{what}: error {error(result, reference):.3e}, stock's {stock_error:.3e}")
        assert error(result, reference) <= 1.1 * stock_error
        assert not GPU or torch.equal(work(ours), result)
    assert not notes("passed through")
    assert {op["op"] for op in ops()} == {"norm_pad", "conv3d", "rms_rope"}


def test_the_triton_kernels_stay_within_strict_on_a_photograph(stock, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    half = models.h3_vae(miniature=True, dtype=torch.float16)
    within_strict(stock, half, fused(half, "triton"), photograph(1, 32, 32))
    assert_triton_ran(ops())


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_full_size_stays_within_strict_on_a_photograph(dtype):
    exact, half = (models.h3_vae(False, kind, DEVICE) for kind in (torch.float32, dtype))
    for backend in ("auto", "triton"):
        DISPATCHER.forget()
        for frames in (22, 1):
            within_strict(exact, half, fused(half, backend), photograph(frames, 256, 384))
    assert_triton_ran(ops())


def test_the_input_vae_behaves_as_before(stock):
    pixels = photograph(1, 32, 32)
    before, ours = stock.encode(pixels), fused(stock)
    for _ in range(2):
        ours.encode(pixels)
        count = calls()
        # The fused copy was loaded last, so its patches are still on the shared modules.
        stock.first_stage_model.encode(pixels.movedim(-1, 1).to(DEVICE))
        assert torch.equal(stock.encode(pixels), before) and calls() == count > 0
    assert not stock.patcher.object_patches and type(stock) is comfy.sd.VAE
    fused(stock)
    assert not notes("passed through")


def test_a_clone_onto_other_modules_runs_those(stock):
    other, moved = models.h3_vae(miniature=True, dtype=torch.float32), fused(stock)
    other.first_stage_model.encoder.conv_in.bias += 1
    # What the host's Select VAE Device node does.
    moved.patcher = moved.patcher.clone(model_override=other.patcher.get_clone_model_override())
    moved.first_stage_model = other.first_stage_model
    pixels = photograph(1, 32, 32)
    assert error(moved.encode(pixels), other.encode(pixels)) < 1e-5 and ops("conv3d")


def test_the_tiled_entry_points_are_fused(stock):
    pixels, ours = photograph(1, 32, 32), fused(stock)
    latent = stock.encode(pixels)
    assert error(ours.encode_tiled(pixels), latent) < 1e-5 and ops("conv3d")
    assert error(ours.decode_tiled(latent), stock.decode(latent)) < 1e-5 and ops("rms_rope")


def test_switches_belong_to_the_returned_vae(stock):
    pixels = photograph(1, 32, 32)
    everything = fused(stock, "kitchen")
    only_conv = fused(everything, "kitchen", norm=False, rope=False)
    only_conv.decode(only_conv.encode(pixels))
    assert {(op["op"], op["backend"]) for op in ops()} == {("norm_pad", "torch"), ("conv3d", "kitchen")}
    DISPATCHER.forget()
    everything.decode(everything.encode(pixels))
    assert {(op["op"], op["backend"]) for op in ops()} == {
        (name, "kitchen") for name in ("norm_pad", "conv3d", "rms_rope")
    }


def test_the_rotation_table_is_built_once_per_decode(stock, monkeypatch):
    built, build = [], host_h3.RotaryEmbeddingND.forward

    def counted(self, img_ids):
        built.append(img_ids.shape)
        return build(self, img_ids)

    ours, latent = fused(stock), torch.ones(1, 24, 12, 2, 30)
    monkeypatch.setattr(host_h3.RotaryEmbeddingND, "forward", counted)
    stock.decode(latent)
    assert len(built) == 6
    ours.decode(latent)
    assert len(built) == 7
    # As many tokens as before, on another grid.
    assert error(ours.decode(latent.transpose(-1, -2)), stock.decode(latent.transpose(-1, -2))) < 1e-5


@pytest.mark.parametrize("height, width, batches", [(2, 20, [2]), (2, 30, [2, 1]), (18, 30, [2, 2, 2])])
def test_tiles_are_decoded_in_pairs(stock, height, width, batches):
    latent, seen = noise(1, 24, 1, height, width).cpu(), []
    expected = stock.decode(latent)
    stock.first_stage_model.decoder.register_forward_pre_hook(lambda module, args: seen.append(len(args[0])))
    assert error(fused(stock).decode(latent), expected) < 1e-5
    assert seen == batches


def test_cancel_stops_an_encode(stock):
    ours = fused(stock)
    comfy.model_management.interrupt_current_processing()
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        ours.encode(photograph(1, 32, 32))
    assert calls() == 0


@pytest.mark.parametrize("how", ["object patch", "hook", "assignment"])
def test_a_block_that_another_pack_patched_passes_through(stock, how):
    conv = stock.first_stage_model.get_submodule(f"{BLOCK}.conv1")
    if how == "object patch":
        stock.patcher.add_object_patch(f"{BLOCK}.conv1.forward", lambda x: type(conv).forward(conv, x) + 1)
    elif how == "hook":
        conv.register_forward_hook(lambda module, args, out: out + 1)
    else:
        conv.forward = lambda x: type(conv).forward(conv, x) + 1
    pixels = photograph(5, 32, 32)
    assert error(fused(stock).encode(pixels), stock.encode(pixels)) < 1e-5
    assert notes("passed through") == {BLOCK: f"another pack has patched {BLOCK}.conv1"}


def test_a_changed_host_passes_through_with_its_reason(stock, monkeypatch):
    monkeypatch.setattr(host_h3.Downsample3D, "forward", lambda self, x, hidden=None: x)
    fused(stock)
    assert "takes (x, hidden)" in notes("passed through")["encoder.down.0.downsample"]
    monkeypatch.setattr(host_h3, "_fused_norm_pad", object(), raising=False)
    assert fused(stock) is stock and notes("native")


def test_another_family_passes_through():
    vae = comfy.sd.VAE(sd={"pixel_space_vae": torch.ones(1)})
    assert fused(vae) is vae and "is not a family that Sear fuses" in notes("passed through")[""]


def test_the_miniature_is_complete_under_dynamic_vram(stock, monkeypatch):
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    lazy = models.h3_vae(miniature=True, dtype=torch.float32)
    assert torch.equal(lazy.get_sd()["decoder.x_embedder.weight"].float(), stock.get_sd()["decoder.x_embedder.weight"])


def test_through_the_server(server):
    vae = node("MiniatureH3VAE")
    clip = node("EmptyImage", width=64, height=48, batch_size=5, color=0x4080C0)
    ours = node("SearFuseVAE", vae=vae, backend="triton")
    results = [
        server.compute(node("VAEDecode", samples=node("VAEEncode", pixels=clip, vae=v), vae=v)) for v in (ours, vae)
    ]
    (pixels, report), (expected, _) = results
    assert error(pixels, expected) < (5e-3 if GPU else 1e-5)  # on a GPU both are float16
    used = [op for op in report["ops"] if op["op"] in ("norm_pad", "conv3d", "rms_rope")]
    assert used and {block["status"] for block in report["blocks"]} == {"fused"}
    if GPU:
        assert_triton_ran(used)
