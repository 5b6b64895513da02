"""The names of a split model's files. They follow from the chosen file's name alone, never from what it holds."""

import os
import re
from collections.abc import Iterable

MAX_SHARDS = 256  # each keeps two file descriptors open
_PATTERN = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def place(path: str) -> tuple[int, int] | None:
    """(index from 0, count), if the name is a shard's."""
    match = _PATTERN.fullmatch(path)
    return (int(match[2]) - 1, int(match[3])) if match and 1 <= int(match[2]) <= int(match[3]) <= MAX_SHARDS else None


def _spellings(path: str, index: int) -> list[str]:
    match = _PATTERN.fullmatch(path)
    assert match
    stem = f"{match[1]}-{index + 1:05}{path[match.end(2) : match.start(4)]}"
    return [stem + suffix for suffix in (match[4], ".gguf", ".GGUF")]


def paths(path: str) -> list[str]:
    """Every file that the name implies, whether it exists or not."""
    own, count = place(path) or (0, 1)
    choices = ([path] if index == own else _spellings(path, index) for index in range(count))
    return [next(filter(os.path.exists, spellings), spellings[0]) for spellings in choices]


def listed_once(names: Iterable[str]) -> list[str]:
    """Of each set, only the first shard that is there."""
    seen, kept = set(), []
    for name in sorted(names):
        key = _spellings(name, 0)[1] if place(name) else name
        if key not in seen:
            seen.add(key)
            kept.append(name)
    return kept
