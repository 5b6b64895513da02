"""Attention over a static cache, in torch. Positions are int32 tensors on the device, so one graph serves them all."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.arguments import Scratch, Written

SPLITS = 32  # programs that share one head's keys


class Append(NamedTuple):
    """Normalise and rotate M tokens' q and k, and put their k and v in the cache from `position` on.

    A layer that reads another's cache has None for keys, values, k and v.
    """

    queries: Written  # the result: contiguous [M, heads, D], in the cache's dtype
    keys: Written | None  # contiguous [KV heads, capacity, D]
    values: Written | None
    q: Tensor  # [M, heads, D]
    k: Tensor | None  # [M, KV heads, D]
    v: Tensor | None
    position: Tensor
    table: Tensor  # float32 [capacity, rotated pairs, 2] of cos and sin
    q_scale: Tensor | None  # float32 [D]; None leaves out the RMS norms
    k_scale: Tensor | None
    eps: float
    interleaved: bool  # whether a pair is neighbours, or half the rotated width apart


class Attend(NamedTuple):
    """One token, over the cache up to and including `position`."""

    out: Written  # contiguous [1, heads, D]
    queries: Tensor
    keys: Tensor
    values: Tensor
    position: Tensor
    gate: Tensor | None  # [1, heads, D]: the result is multiplied by its sigmoid
    partials: Scratch  # float32 [heads, SPLITS, D + 2]
    window: int = 0  # it sees only this many of the last tokens; 0 is all


def places(call: Append) -> Tensor:
    return call.position + torch.arange(len(call.q), device=call.q.device)


def appended(call: Append, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v as they are stored, computed in `dtype`."""
    cos, sin = call.table[places(call), None].to(dtype).unbind(3)
    rotated, axis = 2 * cos.shape[2], 3 if call.interleaved else 2

    def turned(x: Tensor, scale: Tensor | None) -> Tensor:
        x = x.to(dtype) if scale is None else F.rms_norm(x.to(dtype), scale.shape, scale.to(dtype), call.eps)
        a, b = x[..., :rotated].unflatten(2, (-1, 2) if call.interleaved else (2, -1)).unbind(axis)
        return torch.cat([torch.stack((a * cos - b * sin, b * cos + a * sin), axis).flatten(2), x[..., rotated:]], 2)

    k, v = (call.q[:, :0] if x is None else x for x in (call.k, call.v))
    return turned(call.q, call.q_scale), turned(k, call.k_scale), v.to(dtype)


def append_(call: Append) -> None:
    q, k, v = appended(call, torch.float32)
    call.queries.copy_(q)
    for cache, new in ((call.keys, k), (call.values, v)):
        if cache is not None:
            cache.index_copy_(1, places(call), new.transpose(0, 1).to(cache.dtype))


def attended(call: Attend, dtype: torch.dtype) -> Tensor:
    """A graph cannot read the position, so on a GPU this masks the whole cache."""
    stop = call.keys.shape[1] if call.keys.is_cuda else int(call.position) + 1
    keys, values = (cache[None, :, :stop].to(dtype) for cache in (call.keys, call.values))
    age = call.position - torch.arange(stop, device=keys.device)[None]
    present = (age >= 0) & (age < call.window) if call.window else age >= 0
    queries = call.queries.view(1, keys.shape[1], -1, keys.shape[3]).to(dtype)
    y = F.scaled_dot_product_attention(queries, keys, values, present).reshape(call.out.shape)
    return y if call.gate is None else y * call.gate.to(torch.promote_types(dtype, torch.float32)).sigmoid()


def attend_(call: Attend) -> None:
    call.out.copy_(attended(call, call.keys.dtype))
