"""The decoder on one token, in float32 and over fixed buffers, so that a CUDA graph can hold it."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..dispatch import DISPATCHER, Settings
from ..fused.token.attend import SPLITS
from ..fused.token.experts import route, scratch_sizes
from ..fused.token.project import MOST_PARTS, PART_STEP, Projection
from ..gguf import BLOCK_TYPES
from ..gguf.models.layers import Attention
from ..ops import attend, experts, prism, project
from .cache import Cache
from .decoder import Decoder, Input
from .model import Group, Matrix, Model


def _turn(call: tuple[list[Matrix], Tensor]) -> int:
    """The smallest goes first, while the larger one's weights are on their way."""
    return call[1].shape[1]


class TokenDecoder(Decoder):
    def __init__(self, model: Model, cache: Cache, settings: Settings, decode: str) -> None:
        super().__init__(model, cache, settings, torch.float32)
        self._decode = decode
        self._buffers: dict[Any, Tensor] = {}
        self._paths: dict[Any, prism.Path] = {}

    def buffer(self, role: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        if (role, shape) not in self._buffers:
            with DISPATCHER.unrecorded(self.device):
                self._buffers[role, shape] = torch.zeros(shape, dtype=dtype or self.dtype, device=self.device)
        return self._buffers[role, shape]

    def multiply(self, group: Group, given: Input, role: str, onto: Tensor | None) -> list[Tensor]:
        x, norm, gate, gelu = given
        calls, results = [], []
        scratch = self.buffer("staged", *x.shape), self.buffer("digits", 4 * x.shape[1], dtype=torch.uint8)
        for index, parts in enumerate(self._together(group)):
            heights = [height for part in parts for height in part.heights]
            calls.append((parts, self.buffer(f"{role} {index}", 1, sum(heights)) if onto is None else onto))
            results += calls[-1][1].split(heights, 1)
        for (matrix, *others), out in sorted(calls, key=_turn):
            signs, block, grouped = self.model.rotating(matrix)
            call = Projection(
                out, x, matrix.on(self.device), matrix.type_name, *scratch, self.model.bias(matrix), onto is not None,
                norm, self.config.eps, gate, signs, block, grouped, gelu, *(other.on(self.device) for other in others),
            )  # fmt: skip
            if call.signs is None:
                project.run(self.settings, *call)
            else:
                prism.run(self.settings, *call, *self._path(call))
        return results

    def _together(self, group: Group) -> list[list[Matrix]]:
        """The neighbours that one call can take, of those that the model has left apart."""

        def bare(matrix: Matrix) -> bool:
            plain = BLOCK_TYPES[matrix.type_name].plain_dtype is not None
            return not plain and self.model.bias(matrix) is None and self.model.rotating(matrix)[0] is None

        runs = [[group[0]]]
        for last, matrix in itertools.pairwise(group):
            fits = len(runs[-1]) < MOST_PARTS and sum(last.heights) % PART_STEP == 0
            if fits and last.type_name == matrix.type_name and bare(last) and bare(matrix):
                runs[-1].append(matrix)
            else:
                runs.append([matrix])
        return runs

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, gate: Tensor | None, spec: Attention) -> Tensor:
        _, heads, size = queries.shape
        out, partials = self.buffer("attended", *queries.shape), self.buffer("partials", heads, SPLITS, size + 2)
        attend.run(self.settings, out, queries, keys, values, self.cache.position, gate, partials, spec.window)
        return out

    def add_experts(self, stream: Tensor, x: Tensor, scores: Tensor, chosen: int, *matrices: Matrix) -> None:
        count, raws = scores.shape[1], [matrix.resident for matrix in matrices]
        if any(raw is None for raw in raws):  # only the chosen experts travel
            wanted = route(scores, chosen)[0][0].tolist()
            scores = scores[:, wanted]
            raws = [torch.cat([matrix.experts(count)[i].to(self.device) for i in wanted]) for matrix in matrices]
        scratch = self.buffer("experts", sum(scratch_sizes(chosen, x.shape[1], matrices[2].width)))
        experts.run(
            self.settings, stream, x, scores, *raws, *(matrix.type_name for matrix in matrices), chosen, scratch
        )

    def _path(self, call: Projection) -> prism.Path:
        """Settled by the first matrix of each shape, which the first, eager step meets."""
        key = (call.type_name, call.raw.shape, call.bias is None, call.add)
        if key not in self._paths:
            self._paths[key] = prism.baseline_path(self.settings, call, self._decode)
        return self._paths[key]
