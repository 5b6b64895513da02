"""A text encoder's layers as the decoder's model: the bytes that ComfyUI has put on the card, and their LoRAs."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...dispatch import DISPATCHER, Settings
from ...gguf import GGUFFile
from ...gguf.models import language_names
from ...gguf.models.layers import DecoderConfig
from ...llm.model import Factor, Group, Matrix, Model
from ..fusion.forward.residence import Residence
from ..packed import at_hand
from ..packed.rotation import Basis
from ..packed.tensor import is_packed

RANK_STEP = 32  # the decoder's kernels read rows of such lengths


class _Layer(Matrix):
    """One that the encoder keeps packed."""

    def __init__(self, file: GGUFFile, name: str, layer: Any) -> None:
        super().__init__(file, [name])
        self.layer = layer

    def on(self, device: torch.device) -> Tensor:
        if self.resident is not None:
            return self.resident
        # Out of the host's buffer, which its next layer reuses.
        raw: Tensor = self.layer.with_weight(torch.empty(0, device=device), lambda _, weight, __: weight._qdata.clone())
        return raw

    def fetch(self, like: Tensor) -> None:
        """Dynamic VRAM loads a layer as it is first asked for."""
        self.layer.with_weight(like, lambda *_: None)

    def settle(self, like: Tensor) -> None:
        """While its pages are held."""
        if self.layer in (known := at_hand.CURRENT.get() or {}):
            self.fetch(like)
        weight = getattr(known.get(self.layer), "weight", self.layer.weight)
        self.resident = weight._qdata if weight._qdata.device == like.device else None

    def lora(self, config: DecoderConfig, device: torch.device) -> tuple[Factor, Factor] | None:
        """In the converter's order of rows and of value heads, in which the decoder works."""
        if (patches := self.layer.sear_patches) is None:
            return None
        (down, up), basis = patches.factors(device, torch.float32), self.layer.weight._params.basis
        down = Basis(language_names.tiled_columns(config, None, self.names[0]), None).enter(Settings(), down)
        up, spare = up if basis is None else basis.stored_rows(up), -len(down) % RANK_STEP
        return Factor(F.pad(down, (0, 0, 0, spare))), Factor(F.pad(up, (0, spare)))


class EncoderModel(Model):
    """Vectors, and matrices too small to have stayed packed, are read from the file again."""

    def __init__(self, file: GGUFFile, layers: Mapping[str, Any]) -> None:
        """`layers` are the encoder's modules, by the names of their weights in the file."""
        self._packed = {name: layer for name, layer in layers.items() if is_packed(getattr(layer, "weight", None))}
        super().__init__(file)
        self._shared = [matrix for matrix in self.matrices if isinstance(matrix, _Layer)]

    def matrix(self, *names: str) -> Matrix:
        layer = self._packed.get(names[0])
        return super().matrix(*names) if layer is None else _Layer(self.file, names[0], layer)

    def group(self, prefix: str, kinds: Iterable[str]) -> Group:
        """None are merged, since each lies where ComfyUI has put it."""
        return tuple(self.matrix(f"{prefix}{kind}.weight") for kind in kinds)

    def takes_patches_of(self, layer: Any) -> bool:
        """Whether they are plain LoRAs on a matrix that is multiplied, and not looked up."""
        matrix = next((matrix for matrix in self._shared if matrix.layer is layer), None)
        return matrix not in (None, self.embedding, self.side_table) and not layer.needs_whole_weight()

    @functools.cached_property
    def own_bytes(self) -> int:
        return self.nbytes - sum(matrix.nbytes for matrix in self._shared)

    @property
    def passing_bytes(self) -> int:
        """ComfyUI fetches a table whole, too."""
        return max(matrix.nbytes for matrix in self.matrices)

    @property
    def lora_bytes(self) -> int:
        patches = (matrix.layer.sear_patches for matrix in self._shared)
        return 2 * sum(each.nbytes for each in patches if each is not None)

    @contextlib.contextmanager
    def on_the_card(self, patcher: Any, network: torch.nn.Module, needed: int) -> Iterator[None]:
        """As far as ComfyUI has it there, and as leaves `needed` bytes that it can free."""
        device = patcher.load_device
        like = torch.empty(0, dtype=torch.float32, device=device)
        try:
            with DISPATCHER.unrecorded(device):
                self.load_vectors(device)
                for matrix in self.matrices:
                    if isinstance(matrix, _Layer):
                        matrix.lora_factors = matrix.lora(self.config, device)
                        matrix.fetch(like)
                    else:
                        matrix.resident = matrix.on(device)
            with Residence(patcher.model, network, device).held(patcher.get_free_memory(device) - needed):
                for matrix in self._shared:
                    matrix.settle(like)
                yield
        finally:
            self.vectors = {}
            for matrix in self.matrices:
                matrix.resident = matrix.lora_factors = None
