"""One small, complete call of each real op: (its module, its arguments)."""

import torch

from comfy_sear.bench.weights import random_packed
from comfy_sear.dispatch.ops import conv3d, decode, linear, norm_pad, rms_rope
from comfy_sear.fused.conv3d import channels_last
from support import DEVICE, noise

NAMES = ["decode", "linear", "norm_pad", "conv3d", "rms_rope"]


def example(name, dtype=torch.float16):
    def values(*shape, scale=1.0):
        return noise(*shape, dtype=dtype, seed=sum(shape)) * scale

    if name == "decode":
        return decode, (random_packed("w", (70, 256), "Q5_K", DEVICE), "Q5_K", dtype)
    if name == "linear":
        raw = random_packed("w", (600, 256), "Q4_K", DEVICE)
        return linear, (values(2, 90, 256), raw, "Q4_K", values(600), values(8, 256, scale=0.01), values(600, 8))
    if name == "norm_pad":
        x = channels_last(values(2, 64, 6, 14, 17))
        return norm_pad, (x, values(64) + 1, values(64, scale=0.3), 32, 1e-6, (1, 1, 1, 1, 2))
    if name == "conv3d":
        x, residual = channels_last(values(2, 64, 4, 12, 13)), channels_last(values(2, 32, 2, 10, 11))
        return conv3d, (x, values(32, 64, 3, 3, 3, scale=0.03), values(32, scale=0.1), residual, (1, 1, 1))
    q, k, _ = values(2, 50, 3, 3, 64).unbind(3)
    return rms_rope, (q, k, values(1, 50, 1, 24, 2, 2), 1e-5)
