"""The decoder on many tokens at once: the packed linear op, and torch's attention."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..fused.linear.reference import SCRATCH_BYTES
from ..fused.token.feed import Feed
from ..gguf.models.language import DecoderConfig
from ..ops import feed, linear
from .decoder import Decoder
from .model import Group

CHUNK = 1024  # tokens at a time, which bounds the activations
# cuDNN's would build a plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def working_bytes(config: DecoderConfig, tokens: int, dtype: torch.dtype) -> int:
    """Roughly the most that reading a prompt allocates at once."""
    activations = 6 * (config.ffn_width + 2 * config.width) + tokens
    return SCRATCH_BYTES + min(tokens, CHUNK) * activations * dtype.itemsize


class PromptDecoder(Decoder):
    _length = 0  # of the cache, with the chunk that is being read
    _mask: Tensor | None = None

    def read(self, ids: Sequence[int], check_cancel: Callable[[], None] = lambda: None) -> Tensor | None:
        """Replace the cache's contents by these tokens. Returns the stream of their last chunk."""
        self.cache.clear()
        stream = None
        try:
            with sdpa_kernel(_ATTENTION):
                for start in range(0, len(ids), CHUNK):
                    chunk = torch.tensor(ids[start : start + CHUNK], dtype=torch.int32, device=self.device)
                    self._length = start + len(chunk)
                    if start:  # is_causal would align the first query with the first key
                        self._mask = self.buffer("mask", len(chunk), self._length).fill_(-torch.inf).triu_(start + 1)
                    stream = self.forward(chunk, check_cancel)
                    self.cache.position += len(chunk)
        finally:
            self._mask = None
        return stream

    def buffer(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def project(
        self, group: Group, x: Tensor, norm: Tensor | None, gate: Tensor | None = None, onto: Tensor | None = None
    ) -> list[Tensor]:
        results: list[Tensor] = []
        fed = {True: x} if norm is gate is None else {}  # by whether it is unrotated
        for matrix in group:
            signs, block, grouped = self.model.rotating(matrix)
            if (signs is None) not in fed:
                out = fed[signs is None] = self.buffer("fed", *x.shape)
                feed.run(self.settings, *Feed(out, x, norm, self.config.eps, gate, signs, block, grouped))
            bias = self.model.bias(matrix)
            bias = None if bias is None else bias.to(self.dtype)
            y = linear.run(
                self.settings, fed[signs is None], matrix.on(self.device), matrix.type_name, bias, None, None
            )
            results += y.split(matrix.heights, 1) if onto is None else [onto.add_(y)]
        return results

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        # With the KV heads as the batch, every back end takes grouped queries, and nothing is copied.
        q = queries.unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3)
        k, v = (cache[:, None, : self._length].expand(-1, q.shape[1], -1, -1) for cache in (keys, values))
        y = F.scaled_dot_product_attention(q, k, v, self._mask, is_causal=self._mask is None)
        y = y.permute(2, 0, 1, 3).contiguous().view(queries.shape)
        return y if gate is None else y.mul_(gate.sigmoid())
