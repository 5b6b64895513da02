"""The lossy linear kernels' arithmetic, in torch. Tests and the benchmark hold the kernels to this."""

from torch import Tensor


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


def _rounded(rows: Tensor) -> Tensor:
    rows = rotate(rows)
    return (rows / (steps := _steps(rows, 127))).round().double() * steps


def rotated_product(x: Tensor, weight: Tensor, table: Tensor) -> Tensor:
    """float64 x W^T from int8 operands with a scale a row. `table` is from int8_balance.py."""
    for_weight, for_x, direction = table.float()
    x, weight = x.float() * for_x, weight.float() * for_weight
    along = x @ direction
    product = _rounded(x - along[:, None] * direction) @ _rounded(weight).T
    return product + along[:, None].double() * (weight @ direction)
