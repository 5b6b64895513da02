import dataclasses

import pytest
import torch
import torch.nn.functional as F
from comfy_kitchen.backends import eager

from comfy_sear.dispatch import Dispatcher, Settings, backends
from comfy_sear.dispatch.backends import KITCHEN
from comfy_sear.fused import kitchen
from comfy_sear.fused.transformer import (
    activate,
    activate_triton,
    add_norm,
    add_norm_triton,
    gated_add,
    gated_add_triton,
)
from comfy_sear.fused.transformer.activate import Activate
from comfy_sear.fused.transformer.add_norm import AddNorm
from comfy_sear.ops.add_norm import OP
from support import DEVICE, GPU, HALVES, error, noise, verdicts
from support.examples import MAKE
from support.injected import CARD

ADD_NORMS = {"torch": add_norm.add_norm, "triton": add_norm_triton.add_norm, "kitchen": kitchen.add_norm}
DTYPES = [torch.float32, *HALVES]


def tolerance(dtype):
    return max(torch.finfo(dtype).eps, 1e-6)


# The leading sizes of the branch, gate, scale and shift; whether it is centred; whether 1 is added to the scale.
RESIDUALS = {
    "Flux": ([(2, 5), (2, 1), (2, 1), (2, 1)], True, True),
    "no branch": ([None, None, (1, 1), (1, 1)], True, True),
    "a modulation for each token": ([(2, 5), None, (2, 5), (1, 5)], True, True),
    "RMS, modulated": ([(2, 5), (2, 1), (1, 1), (2, 1)], False, True),
    "only scaled": ([None, None, (2, 1), None], True, True),
    "H3": ([(2, 5), (1, 1), (1, 1), None], False, False),
    "bare": ([None] * 4, True, True),
    "only shifted": ([None, None, None, (2, 1)], False, False),
}


@pytest.fixture
def kitchens_kernels(monkeypatch):
    """Without a GPU, its torch versions stand in, in float32 since its CUDA kernels round only their result."""

    def stand_in(function):
        return lambda x, scale, shift, eps: getattr(eager, function)(x.float(), scale.float(), shift.float(), eps).to(x)

    if not GPU:
        monkeypatch.setattr(kitchen, "_cuda", stand_in)
    elif problem := KITCHEN.problem("adaln", "rms_adaln"):
        pytest.skip(problem.reason)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "name, case", [(name, case) for name in ADD_NORMS for case in RESIDUALS if (name, case) != ("kitchen", "H3")]
)
def test_add_norm_matches_float64(name, case, dtype, request):
    if name == "kitchen":
        request.getfixturevalue("kitchens_kernels")
    sizes, centred, plus_one = RESIDUALS[case]
    x = (noise(2, 8, 200, dtype=dtype) + 2)[:, 3:]
    extras = [size and noise(*size, 600, dtype=dtype, seed=i)[..., 200:400] for i, size in enumerate(sizes, 1)]
    branch, gate, scale, shift = (
        a if t is None else t.double() for t, a in zip(extras, (0, 1, 1 - plus_one, 0), strict=True)
    )
    before, total = x.clone(), x.double() + branch * gate
    normed = (F.layer_norm if centred else F.rms_norm)(total, (200,), eps=1e-5) * (scale + plus_one) + shift
    outputs = ADD_NORMS[name](AddNorm(x, *extras, 1e-5, centred, plus_one))
    for out, reference in zip(outputs, [normed, total][: 2 if sizes[0] else 1], strict=True):
        assert out.is_contiguous() and error(out, reference) < tolerance(dtype)
    assert torch.equal(x, before)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wide", [False, True], ids=["Z-Image", "Krea 2"])
@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_weighted_norm_is_modulated(name, wide, dtype):
    x, branch = (noise(2, 5, 200, dtype=dtype, seed=seed) for seed in range(2))
    gate, scale, shift = noise(2, 1, 600, dtype=dtype, seed=2).chunk(3, 2)
    weight = 1 + noise(200, dtype=torch.float32 if wide else dtype, seed=3) / 2
    normed, total = ADD_NORMS[name](AddNorm(x, branch, gate, scale, shift, 1e-5, False, True, weight))
    expected = (
        F.rms_norm(x.double() + branch.double() * gate, (200,), weight.double(), 1e-5) * (1 + scale.double()) + shift
    )
    assert normed.dtype == total.dtype == dtype and error(normed, expected) < tolerance(dtype)


@pytest.mark.parametrize(
    "change, winner, refusal",
    [
        (lambda call: call, "kitchen.adaln", None),
        (lambda call: call._replace(centred=False), "kitchen.rms_adaln", "needs a LayerNorm"),
        (lambda call: call._replace(plus_one=False), None, "needs a norm without weights"),
        (
            lambda call: call._replace(shift=noise(97, dtype=call.x.dtype)[None, None, 1:]),
            None,
            "needs 16-byte alignment",
        ),
    ],
    ids=["LayerNorm", "RMSNorm", "weights", "unaligned"],
)
def test_kitchen_serves_the_modulated_norms_and_passes_strict(change, winner, refusal, kitchens_kernels, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setitem(backends.TABLE, "kitchen", dataclasses.replace(KITCHEN, problem=lambda *functions: None))
    dispatcher, op = Dispatcher(describe_device=lambda _: CARD), dataclasses.replace(OP, candidates=OP.candidates[1:])
    dispatcher.call(op, Settings(), change(OP.example(MAKE)))
    (choice,) = dispatcher.report(DEVICE)["ops"]
    assert choice["chosen"] == (winner or "torch"), choice
    assert verdicts(choice)["kitchen.adaln"]["reason"] == (
        refusal or "is the first correct candidate in the fixed order"
    )


@pytest.mark.parametrize("run", [activate.activate_, activate_triton.activate_], ids=["torch", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "function, gated, in_place",
    [
        ("silu", True, True),
        ("silu", True, False),
        ("gelu_tanh", False, False),
        ("gelu_tanh", True, True),
        ("gelu", True, False),
        ("sigmoid", True, True),
    ],
)
def test_activate_matches_float64_and_stays_in_its_slice(run, dtype, function, gated, in_place):
    whole = noise(5, 3 * 2100, dtype=dtype) * 4
    whole[0, :2] = whole[0, 2100:2102] = torch.tensor([-300.0, 30.0])
    before, (x, out, factor) = whole.clone(), whole.chunk(3, 1)
    source = (out if in_place else x).double()
    kind = "tanh" if function == "gelu_tanh" else "none"
    reference = F.gelu(source, approximate=kind) if "gelu" in function else getattr(F, function)(source)
    reference = reference * (factor if gated else 1)
    run(Activate(out, None if in_place else x, factor if gated else None, function))
    assert error(out, reference) < tolerance(dtype)
    assert torch.equal(x, before[:, :2100]) and torch.equal(factor, before[:, 4200:])


@pytest.mark.parametrize("run", [gated_add.gated_add_, gated_add_triton.gated_add_], ids=["torch", "triton"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gates", [(1, 1), (2, 1), (2, 3)])
@pytest.mark.parametrize("in_place", [False, True])
def test_gated_add_matches_float64_and_stays_in_its_tokens(run, dtype, gates, in_place):
    whole, gate = noise(2, 9, 1100, dtype=dtype), noise(*gates, 2200, dtype=dtype, seed=1)[..., 1100:]
    before, (x, out, branch) = whole.clone(), whole.chunk(3, 1)
    reference = (out if in_place else x).double() + branch.double() * gate
    run(gated_add.GatedAdd(out, None if in_place else x, branch, gate))
    assert error(out, reference) < tolerance(dtype)
    assert torch.equal(x, before[:, :3]) and torch.equal(branch, before[:, 6:])


@pytest.mark.gpu
def test_the_far_end_of_more_than_2_31_elements():
    x = torch.randn((1, 420_000, 5120), dtype=torch.float16, device=DEVICE)
    end = x[0, -2:].double()
    assert x.numel() > 2**31
    assert error(add_norm_triton.add_norm(AddNorm(x))[0][0, -2:], F.layer_norm(end, (5120,), eps=1e-6)) < 5e-4
    activate_triton.activate_(Activate(x[0], None, None, "silu"))
    assert error(x[0, -2:], F.silu(end)) < 5e-4
