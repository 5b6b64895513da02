import pytest
import torch
import torch.nn.functional as F

from comfy_sear.dispatch import policy
from comfy_sear.fused.conv import norm_pad, norm_pad_triton
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.norm_pad import NormPad
from comfy_sear.ops.norm_pad import OP
from support import DEVICE, HALVES, error, noise

PATHS = {"torch": norm_pad.norm_pad, "triton": norm_pad_triton.norm_pad}
RING = (1, 1, 1, 1)


def expected(call):
    x, (in_time, in_space, dropped) = call.x.double(), call.upsample
    if call.norm == "frame":
        x = torch.stack([F.group_norm(frame, call.groups, eps=call.eps) for frame in x.unbind(2)], 2)
    elif call.norm == "clip":
        x = F.group_norm(x, call.groups, eps=call.eps)
    elif call.norm == "rms":
        x = x / (x.square().mean(1, keepdim=True) + call.eps).sqrt()
    x = x if call.scale is None else x * call.scale[..., None, None, None]
    x = x if call.shift is None else x + call.shift[..., None, None, None]
    x = F.interpolate(F.silu(x) if call.silu else x, scale_factor=(in_time, in_space, in_space))[:, :, dropped:]
    return F.pad(x, (*call.pad, 0, 0), mode="constant" if call.border == "zeros" else call.border)


# The input's shape, whether it is channels-last, the shapes of the scale and shift, and the other arguments.
CASES = {
    "H3": ((2, 64, 3, 5, 9), True, [(64,)] * 2, ("frame", 32, 1e-6, True, RING, "reflect")),
    "ragged tiles and chunks": ((1, 160, 1, 5, 47), True, [(160,)] * 2, ("frame", 32, 1e-6, True, RING, "zeros")),
    "a wide border": ((1, 24, 2, 5, 4), False, [(24,), None], ("frame", 4, 1e-6, True, (3, 0, 2, 1), "reflect")),
    "one group, no SiLU": ((1, 32, 2, 2, 2), True, [None, (32,)], ("frame", 1, 1e-6)),
    "Hunyuan Video": ((2, 64, 3, 5, 9), True, [(64,)] * 2, ("clip", 32, 1e-6, True, RING, "replicate")),
    "Wan": ((1, 96, 2, 2, 300), True, [(96,), None], ("rms", 1, 1e-26, True, RING, "zeros")),
    "LTX": ((2, 2048, 1, 3, 4), True, [(2, 2048)] * 2, ("rms", 1, 1e-8, True, RING, "reflect")),
    "strided RMS": ((1, 40, 2, 3, 4), False, [None] * 2, ("rms", 1, 1e-8, False, (2, 0, 0, 2), "replicate")),
    "pixels": ((2, 3, 2, 6, 19), False, [None] * 2, ("none", 1, 0.0, False, (0, 1, 0, 1), "reflect")),
    "upsampled": ((1, 40, 2, 3, 5), True, [None] * 2, ("none", 1, 0.0, False, RING, "zeros", (1, 2, 0))),
    "upsampled in time": ((2, 8, 3, 2, 3), True, [None] * 2, ("none", 1, 0.0, False, RING, "replicate", (2, 2, 1))),
}


def make(case, dtype):
    shape, last, vectors, rest = CASES[case]
    x = noise(*shape, dtype=dtype) * torch.linspace(0.5, 3, shape[2], device=DEVICE, dtype=dtype)[:, None, None] + 1
    x = channels_last(x) if last else F.pad(x, (1, 2))[..., 1:-2]
    return NormPad(x, *(size and noise(*size, dtype=dtype, seed=seed) for seed, size in enumerate(vectors, 1)), *rest)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize("case", CASES)
def test_matches_float64(path, dtype, case):
    call = make(case, dtype)
    before, out = call.x.clone(), PATHS[path](call)
    assert out.stride() == call.empty_output().stride() and out.stride(1) == 1
    assert error(out, expected(call)) <= (0 if call.norm == "none" else max(torch.finfo(dtype).eps, 1e-6))
    assert torch.equal(call.x, before)


@pytest.mark.parametrize("case", CASES)
def test_the_sampled_reference_is_the_same_function(case):
    call = make(case, torch.float32)
    probe = OP.probe(call)
    assert policy.measure(probe.sample(expected(call)), probe.reference).l2 < 1e-12


@pytest.mark.parametrize("norm", ["frame", "clip"])
def test_statistics_hold_when_the_mean_dwarfs_the_spread(norm):
    call = NormPad(channels_last(noise(1, 32, 2, 20, 40) + 3000), noise(32, seed=1), None, norm, 8, 1e-6, True, RING)
    # The mean itself is a float32, good to 1.2e-4 here. Summing raw squares would lose the variance altogether.
    assert error(norm_pad_triton.norm_pad(call), expected(call)) < 2e-4


def test_a_constant_frame_gives_the_bias():
    x, bias = torch.full((1, 32, 1, 30, 30), 7.3, device=DEVICE), noise(32)
    out = norm_pad_triton.norm_pad(NormPad(x, noise(32, seed=1), bias, "frame", 8, 1e-6, True))
    assert error(out, F.silu(bias).view(1, 32, 1, 1, 1).expand_as(x)) < 1e-6


@pytest.mark.parametrize("path", PATHS)
def test_an_rms_norm_keeps_zeros_and_survives_the_largest_halves(path):
    x = torch.zeros((1, 96, 1, 1, 2), dtype=torch.float16, device=DEVICE)
    x[..., 1] = 65504
    out = PATHS[path](NormPad(x, norm="rms", eps=1e-26))
    assert not out[..., 0].any() and (out[..., 1] == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("norm", ["frame", "clip", "rms"])
def test_the_far_end_of_more_than_2_31_elements(norm):
    x = torch.randn((1, 1, 1080, 1920, 128), dtype=torch.float16, device=DEVICE).repeat(1, 9, 1, 1, 1).movedim(-1, 1)
    call = NormPad(x, noise(128, dtype=x.dtype), noise(128, dtype=x.dtype, seed=1), norm, 32, 1e-6, True, RING)
    out = norm_pad_triton.norm_pad(call)
    assert x.numel() > 2**31
    assert error(out[:, :, -1:, -8:], expected(call._replace(x=x[:, :, -1:]))[:, :, :, -8:]) < 1e-3
