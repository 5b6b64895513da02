"""Attention in float64, the rounding of Sear's 8-bit kernels in torch, and the op at any size."""

import dataclasses

import torch
import torch.nn.functional as F

from comfy_sear.dispatch import Settings, gates, policy
from comfy_sear.dispatch.environment import describe_device
from comfy_sear.fused.attention.arguments import Attention, padded
from comfy_sear.fused.attention.made_up import trained_like
from comfy_sear.ops.attention import OP
from support import DEVICE, GPU

HALF = torch.bfloat16 if GPU else torch.float16


def like_trained(queries, keys, heads=2, d=128, batch=1, k_heads=None, dtype=HALF):
    tensors = trained_like((batch, queries, heads, d), (batch, keys, k_heads or heads, d), dtype, DEVICE)
    return Attention(*tensors, None, d**-0.5)


def _heads_first(call):
    group = call.q.shape[2] // call.k.shape[2]
    return (x.transpose(1, 2).double() for x in (call.q, *(x.repeat_interleave(group, 2) for x in call[1:3])))


def exact(call):
    q, k, v = _heads_first(call)
    scores = q @ k.mT * call.scale
    if call.mask is not None:
        scores = scores.masked_fill(~call.mask, -torch.inf) if call.mask.dtype == torch.bool else scores + call.mask
    return (scores.softmax(3) @ v).transpose(1, 2)


def errors(got, expected):
    """Over all, and of the worst token."""
    difference, size = (x.flatten(2).norm(dim=2) for x in (got.double() - expected, expected))
    return float(difference.norm() / size.norm()), float((difference / size).max())


def _rotated(x):
    span, matrix = x.shape[3], torch.ones(1, 1)
    while len(matrix) < span:
        matrix = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), matrix)
    signs = 1 - 2 * (torch.arange(span) ** 3 * 37 >> 6 & 1)
    return x @ (signs[:, None] * matrix).to(x) / span**0.5


def _int8(x, dims):
    scale = x.abs().amax(dims, keepdim=True).clamp(min=1e-30) / 127
    return (x / scale).round() * scale


def emulated(call, plan, rotate=_rotated):
    d = call.q.shape[3]
    q, k, v = (F.pad(x, (0, padded(d) - d)) for x in _heads_first(call))
    sample = torch.arange(plan.keys) * k.shape[2] // plan.keys
    q, k = _int8(rotate(q), 3), rotate(k - k[:, :, sample].mean(2, keepdim=True))
    v = v - (mean := v[:, :, sample].mean(2, keepdim=True))
    spread = v[:, :, sample].abs().amax(2, keepdim=True)
    spread = spread.clamp(min=(spread.amax(3, keepdim=True) / 64).clamp(min=1e-12))

    def rounded_values(tile):
        scales = spread * (tile / spread).abs().amax((2, 3), keepdim=True).clamp(min=1) / plan.largest_value
        return (tile / scales).to(torch.float8_e4m3fn if plan.fp8 else torch.float16).double() * scales

    v = torch.cat([rounded_values(tile) for tile in v.split(plan.keys, 2)], 2)
    tiles = [q @ _int8(tile, (2, 3)).mT * call.scale for tile in k.split(plan.keys, 2)]
    peak, weights = torch.cat(tiles, 3).amax(3, keepdim=True), []
    for scores in tiles:
        best = scores.amax(3, keepdim=True)
        if plan.fp8:
            top = float(torch.tensor(plan.largest_weight).to(torch.float8_e4m3fn).view(torch.uint8))
            codes = (top + 8 * (scores - best) / torch.tensor(2.0).log()).round().clamp(min=0)
            rounded = codes.to(torch.uint8).view(torch.float8_e4m3fn).double()
        else:
            rounded = (scores - best).exp()
        weights.append(rounded * (best - peak).exp())
    weights = torch.cat(weights, 3)
    return (weights @ v / weights.sum(3, keepdim=True) + mean)[..., :d].transpose(1, 2)


def refusal(name, call):
    candidate, settings = gates.at_any_size(OP.named(name)), Settings("fast", "triton")
    return gates.refusal(candidate, call[:3], OP.describe(call), describe_device(DEVICE), settings)


def offer(monkeypatch, *candidates):
    """Only these, by name or whole, and however small the call."""
    chosen = [OP.named(each) if isinstance(each, str) else each for each in candidates]
    fitted = (dataclasses.replace(gates.at_any_size(each), arguments=Attention) for each in chosen)
    monkeypatch.setitem(vars(OP), "candidates", tuple(fitted))


def errors_of(call, *names):
    """Of these candidates, against float64."""
    expected = exact(call).flatten(0, 2)
    return [policy.measure(OP.named(name).kernel(call).flatten(0, 2), expected) for name in names]
