"""A decoder's weights, grouped as its layers use them, and where each of them is."""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from ..dispatch import DISPATCHER
from ..fused.token.feed import UNGROUPED
from ..gguf import GGUFFile, dequantize
from ..gguf.errors import ModelFileError
from ..gguf.metadata import Keys
from ..gguf.models.language import read_config
from ..gguf.models.layers import EMBEDDING, HEAD, SIDE_PROJECTION, SIDE_TABLE, Attention, LayerSpec, tensor_shapes
from ..gguf.models.prism import read_rotation


class Matrix:
    """Packed rows of one type that read the same input: one tensor on the device, and views of the file off it."""

    def __init__(self, file: GGUFFile, names: Sequence[str]) -> None:
        self.names, first = tuple(names), file.tensors[names[0]]
        self.type_name, self.width = first.type.name, first.shape[-1]
        self.parts = [file.raw(name).view(math.prod(file.tensors[name].shape[:-1]), -1) for name in names]
        self.heights = [len(part) for part in self.parts]
        self.nbytes = sum(part.nbytes for part in self.parts)
        self.resident: Tensor | None = None
        self.lora_factors: tuple[Matrix, Matrix] | None = None  # down and up

    def on(self, device: torch.device) -> Tensor:
        if self.resident is not None:
            return self.resident
        if len(self.parts) == 1:
            return self.parts[0].to(device)
        rows = torch.empty((sum(self.heights), self.parts[0].shape[1]), dtype=torch.uint8, device=device)
        for target, part in zip(rows.split(self.heights), self.parts, strict=True):
            target.copy_(part)
        return rows

    def experts(self, count: int) -> Tensor:
        """[experts, rows, bytes], on the device or off it."""
        return (self.parts[0] if self.resident is None else self.resident).unflatten(0, (count, -1))


class Factor(Matrix):
    """Of a LoRA, in float32 on the device."""

    def __init__(self, values: Tensor) -> None:
        self.names, self.type_name, self.width = ("lora",), "F32", values.shape[1]
        self.resident = values.contiguous().view(torch.uint8)
        self.heights, self.lora_factors = [len(values)], None


Group = tuple[Matrix, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    prefix: str
    spec: LayerSpec
    groups: dict[str, Group]  # by the spec's roles


class Model:
    """Holds nothing on a device until `load`. Vectors are small, and are all there whenever anything is."""

    def __init__(self, file: GGUFFile) -> None:
        self.file, self.config, self.rotation = file, read_config(file), read_rotation(file)
        self.embedding = self.matrix(EMBEDDING)
        self.head = (self.embedding,) if self.config.tied else (self.matrix(HEAD),)
        self.side_table = self.matrix(SIDE_TABLE) if self.config.side_width else None
        self.side_projection = (self.matrix(SIDE_PROJECTION),) if self.config.side_width else ()
        self.layers = [self._layer(f"blk.{index}.", spec) for index, spec in enumerate(self.config.layers)]
        inner = [matrix for layer in self.layers for group in layer.groups.values() for matrix in group]
        # In the order of loading: a token reads few of the experts, and just one row of an embedding.
        self.experts = [matrix for matrix in inner if matrix.names[0].endswith("_exps.weight")]
        if self.rotation is not None and any(matrix.names[0] in self.rotation.forward for matrix in self.experts):
            raise ModelFileError(file.path, "has rotated experts, which Sear does not run", "use an unrotated file")
        dense = [*self.head, *self.side_projection, *(matrix for matrix in inner if matrix not in self.experts)]
        self.tables = [table for table in (self.embedding, self.side_table) if table and table not in dense]
        self.matrices = [*dense, *self.experts, *self.tables]
        self._vectors = dict(self._read_vectors())
        self.vectors: dict[str, Tensor] = {}
        if "suppress_tokens" in (keys := Keys(file, "tokenizer.ggml.")):
            self.suppress(keys.array("suppress_tokens", int))

    @property
    def passing_bytes(self) -> int:
        """Of the largest matrix that would be copied whole if it were not loaded. Of a table, only rows are."""
        return max(matrix.nbytes for matrix in self.matrices if matrix not in self.tables)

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
                self.load_vectors(device)
                budget -= sum(vector.nbytes for vector in self.vectors.values())
            for matrix in self.matrices:
                if matrix.resident is None and matrix.nbytes <= budget:
                    matrix.resident, budget = matrix.on(device), budget - matrix.nbytes

    def load_vectors(self, device: torch.device) -> None:
        self.vectors = {name: vector.to(device) for name, vector in self._vectors.items()}

    def suppress(self, tokens: Sequence[int]) -> None:
        """These are never chosen, and all others may be."""
        self._vectors.pop("suppressed", None)
        if tokens:
            every = torch.arange(self.config.vocabulary, device="cpu")
            self._vectors["suppressed"] = torch.isin(every, every.new_tensor(tokens)).float()

    def replace_layers(self, specs: tuple[LayerSpec, ...]) -> None:
        """By others that take the same tensors."""
        self.config = dataclasses.replace(self.config, layers=specs)
        self.layers = [dataclasses.replace(layer, spec=spec) for layer, spec in zip(self.layers, specs, strict=True)]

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

    def _layer(self, prefix: str, spec: LayerSpec) -> Layer:
        roles = spec.groups(self.config.width)
        return Layer(prefix, spec, {role: self.group(prefix, kinds) for role, kinds in roles.items()})

    def matrix(self, *names: str) -> Matrix:
        return Matrix(self.file, names)

    def group(self, prefix: str, kinds: Iterable[str]) -> Group:
        """Neighbours merge if one kernel can take them together."""

        def alike(name: str) -> tuple[str, bool, bool]:
            rotated = self.rotation is not None and name in self.rotation.forward
            return self.file.tensors[name].type.name, rotated, _bias_name(name) in self.file.tensors

        runs = itertools.groupby([f"{prefix}{kind}.weight" for kind in kinds], alike)
        return tuple(self.matrix(*names) for _, names in runs)

    def _read_vectors(self) -> Iterator[tuple[str, Tensor]]:
        """In float32. A merged matrix's biases go under the name of its first. A later name replaces an earlier."""

        def read(name: str) -> Tensor:
            info = self.file.tensors[name]
            return dequantize(self.file.raw(name), info.type.name, info.shape, torch.float32)

        packed = {name for matrix in self.matrices for name in matrix.names}
        for name in tensor_shapes(self.config):
            if name not in packed and name.replace(".bias", ".weight") not in packed:
                yield name, read(name)
        for layer in self.layers:
            if isinstance(mixer := layer.spec.mixer, Attention):
                if mixer.sharpness != 1:
                    yield (
                        f"{layer.prefix}attn_q_norm.weight",
                        read(f"{layer.prefix}attn_q_norm.weight") * mixer.sharpness,
                    )
                if mixer.value_norm:
                    yield f"ones.{mixer.head_size}", torch.ones(mixer.head_size, dtype=torch.float32, device="cpu")
        for matrix in self.matrices:
            if _bias_name(matrix.names[0]) in self.file.tensors:
                yield _bias_name(matrix.names[0]), torch.cat([read(_bias_name(name)) for name in matrix.names])
        if self.rotation is not None:
            yield from ((f"signs.{width}", signs) for width, signs in self.rotation.signs.items())


def _bias_name(name: str) -> str:
    return name.removesuffix("weight") + "bias"
