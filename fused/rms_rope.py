"""Per-head RMSNorm, then split-half RoPE, in place on q and k, in torch.

q and k are [B, S, heads, D], usually views of one fused qkv. `table` is [B or 1, S, 1, P, 2, 2]: the 2x2
rotation of each pair (i, i + P). Dimensions from 2P on are normalised and not rotated.
"""

import torch.nn.functional as F
from torch import Tensor


def rms_rope_(q: Tensor, k: Tensor, table: Tensor, eps: float) -> None:
    pairs = table.shape[3]
    for x in (q, k):
        # Autograd needs the norm's input as it was.
        normed = F.rms_norm(x.clone() if x.requires_grad else x, x.shape[-1:], eps=eps)
        first, second = normed[..., :pairs], normed[..., pairs : 2 * pairs]
        x[..., :pairs] = table[..., 0, 0] * first + table[..., 0, 1] * second
        x[..., pairs : 2 * pairs] = table[..., 1, 0] * first + table[..., 1, 1] * second
        x[..., 2 * pairs :] = normed[..., 2 * pairs :]
