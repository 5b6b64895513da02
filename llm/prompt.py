"""The decoder on many tokens at once: the packed linear op, and torch's attention."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..dispatch import Settings
from ..fused.linear.reference import SCRATCH_BYTES
from ..fused.token.experts import route
from ..fused.token.feed import Feed
from ..gguf.models.layers import Attention, Experts
from ..ops import feed, linear
from .cache import Cache
from .decoder import Decoder, Input
from .images import Image
from .model import Group, Matrix, Model

CHUNK = 1024  # tokens at a time, which bounds the activations
# cuDNN's would build a plan for every new length.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def working_bytes(model: Model, tokens: int, dtype: torch.dtype) -> int:
    """Roughly the most that reading a prompt allocates at once, with a matrix that is not loaded and passes through."""
    config = model.config
    mlps = (layer.mlp for layer in config.layers)
    inner = max(mlp.width + (mlp.shared.width if isinstance(mlp, Experts) and mlp.shared else 0) for mlp in mlps)
    activations = 6 * (inner + 2 * config.width + config.side_width * len(config.layers)) + 2 * tokens
    return SCRATCH_BYTES + model.passing_bytes + min(tokens, CHUNK) * activations * dtype.itemsize


class Embedded(NamedTuple):
    """A prompt whose embeddings another has made."""

    rows: Tensor  # [tokens, width]
    ids: Sequence[int]  # which only a model with an embedding for each layer reads
    images: Sequence[Image] = ()
    positions: Tensor | None = None  # [tokens, 3], unless they just count


class Chunk(NamedTuple):
    start: int = 0
    ids: Sequence[int] = ()
    images: Sequence[Image] = ()  # those that it holds some of

    @property
    def stop(self) -> int:
        return self.start + len(self.ids)

    def equals(self, other: "Chunk") -> bool:
        alike = list(self.ids) == list(other.ids) and len(self.images) == len(other.images)
        return alike and all(map(Image.equals, self.images, other.images))

    def put(self, stream: Tensor, layer: int | None) -> None:
        """The images' rows in place of embeddings, or what they add to the stream after this layer."""
        for image in self.images:
            own = slice(max(self.start - image.start, 0), self.stop - image.start)
            target = stream[max(image.start - self.start, 0) : image.stop - self.start]
            if layer is None:
                target.copy_(image.rows[own])
            elif layer < len(image.deep):
                target.add_(image.deep[layer][own].to(stream.device))


def _chunks(ids: Sequence[int], images: Sequence[Image], whole_images: bool) -> Iterator[Chunk]:
    """A cut depends on nothing after it, and spares images if they are seen whole."""
    start = 0
    while start < len(ids):
        stop = start + CHUNK
        stop = next((each.stop for each in images if whole_images and each.start < stop < each.stop), stop)
        yield Chunk(start, ids[start:stop], [each for each in images if each.start < stop and each.stop > start])
        start = stop


class PromptDecoder(Decoder):
    def __init__(self, model: Model, cache: Cache, settings: Settings) -> None:
        super().__init__(model, cache, settings, cache.dtype)
        self._held: list[Chunk] = []  # the whole chunks with which the cache begins
        self._chunk = Chunk()
        self._masks: dict[tuple[int, bool], Tensor | None] = {}  # the chunk's

    def read(
        self, ids: Sequence[int], images: Sequence[Image] = (), check_cancel: Callable[[], None] = lambda: None
    ) -> Tensor | None:
        """Replace the cache's contents by these tokens. Returns the stream of the last chunk, if it had to read one.

        Chunks that it holds already are kept. Since they were cut alike, the cache is as if it had read them again.
        """
        chunks, stream = self._chunks(ids, images), None
        kept = self._rewind(chunks)
        self.cache.place(images)
        # Of all that may be shared with the next prompt, a long system prompt before any image is the likeliest.
        lasting = max((each.stop for each in chunks if len(each.ids) == CHUNK and not each.images), default=0)
        lasting = min([lasting, *(each.start for each in chunks if each.images)])
        try:
            with sdpa_kernel(_ATTENTION):
                for chunk in chunks[kept:]:
                    stream = self._read(chunk, check_cancel)
                    if len(chunk.ids) >= CHUNK:
                        self._held.append(chunk)
                    if chunk.stop == lasting:
                        self.cache.save(lasting)
        finally:
            self._chunk, self._masks = Chunk(), {}
        return stream

    def read_embedded(self, prompt: Embedded, check_cancel: Callable[[], None]) -> Tensor:
        """As `read`, but it keeps nothing, and nothing of it is kept for the next prompt."""
        self._rewind([])
        self.cache.place((), prompt.positions)
        try:
            with sdpa_kernel(_ATTENTION):
                for chunk in self._chunks(prompt.ids, prompt.images):
                    stream = self._read(chunk, check_cancel, prompt.rows[chunk.start : chunk.stop])
        finally:
            self._chunk, self._masks = Chunk(), {}
        return stream

    def _chunks(self, ids: Sequence[int], images: Sequence[Image]) -> list[Chunk]:
        whole = any(isinstance(each.mixer, Attention) and each.mixer.whole_images for each in self.config.layers)
        return list(_chunks(ids, images, whole))

    def _rewind(self, chunks: list[Chunk]) -> int:
        shared = 0
        for old, new in zip(self._held, chunks, strict=False):
            if not old.equals(new):
                break
            shared = old.stop
        length = self.cache.cut_back(shared)
        self._held = [chunk for chunk in self._held if chunk.stop <= length]
        return len(self._held)

    def _read(self, chunk: Chunk, check_cancel: Callable[[], None], rows: Tensor | None = None) -> Tensor:
        def after_layer(index: int) -> None:
            check_cancel()
            chunk.put(stream, index)

        self._chunk, self._masks = chunk, {}
        ids = torch.tensor(chunk.ids, dtype=torch.int32, device=self.device)
        stream = self.embed(ids) if rows is None else rows.to(self.device, torch.float32, copy=True)
        chunk.put(stream, None)
        self.forward(stream, ids, after_layer)
        self.cache.position += len(ids)
        return stream

    def buffer(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty(shape, dtype=dtype or self.dtype, device=self.device)

    def multiply(self, group: Group, given: Input, role: str, onto: Tensor | None) -> list[Tensor]:
        results: list[Tensor] = []
        x, norm, gate, gelu = given
        fed = {True: x} if norm is gate is None and x.dtype == self.dtype else {}  # by whether it is unrotated
        for matrix in group:
            signs, block, grouped = self.model.rotating(matrix)
            if (signs is None) not in fed:
                out = fed[signs is None] = self.buffer("fed", *x.shape)
                feed.run(self.settings, *Feed(out, x, norm, self.config.eps, gate, signs, block, grouped, gelu=gelu))
            bias = self.model.bias(matrix)
            bias = None if bias is None else bias.to(self.dtype)
            y = linear.run(
                self.settings, fed[signs is None], matrix.on(self.device), matrix.type_name, bias, None, None
            )
            results += y.split(matrix.heights, 1) if onto is None else [onto.add_(y)]
        return results

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None, spec: Attention) -> Tensor:
        first = max(self._chunk.start - spec.window + 1, 0) if spec.window else 0
        if (kind := (spec.window, spec.whole_images)) not in self._masks:
            self._masks[kind] = self._mask(first, *kind)
        # With the KV heads as the batch, every back end takes grouped queries, and nothing is copied.
        q, mask = queries.unflatten(1, (len(keys), -1)).permute(1, 2, 0, 3), self._masks[kind]
        k, v = (cache[:, None, first : self._chunk.stop].expand(-1, q.shape[1], -1, -1) for cache in (keys, values))
        y = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        y = y.permute(2, 0, 1, 3).contiguous().view(queries.shape)
        return y if gate is None else y.mul_(gate.sigmoid())

    def _mask(self, first: int, window: int, whole_images: bool) -> Tensor | None:
        """Over the keys from `first` on. None stands for is_causal, which aligns the first query with the first key."""
        (start, ids, images), stop = self._chunk, self._chunk.stop
        ahead = images if whole_images else ()
        if not (start or ahead or 0 < window < stop):
            return None
        hidden = functools.partial(
            torch.full, (len(ids), stop - first), -torch.inf, dtype=self.dtype, device=self.device
        )
        mask = hidden().triu_(start - first + 1)
        for image in ahead:
            mask[image.start - start : image.stop - start, image.start - first : image.stop - first] = 0
        return mask.add_(hidden().tril_(start - first - window)) if window else mask

    def add_experts(self, stream: Tensor, x: Tensor, scores: Tensor, chosen: int, *matrices: Matrix) -> None:
        """One expert at a time, so that only those in use are fetched, and a token's sum has a fixed order."""
        count, (experts, shares) = scores.shape[1], route(scores.float(), chosen)
        order = experts.flatten().argsort(stable=True)
        sizes = experts.flatten().bincount(minlength=count).tolist()
        each = zip((order // chosen).split(sizes), shares.flatten()[order].split(sizes), strict=True)

        def through(x: Tensor, matrix: Matrix, expert: int) -> Tensor:
            raw = matrix.experts(count)[expert].to(self.device)
            y: Tensor = linear.run(self.settings, x, raw, matrix.type_name, None, None, None)
            return y

        for expert, (tokens, weights) in enumerate(each):
            if len(tokens):
                rows = x[tokens]
                gate, up = (through(rows, matrix, expert) for matrix in matrices[:2])
                y = through(self._fed("products", Input(up, None, gate)), matrices[2], expert)
                stream.index_add_(0, tokens, y * weights[:, None])
