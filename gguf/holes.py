"""Finds the zeros that an unfinished download leaves. Download managers make the file first, and fill it in pieces.

Real models have whole tensors and rows of zeros. A piece knows nothing of rows, so its edges give it away.
"""

import bisect
import math
from collections.abc import Iterable

from .errors import DOWNLOAD_AGAIN, ModelFileError
from .mapped import MappedFile, Span

HOLE_BYTES = 1 << 20
PAGE = 1 << 12
_CHANCE_BYTES = 16  # a row may begin or end with fewer zeros than this by chance
_LEAST_ROW = 32  # weights; a convolution's last axes are too short to count as rows
_REMEDY = f"let the download finish, or {DOWNLOAD_AGAIN}"


class Holes:
    def __init__(self, file: MappedFile, tensors: Iterable[Span]) -> None:
        self._file = file
        self._tensors = sorted((tensor for tensor in tensors if tensor.nbytes), key=lambda tensor: tensor.offset)
        self._offsets = [tensor.offset for tensor in self._tensors]
        self._end = self._offsets[-1] + self._tensors[-1].nbytes if self._tensors else 0

    def check_tail(self) -> None:
        """Reads one page of a sound file. Its last layer may be all zeros, as many are before training."""
        layers, matrix = set(), False
        for tensor in reversed(self._tensors):
            end = tensor.offset + tensor.nbytes
            start = self._zeros_before(end, tensor.offset)
            whole, torn = start == tensor.offset, self._torn(start, end)
            if whole or torn:
                layers.add(tensor.name.rpartition(".")[0] or tensor.name)
                matrix |= sum(size > 1 for size in tensor.shape) > 1
            if (len(layers) > 1 and (matrix or torn)) or (torn and self._end - start >= HOLE_BYTES):
                raise ModelFileError(self._file.path, "ends in zeros, as an unfinished download does", _REMEDY)
            if not whole:
                return

    def check_all(self) -> None:
        """Reads a page in every MiB, and all of any stretch of zeros that one of those lies in."""
        at = self._offsets[0] + -self._offsets[0] % PAGE if self._tensors else 0
        while at + PAGE <= self._end:
            if self._file.read(at, PAGE) == bytes(PAGE):
                start = self._zeros_before(at, self._offsets[0])
                end = self._zeros_after(at, min(start + HOLE_BYTES, self._end))
                if end - start == HOLE_BYTES:
                    self._check_edge(start, end)
                    end = self._zeros_after(end, self._end)
                    self._check_edge(end - 1, start - 1)
                at = max(at, end - end % PAGE - PAGE)
            at += HOLE_BYTES - PAGE  # so that every hole holds one of these pages whole

    def _check_edge(self, edge: int, towards: int) -> None:
        if self._torn(edge, towards):
            cause = f"has a stretch of zeros in the tensor '{self._holder(edge).name}', as an unfinished download does"
            raise ModelFileError(self._file.path, cause, _REMEDY)

    def _holder(self, at: int) -> Span:
        return self._tensors[bisect.bisect_right(self._offsets, at) - 1]

    def _torn(self, edge: int, towards: int) -> bool:
        """Whether zeros that reach from the byte at `edge` towards another cut a row in two."""
        tensor = self._holder(edge)
        row, inside = _row_bytes(tensor), edge - tensor.offset
        if inside >= tensor.nbytes:
            return False
        if towards > edge:
            size, neighbour = row - inside % row, edge - row
        else:
            size, neighbour = inside % row + 1, edge - inside % row + row
        if not _CHANCE_BYTES <= size < row:
            return False
        # A matrix that was padded has the same zeros in the next row out.
        size = min(size, HOLE_BYTES)
        return not 0 <= neighbour - tensor.offset < tensor.nbytes or any(self._file.read(neighbour, size))

    def _zeros_before(self, at: int, limit: int) -> int:
        step = PAGE
        while at > limit:
            start = max(at - step, limit)
            if (chunk := self._file.read(start, at - start)) != bytes(at - start):
                return start + len(chunk.rstrip(b"\0"))
            at, step = start, min(2 * step, HOLE_BYTES)
        return limit

    def _zeros_after(self, at: int, limit: int) -> int:
        step = PAGE
        while at < limit:
            end = min(at + step, limit)
            if (chunk := self._file.read(at, end - at)) != bytes(end - at):
                return end - len(chunk.lstrip(b"\0"))
            at, step = end, min(2 * step, HOLE_BYTES)
        return limit


def _row_bytes(tensor: Span) -> int:
    weights = math.prod(tensor.shape)
    for axis in reversed(range(len(tensor.shape))):
        width = math.prod(tensor.shape[axis:])
        if width >= _LEAST_ROW and tensor.nbytes * width % weights == 0:
            return tensor.nbytes * width // weights
    return tensor.nbytes
