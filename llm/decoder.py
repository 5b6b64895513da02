"""The decoder's arithmetic. prompt.py and step.py supply its linear layers, attention, experts and buffers."""

import abc
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..dispatch import Settings
from ..fused.token.feed import Feed
from ..fused.token.sample import LARGEST
from ..gguf.models.layers import Attention, Experts
from ..ops import append, delta, feed, look_up
from .cache import Cache
from .model import Group, Layer, Matrix, Model


class Input(NamedTuple):
    """rms_norm(x) * norm * activation(gate)"""

    x: Tensor
    norm: Tensor | None = None
    gate: Tensor | None = None
    gelu: bool = False


class Decoder(abc.ABC):
    """Tensors are [tokens, channels]. The residual stream is float32, and the others are `dtype`."""

    def __init__(self, model: Model, cache: Cache, settings: Settings, dtype: torch.dtype) -> None:
        self.model, self.cache, self.settings, self.dtype = model, cache, settings, dtype
        self.config, self.device = model.config, cache.position.device

    @abc.abstractmethod
    def buffer(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """Its contents are needed only until the role is asked for again."""

    @abc.abstractmethod
    def multiply(self, group: Group, given: Input, role: str, onto: Tensor | None) -> list[Tensor]:
        """`project` without the LoRAs."""

    @abc.abstractmethod
    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None, spec: Attention) -> Tensor:
        """[tokens, heads, head size], over a cache that already holds these tokens."""

    @abc.abstractmethod
    def add_experts(self, stream: Tensor, x: Tensor, scores: Tensor, chosen: int, *matrices: Matrix) -> None:
        """The matrices are the experts' gate, up and down."""

    def project(self, group: Group, given: Input, role: str = "projected", onto: Tensor | None = None) -> list[Tensor]:
        """The input through each of the group's layers, into the role's buffers. A lone one can add `onto` a tensor."""
        results = self.multiply(group, given, role, onto)
        for at, matrix in enumerate(group):
            if matrix.lora_factors is not None:  # in a model that merges none
                (low,) = self.multiply(matrix.lora_factors[:1], given, "low rank", None)
                self.multiply(matrix.lora_factors[1:], Input(low), role, results[at])
        return results

    def embed(self, ids: Tensor) -> Tensor:
        stream, rotation = self._rows(self.model.embedding, ids), self.model.rotation
        if rotation is not None and rotation.inverse:
            rows, stream = stream, self.buffer("stream", *stream.shape, dtype=stream.dtype)
            signs = self.model.signs(stream.shape[1])
            feed.run(self.settings, *Feed(stream, rows, signs=signs, block=rotation.block, inverse=True))
        return stream if self.config.embedding_scale == 1 else stream.mul_(self.config.embedding_scale)

    def forward(self, stream: Tensor, ids: Tensor, after_layer: Callable[[int], None] = lambda index: None) -> Tensor:
        """Takes embeddings through the layers in place. They enter the cache at its position, which is not moved."""
        vectors, sides = self.model.vectors, self._side_inputs(stream, ids)
        for index, layer in enumerate(self.model.layers):
            spec, prefix = layer.spec, layer.prefix
            inputs = self.project(layer.groups["inputs"], Input(stream, vectors[f"{prefix}attn_norm.weight"]))
            if isinstance(spec.mixer, Attention):
                mixed = self._attention(index, spec.mixer, *inputs)
            else:
                mixed = self._delta_net(index, *inputs)
            self._add(stream, layer, "output", mixed, "post_attention_norm")
            given = Input(stream, vectors[f"{prefix}{spec.mlp_norm}.weight"])
            if isinstance(spec.mlp, Experts):
                self._mixture(stream, layer, spec.mlp, self._fed("normed", given))
            else:
                gate, up = self.project(layer.groups["ffn"], given)
                self._add(stream, layer, "down", Input(up, None, gate, spec.mlp.gelu), "post_ffw_norm")
            if sides:
                (gate,) = self.project(layer.groups["side gate"], Input(stream))
                self._add(stream, layer, "side", Input(sides[index], None, gate, gelu=True), "post_norm")
            if spec.scaled:
                stream.mul_(vectors[f"{prefix}layer_output_scale.weight"])
            after_layer(index)
        return stream

    def logits(self, stream: Tensor) -> Tensor:
        (logits,) = self.project(self.model.head, Input(stream, self.model.vectors["output_norm.weight"]))
        if cap := self.config.logit_cap:
            logits.div_(cap).tanh_().mul_(cap)
        suppressed = self.model.vectors.get("suppressed")
        return logits if suppressed is None else logits.add_(suppressed, alpha=-LARGEST)

    def _rows(self, table: Matrix, ids: Tensor) -> Tensor:
        rows, raw = self.buffer(table.names[0], len(ids), table.width, dtype=torch.float32), table.resident
        if raw is None:
            raw = table.parts[0][ids.cpu().clamp_min(0)].to(self.device)
            ids = torch.arange(len(ids), dtype=ids.dtype, device=self.device)
        look_up.run(self.settings, rows, ids, raw, table.type_name)
        return rows

    def _fed(self, role: str, given: Input) -> Tensor:
        out = self.buffer(role, *given.x.shape)
        feed.run(self.settings, *Feed(out, given.x, given.norm, self.config.eps, given.gate, gelu=given.gelu))
        return out

    def _add(self, stream: Tensor, layer: Layer, role: str, given: Input, post_norm: str) -> None:
        if not layer.spec.post_norms:
            self.project(layer.groups[role], given, onto=stream)
            return
        (branch,) = self.project(layer.groups[role], given, "branch")
        norm = self.model.vectors[f"{layer.prefix}{post_norm}.weight"]
        feed.run(self.settings, *Feed(stream, branch, norm, self.config.eps, add=True))

    def _side_inputs(self, stream: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
        """For each layer, its own embedding of the token, with a projection of the common one."""
        if self.model.side_table is None:
            return ()
        width, (projected,) = self.config.side_width, self.project(self.model.side_projection, Input(stream))
        norm = self.model.vectors["per_layer_proj_norm.weight"]
        sides = self._fed("sides", Input(projected.mul_(self.config.width**-0.5), norm))
        return sides.add_(self._rows(self.model.side_table, ids), alpha=width**0.5).mul_(0.5**0.5).split(width, 1)

    def _attention(self, index: int, spec: Attention, *inputs: Tensor) -> Input:
        cache, vectors = self.cache, self.model.vectors
        keys, values = cache.layers[index if spec.source is None else spec.source]
        q, gate = inputs[0].unflatten(1, (spec.heads, -1)), None
        if spec.gated:
            q, gate = q.chunk(2, 2)
        written: Sequence[Tensor | None] = (None, None)
        new: Sequence[Tensor | None] = (None, None)
        if spec.source is None:
            v = (
                self._fed("values", Input(inputs[-1], vectors[f"ones.{spec.head_size}"]))
                if spec.value_norm
                else inputs[-1]
            )
            written, new = (keys, values), [x.unflatten(1, (spec.kv_heads, -1)) for x in (inputs[1], v)]
        scales = (vectors.get(f"blk.{index}.attn_{which}_norm.weight") for which in "qk")
        queries = self.buffer("queries", *q.shape, dtype=cache.dtype)
        append.run(
            self.settings, queries, *written, q, *new, cache.position, cache.angles[spec.rope], *scales,
            self.config.eps, spec.rope.interleaved,
        )  # fmt: skip
        return Input(self.attend(queries, keys, values, gate, spec).flatten(1))

    def _delta_net(self, index: int, mixed: Tensor, gate: Tensor, alpha: Tensor, beta: Tensor) -> Input:
        state, names = self.cache.layers[index], ("ssm_conv1d.weight", "ssm_dt.bias", "ssm_a", "ssm_norm.weight")
        (heads, size, _), (*vectors, norm) = (
            state[0].shape,
            (self.model.vectors[f"blk.{index}.{name}"] for name in names),
        )
        out = self.buffer("delta", len(mixed), heads, size)
        staged = self.buffer("convolved", len(mixed), mixed.shape[1] + 4 * heads, dtype=torch.float32)
        delta.run(self.settings, out, *state, mixed, alpha, beta, *vectors, staged)
        return Input(out.flatten(1), norm, gate)

    def _mixture(self, stream: Tensor, layer: Layer, spec: Experts, x: Tensor) -> None:
        scores, *shared = self.project(layer.groups["router"], Input(x), "scores")
        matrices = (layer.groups[f"{part} experts"][0] for part in ("gate", "up", "down"))
        self.add_experts(stream, x, scores, spec.chosen, *matrices)
        if shared:
            gate, up = self.project(layer.groups["ffn"], Input(x))
            (branch,) = self.project(layer.groups["down"], Input(up, None, gate), "branch")
            stream.addcmul_(branch, shared[0].sigmoid_())
