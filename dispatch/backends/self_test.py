"""Self-tests for any back end that has a kernel for RMSNorm and RoPE, or for attention."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def rms_rope_error(kernel: Callable[[Any], None], device: "torch.device") -> float:
    """Of the kernel in fp16, against torch's float64 on the CPU."""
    import torch

    from ...fused.transformer.rms_rope import RmsRope, rms_rope_

    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 8, 2, 64, generator=generator).half()
    scales = (torch.rand(2, 64, generator=generator) + 0.5).half()
    angles = torch.randn(1, 8, 1, 32, generator=generator)
    table = torch.stack([angles.cos(), -angles.sin(), angles.sin(), angles.cos()], -1).unflatten(-1, (2, 2))
    q, k, table, q_scale, k_scale = (x.to(device, copy=True) for x in (q, k, table, *scales))
    call = RmsRope(q, k, table, q_scale, k_scale)
    reference = RmsRope._make([*(x.cpu().double() for x in (q, k, table, q_scale, k_scale)), *call[5:]])
    rms_rope_(reference)
    kernel(call)
    got, wanted = (torch.cat([x.cpu().double() for x, _ in each.parts()]) for each in (call, reference))
    return float((got - wanted).norm() / wanted.norm())


def attention_error(kernel: Callable[[Any], "torch.Tensor"], device: "torch.device") -> float:
    """Likewise. The values have a mean, as a trained model's do, or 8 bits would be further off than any bound."""
    import torch

    from ...fused.attention.arguments import Attention
    from ...fused.attention.libraries import by_torch

    q, k, v = torch.randn(3, 1, 256, 2, 64, generator=torch.Generator().manual_seed(0)).half()
    got = kernel(Attention(q.to(device), k.to(device), (v + 0.25).to(device), None, 0.125)).cpu().double()
    wanted = by_torch(Attention(q.double(), k.double(), (v + 0.25).double(), None, 0.125))
    return float((got - wanted).norm() / wanted.norm())
