import dataclasses

import pytest
import torch
import torch.nn.functional as F

from comfy_sear.dispatch import Settings, gates
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.dispatch.ops.conv3d import OP, PLANS
from comfy_sear.fused.conv3d import channels_last, empty_output
from support import DEVICE, GPU, HALVES, error, noise

CANDIDATES = {candidate.name: candidate for candidate in (OP.established, *OP.challengers)}
EXACT = [name for name, c in CANDIDATES.items() if not c.needs.lossy and (GPU or c.backend != "cudnn")]
LOSSY = [name for name, c in CANDIDATES.items() if c.needs.lossy and (GPU or c.backend == "triton")]

# input, output channels, kernel, stride
SHAPES = {
    "ragged": ((2, 64, 4, 9, 11), 40, (3, 3, 3), (1, 1, 1)),
    "several tiles": ((1, 128, 3, 18, 21), 136, (3, 3, 3), (1, 1, 1)),
    "one frame": ((1, 64, 1, 6, 7), 48, (1, 3, 3), (1, 1, 1)),
    "pointwise": ((1, 64, 2, 5, 5), 128, (1, 1, 1), (1, 1, 1)),
    "strided": ((2, 32, 7, 9, 11), 32, (3, 3, 3), (2, 2, 2)),
    "strided in space": ((1, 40, 4, 8, 9), 24, (3, 3, 3), (1, 2, 2)),
    "pixels": ((1, 3, 4, 10, 10), 128, (3, 3, 3), (1, 1, 1)),
}


def arguments(shape, n, kernel, stride, dtype, epilogue=True):
    x = channels_last(noise(*shape, dtype=dtype))
    weight = noise(n, shape[1], *kernel, dtype=dtype, seed=1) / (shape[1] * 27) ** 0.5
    residual = noise(*empty_output(x, weight, stride).shape, dtype=dtype, seed=3)
    return x, weight, noise(n, dtype=dtype, seed=2) if epilogue else None, residual if epilogue else None, stride


def expected(x, weight, bias, residual, stride):
    y = F.conv3d(x.double(), weight.double(), None if bias is None else bias.double(), stride)
    return y if residual is None else y + residual


def serves(name, shape):
    """Plans are run on every width that they can compute, also where the gates would not spend time on them."""
    (_, c, *_), _, _, stride = SHAPES[shape]
    return name not in PLANS or not PLANS[name].tma or (max(stride) == 1 and c % 64 == 0)


def skip_unless_the_device_fits(name, args):
    candidate = CANDIDATES[name]
    candidate = dataclasses.replace(candidate, needs=dataclasses.replace(candidate.needs, multiples={}, at_most={}))
    settings = Settings("fast", "triton" if name in PLANS else "auto")
    if name != "torch" and (
        reason := gates.refusal(candidate, [], OP.describe(*args), describe_device(DEVICE), settings)
    ):
        assert any(word in reason for word in ("sm_", "shared memory", "comfy-kitchen")), reason
        pytest.skip(reason)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name, shape", [(name, shape) for name in EXACT for shape in SHAPES if serves(name, shape)])
def test_matches_float64(name, shape, dtype):
    args = arguments(*SHAPES[shape], dtype, epilogue=shape != "one frame")
    skip_unless_the_device_fits(name, args)
    before = [arg.clone() for arg in args[:4] if arg is not None]
    out = CANDIDATES[name].run(*args)
    assert out.stride() == empty_output(args[0], args[1], args[4]).stride()
    # Ours round once, which costs about a fifth of eps. Torch rounds after the sum, the bias and the residual.
    assert error(out, expected(*args)) < torch.finfo(dtype).eps * (0.25 if name in PLANS else 0.5)
    assert all(map(torch.equal, before, [arg for arg in args[:4] if arg is not None]))


def emulate_fp16_sum(x, weight, bias, residual, step):
    """Add `step` exact products at a time to an fp16 sum, taps outermost and channels innermost."""
    patches = x.double().unfold(2, 3, 1).unfold(3, 3, 1).unfold(4, 3, 1).permute(0, 2, 3, 4, 5, 6, 7, 1).flatten(4)
    filters = weight.double().permute(0, 2, 3, 4, 1).flatten(1)
    total = torch.zeros((*patches.shape[:4], len(weight)), dtype=torch.float16, device=DEVICE)
    for a, b in zip(patches.split(step, -1), filters.split(step, -1), strict=True):
        # A tensor core rounds the running sum; the interpreter rounds the partial product first.
        total = (total + a @ b.T).half() if GPU else total + (a @ b.T).half()
    return ((total.float() + bias).movedim(-1, 1) + residual).half()


@pytest.mark.parametrize("name", LOSSY)
def test_a_lossy_kernel_is_no_worse_than_its_own_rounding(name):
    args = arguments(*SHAPES["several tiles"], torch.float16)
    skip_unless_the_device_fits(name, args)
    out, exact = CANDIDATES[name].run(*args), expected(*args)
    emulated = emulate_fp16_sum(*args[:4], step=16 if GPU else PLANS[name].block_k)
    assert error(out, exact) <= 1.1 * error(emulated, exact)
    if name in PLANS:
        assert error(out, emulated) < 0.5 * error(emulated, exact)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in EXACT if name in PLANS])
def test_the_far_end_of_more_than_2_31_elements(name):
    x = torch.randn((1, 11, 1082, 1922, 128), dtype=torch.float16, device=DEVICE).permute(0, 4, 1, 2, 3)
    args = (x, noise(128, 128, 3, 3, 3, dtype=x.dtype) / 60, noise(128, dtype=x.dtype), None, (1, 1, 1))
    skip_unless_the_device_fits(name, args)
    out = CANDIDATES[name].run(*args)
    assert out.numel() > 2**31
    assert error(out[:, :, -1:, -4:, -30:], expected(x[:, :, -3:, -6:, -32:], *args[1:])) < 2.5e-4
