"""Running one candidate of the linear op directly, at any size."""

import pytest
import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch import Settings, gates, policy
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.fused.linear.reference import Linear
from comfy_sear.fused.quant.decode import decode
from comfy_sear.gguf import BLOCK_TYPES
from comfy_sear.ops import linear
from comfy_sear.ops.common import ROW_BOUND
from support import DEVICE, HALVES, noise

CANDIDATES = {candidate.name: gates.at_any_size(candidate) for candidate in linear.OP.candidates}
QUANTISED = [name for name, kind in BLOCK_TYPES.items() if kind.plain_dtype is None]
HALF = HALVES[-1]


def refusal(name, args):
    traits, card = linear.OP.describe(Linear(*args)), describe_device(DEVICE)
    return gates.refusal(CANDIDATES[f"triton.{name}"], [], traits, card, Settings("fast", "triton"))


def arguments(type_name, m, dtype, n=72, k=768, rank=24):
    x = noise(1, m, 2 * k, dtype=dtype)[..., ::2]  # batched and strided
    extras = [noise(*shape, dtype=dtype, seed=1) / 12 for shape in ((n,), (rank, k), (n, rank))]
    return Linear(x, random_packed("w", (n, k), type_name, DEVICE), type_name, *extras)


def run(name, args):
    if reason := refusal(name, args):
        assert "sm_" in reason or "shared memory" in reason, reason
        pytest.skip(reason)
    y = CANDIDATES[f"triton.{name}"].run(*args)
    assert y.dtype == args[0].dtype and y.is_contiguous() and y.shape[:-1] == args[0].shape[:-1]
    return y[0]


def expected(args):
    x, raw, type_name, bias, down, up = args[:6]
    return x[0].double() @ (decode(raw, type_name, torch.float64) + up.double() @ down.double()).T + bias.double()


def assert_within_policy(y, args, lossy):
    reference = expected(args)
    stock = policy.measure(linear.OP.baseline.run(*args)[0], reference)
    assert policy.violation(policy.measure(y, reference), stock, ROW_BOUND if lossy else None) is None
