"""Stability AI's sd-vae-ft-mse, fused, beside stock ComfyUI on a photograph."""

import comfy.sd
import comfy.utils
import pytest
import torch

from support import DEVICE, assert_triton_ran, error, ops
from support.vaes import assert_within_strict, calls, fused, notes, photograph, trained_file

pytestmark = pytest.mark.usefixtures("exact_float32")


def stock(dtype):
    return comfy.sd.VAE(sd=comfy.utils.load_torch_file(trained_file()), dtype=dtype, device=DEVICE)


def test_it_equals_stock_in_float32():
    vae, pixels = stock(torch.float32), photograph(1, 136, 120)
    ours, latent = fused(vae), vae.encode(pixels)
    rebuilt = vae.decode(latent)
    assert error(rebuilt, pixels) < 0.2  # which random weights are far from
    for what, work, given, expected in (
        ("latents", ours.encode, pixels, latent),
        ("pixels", ours.decode, latent, rebuilt),
    ):
        before, apart = calls(), error(work(given), expected)
        print(f"{what}: error {apart:.3e}")
        assert apart < 1e-4 and calls() > before
    assert not notes("passed through")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_it_stays_within_strict_in_16_bits(dtype):
    half = stock(dtype)
    assert_within_strict(stock(torch.float32), half, fused(half, "triton"), photograph(2, 496, 504))
    assert_triton_ran([op for op in ops() if op["op"] != "attention"])  # which has no exact Triton kernel
