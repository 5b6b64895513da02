"""Adds a clip to a larger one, as the shortcut around an upsampling level of Wan 2.2's decoder does, in torch."""

from typing import NamedTuple

from torch import Tensor

from ..runtime.arguments import Written


class SpreadAdd(NamedTuple):
    """The op's arguments. x's channels are each repeated, and then dealt to the cell of `out` that its voxel covers.

    The first channel of `out` takes the first of them, in the order of time, height and width, and so on.
    """

    out: Written  # [B, C, T, H, W]. Its first cell may have only its last frame
    x: Tensor
    in_time: int  # frames of a cell

    @property
    def in_space(self) -> int:
        return self.out.shape[4] // self.x.shape[4]

    @property
    def repeats(self) -> int:
        return self.out.shape[1] * self.in_time * self.in_space**2 // self.x.shape[1]

    @property
    def missing(self) -> int:
        """Frames of the first cell."""
        return self.x.shape[2] * self.in_time - self.out.shape[2]

    def cells(self, x: Tensor) -> Tensor:
        """Of [..., channels], as [..., C, in time, in space, in space]. Mostly a view."""
        repeated = x[..., None].expand(*x.shape, self.repeats)
        return repeated.reshape(*x.shape[:-1], -1, self.in_time, self.in_space, self.in_space)


def spread_add_(call: SpreadAdd) -> None:
    (b, _, _, h, w), side = call.x.shape, call.in_space
    cells = call.cells(call.x.movedim(1, -1)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    places = call.out.movedim(1, -1).view(b, -1, h, side, w, side, call.out.shape[1])
    if call.missing:
        places[:, 0] += cells[:, 0, -1]
        places, cells = places[:, 1:], cells[:, 1:]
    places.view(cells.shape).add_(cells)
