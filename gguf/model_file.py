"""What GGUF and safetensors models share: tensors in mapped files, trusted only while those stay as they were."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch

from .holes import Holes
from .mapped import MappedFile, Span

Info = TypeVar("Info", bound=Span)


class ModelFile(Generic[Info]):
    """`path` is the file that was asked for, and `paths` all of the model's in order."""

    metadata: dict[str, Any]

    def __init__(self, path: str, held: Mapping[MappedFile, Mapping[str, Info]]) -> None:
        self.path, self.paths = path, [file.path for file in held]
        self.tensors = {name: info for tensors in held.values() for name, info in tensors.items()}
        self.homes = {name: file for file, tensors in held.items() for name in tensors}
        self.scales: dict[str, torch.Tensor] = {}  # for weights that hold codes; see `leftovers`
        self._files = list(held)
        self._unchecked = [Holes(file, tensors.values()) for file, tensors in held.items()]

    def __deepcopy__(self, memo: Any) -> "ModelFile[Info]":
        return self

    @property
    def nbytes(self) -> int:
        return sum(len(file.data) for file in self._files)

    def raw(self, name: str) -> torch.Tensor:
        """The tensor's bytes: a read-only uint8 view of the file, with a storage of its own."""
        info, file = self.tensors[name], self.homes[name]
        if info.nbytes == 0:
            return torch.empty(0, dtype=torch.uint8)
        file.check_unchanged()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="The given buffer is not writable")
            return torch.frombuffer(file.data, dtype=torch.uint8, count=info.nbytes, offset=info.offset)

    def check_unchanged(self) -> None:
        """Call after reading the views from `raw`: they follow the file, and give zeros where it has shrunk."""
        for file in self._files:
            file.check_unchanged()

    def check_tail(self) -> None:
        for holes in self._unchecked:
            holes.check_tail()

    def check_whole(self) -> None:
        """Also looks for holes, once. That is quick once the weights have been read, and before that a seek a MiB."""
        self.check_unchanged()
        for holes in self._unchecked:
            holes.check_all()
        self._unchecked.clear()


@contextlib.contextmanager
def reading(files: Sequence[ModelFile[Any]]) -> Iterator[None]:
    """Fails if a file has changed by the end, in place of any result or error that its new bytes led to."""
    for file in files:
        file.check_unchanged()
    try:
        yield
    finally:
        for file in files:
            file.check_unchanged()


@contextlib.contextmanager
def computing_from(files: Sequence[ModelFile[Any]]) -> Iterator[None]:
    """Surrounds whatever makes a result out of the files' weights."""
    with reading(files):
        yield
        for file in files:
            file.check_whole()
