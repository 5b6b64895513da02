"""llama.cpp's converter can store a layer's q, k and v as one tensor, each part as it would be alone (--fuse-qkv)."""

import dataclasses
import math
import re

from ..reader import GGUFFile

_FUSED = re.compile(r"(blk\.\d+)\.attn_qkv\.(weight|bias)")


def split(file: GGUFFile) -> None:
    """List the three in its place, on the same bytes. One that does not divide stays, and is refused later."""
    gated = any(f"{label}.block_count" in file.metadata for label in ("qwen35", "qwen35moe"))  # q has gate rows too
    for match in filter(None, map(_FUSED.fullmatch, list(file.tensors))):
        fused, output = file.tensors[match[0]], file.tensors.get(f"{match[1]}.attn_output.weight")
        # A delta net's input has the same name, and no such output.
        if output is None or len(output.shape) != 2 or not fused.shape or match[0].replace("qkv", "q") in file.tensors:
            continue
        queries = output.shape[1] * (2 if gated else 1)
        keys, odd = divmod(fused.shape[0] - queries, 2)
        row = math.prod(fused.shape[1:])
        if keys <= 0 or odd or any(rows * row % fused.type.block_size for rows in (queries, keys)):
            continue
        at = fused.offset
        del file.tensors[fused.name]
        for part, rows in zip("qkv", (queries, keys, keys), strict=True):
            name = f"{match[1]}.attn_{part}.{match[2]}"
            info = dataclasses.replace(fused, name=name, shape=(rows, *fused.shape[1:]), offset=at)
            file.tensors[name], file.homes[name], at = info, file.homes[fused.name], at + info.nbytes
