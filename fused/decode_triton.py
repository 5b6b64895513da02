"""One-pass decode of GGUF blocks, read in the file's own layout by the type's decoder.

The pass is bound by memory: for Q4_K to bf16 it reads 0.56 bytes per weight and writes 2.
"""

import torch
import triton
import triton.language as tl

from ..gguf import BLOCK_TYPES
from ..gguf.codebooks import codebook
from . import codebooks_triton, decoders_triton
from .decoders_triton import lanes

GROUP = 32
DECODERS = {
    name: getattr(codebooks_triton if kind.codebook else decoders_triton, name.lower())
    for name, kind in BLOCK_TYPES.items()
}


@triton.jit(do_not_specialize=["groups"])
def decode_kernel(
    raw: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    groups: tl.tensor,
    DECODE: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_BYTES: tl.constexpr,
) -> None:
    tile = tl.program_id(0).to(tl.int64)
    g = tl.arange(0, TILE_GROUPS)[:, None]
    present = tl.minimum(groups - tile * TILE_GROUPS, TILE_GROUPS).to(tl.int32)
    # Groups past the end decode the last one again, so no decoder needs a mask.
    weights = DECODE(raw + tile * TILE_BYTES, tl.minimum(g, present - 1), table)
    tl.store(out + tile * (TILE_GROUPS * 32) + g * 32 + lanes(), weights, mask=g < present)


# On an H100, 12288x3072 in Q4_K takes 36, 35 and 33 us with 32, 64 and 128 groups; its bytes alone take 32.
TILE_GROUPS = 128


def decode(raw: torch.Tensor, type_name: str, dtype: torch.dtype) -> torch.Tensor:
    """Contiguous uint8 [rows, row bytes] to [rows, K], with K a multiple of 32."""
    kind = BLOCK_TYPES[type_name]
    out = torch.empty((raw.shape[0], kind.weights(raw.shape[1])), dtype=dtype, device=raw.device)
    groups = out.numel() // GROUP
    table = codebook(kind.codebook, raw.device) if kind.codebook else None
    decode_kernel[(-(-groups // TILE_GROUPS),)](
        raw, table, out, groups, DECODERS[type_name], TILE_GROUPS, kind.nbytes(TILE_GROUPS * GROUP)
    )
    return out
