"""Finds the vision sidecar that belongs to a text encoder, among the files of its folder."""

import itertools
import os
import re
from dataclasses import dataclass

from .. import shards
from ..errors import ModelFileError
from ..reader import GGUFFile
from .releases import differ, releases_of
from .vision import Sidecar, read_sidecar

# What file names add to the model's: a shard's place, a precision, or words for a sidecar.
_ADDITIONS = re.compile(
    r"-\d{5}-of-\d{5}|(?<![a-z0-9])"
    r"(?:mmproj|model|ud|i1|(?:b?f|fp)(?:8|16|32)|(?:i|t|p|pt)?q\d(?:_(?:[01]|[ksml]|x+[sl]|nl))*|[mn][xv]fp4)"
    r"(?![a-z0-9])"
)
_SAME, _ALIKE, _NAMELESS, _OTHER = range(4)


@dataclass(frozen=True)
class Mismatch:
    """A sidecar that has the encoder's shape, and was made for another release."""

    path: str
    release: str
    wanted: str  # the encoder's


@dataclass(frozen=True)
class Search:
    sidecar: Sidecar | None
    rivals: tuple[str, ...]  # other files that fit as well; with no `sidecar`, all of them
    faults: tuple[ModelFileError, ...]  # of the files that could not be read
    mismatches: tuple[Mismatch, ...]
    borrowed: bool  # the best ones are named after another model


def nearby(path: str) -> list[str]:
    """The files beside `path` that are named as sidecars are."""
    folder, own = os.path.split(path)
    try:
        names = [name for name in os.listdir(folder or ".") if name != own]
    except OSError:
        return []
    named = (name for name in names if "mmproj" in name.lower() and name.lower().endswith(".gguf"))
    return [os.path.join(folder, name) for name in shards.listed_once(named)]


def _model_name(path: str) -> str:
    stem = os.path.basename(path).lower().removesuffix(".gguf")
    return re.sub(r"[\W_]+", "", _ADDITIONS.sub("", stem))


def find(path: str, family: str, width: int) -> Search:
    """Of those that fit: one with the encoder's name, or else one with no model's name, or else any.

    One that the metadata gives to another release fits only if it has the encoder's name. Among files that differ only
    in the precision, the largest is taken. No other tie is broken.
    """
    fitting, faults = [], []
    for other in nearby(path):
        try:
            sidecar = read_sidecar(GGUFFile(other))
            sidecar.file.check_tail()
        except ModelFileError as fault:
            faults.append(fault)
            continue
        if (sidecar.family, sidecar.width) == (family, width):
            fitting.append(sidecar)

    def rank(sidecar: Sidecar) -> int:
        own, name = _model_name(path), _model_name(sidecar.file.path)
        if not name:
            return _NAMELESS
        return _SAME if name == own else _ALIKE if own and (own in name or name in own) else _OTHER

    wanted, matching, mismatches = releases_of(GGUFFile(path)) if fitting else [], [], []
    for sidecar in fitting:
        if rank(sidecar) != _SAME and differ(stated := releases_of(sidecar.file), wanted):
            mismatches.append(Mismatch(sidecar.file.path, stated[0].name, wanted[0].name))
        else:
            matching.append(sidecar)

    least = min(map(rank, matching), default=0)
    best = sorted((sidecar for sidecar in matching if rank(sidecar) == least), key=lambda one: -one.file.nbytes)
    chosen = best.pop(0) if best and _of_one_model(best) else None
    rivals = tuple(os.path.basename(sidecar.file.path) for sidecar in best)
    return Search(chosen, rivals, tuple(faults), tuple(mismatches), least == _OTHER)


def _of_one_model(sidecars: list[Sidecar]) -> bool:
    return all(
        _model_name(one.path) == _model_name(other.path) and not differ(releases_of(one), releases_of(other))
        for one, other in itertools.combinations((sidecar.file for sidecar in sidecars), 2)
    )
