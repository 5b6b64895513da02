"""Miniature VAEs, clips for them, and what the report says about them."""

import huggingface_hub
import pytest
import skimage.data
import torch
import torch.nn.functional as F

from comfy_sear.bench import vaes
from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.host.fusion.vae import Fusion, fuse
from support import DEVICE, error, ops


def miniature(family, dtype=torch.float32):
    return vaes.build(vaes.FAMILIES[family], True, dtype)


def trained_file():
    try:
        return huggingface_hub.hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    except OSError as error:
        pytest.skip(f"needs sd-vae-ft-mse from huggingface.co ({error})")


def fused(vae, backend="auto", precision="strict", **switches):
    return fuse(vae, Fusion(Settings(precision, backend), **switches))


def photograph(frames, height, width):
    """A pan across NASA's public-domain portrait of Eileen Collins, as scikit-image ships it."""
    image = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1)[None] / 255
    image = F.interpolate(image, (height + frames, width + frames), mode="area")[0].permute(1, 2, 0)
    return torch.stack([image[i : i + height, i : i + width] for i in range(frames)])


def decoded(vae, latent, method="decode", **options):
    """LTX's decoder adds noise."""
    torch.manual_seed(0)
    return getattr(vae, method)(latent, **options)


def notes(status):
    return {note["block"]: note["reason"] for note in DISPATCHER.report(DEVICE)["blocks"] if note["status"] == status}


def calls():
    return sum(op["calls"] for op in ops())


def assert_within_strict(exact, half, ours, pixels):
    latent = exact.encode(pixels)
    for vae in (exact, half):
        vae.first_stage_model.decode_noise_scale = 0  # LTX's, whose values depend on the dtype
    for what, work in (("latents", lambda vae: vae.encode(pixels)), ("pixels", lambda vae: vae.decode(latent))):
        reference, result = work(exact), work(ours)
        stock_error = error(work(half), reference)
        print(f"{what}: error {error(result, reference):.3e}, stock's {stock_error:.3e}")
        assert error(result, reference) <= 1.1 * stock_error
        assert torch.equal(work(ours), result)
    assert not notes("passed through")
