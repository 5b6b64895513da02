"""What ComfyUI's LoKr, LoHa and DoRA patches do to a weight, in the terms of the `patch` op."""

import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import comfy.lora
import torch
from comfy.weight_adapter import LoHaAdapter, LoKrAdapter, LoRAAdapter
from torch import Tensor

from ...dispatch.op import FLOATS
from ...fused.quant.patch import Patch, patch_

Fetch = Callable[[Tensor], Tensor]  # brings one of a LoRA file's tensors to the weight's device
Pair = tuple[Tensor, Tensor]


class Change(NamedTuple):
    """One patch on a range of the weight's rows."""

    adapter: Any
    rows: range
    strength: float
    alpha: float
    products: tuple[Pair, ...]  # one, or a LoHa's two
    kronecker: tuple[tuple[Tensor, ...], ...]  # a LoKr's two matrices, each whole or as its own two factors
    magnitudes: Tensor | None  # a DoRA's

    def tensors(self) -> Iterator[Tensor]:
        for group in (*self.products, *self.kronecker):
            yield from group

    def applied(self, bare: Patch, fetch: Fetch, ratio: Tensor | None = None) -> Patch:
        factors: list[Any] = [fetch(tensor) for pair in self.products for tensor in pair] + [None] * 4
        matrices: list[Any] = [_multiplied([fetch(tensor) for tensor in group]) for group in self.kronecker]
        ratio = None if ratio is None else fetch(ratio)
        return Patch(bare.out, bare.raw, bare.type_name, self.strength, self.alpha, ratio, *factors[:4], *matrices)

    def merge_(self, weight: Tensor, fetch: Fetch) -> Tensor | None:
        """Changes a float32 weight in torch. Returns what a DoRA multiplies each row or column by."""
        call, ratio = self.applied(Patch(weight, weight.view(torch.uint8), "F32"), fetch), None
        if self.magnitudes is not None:
            # Versions of the host divide by different norms, so the ratio is read off its result.
            with torch.autocast(weight.device.type, enabled=False):
                scaled = comfy.lora.calculate_weight([(1.0, self.adapter, 1.0, None, None)], weight.clone(), "")
            patch_(call._replace(out=(changed := torch.empty_like(weight)), strength=1.0))
            axis = int(self.magnitudes.shape[1] == 1)
            at = changed.abs().argmax(axis, keepdim=True)
            largest = changed.gather(axis, at)
            ratio = torch.where(largest == 0, 0, scaled.gather(axis, at) / largest)
        patch_(call._replace(ratio=ratio))
        return ratio


def _multiplied(factors: Sequence[Tensor]) -> Tensor:
    if len(factors) == 1:
        return factors[0]
    with torch.autocast(factors[0].device.type, enabled=False):
        return factors[0].float() @ factors[1].float()


def _product_shape(factors: Sequence[Any]) -> tuple[int, int] | None:
    """Of one matrix or two, if they are such as the op takes."""
    if not all(isinstance(each, Tensor) and each.dim() == 2 and each.numel() for each in factors):
        return None
    fits = len(factors) == 1 or factors[0].shape[1] == factors[1].shape[0]
    alike = factors[0].dtype == factors[-1].dtype and factors[0].dtype in FLOATS
    return (factors[0].shape[0], factors[-1].shape[1]) if fits and alike else None


def read(patch: Sequence[Any], shape: Sequence[int]) -> Change | None:
    """None for a patch that only the host can merge, or that does not fit."""
    strength, adapter, weight_strength, offset, function = patch[:5]
    if weight_strength != 1 or function is not None or len(shape) != 2 or (offset is not None and offset[0] != 0):
        return None
    rows = range(shape[0]) if offset is None else range(offset[1], offset[1] + offset[2])
    products: tuple[Pair, ...] = ()
    kronecker: tuple[tuple[Tensor, ...], ...] = ()
    if type(adapter) is LoRAAdapter:
        up, down, alpha, core, magnitudes, *unknown = adapter.weights
        products, unknown, divisor = ((up, down),), [core, *unknown], down
    elif type(adapter) is LoHaAdapter:
        up, down, alpha, second_up, second_down, core, second_core, magnitudes, *unknown = adapter.weights
        products, unknown, divisor = ((up, down), (second_up, second_down)), [core, second_core, *unknown], down
    elif type(adapter) is LoKrAdapter:
        outer, inner, alpha, outer_up, outer_down, inner_up, inner_down, core, magnitudes, *unknown = adapter.weights
        kronecker = (
            (outer_up, outer_down) if outer is None else (outer,),
            (inner_up, inner_down) if inner is None else (inner,),
        )
        unknown, divisor = [core, *unknown], inner_down if inner is None else outer_down if outer is None else None
    else:
        return None
    size = len(rows), shape[1]
    shapes = [found for group in (*products, *kronecker) if (found := _product_shape(group))]
    if len(shapes) < len(products) + len(kronecker) or any(each is not None for each in unknown):
        return None
    if kronecker:
        shapes = [(shapes[0][0] * shapes[1][0], shapes[0][1] * shapes[1][1])]
    if set(shapes) != {size} or not 0 <= rows.start < rows.stop <= shape[0]:
        return None
    if magnitudes is not None and (1 in size or tuple(magnitudes.shape) not in ((size[0], 1), (1, size[1]))):
        return None
    alpha = 1.0 if alpha is None or divisor is None else alpha / len(divisor)
    return Change(adapter, rows, float(strength), float(alpha), products, kronecker, magnitudes)


def may_merge() -> bool:
    """Not if a pack has wrapped the host's merging, which must then see every patch."""
    return getattr(comfy.lora.calculate_weight, "__globals__", None) is vars(comfy.lora) and _host_agrees()


@functools.cache
def _host_agrees() -> bool:
    """Whether ComfyUI still reads each kind of adapter as `read` does."""
    cpu, shape, generator = torch.device("cpu"), (8, 12), torch.Generator().manual_seed(0)
    kinds = (
        {"lora_up.weight": (8, 3), "lora_down.weight": (3, 12)},
        {"hada_w1_a": (8, 3), "hada_w1_b": (3, 12), "hada_w2_a": (8, 2), "hada_w2_b": (2, 12)},
        {"lokr_w1": (2, 3), "lokr_w2": (4, 4)},
        {"lokr_w1": (2, 3), "lokr_w2_a": (4, 3), "lokr_w2_b": (3, 4)},
        {"lokr_w1_a": (2, 2), "lokr_w1_b": (2, 3), "lokr_w2": (4, 4)},
        {"lokr_w1_a": (2, 2), "lokr_w1_b": (2, 3), "lokr_w2_a": (4, 3), "lokr_w2_b": (3, 4)},
    )

    def agrees(sizes: dict[str, tuple[int, int]]) -> bool:
        file = {f"w.{name}": torch.randn(size, generator=generator, device=cpu) for name, size in sizes.items()}
        (adapter,) = comfy.lora.load_lora(file | {"w.alpha": torch.tensor(1.25)}, {"w": "w.weight"}).values()
        patch, weight = (0.7, adapter, 1.0, None, None), torch.randn(shape, generator=generator, device=cpu)
        change = read(patch, shape)
        if change is None:
            return False
        expected = comfy.lora.calculate_weight([patch], weight.clone(), "")
        change.merge_(weight, lambda tensor: tensor)
        return torch.allclose(weight, expected, rtol=1e-4, atol=1e-4)

    try:
        with torch.autocast("cpu", enabled=False):
            if all(
                agrees(kind | dora) for kind in kinds for dora in ({}, {"dora_scale": (8, 1)}, {"dora_scale": (1, 12)})
            ):
                return True
    except Exception:
        logging.debug("Sear could not try ComfyUI's adapters", exc_info=True)
    logging.info(
        "Sear: this ComfyUI merges LoKr, LoHa or DoRA in a new way. It will merge them itself, which is slower."
    )
    return False
