"""A language model's q/k norms and RoPE, with the keys and values going straight into the cache."""

import torch
from torch import Tensor

from ..dispatch.entry import expose
from ..dispatch.op import Candidate, Needs, Op, Probe, Traits
from ..fused.runtime import launcher
from ..fused.token.attend import Append, append_, appended, places
from .common import contiguous, expect, holding, phase, present, sample_points, unit_step
from .examples import Inputs

DENSE_HEADS = "contiguous heads"


def _describe(call: Append) -> Traits:
    queries, keys, values, q, k, v, position, table, q_scale, k_scale, _, interleaved = call
    (m, heads, size), (capacity, pairs, _), kv_heads = q.shape, table.shape, 0 if keys is None else len(keys)
    expect("the queries", queries, q.shape, queries.dtype)
    if len({each is None for each in (keys, values, k, v)}) > 1:
        raise ValueError("the cache and the new keys and values must all be given, or none of them")
    for name, cache, new in (("keys", keys, k), ("values", values, v)):
        expect(f"the cached {name}", cache, (kv_heads, capacity, size), queries.dtype)
        expect(f"the new {name}", new, (m, kv_heads, size), q.dtype)
    expect("the position", position, (1,), torch.int32)
    expect("the table", table, (capacity, min(pairs, size // 2), 2), torch.float32)
    for scale in (q_scale, k_scale):
        expect("a norm's weight", scale, (size,), torch.float32)
    if not contiguous(queries, keys, values, table, q_scale, k_scale):
        raise ValueError("the queries, the cache, the table and the norms' weights must be contiguous")
    return Traits(
        f"{heads} and {kv_heads} heads of {size}, {2 * pairs} rotated{' in pairs' * interleaved}, {phase(m)}",
        queries.dtype,
        {},
        holding({DENSE_HEADS: unit_step(q) and (k is None or v is None or contiguous(k[0], v[0]))}),
        present(norm=q_scale),
        24 * m * (heads + kv_heads) * size,
    )


def _probe(call: Append) -> Probe:
    (rows,) = sample_points(call.q.shape[:1], 8, call.q.device)
    at = places(call)[rows]

    def sample(queries: Tensor, *caches: Tensor | None) -> Tensor:
        stored = (cache[:, at].transpose(0, 1) for cache in caches if cache is not None)
        return torch.cat([queries[rows], *stored], 1).flatten(1)

    return Probe(torch.cat(appended(call, torch.float64), 1)[rows].flatten(1), sample)


def example(
    make: Inputs, m: int = 2, heads: int = 2, kv_heads: int = 1, size: int = 32, pairs: int = 16,
    dtype: torch.dtype = torch.float32, norm: bool = True, interleaved: bool = False, capacity: int = 40,
) -> Append:  # fmt: skip
    """The tokens go into the cache's last places."""
    q, k, v = make.noise(m, 2 * (heads + kv_heads), size, dtype=dtype).split([2 * heads, kv_heads, kv_heads], 1)
    keys, values = (make.noise(kv_heads, capacity, size, dtype=dtype, seed=seed) for seed in (1, 2))
    angles, position = 3 * make.noise(capacity, pairs, seed=3), make.integer(capacity - m)
    q_scale, k_scale = (1 + 0.2 * make.noise(size, seed=seed) if norm else None for seed in (4, 5))
    table, queries = torch.stack((angles.cos(), angles.sin()), 2), make.unwritten(m, heads, size, dtype=dtype)
    return Append(queries, keys, values, q[:, ::2], k, v, position, table, q_scale, k_scale, 1e-6, interleaved)


def _variants(make: Inputs, size: int) -> dict[str, Append]:
    call = example(make, size, 4, 2, 256, 32, torch.bfloat16)
    return {"Qwen3.5": call, "only queries": call._replace(keys=None, values=None, k=None, v=None, k_scale=None)}


_NEEDS = Needs(layout=(DENSE_HEADS,), epilogues=("norm",))
OP = Op(
    "append",
    Append,
    Candidate("torch", append_),
    (Candidate("triton", launcher("token.attend_triton", "append_"), _NEEDS, allocates=False),),
    _describe,
    _probe,
    example=example,
    variants=_variants,
)
run = expose(OP)
