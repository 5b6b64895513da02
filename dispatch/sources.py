"""The source files that a saved choice depends on."""

import functools
import hashlib
import re
from pathlib import Path

from .. import PACK

# The kernels, their references and launch plans, and the rules that verify and time them. The rest of dispatch/ only
# routes calls, or decides what a choice's key spells out anyway: the versions, and which candidates may run.
FOLDERS = ("fused", "ops", "dispatch/tuning")
FILES = (
    "dispatch/graphs.py",
    "dispatch/op.py",
    "dispatch/policy.py",
    "dispatch/schema.py",
    "gguf/types/blocks.py",
    "gguf/types/codebooks.py",
    "gguf/types/decoders.py",
    "gguf/types/quantizers.py",
    "gguf/types/search.py",
)
# Leaves out bytecode and prose, hidden files and folders, and the copies that editors and file managers make.
_SOURCE = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*\.(py|cu|cuh|ptx|c|cc|cpp|h|hpp|inc|inl|hip)")


def covered(root: Path) -> list[str]:
    found = (path for folder in FOLDERS for path in (root / folder).rglob("*") if path.is_file())
    return sorted([*FILES, *filter(_SOURCE.fullmatch, (path.relative_to(root).as_posix() for path in found))])


@functools.cache
def digest() -> str:
    whole = hashlib.sha256()
    for name in covered(PACK):
        text = (PACK / name).read_bytes().replace(b"\r\n", b"\n")  # as git may check it out on Windows
        whole.update(f"{name} {len(text)} ".encode() + text)
    return whole.hexdigest()[:16]
