"""The lossy linear kernels' arithmetic, in torch. Tests and the benchmark hold the kernels to this."""

from torch import Tensor

# A row of y is computed again if its predicted error, DEVIATIONS standard deviations up, passes NOISE_LIMIT.
# These kernels' bound is 2e-2; the rest is left for the roundings to bf16.
NOISE_LIMIT, DEVIATIONS = 0.0185, 6.0


def _steps(values: Tensor, levels: int) -> Tensor:
    return values.abs().amax(-1, keepdim=True).clamp_min(1e-30) / values.new_tensor(levels)  # a true division


def in_groups(x: Tensor) -> Tensor:
    """float64 [M, K]: what is left of x in two int8 digits, with a scale for each 32."""
    groups = x.float().unflatten(1, (-1, 32))
    steps = _steps(groups, 127 * 256)
    return ((groups / steps).round().double() * steps).flatten(1)


def rotate(rows: Tensor) -> Tensor:
    """float32 [R, K], after a rotation that spreads any outlier over 256 values, or 64 where 256 does not divide K.

    Rotating both operands leaves their product as it was. The matrix is the regular Hadamard one, whose rows all
    have the same sum: Sylvester's would gather a mean, which GELU's output has, into a new outlier. Padding K to 256
    would make groups of equal values, whose rounding errors add up instead of averaging out.
    """

    def mixed(values: Tensor, axis: int) -> Tensor:
        return values.sum(axis, keepdim=True) / 2 - values

    once = mixed(mixed(rows.bfloat16().float().reshape(-1, 4, 4, 4), 1), 3)
    twice = mixed(once.bfloat16().float(), 2)
    return (twice if rows.shape[1] % 256 else mixed(twice.view(-1, 4, 64), 1)).view(rows.shape)


def rotated_product(x: Tensor, weight: Tensor, extras: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
    """float64 x W^T + extras from int8 operands with a scale a row, and which of its rows are too noisy to keep.

    Rounding to steps of s adds independent errors of variance s^2 / 12, which gives the size of a row's error without
    computing it. That is a sum of as many squares as W has rows, or fewer if some dominate, and varies accordingly.
    """
    a, b = rotate(x), rotate(weight)
    a_steps, b_steps = _steps(a, 127), _steps(b, 127)
    y = ((a / a_steps).round().double() * a_steps) @ ((b / b_steps).round().double() * b_steps).T + extras
    variances = b_steps.double().square()
    noise = (a_steps[:, 0].square() * b.square().sum() + a.square().sum(1) * variances.sum()) / 12
    allowance = 1 + DEVIATIONS * (2 * variances.square().sum()).sqrt() / variances.sum()
    return y, ~(noise * allowance <= NOISE_LIMIT**2 * y.square().sum(1))
