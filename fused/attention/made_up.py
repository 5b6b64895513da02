"""q, k and v like a trained model's, for choosing and timing kernels.

Plain noise would not do. Every token then attends to all alike, and its result is a small mean of large values, which
fp8 misses by 4%. In a trained model a token attends mostly to its kind, whose values agree.
"""

import torch
from torch import Tensor

KINDS = 16


def trained_like(
    q_shape: tuple[int, ...], k_shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor, Tensor]:
    """For a scale of 1 / sqrt(D). The shapes are [B, tokens, heads, D]."""
    generator, (heads, d) = torch.Generator(device).manual_seed(0), k_shape[2:]

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=dtype, device=device)

    def around(centres: Tensor, shape: tuple[int, ...]) -> Tensor:
        kinds = torch.randint(KINDS, shape[:2], generator=generator, device=device)
        return noise(*shape).add_(centres.repeat_interleave(shape[2] // heads, 1)[kinds])

    kinds = noise(KINDS, heads, d) * (3 / d**0.5) ** 0.5  # so that a token's own kind scores 3 more
    values = (noise(KINDS, heads, d) + noise(heads, d)) / 2
    return around(kinds, q_shape), around(kinds + 2 * noise(heads, d), k_shape), around(values, k_shape)
