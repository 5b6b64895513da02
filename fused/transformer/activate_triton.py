"""SiLU or GELU, and a product, in one pass. See activate.py for the contract. Arithmetic is float32."""

import functools

import triton
import triton.language as tl

from ..runtime.bytes_triton import PTX
from ..runtime.launch_triton import Launch, await_inputs
from .activate import Activate

BLOCK = 2048


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Good to about 3e-7. Triton's own takes three times the instructions, to handle values under 1e-38."""
    if PTX:
        CODE: tl.constexpr = "ex2.approx.ftz.f32 $0, $1; add.f32 $0, $0, 0f3F800000; rcp.approx.ftz.f32 $0, $0;"
        y = tl.inline_asm_elementwise(CODE, "=f,f", [x * -1.4426950408889634], tl.float32, True, 1)
    else:
        y = 1.0 / (1.0 + tl.exp(tl.minimum(-x, 88.0)))
    return y


@triton.jit
def activated(y: tl.tensor, FUNCTION: tl.constexpr) -> tl.tensor:
    if FUNCTION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif FUNCTION == "gelu_tanh":  # (1 + tanh u) / 2 is the sigmoid of 2u, and the constant is 2 sqrt(2 / pi)
        y *= sigmoid(y * (1.5957691216057308 + 1.5957691216057308 * 0.044715 * y * y))
    elif FUNCTION == "sigmoid":
        y = sigmoid(y)
    elif FUNCTION == "silu":
        y *= sigmoid(y)
    return y


@triton.jit
def activate_kernel(
    out: tl.tensor,
    x: tl.tensor,
    factor: tl.tensor,
    out_stride: tl.tensor,
    x_stride: tl.tensor,
    factor_stride: tl.tensor,
    columns: tl.tensor,
    BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    tiles = tl.cdiv(columns, BLOCK)
    row, c = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    y = tl.load(x + row * x_stride + c, mask=c < columns, other=0).to(tl.float32)
    y = activated(y, FUNCTION)
    if factor is not None:
        y *= tl.load(factor + row * factor_stride + c, mask=c < columns, other=0).to(tl.float32)
    tl.store(out + row * out_stride + c, y, mask=c < columns)


@functools.cache
def _launch(function: str) -> Launch:
    return Launch(activate_kernel, BLOCK=BLOCK, FUNCTION=function)


def activate_(call: Activate) -> None:
    """Every tensor's last stride is 1."""
    out, x, factor = call.out, call.out if call.x is None else call.x, call.factor
    rows, columns = out.shape
    strides = (out.stride(0), x.stride(0), 0 if factor is None else factor.stride(0))
    _launch(call.function)((rows * -(-columns // BLOCK), 1), out, x, factor, *strides, columns)
