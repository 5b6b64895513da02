"""Turns a weight's rows into the bytes of a type, and measures what that loses."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import ModelFileError
from ..types.blocks import STORED_TYPES, dequantize
from ..types.quantizers import QUANTIZERS
from .model import Weight

Quantize = Callable[[Tensor, str, Tensor | None], Tensor]  # as `gguf.quantize`
SLAB_WEIGHTS = {"cpu": 1 << 20, "gpu": 1 << 24}  # bounds the memory, and on a CPU Cancel waits a second at most
SAMPLE_WEIGHTS, SAMPLE_ROWS = 1 << 15, 32
# Nanoseconds a weight on one Xeon core. Only their ratios matter, to the estimate of the time left.
_EFFORT = {
    "Q4_0": 170, "Q4_1": 300, "Q5_0": 170, "Q5_1": 300, "Q8_0": 160, "IQ4_NL": 270,
    "Q2_K": 520, "Q3_K": 215, "Q4_K": 455, "Q5_K": 455, "Q6_K": 215, "IQ4_XS": 295,
}  # fmt: skip


class Loss(NamedTuple):
    """Sums of squares, each column's times its importance."""

    error: float = 0
    size: float = 0

    @property
    def share(self) -> float:
        return self.error / self.size if self.size else 0.0


class Slab(NamedTuple):
    raw: Tensor  # on the CPU
    loss: Loss
    effort: int


def effort(weight: Weight, type_name: str) -> int:
    """For each of its weights."""
    return 5 if type_name not in QUANTIZERS or weight.is_copied(type_name) else _EFFORT[type_name]


def sample(weight: Weight) -> Tensor:
    """Evenly spaced rows, which make whole blocks of any type that the weight takes."""
    span = 1 if len(weight.shape) == 2 else weight.span("Q4_K")
    count = max(SAMPLE_ROWS, SAMPLE_WEIGHTS // weight.width)
    return torch.linspace(0, weight.rows - 1, min(count + -count % span, weight.rows), dtype=torch.float64).long()


@dataclass(frozen=True)
class Encoder:
    path: str  # the model's
    importance: Mapping[str, Tensor]
    device: torch.device
    quantize: Quantize
    advance: Callable[[int], None]  # by so much effort

    def slabs(self, weight: Weight, type_name: str, pinned: bool) -> list[Callable[[], Slab]]:
        """Jobs that give the weight's bytes, a part each. They report no progress, so any thread may run them."""
        size, span = SLAB_WEIGHTS["cpu" if self.device.type == "cpu" else "gpu"], weight.span(type_name)
        quiet, each, packed = replace(self, advance=lambda _: None), effort(weight, type_name), weight.packed

        def slab(rows: Tensor) -> Slab:
            values = weight.read(rows)
            if pinned and type_name in QUANTIZERS:
                values = values.pin_memory().to(self.device, non_blocking=True)
            raw, _, loss = quiet.encode(weight, type_name, values)
            return Slab(raw.cpu(), loss, values.numel() * each)

        if packed and weight.is_copied(type_name):
            return [lambda: Slab(packed(), Loss(), weight.count * each)]
        parts = torch.arange(weight.rows).split(max(size // (span * weight.width), 1) * span) if weight.count else ()
        return [functools.partial(slab, rows) for rows in parts]

    def encode(self, weight: Weight, type_name: str, values: Tensor) -> tuple[Tensor, Tensor, Loss]:
        """The bytes of some of its rows, and what they decode to."""
        dtype, loss = STORED_TYPES[type_name].plain_dtype, Loss()
        if dtype is not None:
            decoded = values.to(dtype).contiguous()
            self._check(weight, values, decoded)
            raw = decoded.view(torch.uint8)
        else:
            values, span = values.to(self.device).float(), weight.span(type_name)
            self._check(weight, values, values)
            importance = self.importance.get(weight.name)
            try:
                columns = None if importance is None else importance.repeat(span)
                raw = self.quantize(values.reshape(-1, span * weight.width), type_name, columns)
            except ValueError as error:
                cause = f"has the tensor '{weight.name}', in which {error}"
                raise ModelFileError(self.path, cause, "choose the type BF16") from error
            decoded = dequantize(raw, type_name, values.shape, torch.float32)
            sums = (each.square().sum(0).cpu().double() for each in (decoded - values, values))
            loss = Loss(*(float((each if importance is None else each * importance).sum()) for each in sums))
        self.advance(values.numel() * effort(weight, type_name))
        return raw, decoded, loss

    def _check(self, weight: Weight, values: Tensor, narrowed: Tensor) -> None:
        """Some buffers hold limits, which may be infinite."""
        if narrowed.isfinite().all():
            return
        if values.isfinite().all():
            cause = f"has the tensor '{weight.name}', whose values are too large for F16"
            raise ModelFileError(self.path, cause, "choose the type BF16")
        if weight.name.endswith((".weight", ".bias")) or values.isnan().any():
            cause = f"has values that are not finite in the tensor '{weight.name}'"
            raise ModelFileError(self.path, cause, "use a sound copy of the model, and of any LoRA on it")
