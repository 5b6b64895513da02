"""One small, complete call of each real op: (its module, its arguments)."""

import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.conv3d import Conv
from comfy_sear.fused.conv.norm_pad import NormPad
from comfy_sear.fused.transformer.activate import Activate
from comfy_sear.fused.transformer.add_norm import AddNorm
from comfy_sear.fused.transformer.rms_rope import RmsRope
from comfy_sear.ops import activate, add_norm, conv3d, decode, linear, norm_pad, rms_rope
from support import DEVICE, noise

NAMES = ["decode", "linear", "norm_pad", "conv3d", "rms_rope", "add_norm", "activate"]


def example(name, dtype=torch.float16):
    def values(*shape, scale=1.0, seed=0):
        return noise(*shape, dtype=dtype, seed=sum(shape) + seed) * scale

    if name == "decode":
        return decode, (random_packed("w", (70, 256), "Q5_K", DEVICE), "Q5_K", dtype)
    if name == "linear":
        raw = random_packed("w", (600, 256), "Q4_K", DEVICE)
        return linear, (values(2, 90, 256), raw, "Q4_K", values(600), values(8, 256, scale=0.01), values(600, 8))
    if name == "norm_pad":
        x = channels_last(values(2, 64, 3, 8, 17))
        return norm_pad, NormPad(x, values(64) + 1, values(64, scale=0.3), "frame", 32, 1e-6, True, (1,) * 4, "reflect")
    if name == "conv3d":
        x, residual = channels_last(values(2, 64, 4, 12, 13)), channels_last(values(2, 32, 2, 10, 11))
        weight, bias = values(32, 64, 3, 3, 3, scale=0.03), values(32, scale=0.1)
        return conv3d, Conv(x[:, :, 2:], weight, bias, residual, (1, 1, 1), x[:, :, 1:2], x[:, :, :1])
    if name == "add_norm":
        gate, scale, shift = values(2, 1, 3 * 96).chunk(3, 2)
        return add_norm, AddNorm(values(2, 20, 96) + 1, values(2, 20, 96, seed=1), gate, scale, shift, plus_one=True)
    if name == "activate":
        return activate, Activate(values(40, 96), values(40, 96, seed=1), values(40, 96, seed=2), "silu")
    q, k, _ = values(2, 25, 3, 3, 64).unbind(3)
    return rms_rope, RmsRope(q, k, values(1, 25, 1, 24, 2, 2), values(64) + 2, values(64, seed=1) + 2, 1e-5)
