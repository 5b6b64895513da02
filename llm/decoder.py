"""The decoder's arithmetic. prompt.py and step.py supply its linear layers, attention and buffers."""

import abc
from collections.abc import Callable

import torch
from torch import Tensor

from ..dispatch import Settings
from ..fused.token.feed import Feed
from ..ops import append, delta, feed, look_up
from .cache import Cache
from .model import Group, Layer, Model


class Decoder(abc.ABC):
    """Tensors are [tokens, channels]. The residual stream is float32, and the others are `dtype`."""

    def __init__(self, model: Model, cache: Cache, settings: Settings, dtype: torch.dtype) -> None:
        self.model, self.cache, self.settings, self.dtype = model, cache, settings, dtype
        self.config, self.device = model.config, cache.position.device

    @abc.abstractmethod
    def buffer(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Its contents are needed only until the role is asked for again."""

    @abc.abstractmethod
    def project(
        self, group: Group, x: Tensor, norm: Tensor | None, gate: Tensor | None = None, onto: Tensor | None = None
    ) -> list[Tensor]:
        """rms_norm(x) * norm * silu(gate) through each of the group's layers. A lone one can add `onto` a tensor."""

    @abc.abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None) -> Tensor:
        """[tokens, heads, head size], over a cache that already holds these tokens."""

    def forward(self, ids: Tensor, each_layer: Callable[[], None] = lambda: None) -> Tensor:
        """The stream after the last layer. The tokens enter the cache at its position, which the caller moves on."""
        stream, vectors = self._embed(ids), self.model.vectors
        for layer, state in zip(self.model.layers, self.cache.layers, strict=True):
            each_layer()
            inputs = self.project(layer.inputs, stream, vectors[f"{layer.prefix}attn_norm.weight"])
            (self._delta_net if layer.recurrent else self._attention)(layer, state, stream, *inputs)
            gate, up = self.project(layer.ffn, stream, vectors[f"{layer.prefix}{self.config.ffn_norm}.weight"])
            self.project(layer.down, up, None, gate, stream)
        return stream

    def logits(self, stream: Tensor) -> Tensor:
        return self.project(self.model.head, stream, self.model.vectors["output_norm.weight"])[0]

    def _embed(self, ids: Tensor) -> Tensor:
        table, rotation = self.model.embedding, self.model.rotation
        rows, raw = self.buffer("embedding", len(ids), table.width, dtype=torch.float32), table.resident
        if raw is None:
            raw = table.parts[0][ids.cpu().clamp_min(0)].to(self.device)
            ids = torch.arange(len(ids), dtype=ids.dtype, device=self.device)
        look_up.run(self.settings, rows, ids, raw, table.type_name)
        if rotation is None or not rotation.inverse:
            return rows
        stream, signs = self.buffer("stream", *rows.shape, dtype=rows.dtype), self.model.signs(table.width)
        feed.run(self.settings, *Feed(stream, rows, signs=signs, block=rotation.block, inverse=True))
        return stream

    def _attention(self, layer: Layer, state: tuple[Tensor, ...], stream: Tensor, *inputs: Tensor) -> None:
        config, cache, (keys, values) = self.config, self.cache, state
        q, gate = inputs[0].unflatten(1, (config.heads, -1)), None
        k, v = (x.unflatten(1, (config.kv_heads, -1)) for x in inputs[1:])
        if config.gated_attention:
            q, gate = q.chunk(2, 2)
        scales = (self.model.vectors.get(f"{layer.prefix}attn_{which}_norm.weight") for which in "qk")
        queries = self.buffer("queries", *q.shape, dtype=cache.dtype)
        append.run(
            self.settings, queries, keys, values, q, k, v, cache.position, cache.angles, *scales, config.eps,
            config.interleaved_rope,
        )  # fmt: skip
        self.project(layer.output, self.attend(queries, keys, values, gate).flatten(1), None, onto=stream)

    def _delta_net(self, layer: Layer, state: tuple[Tensor, ...], stream: Tensor, *inputs: Tensor) -> None:
        (mixed, gate, alpha, beta), (heads, size, _) = inputs, state[0].shape
        names = ("ssm_conv1d.weight", "ssm_dt.bias", "ssm_a", "ssm_norm.weight")
        *vectors, norm = (self.model.vectors[layer.prefix + name] for name in names)
        out = self.buffer("delta", len(mixed), heads, size)
        staged = self.buffer("convolved", len(mixed), mixed.shape[1] + 4 * heads, dtype=torch.float32)
        delta.run(self.settings, out, *state, mixed, alpha, beta, *vectors, staged)
        self.project(layer.output, out.flatten(1), norm, gate, stream)
