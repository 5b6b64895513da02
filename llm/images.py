"""A prompt's images, as a vision tower leaves them for the decoder."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Image:
    """Its rows stand in for the embeddings of the tokens from `start` on."""

    rows: Tensor  # [tokens, width]
    columns: int = 0  # of its grid of tokens, where RoPE counts rows and columns
    deep: tuple[Tensor, ...] = ()  # more such rows, which are added to the stream after the first layers
    start: int = 0

    def at(self, start: int) -> "Image":
        return replace(self, start=start)

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)

    def equals(self, other: "Image") -> bool:
        ours, theirs = ((image.start, image.columns) for image in (self, other))
        pairs = zip((self.rows, *self.deep), (other.rows, *other.deep), strict=True)
        return ours == theirs and all(torch.equal(a, b) for a, b in pairs)


def positions(images: Sequence[Image], count: int) -> Tensor:
    """[count, 3]: each token's time, row and column. Text counts on all three, from past an image's longer side."""
    places = torch.arange(count, device="cpu")[:, None].repeat(1, 3)
    for image in (image for image in images if image.columns):
        first, index = int(places[image.start, 0]), torch.arange(len(image.rows), device="cpu")
        grid = torch.stack((0 * index, index // image.columns, index % image.columns), 1)
        places[image.start : image.stop] = first + grid
        places[image.stop :] -= len(grid) - int(grid.max()) - 1
    return places
