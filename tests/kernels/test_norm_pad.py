import pytest
import torch
import torch.nn.functional as F

from comfy_sear.fused import norm_pad, norm_pad_triton
from comfy_sear.fused.conv3d import channels_last
from support import DEVICE, HALVES, error, noise

PATHS = {"torch": norm_pad.norm_pad, "triton": norm_pad_triton.norm_pad}


def expected(x, weight, bias, groups, eps, pad):
    x = x.double()
    if weight is not None:
        shift = None if bias is None else bias.double()
        x = F.silu(torch.stack([F.group_norm(frame, groups, weight.double(), shift, eps) for frame in x.unbind(2)], 2))
    return F.pad(F.pad(x, (*pad[:4], 0, 0), mode="reflect"), (0, 0, 0, 0, pad[4], 0))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(
    "shape, groups, pad, last",
    [
        ((2, 64, 3, 7, 9), 32, (1, 1, 1, 1, 2), True),
        ((1, 160, 1, 25, 23), 32, (1, 1, 1, 1, 0), True),  # two channel tiles, two chunks, both ragged
        ((1, 24, 2, 5, 4), 4, (3, 0, 2, 1, 1), False),
        ((1, 32, 2, 2, 2), 1, (0, 0, 0, 0, 0), True),
        ((2, 3, 2, 6, 19), None, (0, 1, 0, 1, 2), False),
    ],
)
def test_matches_float64(path, dtype, shape, groups, pad, last):
    x = noise(*shape, dtype=dtype) * torch.linspace(0.5, 3, shape[2], device=DEVICE, dtype=dtype)[:, None, None] + 1
    x = channels_last(x) if last else F.pad(x, (1, 2))[..., 1:-2]
    affine = [None if groups is None else noise(shape[1], dtype=dtype, seed=seed) for seed in (1, 2)]
    args = (x, *affine, groups or 1, 1e-6, pad)
    out = PATHS[path](*args)
    assert out.stride() == norm_pad.empty_output(x, pad).stride() and out.stride(1) == 1
    assert error(out, expected(*args)) <= (0 if groups is None else max(torch.finfo(dtype).eps, 1e-6))
    assert not out[:, :, : pad[4]].any()


def test_statistics_hold_when_the_mean_dwarfs_the_spread():
    x = channels_last(noise(1, 32, 1, 40, 40) + 3000)
    args = (x, noise(32, seed=1), None, 8, 1e-6, (1, 1, 1, 1, 0))
    # The mean itself is a float32, good to 1.2e-4 here. Summing raw squares would lose the variance altogether.
    assert error(norm_pad_triton.norm_pad(*args), expected(*args)) < 2e-4


def test_a_constant_frame_gives_the_bias():
    x, bias = torch.full((1, 32, 1, 30, 30), 7.3, device=DEVICE), noise(32)
    out = norm_pad_triton.norm_pad(x, noise(32, seed=1), bias, 8, 1e-6, (0, 0, 0, 0, 0))
    assert error(out, F.silu(bias).view(1, 32, 1, 1, 1).expand_as(x)) < 1e-6


@pytest.mark.gpu
def test_the_far_end_of_more_than_2_31_elements():
    x = torch.randn((1, 9, 1080, 1920, 128), dtype=torch.float16, device=DEVICE).permute(0, 4, 1, 2, 3)
    args = (noise(128, dtype=x.dtype), noise(128, dtype=x.dtype, seed=1), 32, 1e-6)
    out = norm_pad_triton.norm_pad(x, *args, (1, 1, 1, 1, 2))
    assert x.numel() > 2**31
    assert error(out[:, :, -1:, -8:], expected(x[:, :, -1:], *args, (1, 1, 1, 1, 0))[:, :, :, -8:]) < 1e-3
