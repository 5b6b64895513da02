import pytest
import torch
import torch.nn.functional as F

from comfy_sear.fused.transformer import activate, activate_triton, add_norm, add_norm_triton
from comfy_sear.fused.transformer.activate import Activate
from comfy_sear.fused.transformer.add_norm import AddNorm
from support import DEVICE, HALVES, error, noise

DTYPES = [torch.float32, *HALVES]


def tolerance(dtype):
    return max(torch.finfo(dtype).eps, 1e-6)


# The leading sizes of the branch, gate, scale and shift; whether it is centred; whether 1 is added to the scale.
RESIDUALS = {
    "Flux": ([(2, 5), (2, 1), (2, 1), (2, 1)], True, True),
    "no branch": ([None, None, (1, 1), (1, 1)], True, True),
    "a modulation for each token": ([(2, 5), None, (2, 5), (1, 5)], True, True),
    "H3": ([(2, 5), (1, 1), (1, 1), None], False, False),
    "bare": ([None] * 4, True, True),
    "only shifted": ([None, None, None, (2, 1)], False, False),
}


@pytest.mark.parametrize("run", [add_norm.add_norm, add_norm_triton.add_norm], ids=["torch", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", RESIDUALS)
def test_add_norm_matches_float64(run, dtype, case):
    sizes, centred, plus_one = RESIDUALS[case]
    x = (noise(2, 8, 200, dtype=dtype) + 2)[:, 3:]
    extras = [size and noise(*size, 600, dtype=dtype, seed=i)[..., 200:400] for i, size in enumerate(sizes, 1)]
    branch, gate, scale, shift = (
        a if t is None else t.double() for t, a in zip(extras, (0, 1, 1 - plus_one, 0), strict=True)
    )
    before, total = x.clone(), x.double() + branch * gate
    normed = (F.layer_norm if centred else F.rms_norm)(total, (200,), eps=1e-5) * (scale + plus_one) + shift
    outputs = run(AddNorm(x, *extras, 1e-5, centred, plus_one))
    for out, reference in zip(outputs, [normed, total][: 2 if sizes[0] else 1], strict=True):
        assert out.is_contiguous() and error(out, reference) < tolerance(dtype)
    assert torch.equal(x, before)


@pytest.mark.parametrize("run", [activate.activate_, activate_triton.activate_], ids=["torch", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function, gated, in_place",
    [("silu", True, True), ("silu", True, False), ("gelu_tanh", False, False), ("gelu_tanh", True, True)],
)
def test_activate_matches_float64_and_stays_in_its_slice(run, dtype, function, gated, in_place):
    whole = noise(5, 3 * 2100, dtype=dtype) * 4
    whole[0, :2] = whole[0, 2100:2102] = torch.tensor([-300.0, 30.0])
    before, (x, out, factor) = whole.clone(), whole.chunk(3, 1)
    source = (out if in_place else x).double()
    reference = (F.silu(source) if function == "silu" else F.gelu(source, approximate="tanh")) * (
        factor if gated else 1
    )
    run(Activate(out, None if in_place else x, factor if gated else None, function))
    assert error(out, reference) < tolerance(dtype)
    assert torch.equal(x, before[:, :2100]) and torch.equal(factor, before[:, 4200:])


@pytest.mark.gpu
def test_the_far_end_of_more_than_2_31_elements():
    x = torch.randn((1, 420_000, 5120), dtype=torch.float16, device=DEVICE)
    end = x[0, -2:].double()
    assert x.numel() > 2**31
    assert error(add_norm_triton.add_norm(AddNorm(x))[0][0, -2:], F.layer_norm(end, (5120,), eps=1e-6)) < 5e-4
    activate_triton.activate_(Activate(x[0], None, None, "silu"))
    assert error(x[0, -2:], F.silu(end)) < 5e-4
