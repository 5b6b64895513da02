"""Calls of the language model's ops, at any size."""

import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.fused.token.attend import SPLITS, Append, Attend
from comfy_sear.fused.token.delta import Delta
from comfy_sear.fused.token.feed import UNGROUPED, Feed
from comfy_sear.fused.token.project import Projection
from comfy_sear.fused.token.sample import Sample, Sampling, scratch_size
from support import DEVICE, noise


def whole(value):
    return torch.tensor([value], dtype=torch.int32, device=DEVICE)


def unwritten(*shape, dtype=torch.float32):
    return torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)


def feed_call(m, k, dtype=torch.float32, run=0, gate=False, block=0, grouped=UNGROUPED, inverse=False):
    """x and the gate are slices of one wider tensor."""
    x, gates = noise(m, 2 * k, dtype=dtype, seed=k).chunk(2, 1)
    weight, signs = 1 + 0.2 * noise(run, seed=1) if run else None, noise(k, seed=2).sign() if block else None
    return Feed(unwritten(m, k, dtype=dtype), x, weight, 1e-6, gates if gate else None, signs, block, grouped, inverse)


def projection(type_name, n, k, dtype=torch.float32, bias=False, add=False, **feed):
    staged, x, *rest, _ = feed_call(1, k, dtype, **feed)
    out = noise(1, n, dtype=dtype, seed=3) if add else unwritten(1, n, dtype=dtype)
    raw, digits = random_packed("w", (n, k), type_name, DEVICE), torch.zeros(4 * k, dtype=torch.uint8, device=DEVICE)
    return Projection(out, x, raw, type_name, staged, digits, noise(n, seed=4) if bias else None, add, *rest)


def append_call(m, heads, kv_heads, size, pairs, dtype=torch.float32, norm=True, interleaved=False, capacity=40):
    q, k, v = noise(m, 2 * (heads + kv_heads), size, dtype=dtype).split([2 * heads, kv_heads, kv_heads], 1)
    keys, values = (noise(kv_heads, capacity, size, dtype=dtype, seed=seed) for seed in (1, 2))
    angles = 3 * noise(capacity, pairs, seed=3)
    scales = [1 + 0.2 * noise(size, seed=seed) if norm else None for seed in (4, 5)]
    table, queries = torch.stack((angles.cos(), angles.sin()), 2), unwritten(m, heads, size, dtype=dtype)
    return Append(queries, keys, values, q[:, ::2], k, v, whole(capacity - m), table, *scales, 1e-6, interleaved)


def attend_call(heads, kv_heads, size, length, dtype=torch.float32, gate=True, spare=5):
    keys, values = (noise(kv_heads, length + spare, size, dtype=dtype, seed=seed) for seed in (1, 2))
    gates = noise(1, heads, 2 * size, seed=3)[..., size:] if gate else None
    out, partials = unwritten(1, heads, size), unwritten(heads, SPLITS, size + 2)
    return Attend(out, 2 * noise(1, heads, size, dtype=dtype), keys, values, whole(length - 1), gates, partials)


def delta_call(m, key_heads, heads, size, dtype=torch.float32):
    width = (2 * key_heads + heads) * size
    mixed, alpha, beta = noise(m, width + 2 * heads, dtype=dtype).split([width, heads, heads], 1)
    state, history, taps = 0.1 * noise(heads, size, size, seed=1), noise(3, width, seed=2), noise(width, 4, seed=3)
    dt_bias, rate = torch.linspace(-9, 1, heads, device=DEVICE), -noise(heads, seed=4).exp()
    out, staged = unwritten(m, heads, size, dtype=dtype), unwritten(m, width + 4 * heads)
    return Delta(out, state, history, mixed, alpha, beta, taps, dt_bias, rate, staged)


def sample_call(logits, sampling=None, uniforms=(0.3,), seen=()):
    marks = torch.zeros(len(logits), dtype=torch.uint8, device=DEVICE)
    marks[list(seen)] = 1
    settings, uniforms = (
        torch.tensor(v, dtype=torch.float32, device=DEVICE) for v in (sampling or Sampling(), uniforms)
    )
    return Sample(whole(0), whole(0), marks, logits, settings, uniforms, unwritten(scratch_size(len(logits))))
