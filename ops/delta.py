"""A gated delta net's convolution and recurrence, for a prompt or one token."""

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import launcher
from ..fused.token.delta import Delta, advanced, delta_
from .common import UNIT_STEP, ceiling, contiguous, expect, holding, phase, unit_step
from .examples import Inputs

SQUARE = "keys and values of one size, a power of two"


def _describe(call: Delta) -> Traits:
    out, state, history, mixed, alpha, beta, taps, dt_bias, rate, staged = call
    (m, width), (heads, value_size, key_size) = mixed.shape, state.shape
    key_heads, rest = divmod(width - heads * value_size, 2 * key_size)
    if rest or key_heads < 1 or heads % key_heads:
        raise ValueError(f"{width} channels are not q, k and v for a state of shape {list(state.shape)}")
    expect("out", out, (m, heads, value_size), out.dtype)
    for name, tensor in (("alpha", alpha), ("beta", beta)):
        expect(name, tensor, (m, heads), mixed.dtype)
    for name, tensor, shape in (
        ("the state", state, state.shape),
        ("the history", history, (taps.shape[1] - 1, width)),
        ("the taps", taps, (width, taps.shape[1])),
        ("dt_bias", dt_bias, (heads,)),
        ("the rate", rate, (heads,)),
        ("the scratch", staged, (m, width + 4 * heads)),
    ):
        expect(name, tensor, shape, torch.float32)
    if not contiguous(out, state, history, taps, dt_bias, rate, staged):
        raise ValueError("a delta net needs a contiguous result, state, weights and scratch")
    return Traits(
        f"{key_heads} and {heads} heads of {key_size} and {value_size}, {phase(m)}",
        mixed.dtype,
        {"head size": key_size, "taps": taps.shape[1]},
        holding({UNIT_STEP: unit_step(mixed, alpha, beta), SQUARE: key_size == value_size == ceiling(key_size)}),
        (),
        48 * mixed.numel() + 4 * state.nbytes,
    )


def _probe(call: Delta) -> Probe:
    def sample(out: Tensor, state: Tensor, history: Tensor) -> Tensor:
        """Each part at the reference's scale, so that none hides another's error."""
        parts = out[-64:], state, history
        return torch.cat([part.double().flatten() / size for part, size in zip(parts, sizes, strict=True)])[None]

    out, state, history = advanced(call, torch.float64)
    sizes = [part.norm().clamp_min(1e-300) for part in (out[-64:], state, history)]
    return Probe(sample(out, state, history), sample)


def example(
    make: Inputs, m: int = 2, key_heads: int = 1, heads: int = 2, size: int = 32, dtype: torch.dtype = torch.float32
) -> Delta:
    width, noise = (2 * key_heads + heads) * size, make.noise
    mixed, alpha, beta = noise(m, width + 2 * heads, dtype=dtype).split([width, heads, heads], 1)
    state, history, taps = 0.1 * noise(heads, size, size, seed=1), noise(3, width, seed=2), noise(width, 4, seed=3)
    dt_bias, rate = torch.linspace(-9, 1, heads, device=mixed.device), -noise(heads, seed=4).exp()
    out, staged = make.unwritten(m, heads, size, dtype=dtype), make.unwritten(m, width + 4 * heads)
    return Delta(out, state, history, mixed, alpha, beta, taps, dt_bias, rate, staged)


def _variants(make: Inputs, size: int) -> dict[str, Delta]:
    return {"Qwen3.5": example(make, size, 2, 4, 128, torch.bfloat16)}


_NEEDS = Needs(at_least={"head size": 4}, at_most={"head size": 256, "taps": 16}, layout=(UNIT_STEP, SQUARE))
OP = Op(
    "delta",
    Delta,
    Candidate("torch", delta_),
    (Candidate("triton", launcher("token.delta_triton", "delta_"), _NEEDS, allocates=False),),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
