"""A convolution that upsamples its input as it reads it."""

import pytest
import torch
import torch.nn.functional as F

from comfy_sear.dispatch import Settings, gates, policy
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.conv3d import Conv
from comfy_sear.ops.conv3d import OP
from support import DEVICE, GPU, error, noise

# The interpreter cannot round to bf16, so there float32 holds bf16's values, and only the weights' sums are rounded.
DTYPE = torch.bfloat16 if GPU else torch.float32
LIMIT = 0.22 * torch.finfo(torch.bfloat16 if GPU else torch.float16).eps
KERNELS = ["triton.doubled", pytest.param("cuda.doubled", marks=[pytest.mark.gpu, pytest.mark.hopper])]

# Input without its border, output channels, taps in time; then the frames of zeros, the carried ones and the repeats.
SHAPES = {
    "an image": ((1, 64, 1, 9, 15), 48, 1, (0, 0, 0)),
    "one pixel": ((1, 32, 1, 1, 1), 16, 1, (0, 0, 0)),
    "clips": ((2, 32, 2, 3, 5), 160, 3, (0, 2, 0)),
    "zeros and repeats": ((1, 160, 1, 2, 3), 16, 3, (1, 1, 1)),
    "ragged": ((2, 20, 2, 4, 3), 7, 1, (0, 0, 0)),
}


def values(*shape, seed, scale=1.0):
    return (noise(*shape, seed=seed) * scale).bfloat16().to(DTYPE)


def make(case, x_scale=1.0, weight_scale=1.0):
    (b, c, t, h, w), n, kt, (zeros, carried, repeats) = SHAPES[case]
    clip = channels_last(values(b, c, t + 3, h + 2, w + 2, seed=0, scale=x_scale))
    weight = values(n, c, 3, 3, 3, seed=1, scale=weight_scale / (9 * kt * c) ** 0.5)[:, :, -kt:]
    older, newer = (clip[:, :, i : i + 1] if carried > 1 - i else None for i in (0, 1))
    bias = values(n, seed=2, scale=x_scale * weight_scale)
    return Conv(clip[:, :, 3:], weight, bias, None, (1, 1, 1), older, newer, zeros, repeats, doubled=True)


def expected(call):
    x = torch.cat([frames.double() for frames in (*call.carried, call.x)], 2)
    x = F.pad(F.pad(x, (0, 0, 0, 0, 0, call.repeats), mode="replicate"), (0, 0, 0, 0, call.zeros, 0))
    x = F.interpolate(x, scale_factor=(1, 2, 2))[..., 1:-1, 1:-1]
    return F.conv3d(x, call.weight.double(), None if call.bias is None else call.bias.double())


@pytest.mark.parametrize("case", SHAPES)
@pytest.mark.parametrize("name", [*KERNELS, "torch", "cudnn.channels_last"])
def test_matches_float64(name, case):
    if (name, case) == ("cuda.doubled", "ragged"):
        pytest.skip("needs channels in multiples of 32 and 16")
    call = make(case)._replace(bias=None) if case == "clips" else make(case)
    out = OP.named(name).kernel(call)
    assert out.stride() == call.empty_output().stride()
    rounding = error(expected(call).to(DTYPE), expected(call))
    limit = (1.03 if "doubled" in name else 1.7) * rounding if GPU else LIMIT
    assert error(out, expected(call)) < limit


@pytest.mark.parametrize("x_scale, weight_scale", [(1e9, 1.0), (1e-9, 1e-9), (1.0, 1e7), (1e30, 1e-20)])
@pytest.mark.parametrize("name", KERNELS)
def test_values_beyond_the_range_of_fp16_lose_nothing(name, x_scale, weight_scale):
    call = make("an image", x_scale, weight_scale)
    call.weight[3] *= 2.0**-30
    call.bias[3] = 0
    out, exact = OP.named(name).kernel(call), expected(call)
    assert error(out, exact) < LIMIT and error(out[:, 3], exact[:, 3]) < 1.2 * LIMIT


@pytest.mark.parametrize("name", KERNELS)
def test_an_outlier_or_a_nan_leaves_the_other_pixels_right(name):
    for value in (2.0**24, torch.inf, torch.nan):
        call = make("an image")
        exact = expected(call)
        call.x[0, 0, 0, 0, 0] = value
        out = OP.named(name).kernel(call)
        assert error(out[..., 1:, :], exact[..., 1:, :]) < LIMIT
        assert bool(out[..., 0, 0].isfinite().all()) == (value == 2.0**24)


@pytest.mark.parametrize("name", KERNELS)
def test_a_blank_clip_gives_the_bias(name):
    call = make("one pixel")
    out = OP.named(name).kernel(call._replace(x=torch.zeros_like(call.x)))
    assert torch.equal(out, call.bias.view(1, -1, 1, 1, 1).expand_as(out))


@pytest.mark.parametrize("case", SHAPES)
def test_the_sampled_reference_is_the_same_function_also_on_a_strip(case):
    for call in (make(case), OP.part(0.01, make(case)), OP.part(0.5, make(case))):
        OP.describe(call)
        probe = OP.probe(call)
        assert policy.measure(probe.sample(expected(call)), probe.reference).l2 < 1e-12


def test_only_kernels_that_upsample_are_offered_it_and_they_nothing_else():
    call = make("an image")
    call = call._make(arg.bfloat16() if isinstance(arg, torch.Tensor) else arg for arg in call)
    offered = [
        set(gates.admit(OP, Settings("fast", "triton"), each, describe_device(DEVICE)).by_name)
        for each in (call, call._replace(doubled=False))
    ]
    for_both = {"torch", "cudnn.channels_last"} if GPU else {"torch"}
    assert offered[0] - for_both - {"cuda.doubled"} == {"triton.doubled"} and offered[0] & offered[1] == for_both
    with pytest.raises(ValueError, match="a doubled clip takes a 3x3 kernel"):
        OP.describe(call._replace(stride=(1, 2, 2)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", KERNELS)
def test_the_far_end_of_more_than_2_31_elements(name):
    x = torch.randn((1, 33, 542, 962, 128), dtype=DTYPE, device=DEVICE).permute(0, 4, 1, 2, 3)
    call = Conv(x, values(32, 128, 1, 3, 3, seed=1, scale=0.03), doubled=True)
    out = OP.named(name).kernel(call)
    assert min(x.numel(), out.numel()) > 2**31
    assert error(out[:, :, -1:, -8:, -60:], expected(call._replace(x=x[:, :, -1:, -6:, -32:]))) < 1.05 * LIMIT
