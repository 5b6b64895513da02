"""One packed linear layer beside its dense twin, for the suites that time single layers."""

import functools
import statistics

import torch
from torch import Tensor

from ..dispatch import Settings
from ..dispatch.backends import TRITON
from ..fused.linear.reference import Linear
from ..fused.quant.decode import decode
from ..gguf import BLOCK_TYPES
from ..ops import linear
from . import ceiling, measure, weights
from .incumbent import Incumbent


def settings(precision: str) -> Settings:
    return Settings(precision, "triton" if TRITON.interpreted() else "auto")


class Layer:
    """Some of its scales are zero. `packed` and `dense` are enough copies to keep the weight cold in L2."""

    def __init__(self, type_name: str, n: int, k: int, device: torch.device) -> None:
        self.type_name, self.n, self.k, kind = type_name, n, k, BLOCK_TYPES[type_name]
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float16  # Triton's interpreter has no bf16
        self.raw = weights.random_packed("layer.weight", (n, k), type_name, device)
        for offset in kind.scale_offsets:
            self.raw.view(-1, kind.block_bytes)[::37, offset : offset + 2] = 0
        self.packed = measure.cold_copies(self.raw)
        self.dense = measure.cold_copies(decode(self.raw, type_name, self.dtype))

    @functools.cached_property
    def exact(self) -> Tensor:
        return decode(self.raw, self.type_name, torch.float64)

    def activations(self, m: int) -> Tensor:
        """Some of their groups of 32 are all zero."""
        x = (5 * weights.random_dense(f"x{m}", (m, self.k), self.raw.device)).to(self.dtype)
        x.view(-1, 32)[3::29] = 0
        return x

    def arguments(self, x: Tensor, raw: Tensor) -> Linear:
        return Linear(x, raw, self.type_name)

    def dispatched(self, precision: str, x: Tensor, raw: Tensor) -> Tensor:
        y: Tensor = linear.run(settings(precision), *self.arguments(x, raw))
        return y

    def least_ms(self, precision: str, x: Tensor) -> float:
        products = ceiling.Products(2 * len(x) * self.n * self.k).least_ms(x.device, x.dtype, precision)
        return max(products, ceiling.traffic_ms(x.device, (x, self.raw, x[:, :1].expand(-1, self.n))))

    def incumbent_us(self, incumbent: Incumbent | None, x: Tensor) -> float | None:
        """By the wall clock: its decoders copy constants from the CPU, which a CUDA graph cannot hold."""
        layer = incumbent.linear(self.raw, self.type_name, self.k) if incumbent else None
        if layer is None:
            return None
        measure.check_incumbent(f"{self.type_name} {self.n}x{self.k}", layer(x)[:64], x[:64].double() @ self.exact.T)
        return 1e3 * statistics.median(measure.elapsed(functools.partial(layer, x)) for _ in range(5))
