"""Each CUDA kernel at one tile width, on ragged sizes and between guard values. As a script, does some of them."""

from unittest import mock

import torch
import torch.nn.functional as F

from comfy_sear.fused.conv import conv3d_cuda
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.conv3d import Conv
from comfy_sear.fused.linear import gemm_cuda
from comfy_sear.fused.linear.dense import Dense
from comfy_sear.fused.linear.reference import Codes
from comfy_sear.fused.token import gemv_cuda
from comfy_sear.fused.token.gemv_tiles import STRIPS

GUARD = 1234.0


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape, device="cuda").to(dtype)


def pruned(weight):
    """Every way to keep at most two of four."""
    fours = weight.unflatten(1, (-1, 4))
    kept = (torch.rand(fours.shape, device=weight.device).argsort(2) < 2) & (fours.abs() > 0.2 * weight.std())
    return (fours * kept).flatten(1)


def _guarded(m, n, dtype):
    whole = torch.full((m + 16, n + 16), GUARD, dtype=dtype, device="cuda")
    return whole, whole[8:-8, 8:-8]


def _check(whole, out, expected):
    """One rounding, which costs about a fifth of eps."""
    difference, eps = out.double() - expected, torch.finfo(out.dtype).eps
    assert difference.norm() < 0.25 * eps * expected.norm(), float(difference.norm() / expected.norm())
    assert (difference.abs() <= eps * (expected.abs() + expected.std())).all()
    out.fill_(GUARD)
    assert (whole == GUARD).all()


def _layers(n, dtype, m, k):
    x, weights, biases = normal(m, k, dtype=dtype), normal(2, n, k, dtype=dtype) / k**0.5, normal(2, n, dtype=dtype)
    return x, weights, biases, x.double() @ weights.double().mT, *_guarded(m, n, dtype)


def dense(n, dtype, m=333, k=200):
    x, (weight, _), (bias, _), (y, _), whole, out = _layers(n, dtype, m, k)
    for own in (bias, None):
        gemm_cuda.dense(Dense(out, x, weight, own))
        _check(whole, out, F.gelu(y if own is None else y + own, approximate="tanh"))


def swiglu(n, dtype, m=333, k=200):
    x, weights, biases, (gate, value), whole, out = _layers(n, dtype, m, k)
    gemm_cuda.dense(Dense(out, x, weights[0], biases[0], weights[1], biases[1]))
    _check(whole, out, F.silu(gate + biases[0]) * (value + biases[1]))


def int8(n, dtype, m=333, k=512):
    x, weight = (
        Codes(torch.randint(-127, 128, (rows, k), dtype=torch.int8, device="cuda"), normal(3, rows)) for rows in (m, n)
    )
    x.terms[0] /= 5000 * k**0.5
    (step, along, _), (w_step, w_along, bias) = x.terms.double(), weight.terms.double()
    y = x.values.double() @ weight.values.double().T * step[:, None] * w_step + along[:, None] * w_along + bias
    (whole, out), gate, before = _guarded(m, n, dtype), normal(n, dtype=dtype), normal(m, n, dtype=dtype)
    gemm_cuda.int8(out, x, weight)
    _check(whole, out, y)
    gemm_cuda.int8(out.copy_(before), x, weight, out, gate)
    _check(whole, out, before + y * gate)
    if n >= (width := gemm_cuda.int8_tile(out).width):
        torch.testing.assert_close(x.terms[2].double(), y[:, :width].norm(dim=1), rtol=1e-4, atol=0)


def sparse(m, dtype, n=328, k=192):
    x, weight, bias = normal(m, k, dtype=dtype), pruned(normal(n, k) / k**0.5).to(dtype), normal(n, dtype=dtype)
    whole, out = _guarded(m, n, dtype)
    gemm_cuda.sparse(out, x, weight.float().view(torch.uint8), "F32", bias)
    _check(whole, out, x.double() @ weight.double().T + bias)


def _convolved(kernel, call, expected):
    like = call.empty_output()
    whole = torch.full((like.numel() + 2048,), GUARD, dtype=like.dtype, device="cuda")
    out = whole.as_strided(like.shape, like.stride(), 1024)
    with mock.patch.object(Conv, "empty_output", lambda _: out):
        kernel(call)
    _check(whole, out, expected)


def conv(n, dtype, c=72, size=(3, 21, 43)):
    x, older = channels_last(normal(2, c, size[0] + 1, *size[1:], dtype=dtype)).split((size[0], 1), 2)
    weight, bias = normal(n, c, 3, 3, 3, dtype=dtype) / (27 * c) ** 0.5, normal(n, dtype=dtype)
    expected = F.conv3d(F.pad(torch.cat([older, x], 2).double(), (0, 0, 0, 0, 1, 0)), weight.double(), bias.double())
    before = channels_last(normal(*expected.shape, dtype=dtype))
    _convolved(conv3d_cuda.conv3d, Conv(x, weight, bias, before, newer=older, zeros=1), expected + before)


def doubled(n, _, c=96, size=(2, 21, 43)):
    """Its widths are whole multiples of 16, and it is for bf16 alone."""
    n, dtype = n + -n % 16, torch.bfloat16
    x, bias = channels_last(normal(2, c, *size, dtype=dtype)), normal(n, dtype=dtype)
    weight, larger = normal(n, c, 1, 3, 3, dtype=dtype) / (9 * c) ** 0.5, F.interpolate(x, scale_factor=(1, 2, 2))
    expected = F.conv3d(larger[..., 1:-1, 1:-1].double(), weight.double(), bias.double())
    _convolved(conv3d_cuda.doubled, Conv(x, weight, bias, doubled=True), expected)


KERNELS = {"dense": dense, "swiglu": swiglu, "int8": int8, "sparse": sparse, "conv": conv, "doubled": doubled}

if __name__ == "__main__":
    for kernel in KERNELS.values():
        for width in (112, 160):
            kernel(width - 8, torch.float16)
    for type_name, (weights, nbytes) in STRIPS.items():  # only for the addresses that it touches
        raw, digits = (normal(*shape, dtype=torch.uint8) for shape in ((2401, 13 * nbytes), (4 * 13 * weights,)))
        for parts in ([raw], [part.clone() for part in raw.split([1208, 8, 1185])]):
            gemv_cuda.multiply(normal(1, 2401), digits, 13 * weights, parts, type_name, normal(2401), True)
    torch.cuda.synchronize()
    print("all done")
