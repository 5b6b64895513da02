"""Decodes one layer with its LoKr, LoHa and DoRA patches merged.

Each patch is one pass over its rows. Where there are several, they go through float32 from one to the next, so the
weight is rounded once, as when the host merges them.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor

from ...dispatch import DISPATCHER
from ...fused.quant.decode import decode
from ...fused.quant.patch import Patch
from ...ops import patch
from .adapters import Change, Pair
from .tensor import expand, is_bare, settings_of


class Passes:
    def __init__(self, bands: dict[range, list[Change]]) -> None:
        self._bands = bands
        changes = [change for band in bands.values() for change in band]
        self._tensors = {id(tensor): tensor for change in changes for tensor in change.tensors()}
        magnitudes = [change.magnitudes for change in changes if change.magnitudes is not None]
        self.nbytes = sum(each.nbytes for each in self._tensors.values()) + sum(4 * each.numel() for each in magnitudes)
        self._lacks_ratios = bool(magnitudes)
        self._ratios: dict[int, Tensor] = {}  # on the CPU, by the id of their change
        self._device: torch.device | None = None
        self._kept: dict[int, Tensor] = {}

    @classmethod
    def of(cls, changes: Sequence[Change], height: int) -> "Passes | None":
        """None if two changes share only some of their rows."""
        edges = sorted({0, height, *(edge for change in changes for edge in (change.rows.start, change.rows.stop))})
        bands: dict[range, list[Change]] = {range(*pair): [] for pair in itertools.pairwise(edges)}
        for change in changes:
            if change.rows not in bands:
                return None
            bands[change.rows].append(change)
        return cls(bands)

    def keep_on(self, device: torch.device | None) -> None:
        self._kept = {} if device is None else {key: self._fetch(device, each) for key, each in self._tensors.items()}
        self._device = device

    def _fetch(self, device: torch.device, tensor: Tensor) -> Tensor:
        kept = self._kept.get(id(tensor))
        if kept is None or kept.device != device:
            kept = comfy.model_management.cast_to_device(tensor, device, None).contiguous()
        return kept

    def decode(self, weight: Any, dtype: torch.dtype, plain: Pair | None) -> Tensor:
        """`plain` has the stacked factors, down and up, of the LoRAs that no DoRA follows."""
        params, raw = weight._params, weight._qdata
        type_name, device = params.type_name, raw.device
        if not is_bare(weight):
            raw, type_name = expand(weight, torch.float32).view(torch.uint8), "F32"
        if self._lacks_ratios:
            with DISPATCHER.unrecorded(device):
                self._find_ratios(raw, type_name)
        settings, out = settings_of(params), raw.new_empty(params.orig_shape, dtype=dtype)
        fetch = functools.partial(self._fetch, device)
        for band, changes in self._bands.items():
            rows = slice(band.start, band.stop)
            call = Patch(out[rows], raw[rows], type_name)
            for change in changes[:-1]:
                wide = Patch(torch.empty_like(call.out, dtype=torch.float32), call.raw, call.type_name)
                patch.run(settings, *change.applied(wide, fetch, self._ratios.get(id(change))))
                call = Patch(call.out, wide.out.view(torch.uint8), "F32")
            if changes:
                call = changes[-1].applied(call, fetch, self._ratios.get(id(changes[-1])))
            patch.run(settings, *(call if plain is None else call._replace(down=plain[0], up=plain[1][rows])))
        return out

    def _find_ratios(self, raw: Tensor, type_name: str) -> None:
        """In torch, so that they do not depend on the settings of the clone that runs first."""
        fetch = functools.partial(self._fetch, raw.device)
        for band, changes in self._bands.items():
            weight = decode(raw[band.start : band.stop], type_name, torch.float32)
            for change in changes:
                ratio = change.merge_(weight, fetch)
                if ratio is not None:
                    self._ratios[id(change)] = ratio.cpu()
        self._tensors |= {id(ratio): ratio for ratio in self._ratios.values()}
        self._lacks_ratios = False
        self.keep_on(self._device)
