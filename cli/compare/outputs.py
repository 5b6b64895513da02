"""Reads what a run has made, and measures how far it is from another run's."""

import itertools
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
import safetensors.torch
from PIL import Image, ImageSequence

from ...headless.companion.folder import place_in
from ...headless.companion.outputs import listed_files, name_of, texts
from .variants import Json

Kind = Literal["picture", "video", "sound", "latent", "text", "file"]
Array = np.ndarray[Any, Any]
PICTURES = (".png", ".jpg", ".jpeg", ".webp", ".gif", ".bmp", ".tiff", ".exr")
DEEP_PNG = re.compile(rb"\x89PNG.{8}IHDR.{8}\x10", re.DOTALL)  # its bit depth follows its width and height
UNREADABLE = (OSError, ValueError, av.FFmpegError, safetensors.SafetensorError)


@dataclass(frozen=True)
class Output:
    node: str
    kind: Kind
    number: int  # among that node's of this kind
    path: Path | None = None
    text: str = ""


@dataclass(frozen=True)
class Difference:
    verdict: Literal["identical", "differs", "other size", "not finite", "unreadable", "missing"]
    psnr: float | None = None

    def __str__(self) -> str:
        return self.verdict if self.psnr is None else f"{self.psnr:.1f} dB"


def outputs_in(folder: Path, workflow: Json) -> list[Output]:
    found: list[Output] = []
    listed = json.loads(path.read_bytes()) if (path := folder / "outputs.json").exists() else {}
    for node_id, shown in sorted(listed.items(), key=lambda item: (len(item[0]), item[0])):
        if workflow.get(node_id, {}).get("class_type") == "SearKernelReport":
            continue
        paths = [place_in(folder, name_of(file)) for file in listed_files(shown)]
        made: list[tuple[Kind, Path | None, str]] = [(kind, path, "") for path in paths for kind in _kinds(path)]
        made += [("text", None, text) for text in texts(shown.get("text"))]
        for at, (kind, file, text) in enumerate(made):
            found.append(Output(node_id, kind, 1 + sum(each[0] == kind for each in made[:at]), file, text))
    return found


def _kinds(path: Path) -> list[Kind]:
    """A video with sound is two outputs."""
    if path.suffix.lower() in PICTURES:
        return ["picture"]
    if path.suffix == ".latent":
        return ["latent"]
    try:
        with av.open(str(path)) as file:
            streams: dict[Kind, Sequence[Any]] = {"video": file.streams.video, "sound": file.streams.audio}
            return [kind for kind in streams if streams[kind]] or ["file"]
    except UNREADABLE:
        return ["file"]


def counterparts(first: Sequence[Output], others: Sequence[Output]) -> list[Output | None]:
    """For each of `first`: the same node's, or else the next of its kind, since two workflows' ids need not agree."""
    by_place = {(each.node, each.kind, each.number): each for each in others}
    same = [by_place.pop((each.node, each.kind, each.number), None) for each in first]

    def next_of(kind: Kind) -> Output | None:
        place = next((place for place, each in by_place.items() if each.kind == kind), None)
        return by_place.pop(place) if place else None

    return [found or next_of(each.kind) for each, found in zip(first, same, strict=True)]


def pieces(output: Output) -> Iterator[Array]:
    """Frame by frame, so that a long clip takes no more memory than a picture."""
    assert output.path is not None
    if output.kind == "picture" and not _is_deep(output.path):
        with Image.open(output.path) as picture:
            mode = "RGBA" if picture.has_transparency_data else "RGB"
            yield from (np.asarray(frame.convert(mode)) for frame in ImageSequence.Iterator(picture))
    elif output.kind == "latent":
        yield safetensors.torch.load_file(output.path)["latent_tensor"].double().numpy()
    else:
        with av.open(str(output.path)) as file:
            if output.kind == "sound":
                as_floats = av.AudioResampler("fltp")
                parts = [part.to_ndarray() for frame in file.decode(audio=0) for part in as_floats.resample(frame)]
                yield np.concatenate(parts, axis=1)
            else:
                yield from map(_pixels, file.decode(video=0))


def _is_deep(picture: Path) -> bool:
    """Pillow reads no EXR, and only the upper half of a PNG's 16 bits."""
    with picture.open("rb") as file:
        return picture.suffix.lower() == ".exr" or DEEP_PNG.match(file.read(32)) is not None


def _pixels(frame: av.VideoFrame) -> Array:
    """White is 255, however many bits the file has."""
    components = frame.format.components
    if components[0].bits <= 8:
        return frame.to_ndarray(format="rgb24")
    alpha = any(each.is_alpha for each in components)
    if components[0].bits == 32:
        return frame.to_ndarray(format="gbrapf32le" if alpha else "gbrpf32le").astype(np.float64) * 255
    return frame.to_ndarray(format="rgba64le" if alpha else "rgb48le") / 257


def difference(first: Output, other: Output | None) -> Difference:
    if other is None:
        return Difference("missing")
    try:
        if first.kind not in ("text", "file"):
            return _psnr(first, other)
        contents = [each.path.read_bytes() if each.path else each.text for each in (first, other)]
    except UNREADABLE:
        return Difference("unreadable")
    return Difference("identical" if contents[0] == contents[1] else "differs")


def _psnr(first: Output, other: Output) -> Difference:
    """The peak is 255 for frames, full scale for sound, and the first's range for a latent."""
    squares, count, peak = 0.0, 0, 2.0 if first.kind == "sound" else 255.0
    for ours, theirs in itertools.zip_longest(pieces(first), pieces(other)):
        if ours is None or theirs is None or ours.shape != theirs.shape:
            return Difference("other size")
        squares += float(np.square(ours.astype(np.float64) - theirs).sum())
        count += ours.size
        if first.kind == "latent":
            peak = float(np.ptp(ours))
    if not math.isfinite(squares):
        return Difference("not finite")
    if squares == 0:
        return Difference("identical")
    return Difference("differs", 10 * math.log10(peak**2 * count / squares) if peak else None)
