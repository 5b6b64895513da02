"""The two int8 schemes of the lossy linear kernels, in torch. Tests and the benchmark hold the kernels to these."""

import torch
import torch.nn.functional as F
from torch import Tensor

ROTATION = 256


def _quantise(values: Tensor) -> tuple[Tensor, Tensor]:
    scales = values.abs().amax(-1, keepdim=True) / values.new_tensor(127)  # a tensor, for a true division
    return (values / torch.where(scales == 0, 1, scales)).round().to(torch.int8), scales.squeeze(-1)


def quantise_groups(x: Tensor) -> tuple[Tensor, Tensor]:
    """[M, K] to int8 [M, K] and a scale for each 32."""
    codes, scales = _quantise(x.float().unflatten(1, (-1, 32)))
    return codes.flatten(1), scales


def rotate_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[R, K] to int8 and a scale a row, after an orthogonal rotation of each 256 that spreads any outlier.

    Rotating both operands leaves their product as it was. The matrix is the regular Hadamard one, whose rows all
    have the same sum: Sylvester's would gather a mean, which GELU's output has, into a new outlier.
    """
    h4 = (1 - 2 * torch.eye(4, device=rows.device)) / 2
    h16 = torch.kron(h4, h4)
    tiles = F.pad(rows.float(), (0, -rows.shape[1] % ROTATION)).unflatten(1, (-1, 16, 16))
    once = tiles.bfloat16().float() @ h16
    return _quantise((once.transpose(-1, -2).bfloat16().float() @ h16).flatten(1))


def dequantise(codes: Tensor, scales: Tensor) -> Tensor:
    """float64 values of either scheme's codes."""
    scales = scales.double().view(len(codes), -1, 1)
    return (codes.view(len(codes), scales.shape[1], -1) * scales).flatten(1)
