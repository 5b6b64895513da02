"""The side-by-side picture: a column for each run, and a row for each picture or video."""

import io
import itertools

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from .outputs import UNREADABLE, Output, pieces
from .results import Comparison, one_line

MOST_ROWS = 4
LONGEST_SIDE = 2048  # a picture that fits is not resampled, which would hide fine differences
LEAST_WIDTH = 320  # for the captions
GAP = 8
PAPER, INK = "#202020", "#f0f0f0"


def _still(output: Output | None) -> Image.Image | None:
    """Of a clip, the middle frame: the first is often the input picture, and the same in every run."""
    if output is None:
        return None
    try:
        middle = sum(1 for _ in pieces(output)) // 2
        pixels = next(itertools.islice(pieces(output), middle, None))
        still = Image.fromarray(np.nan_to_num(pixels).clip(0, 255).round().astype(np.uint8)).convert("RGBA")
    except (*UNREADABLE, StopIteration):
        return None
    still.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    return still


def _caption(lines: list[str], width: int) -> Image.Image:
    font = ImageFont.load_default(size := max(14, width // 40))
    caption = Image.new("RGBA", (width, len(lines) * size * 3 // 2 + GAP))
    for at, line in enumerate(lines):
        ImageDraw.Draw(caption).text((0, at * size * 3 // 2), line, INK, font)
    return caption


def draw(comparison: Comparison) -> bytes | None:
    """A PNG, unless no run has made a picture or a video."""
    rows = [row for row in comparison.rows if row.output.kind in ("picture", "video")][:MOST_ROWS]
    stills = [[_still(output) for output in row.counterparts] for row in rows]
    if not (widths := [still.width for row in stills for still in row if still]):
        return None
    width, heads = max(LEAST_WIDTH, *widths), []
    for number, run in enumerate(comparison.runs, 1):
        step, total = (comparison.figure(run, field) for field in ("seconds_per_step", "seconds"))
        label = one_line(run.variant.label)
        label = label if len(label) <= 40 else f"...{label[-37:]}"  # what tells two runs apart is at the end
        heads.append(_caption([f"{number}   {label}", f"A step: {step}", f"Total: {total}"], width))
    bands: list[list[Image.Image | None]] = [[*heads]]
    for row, pictures in zip(rows, stills, strict=True):
        bands += [
            pictures,
            [_caption([f"{row.name}: {each}" if each else row.name], width) for each in row.differences],
        ]
    heights = [GAP + max((cell.height for cell in band if cell), default=0) for band in bands]
    sheet = Image.new("RGB", (GAP + len(heads) * (width + GAP), GAP + sum(heights)), PAPER)
    for top, band in zip(itertools.accumulate(heights, initial=GAP), bands, strict=False):
        for column, cell in enumerate(band):
            if cell:
                sheet.paste(cell, (GAP + column * (width + GAP), top), cell)
    sheet.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
