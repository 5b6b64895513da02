"""What the attention op takes, and how Sear's 8-bit kernels are configured."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

AT_ONCE_BYTES = 32 << 20  # of k. No less than a rehearsal has, whose few heads would not fill the card in rounds
SCORES_SHARE = 6  # scores that wide_triton.py holds at once, for each value of q


class Attention(NamedTuple):
    """softmax(q @ k^T * scale + mask) @ v, as a contiguous [B, queries, heads, D]."""

    q: Tensor  # [B, queries, heads, D]
    k: Tensor  # [B, keys, heads or a divisor of that, D]
    v: Tensor  # like k
    mask: Tensor | None  # [B, heads, queries, keys], or 1 for any of the first three. If boolean, true keeps a key
    scale: float
    baseline: str = "torch"  # what the caller would run otherwise: a name in `libraries.BASELINES`

    @property
    def grouped(self) -> bool:
        return self.q.shape[2] != self.k.shape[2]

    @property
    def operations(self) -> int:
        return 4 * self.q.numel() * self.k.shape[1]

    def cut(self, batch: slice = slice(None), queries: slice = slice(None), heads: slice = slice(None)) -> "Attention":
        """Views. `heads` are those of k, each with all of its own in q."""
        first, last, _ = heads.indices(self.k.shape[2])
        group = self.q.shape[2] // self.k.shape[2]
        q_heads, mask = slice(first * group, last * group), self.mask
        if mask is not None:
            parts = zip((batch, q_heads, queries), mask.shape, strict=False)
            mask = mask[tuple(part if size > 1 else slice(None) for part, size in parts)]
        k, v = self.k[batch, :, heads], self.v[batch, :, heads]
        return Attention(self.q[batch, queries, q_heads], k, v, mask, self.scale, self.baseline)


def head_groups(heads: int, count: int) -> list[slice]:
    """As even as they can be, and fewer if there are fewer heads."""
    return [slice(*pair) for pair in itertools.pairwise(sorted({heads * i // count for i in range(count + 1)}))]


def in_rounds(attend: Callable[[Tensor, Attention], None], call: Attention, rounds: int) -> Tensor:
    """For a kernel that keeps a quantised copy of its inputs: a large call's heads go a share at a time."""
    out, (heads, group) = call.q.new_empty(call.q.shape), (call.k.shape[2], call.q.shape[2] // call.k.shape[2])
    if call.k.nbytes <= AT_ONCE_BYTES:
        attend(out, call)
        return out
    for at in head_groups(heads, rounds):
        attend(out[:, :, at.start * group : at.stop * group], call.cut(heads=at))
    return out


class Plan(NamedTuple):
    fp8: bool  # the weights and v; or else fp16
    queries: int = 64  # in a program
    keys: int = 128  # in a tile
    half_sums: bool = False  # a tile's products are summed in fp16, which a GeForce card does twice as fast
    tma: bool = False  # with fp8

    @property
    def largest_weight(self) -> int:
        return (56 if self.half_sums else 448) if self.fp8 else 1

    @property
    def largest_value(self) -> int:
        """Of v, once it is centred and scaled. With `half_sums`, no tile's sum can pass 65504."""
        return (8 if self.half_sums else 448) if self.fp8 else 256


def padded(head_size: int) -> int:
    return max(64, 1 << (head_size - 1).bit_length())
