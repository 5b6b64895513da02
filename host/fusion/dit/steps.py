"""The fused steps that the adapters build a block from."""

from dataclasses import dataclass
from types import ModuleType
from typing import Any

import comfy.ops
import torch
from torch import Tensor

from ....dispatch import Settings
from ....fused.conv.norm_pad import NormPad
from ....fused.transformer import add_norm as plain
from ....fused.transformer.add_norm import AddNorm
from ....fused.transformer.rms_rope import RmsRope
from ....ops import activate, add_norm, gated_add, norm_pad, rms_rope
from ..weights import norm_vectors

FLOAT32_EPS = torch.finfo(torch.float32).eps  # what an RMSNorm without one uses, also in half precision
FP16_MAX = torch.finfo(torch.float16).max
_NORMS = (comfy.ops.disable_weight_init.RMSNorm, comfy.ops.disable_weight_init.LayerNorm)


def unsupported_norm(module: Any) -> str | None:
    """For bypassed norms: another pack's layers may keep their weights in a form that only they can read."""
    if isinstance(module, (torch.nn.RMSNorm, torch.nn.LayerNorm)) and not isinstance(module, _NORMS):
        return "is not one of ComfyUI's layers"
    return "is no norm" if isinstance(module, torch.nn.Identity) else None


def finite_(x: Tensor) -> Tensor:
    return x.nan_to_num_(0.0, FP16_MAX, -FP16_MAX) if x.dtype == torch.float16 else x


def _in_words(x: Tensor) -> Tensor:
    """A view for copying it, which torch does an element at a time unless both sides are contiguous."""
    per_word = 8 // x.element_size()
    if torch.compiler.is_compiling() or x.stride(-1) != 1:
        return x
    return x if any(n % per_word for n in (x.shape[-1], x.storage_offset(), *x.stride()[:-1])) else x.view(torch.int64)


def copy_(out: Tensor, x: Tensor) -> None:
    words = _in_words(out), _in_words(x)
    alike = out.dtype == x.dtype and words[0].dtype == words[1].dtype
    Tensor.copy_(*(words if alike else (out, x)))


def repeated(x: Tensor, heads: int) -> Tensor:
    """Grouped keys or values of [B, S, groups, D], with one copy for each head."""
    return x if x.shape[2] == heads else _in_words(x).repeat_interleave(heads // x.shape[2], dim=2).view(x.dtype)


@dataclass(frozen=True)
class Steps:
    settings: Settings
    rope: bool
    elementwise: bool
    trial: bool = False  # which uses the ops' torch paths, and so tunes nothing
    chunk_tokens: int = 8192  # see chunks.py

    def _run(self, op: ModuleType, switch: bool, *args: Any) -> Any:
        if self.trial:
            return op.OP.baseline.run(*args)
        return op.run(self.settings if switch else Settings(self.settings.precision, "torch"), *args)

    def rotates(self, table: Tensor | None, shape: tuple[int, ...]) -> bool:
        """Whether `normalise_` can take this table for q and k of [B, S, heads, D]. If not, the host's RoPE has to."""
        return self.rope and table is not None and rms_rope.table_fits(table, shape) and 2 * table.shape[3] == shape[3]

    def rms_rope_(self, call: RmsRope) -> None:
        self._run(rms_rope, self.rope, *call)

    def normalise_(
        self, q: Tensor, k: Tensor | None, norms: tuple[Any, ...], table: Tensor | None, interleaved: bool = True
    ) -> None:
        """q and k are [B, S, heads, D]. Each norm spans a head or all of them, as its own width says."""
        if k is not None and (q.shape != k.shape or norms[0].eps != norms[1].eps):
            self.normalise_(q, None, norms[:1], table, interleaved)
            self.normalise_(k, None, norms[1:], table, interleaved)
            return
        q_scale, k_scale = norm_vectors(norms[0], q)[0], None if k is None else norm_vectors(norms[1], k)[0]
        eps, across = FLOAT32_EPS if norms[0].eps is None else norms[0].eps, norms[0].normalized_shape[0] > q.shape[3]
        self.rms_rope_(RmsRope(q, k, table, q_scale, k_scale, eps, across, interleaved))

    def modulated(self, norm: Any, x: Tensor, *modulation: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        """What `normed` stands for, and the stream."""
        normed = self.normed(norm, x, *modulation, **keywords)
        return normed.take(), normed.stream

    def normed(
        self,
        norm: Any,
        x: Tensor,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        branch: Tensor | None = None,
        gate: Tensor | None = None,
    ) -> "Normed":
        """norm(x + branch * gate) * (1 + scale) + shift. The norm is a LayerNorm or an RMSNorm."""
        weight, bias = norm_vectors(norm, x)
        eps, centred = FLOAT32_EPS if norm.eps is None else norm.eps, isinstance(norm, torch.nn.LayerNorm)
        if weight is not None and scale is None and shift is None:
            vectors = weight.view(1, 1, -1), None if bias is None else bias.view(1, 1, -1)
            return self.later(AddNorm(x, branch, gate, *vectors, eps, centred))
        if weight is None or not centred:
            return self.later(AddNorm(x, branch, gate, scale, shift, eps, centred, True, weight))
        normed, x = self.modulated(norm, x, branch=branch, gate=gate)
        normed = normed if scale is None else normed * (1 + scale)
        return Normed(self, normed if shift is None else normed + shift, x)

    def later(self, call: AddNorm) -> "Normed":
        if call.x.stride(2) != 1:  # video models hand their first block a transposed view
            call = call._replace(x=call.x.contiguous())
        x, branch = call[:2]
        extras = [tensor for tensor in call[1:5] if tensor is not None]
        if all(add_norm.broadcasts(tensor, x) for tensor in extras) and (branch is None or branch.shape == x.shape):
            return Normed(self, None, x, call)
        outputs = plain.add_norm(call)  # torch promotes and broadcasts as the host's code would
        return Normed(self, outputs[0], x if branch is None else outputs[1])

    def add_norm(self, call: AddNorm) -> tuple[Tensor, Tensor]:
        normed = self.later(call)
        return normed.take(), normed.stream

    def gated(self, x: Tensor, branch: Tensor, gate: Tensor, out: Tensor | None = None) -> Tensor:
        """x + branch * gate. `out` may be x."""
        if not (branch.shape == x.shape and add_norm.broadcasts(branch, x) and add_norm.broadcasts(gate, x)):
            return torch.addcmul(x, branch, gate) if out is None else torch.addcmul(x, branch, gate, out=out)
        out = x.new_empty(x.shape) if out is None else out
        self._run(gated_add, self.elementwise, out, None if out is x else x, branch, gate)
        return out

    def activate_(self, out: Tensor, x: Tensor | None, factor: Tensor | None, function: str) -> None:
        """All are [..., columns], slices of contiguous tensors."""
        rows = (None if tensor is None else tensor.flatten(0, -2) for tensor in (out, x, factor))
        self._run(activate, self.elementwise, *rows, function)

    def group_norm_silu(self, norm: Any, x: Tensor) -> Tensor:
        """Of [B, C, H, W]. The result is channels-last."""
        call = NormPad(x[:, :, None], *norm_vectors(norm, x), "frame", norm.num_groups, norm.eps, silu=True)
        normed: Tensor = self._run(norm_pad, self.elementwise, *call)
        return normed[:, :, 0]


class Normed:
    """A norm's result, to be used once. Until then it may be just its `call`, which an int8 layer takes as it is."""

    def __init__(self, steps: Steps, values: Tensor | None, stream: Tensor, call: AddNorm | None = None) -> None:
        self._steps, self._values, self.call = steps, values, call
        self.stream = stream  # with the branch added, once the result has been used

    def take(self) -> Tensor:
        values, self._values = self._values, None
        if self.call is not None:
            values, *total = self._steps._run(add_norm, self._steps.elementwise, *self.call)
            self.made_elsewhere(total[0] if total else None)
        assert values is not None
        return values

    def made_elsewhere(self, total: Tensor | None) -> None:
        self.call, self.stream = None, self.stream if total is None else total
