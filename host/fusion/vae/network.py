"""What the adapters build a channels-last encoder or decoder from: its layers, and its memory between chunks."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import comfy.ldm.modules.diffusionmodules.model as stock
import comfy.model_management
import comfy.ops
import torch
from torch import Tensor

from ....dispatch import precompile
from ....fused.conv.channels_last import empty_clip
from ....fused.conv.conv3d import Conv
from ....fused.conv.norm_pad import BORDERS
from ....ops import attention, conv3d, norm_pad, spread_add
from ..attention.calls import torch_is_patched
from ..replacement import Replacement, Trial
from ..run import current_run
from ..source import is_foreign
from ..weights import norm_vectors, parameters
from .adapter import Fusion
from .shuffles import join

_OPS = comfy.ops.disable_weight_init
LAYERS: tuple[type, ...] = (
    *(_OPS.Conv2d, _OPS.Conv3d, _OPS.GroupNorm),
    *(getattr(torch.nn, name) for name in ("Module", "ModuleList", "Sequential", "SiLU", "Dropout", "Identity")),
)
# Of a chunk's widest tensor. One frame of 480 x 832 already fills an H100, and a stage holds three such tensors.
CHUNK_BYTES = 40 << 20


class Norm(NamedTuple):
    scale: Tensor | None = None
    shift: Tensor | None = None
    kind: str = "none"
    groups: int = 1
    eps: float = 0.0
    silu: bool = False


class Stage(NamedTuple):
    """A part of a network whose result does not depend on how the clip is cut into chunks."""

    run: Callable[[Tensor], Tensor]
    growth: float = 1  # its widest tensor, relative to its input


def runner(op: ModuleType, fusion: Fusion, switch: bool) -> Callable[..., Any]:
    """Takes the op's arguments."""
    if current_run().precompiling:
        return partial(precompile.candidates, op.OP, fusion.settings_if(switch))
    run: Callable[..., Any] = op.OP.baseline.run if current_run().trial else partial(op.run, fusion.settings_if(switch))
    return run


def group_norm(norm: Any, x: Tensor, kind: str, silu: bool = True) -> Norm:
    return Norm(*norm_vectors(norm, x), kind, norm.num_groups, norm.eps, silu)


def unit_norm(norm: Any, x: Tensor, silu: bool = True) -> Norm:
    """F.normalize times the root of the width is an RMS norm. Its floor of 1e-12 on the length becomes the epsilon."""
    scale, shift = (
        None if vector is None else comfy.model_management.cast_to(vector, x.dtype, x.device).flatten()
        for vector in (norm.gamma, getattr(norm, "bias", None))
    )
    return Norm(scale, shift, "rms", 1, 1e-24 / x.shape[1], silu)


def unsupported_convolution(module: Any) -> str | None:
    if isinstance(module, torch.nn.modules.conv._ConvNd):
        if module.padding_mode not in BORDERS:
            return f"has {module.padding_mode} padding"
        if module.groups != 1 or max(module.dilation) != 1:
            return "is grouped or dilated"
    return None


def widening(conv: Any) -> float:
    return float(max(1, conv.out_channels / conv.in_channels))


def halves(
    model: Any, host: Any, functions: Sequence[Callable[..., Any]], trials: Sequence[Trial], **rest: Any
) -> Iterator[Replacement]:
    """For a model whose `encoder` and `decoder` are the `Encoder` and `Decoder` of the host's module."""
    for path, function, check in zip(("encoder", "decoder"), functions, trials, strict=True):
        children = tuple(name for name, _ in getattr(model, path).named_children())
        yield Replacement(path, getattr(host, path.title()), function, check, children, **rest)


class Network:
    """One run of an encoder or decoder. Clips are [B, C, T, H, W], and a chunk may have no frames."""

    def __init__(self, fusion: Fusion, front: str = "zeros", border: str | None = None, causal: bool = True) -> None:
        """`front` precedes a clip: zeros, or its `edge` frame. `border` is for layers that do not pad themselves."""
        self._norm_pad, self._conv3d = runner(norm_pad, fusion, fusion.norm), runner(conv3d, fusion, fusion.conv)
        self.spread_add = runner(spread_add, fusion, fusion.norm)
        self._exact = fusion.settings._replace(precision="strict")
        self._may_attend = fusion.conv and fusion.settings.backend != "torch" and not current_run().trial
        self._front, self._border, self._causal = front, border, causal
        self._past: dict[Any, tuple[int, list[Tensor]]] = {}
        self._held: dict[Any, Tensor] = {}
        self._begun: set[Any] = set()
        self.more = False  # whether another chunk will follow this one

    @property
    def looking_ahead(self) -> bool:
        """Whether each convolution's last frame has to wait for the next chunk."""
        return self.more and not self._causal

    def _padding(self, conv: Any) -> tuple[int, ...]:
        height, width = [taps // 2 for taps in conv.kernel_size[-2:]] if self._border else conv.padding[-2:]
        return width, width, height, height

    def prepare(
        self,
        conv: Any,
        x: Tensor,
        norm: Norm | None = None,
        pad: tuple[int, ...] | None = None,
        upsample: tuple[int, int, int] = (1, 1, 0),
    ) -> Tensor:
        """x as `convolve` takes it: normalised, activated, upsampled, and padded in space."""
        pad = pad or self._padding(conv)
        if not x.shape[2] or (norm is None and not any(pad) and upsample == (1, 1, 0)):
            return x
        border = self._border or conv.padding_mode
        prepared: Tensor = self._norm_pad(x, *(norm or Norm()), pad, border, upsample)
        return prepared

    def convolve(
        self,
        conv: Any,
        x: Tensor,
        residual: Tensor | None = None,
        lead: int | None = None,
        keep: int | None = None,
        doubled: bool = False,
    ) -> Tensor:
        """`lead` overrides how many frames precede the clip, and `keep` how many are carried to the next chunk."""
        taps, stride = (1, *conv.kernel_size)[-3], (1, *conv.stride)[-3:]
        if not x.shape[2]:
            return empty_clip(x, len(x), conv.out_channels, 0, *x.shape[3:])
        zeros, carried = self._past.pop(conv) if conv in self._past else self._before_clip(x, taps, lead)
        repeats = 0 if self._causal or self.more else taps // 2
        count = max((zeros + len(carried) + x.shape[2] + repeats - taps) // stride[0] + 1, 0)
        if self.more and taps > 1:
            self._carry(conv, carried, x, keep or zeros + len(carried) + x.shape[2] - count * stride[0])
        if not count:
            sides = [2 * side - 2 if doubled else side for side in x.shape[3:]]
            plane = [(sides[axis] - conv.kernel_size[axis]) // stride[axis] + 1 for axis in (-2, -1)]
            return empty_clip(x, len(x), conv.out_channels, 0, *plane)
        with parameters(conv, x) as (weight, bias):
            weight = weight if weight.dim() == 5 else weight[:, :, None]
            if zeros and count == 1:  # like the host, leave out the taps that meet only zeros
                weight, zeros = weight[:, :, zeros:], 0
            older, newer = [None, None, *carried][-2:]
            y: Tensor = self._conv3d(*Conv(x, weight, bias, residual, stride, older, newer, zeros, repeats, doubled))
        return y

    def _before_clip(self, x: Tensor, taps: int, lead: int | None) -> tuple[int, list[Tensor]]:
        lead = (taps - 1 if self._causal else taps // 2) if lead is None else lead
        return (lead, []) if self._front == "zeros" else (0, [x[:, :, :1]] * lead)

    def _carry(self, conv: Any, carried: list[Tensor], x: Tensor, keep: int) -> None:
        tail = x[:, :, -keep:]
        frames = [*carried, *(tail if x.shape[2] <= 2 else tail.clone()).split(1, 2)][-keep:]  # a view would hold all x
        self._past[conv] = keep - len(frames), frames

    def layer(self, conv: Any, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return self.convolve(conv, self.prepare(conv, x, norm), residual)

    def upsampling_layer(self, conv: Any, x: Tensor, in_time: int = 1, dropped: int = 0) -> Tensor:
        """Twice the height and width, and then the convolution. Where it can, that reads the clip as it is."""
        plain = conv.kernel_size[-2:] == (3, 3) and conv.stride[-2:] == (1, 1) and self._padding(conv) == (1, 1, 1, 1)
        doubled = plain and (self._border or conv.padding_mode) != "reflect" and x.dtype != torch.float16
        x = self.prepare(conv, x, upsample=(in_time, 1 if doubled else 2, dropped))
        return self.convolve(conv, x, doubled=doubled)

    def residual_block(self, x: Tensor, first: tuple[Norm, Any], second: tuple[Norm, Any], shortcut: Any) -> Tensor:
        """Each step is a norm and a convolution. `shortcut` is a convolution or None."""
        h = self.layer(first[1], x, first[0])
        h = self.prepare(second[1], h, second[0])
        return self.convolve(second[1], h, x if shortcut is None else self.layer(shortcut, x))

    def attend(self, host: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """One head over all but the first two axes, as `host` does it. The op stands in only for torch's own kernel."""
        if current_run().precompiling:
            return v
        if host is not stock.pytorch_attention or not self._may_attend or is_foreign(host) or torch_is_patched():
            return host(q, k, v)
        tokens = (each.flatten(2).transpose(1, 2)[:, :, None] for each in (q, k, v))
        out: Tensor = attention.run(self._exact, *tokens, None, q.shape[1] ** -0.5, "torch")
        return out[:, :, 0].transpose(1, 2).view(q.shape)

    def begins(self, key: Any) -> bool:
        """True the first time that it is asked about `key`."""
        first = key not in self._begun
        self._begun.add(key)
        return first

    def release(self, key: Any, x: Tensor, count: Callable[[int], int]) -> Tensor:
        """Puts x's frames in a queue, and takes out as many as `count` makes of its length."""
        queue = join(self._held.pop(key), x) if key in self._held else x
        taken = count(queue.shape[2])
        if taken < queue.shape[2]:
            self._held[key] = queue[:, :, taken:].clone()
        return queue[:, :, :taken]

    def in_pairs(self, key: Any, x: Tensor) -> tuple[Tensor, bool]:
        """Whole pairs of frames, and whether the clip's first frame, which has no partner, stands before them."""
        first = self.begins(key)
        return self.release(key, x, lambda length: length - (length - first) % 2), first

    def stream(self, clip: Tensor, stages: Sequence[Stage], chunk_bytes: int | None = None) -> Iterator[Tensor]:
        """The stages' output in chunks. Each stage takes frames at its own rate, the latest that is ready first."""
        waiting, budget = {0: clip}, chunk_bytes or CHUNK_BYTES
        del clip

        def load(i: int) -> int:
            return max(1, int(budget * waiting[i].shape[2] / (waiting[i].nbytes * stages[i].growth)))

        while waiting:
            i = max((i for i in waiting if 2 * waiting[i].shape[2] >= load(i)), default=min(waiting))
            count, x = load(i), waiting.pop(i)
            if count < x.shape[2]:
                x, waiting[i] = x[:, :, :count], x[:, :, count:]
            self.more = any(earlier <= i for earlier in waiting)
            x = stages[i].run(x)
            if x.shape[2] and i + 1 == len(stages):
                yield x
            elif x.shape[2]:
                waiting[i + 1] = join(waiting[i + 1], x) if i + 1 in waiting else x
        self.more = False
