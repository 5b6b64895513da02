"""A gated delta net between its input and output layers, in torch. It goes on from the state that it is given.

After a causal convolution and SiLU, q and k are scaled to unit length. For each token and value head,

    S *= exp(rate * softplus(alpha + dt_bias));  S += sigmoid(beta) (v - S k) k^T;  out = S q / sqrt(key size)

Heads are in llama.cpp's tiled order: value head h goes with key head h mod the number of key heads.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..runtime.arguments import Scratch, Written

UNIT_EPS = 1e-6


class Delta(NamedTuple):
    """The op's arguments. C is the width of q, k and v together. All but out, mixed, alpha and beta are float32."""

    out: Written  # contiguous [M, value heads, value size]
    state: Written  # [value heads, value size, key size]
    history: Written  # [taps - 1, C]: the last rows of `mixed` that came before
    mixed: Tensor  # [M, C]
    alpha: Tensor  # [M, value heads]
    beta: Tensor
    taps: Tensor  # [C, taps]
    dt_bias: Tensor  # [value heads]
    rate: Tensor  # negative
    staged: Scratch  # [M, C + 4 value heads]


def advanced(call: Delta, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The new out, state and history, computed in `dtype`."""
    m, (heads, value_size, key_size) = len(call.mixed), call.state.shape
    inputs = torch.cat([call.history.to(dtype), call.mixed.to(dtype)])
    mixed = F.silu((inputs.unfold(0, call.taps.shape[1], 1) * call.taps).sum(2))
    qk, v = mixed[:, : -heads * value_size].view(m, 2, -1, key_size), mixed[:, -heads * value_size :]
    qk = qk * (qk.square().sum(3, keepdim=True) + UNIT_EPS).rsqrt()
    q, k = qk.repeat(1, 1, heads // qk.shape[2], 1)[:, :, :, None].unbind(1)
    decay = (call.rate * F.softplus(call.alpha.to(dtype) + call.dt_bias)).exp()[..., None, None]
    beta, v = call.beta.to(dtype).sigmoid()[..., None], v.view(m, heads, value_size)
    state, rows = call.state.to(dtype), []
    for t in range(m):
        state = state * decay[t]
        state = torch.addcmul(state, ((v[t] - (state * k[t]).sum(2)) * beta[t])[..., None], k[t])
        rows.append((state * q[t]).sum(2))
    return torch.stack(rows) * key_size**-0.5, state, inputs[m:]


def delta_(call: Delta) -> None:
    for target, result in zip(call[:3], advanced(call, torch.float32), strict=True):
        target.copy_(result)
