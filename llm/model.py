"""A decoder's weights, grouped as its layers use them, and where each of them is."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..dispatch import DISPATCHER
from ..fused.token.feed import UNGROUPED
from ..gguf import GGUFFile, dequantize
from ..gguf.models.language import EMBEDDING, HEAD, read_config, tensor_shapes
from ..gguf.models.prism import read_rotation


class Matrix:
    """Packed rows of one type that read the same input: one tensor on the device, and views of the file off it."""

    def __init__(self, file: GGUFFile, names: Sequence[str]) -> None:
        self.names, first = tuple(names), file.tensors[names[0]]
        self.type_name, self.width = first.type.name, first.shape[1]
        self.parts = [file.raw(name).view(file.tensors[name].shape[0], -1) for name in names]
        self.heights = [len(part) for part in self.parts]
        self.nbytes = sum(part.nbytes for part in self.parts)
        self.resident: Tensor | None = None

    def on(self, device: torch.device) -> Tensor:
        if self.resident is not None:
            return self.resident
        if len(self.parts) == 1:
            return self.parts[0].to(device)
        rows = torch.empty((sum(self.heights), self.parts[0].shape[1]), dtype=torch.uint8, device=device)
        for target, part in zip(rows.split(self.heights), self.parts, strict=True):
            target.copy_(part)
        return rows


Group = tuple[Matrix, ...]


@dataclass(frozen=True)
class Layer:
    prefix: str
    recurrent: bool
    inputs: Group  # q, k and v; or a delta net's q, k and v in one, its gate, alpha and beta
    output: Group
    ffn: Group  # gate and up
    down: Group


class Model:
    """Holds nothing on a device until `load`. Vectors are small, and are all there whenever anything is."""

    def __init__(self, file: GGUFFile) -> None:
        self.file, self.config, self.rotation = file, read_config(file), read_rotation(file)
        self.embedding = Matrix(file, [EMBEDDING])
        self.head = (self.embedding,) if self.config.tied else self._group("", HEAD.removesuffix(".weight"))
        self.layers = [self._layer(f"blk.{i}.", recurrent) for i, recurrent in enumerate(self.config.recurrent)]
        groups = [group for layer in self.layers for group in (layer.inputs, layer.output, layer.ffn, layer.down)]
        # The embedding is the last to load: without it on the device, a token costs only the copy of one row.
        self.matrices = list(dict.fromkeys([*self.head, *itertools.chain(*groups), self.embedding]))
        self._vectors = dict(self._read_vectors())
        self.vectors: dict[str, Tensor] = {}

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix in self.matrices) + sum(vector.nbytes for vector in self._vectors.values())

    @property
    def resident_bytes(self) -> int:
        matrices = sum(matrix.nbytes for matrix in self.matrices if matrix.resident is not None)
        return matrices + sum(vector.nbytes for vector in self.vectors.values())

    @property
    def fully_loaded(self) -> bool:
        return all(matrix.resident is not None for matrix in self.matrices)

    def addresses(self) -> list[int | None]:
        tensors = (*(matrix.resident for matrix in self.matrices), *self.vectors.values())
        return [None if tensor is None else tensor.data_ptr() for tensor in tensors]

    def load(self, device: torch.device, budget: float) -> None:
        """Bring up to `budget` more bytes to the device."""
        with DISPATCHER.unrecorded(device):
            if not self.vectors:
                self.vectors = {name: vector.to(device) for name, vector in self._vectors.items()}
                budget -= sum(vector.nbytes for vector in self.vectors.values())
            for matrix in self.matrices:
                if matrix.resident is None and matrix.nbytes <= budget:
                    matrix.resident, budget = matrix.on(device), budget - matrix.nbytes

    def unload(self, nbytes: float) -> None:
        for matrix in reversed(self.matrices):
            if nbytes > 0 and matrix.resident is not None:
                matrix.resident, nbytes = None, nbytes - matrix.nbytes
        if nbytes > 0:
            self.vectors = {}

    def bias(self, matrix: Matrix) -> Tensor | None:
        return self.vectors.get(_bias_name(matrix.names[0]))

    def signs(self, width: int) -> Tensor:
        return self.vectors[f"signs.{width}"]

    def rotating(self, matrix: Matrix) -> tuple[Tensor | None, int, tuple[int, int, int]]:
        """The signs, block and grouped shape for the matrix's input."""
        if self.rotation is None or matrix.names[0] not in self.rotation.forward:
            return None, 0, UNGROUPED
        grouped = self.rotation.grouped if matrix.names[0].endswith("ssm_out.weight") else UNGROUPED
        return self.signs(matrix.width), self.rotation.block, grouped

    def _layer(self, prefix: str, recurrent: bool) -> Layer:
        inputs = ("attn_qkv", "attn_gate", "ssm_alpha", "ssm_beta") if recurrent else ("attn_q", "attn_k", "attn_v")
        kinds = inputs, ("ssm_out" if recurrent else "attn_output",), ("ffn_gate", "ffn_up"), ("ffn_down",)
        return Layer(prefix, recurrent, *(self._group(prefix, *group) for group in kinds))

    def _group(self, prefix: str, *kinds: str) -> Group:
        """Neighbours merge if one kernel can take them together."""

        def alike(name: str) -> tuple[str, bool, bool]:
            rotated = self.rotation is not None and name in self.rotation.forward
            return self.file.tensors[name].type.name, rotated, _bias_name(name) in self.file.tensors

        runs = itertools.groupby([f"{prefix}{kind}.weight" for kind in kinds], alike)
        return tuple(Matrix(self.file, list(names)) for _, names in runs)

    def _read_vectors(self) -> Iterator[tuple[str, Tensor]]:
        """In float32. A merged matrix's biases go under the name of its first."""

        def read(name: str) -> Tensor:
            info = self.file.tensors[name]
            return dequantize(self.file.raw(name), info.type.name, info.shape, torch.float32)

        packed = {name for matrix in self.matrices for name in matrix.names}
        for name in tensor_shapes(self.config):
            if name not in packed and name.replace(".bias", ".weight") not in packed:
                yield name, read(name)
        for matrix in self.matrices:
            if _bias_name(matrix.names[0]) in self.file.tensors:
                yield _bias_name(matrix.names[0]), torch.cat([read(_bias_name(name)) for name in matrix.names])
        if self.rotation is not None:
            yield from ((f"signs.{width}", signs) for width, signs in self.rotation.signs.items())


def _bias_name(name: str) -> str:
    return name.removesuffix("weight") + "bias"
