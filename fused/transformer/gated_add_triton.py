"""x + branch * gate in one pass. See gated_add.py for the contract. Arithmetic is float32."""

import triton
import triton.language as tl

from ..runtime.launch_triton import Launch, await_inputs
from .add_norm_triton import broadcast, load_row
from .gated_add import GatedAdd

BLOCK = 1024


@triton.jit(do_not_specialize=["S"])
def gated_add_kernel(
    out: tl.tensor,
    out_b: tl.tensor,
    out_s: tl.tensor,
    x: tl.tensor,
    x_b: tl.tensor,
    x_s: tl.tensor,
    branch: tl.tensor,
    branch_b: tl.tensor,
    branch_s: tl.tensor,
    gate: tl.tensor,
    gate_b: tl.tensor,
    gate_s: tl.tensor,
    S: tl.tensor,
    C: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    tiles = tl.cdiv(C, BLOCK)
    row, c = tl.program_id(0) // tiles, tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    b, s = (row // S).to(tl.int64), (row % S).to(tl.int64)
    await_inputs(CHAINED)
    added = load_row(branch, branch_b, branch_s, b, s, c, C) * load_row(gate, gate_b, gate_s, b, s, c, C)
    tl.store(out + (b * out_b + s * out_s) + c, load_row(x, x_b, x_s, b, s, c, C) + added, mask=c < C)


_LAUNCH = Launch(gated_add_kernel, BLOCK=BLOCK)


def gated_add_(call: GatedAdd) -> None:
    """Every tensor's last stride is 1."""
    (b, s, c), tensors = call.out.shape, (call.out, call.out if call.x is None else call.x, call.branch, call.gate)
    _LAUNCH((b * s * -(-c // BLOCK), 1), *(part for tensor in tensors for part in broadcast(tensor)), s, c)
