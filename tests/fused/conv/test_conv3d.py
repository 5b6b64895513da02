import dataclasses

import pytest
import torch
import torch.nn.functional as F

from comfy_sear.dispatch import Settings, gates, policy
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.conv3d import Conv
from comfy_sear.fused.conv.conv3d_plans import tile_widths
from comfy_sear.ops.conv3d import OP, PLANS
from support import DEVICE, GPU, HALVES, error, noise, slow

CANDIDATES = {candidate.name: candidate for candidate in (OP.baseline, *OP.candidates)}
del CANDIDATES["cuda.doubled"], CANDIDATES["triton.doubled"]  # see test_doubled.py
EXACT = [name for name, c in CANDIDATES.items() if not c.lossy]
LOSSY = [name for name, c in CANDIDATES.items() if c.lossy and (GPU or c.backend == "triton")]
OURS = [*PLANS, "cuda.wgmma"]
CUBE, UNIT = (3, 3, 3), (1, 1, 1)

# Input, output channels, kernel, stride; then the frames of zeros, the carried ones and the repeats.
SHAPES = {
    "ragged": ((2, 64, 3, 5, 11), 40, CUBE, UNIT, (0, 0, 0)),
    "several tiles": ((1, 64, 3, 14, 21), 272, CUBE, UNIT, (0, 0, 0)),
    "one frame": ((1, 64, 1, 6, 7), 48, (1, 3, 3), UNIT, (0, 0, 0)),
    "pointwise": ((1, 64, 2, 5, 5), 128, UNIT, UNIT, (0, 0, 0)),
    "strided": ((2, 32, 4, 7, 9), 32, CUBE, (2, 2, 2), (0, 1, 0)),
    "strided in space": ((1, 40, 1, 8, 9), 24, CUBE, (1, 2, 2), (2, 0, 0)),
    "pixels": ((1, 3, 2, 10, 10), 96, CUBE, UNIT, (2, 0, 0)),
    "to pixels": ((1, 32, 2, 5, 6), 3, CUBE, UNIT, (1, 1, 0)),
    "to patches": ((2, 32, 1, 11, 19), 12, (1, 3, 3), UNIT, (0, 0, 0)),
    "carried": ((2, 96, 1, 5, 6), 96, CUBE, UNIT, (0, 2, 0)),
    "looking ahead": ((2, 32, 2, 4, 5), 112, CUBE, UNIT, (0, 1, 1)),
    "strided in time": ((1, 32, 4, 4, 5), 176, (3, 1, 1), (2, 1, 1), (2, 0, 0)),
    **{f"{n} wide": ((1, 32, 1, 4, 5), n, (1, 3, 3), UNIT, (0, 0, 0)) for n in (160, 192, 320, 384)},
}


def make(case, dtype, epilogue=True):
    (b, c, t, h, w), n, kernel, stride, (zeros, carried, repeats) = SHAPES[case]
    # Each is part of a longer batch of clips, as in a chunked run. The weight is the end of a longer kernel.
    x, older, newer = (
        channels_last(noise(b, c, t + i, h, w, dtype=dtype, seed=i))[:, :, -k:] for i, k in ((4, t), (5, 1), (6, 1))
    )
    weight = (noise(n, c, 3, *kernel[1:], dtype=dtype, seed=1) / (c * 27) ** 0.5)[:, :, -kernel[0] :]
    call = Conv(
        x, weight, None, None, stride, older if carried > 1 else None, newer if carried else None, zeros, repeats
    )
    residual = noise(*call.empty_output().shape, dtype=dtype, seed=3)
    return call._replace(bias=noise(n, dtype=dtype, seed=2), residual=residual) if epilogue else call


def expected(call):
    x = torch.cat([frames.double() for frames in (call.older, call.newer, call.x) if frames is not None], 2)
    x = F.pad(F.pad(x, (0, 0, 0, 0, 0, call.repeats), mode="replicate"), (0, 0, 0, 0, call.zeros, 0))
    y = F.conv3d(x, call.weight.double(), None if call.bias is None else call.bias.double(), call.stride)
    return y if call.residual is None else y + call.residual


def serves(name, case):
    """Plans are run on every width that they can compute, also where the gates would not spend time on them."""
    (_, c, *_), _, _, stride, _ = SHAPES[case]
    if name == "cuda.wgmma":
        return max(stride[1:]) == 1 and c % 8 == 0
    return name not in PLANS or not PLANS[name].tma or (max(stride[1:]) == 1 and c % 32 == 0)


def skip_unless_the_device_fits(name, call):
    candidate = CANDIDATES[name]
    candidate = dataclasses.replace(candidate, needs=dataclasses.replace(candidate.needs, multiples={}, worthwhile={}))
    settings = Settings("fast", "triton" if name in PLANS else "auto")
    if candidate.backend in ("triton", "kitchen", "cuda") and (
        reason := gates.refusal(candidate, [], OP.describe(call), describe_device(DEVICE), settings)
    ):
        assert any(word in reason for word in ("sm_", "shared memory", "comfy-kitchen", "CUDA GPU", "NVRTC")), reason
        pytest.skip(reason)


def repeats(name, case):
    """These plans differ from triton.tma_128x192 and triton.gather_k32 only in the size of a tile."""
    return name.endswith(("128x256", "256x192", "256x96", "k64")) and case not in ("ragged", "carried")


@pytest.mark.parametrize(
    "name, case",
    [slow(name, case, when=repeats(name, case)) for name in EXACT for case in SHAPES if serves(name, case)],
)
def test_matches_float64(name, case):
    dtype = HALVES[list(SHAPES).index(case) % len(HALVES)]
    call = make(case, dtype, epilogue=case != "one frame")
    skip_unless_the_device_fits(name, call)
    tensors = [arg for arg in call if isinstance(arg, torch.Tensor)]
    before, out = [tensor.clone() for tensor in tensors], CANDIDATES[name].run(*call)
    assert out.stride() == call.empty_output().stride()
    # Ours round once, which costs about a fifth of eps. Torch rounds after the sum, the bias and the residual.
    assert error(out, expected(call)) < torch.finfo(dtype).eps * (0.25 if name in OURS else 0.5)
    assert all(map(torch.equal, before, tensors))


@pytest.mark.parametrize("case", SHAPES)
def test_the_sampled_reference_is_the_same_function(case):
    call = make(case, torch.float32)
    probe = OP.probe(call)
    assert policy.measure(probe.sample(expected(call)), probe.reference).l2 < 1e-12


@pytest.mark.parametrize("widest", [192, 256])
def test_the_table_of_tile_widths(widest):
    table = {
        96: (1, (64, 32)),
        112: (1, (64, 32, 16)),
        160: (1, (128, 32)),
        176: (1, (128, 32, 16)),
        192: (1, (128, 64)),
        320: (2, (128, 32)),
        384: (3, (128,)),
        640: (5, (128,)),
        3: (1, (16,)),
        24: (1, (32,)),
        40: (1, (32, 16)),
    }
    assert {channels: tile_widths(channels, widest) for channels in table} == table


@pytest.mark.parametrize("name", PLANS)
def test_any_width_is_covered_with_room_for_a_pipeline(name):
    plan = PLANS[name]
    for channels in range(1, 4200):
        tiling = plan.tiling(64, channels)
        width = sum(tiling.widths)
        assert (tiling.across - 1) * width < channels <= tiling.across * width and width <= plan.widest
        assert tiling.stages >= 2 and len(tiling.widths) <= 3


def emulate_fp16_sum(call, step):
    """Add `step` exact products at a time to an fp16 sum, taps outermost and channels innermost."""
    patches = call.x.double().unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1).permute(0, 2, 3, 4, 5, 6, 7, 1).flatten(4)
    filters = call.weight.double().permute(0, 2, 3, 4, 1).flatten(1)
    total = torch.zeros((*patches.shape[:4], len(filters)), dtype=torch.float16, device=DEVICE)
    for a, b in zip(patches.split(step, -1), filters.split(step, -1), strict=True):
        # A tensor core rounds the running sum; the interpreter rounds the partial product first.
        total = (total + a @ b.T).half() if GPU else total + (a @ b.T).half()
    return ((total.float() + call.bias).movedim(-1, 1) + call.residual).half()


@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_kernel_is_no_worse_than_its_own_rounding(name):
    call = make("several tiles", torch.float16)
    skip_unless_the_device_fits(name, call)
    out, exact = CANDIDATES[name].run(*call), expected(call)
    emulated = emulate_fp16_sum(call, step=16 if GPU else PLANS[name].depth)
    assert error(out, exact) <= 1.1 * error(emulated, exact)
    if name in PLANS:
        assert error(out, emulated) < 0.5 * error(emulated, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in EXACT if name in OURS])
def test_the_far_end_of_more_than_2_31_elements(name):
    x = torch.randn((1, 11, 1082, 1922, 128), dtype=torch.float16, device=DEVICE).permute(0, 4, 1, 2, 3)
    call = Conv(x, noise(128, 128, 3, 3, 3, dtype=x.dtype) / 60, noise(128, dtype=x.dtype))
    skip_unless_the_device_fits(name, call)
    out = CANDIDATES[name].run(*call)
    assert out.numel() > 2**31
    assert error(out[:, :, -1:, -4:, -30:], expected(call._replace(x=x[:, :, -3:, -6:, -32:]))) < 2.5e-4
