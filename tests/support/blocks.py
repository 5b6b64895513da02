"""Miniature diffusion models by name, with some that use the fused blocks in ways of their own."""

import torch

from comfy_sear.bench.miniatures import MODELS, Miniature
from comfy_sear.host.fusion.dit import epilogues
from comfy_sear.ops import linear
from support import DEVICE

SHAPES = {"in_channels": 16, "context_in_dim": 48, "hidden_size": 128, "num_heads": 2, "depth": 1}
ALL = MODELS | {
    "Hunyuan3D": Miniature("hunyuan3d.model:Hunyuan3Dv2", {**SHAPES, "depth_single_blocks": 1}, (2, 16, 7)),  # no RoPE
}


def build(name, dtype=torch.float32):
    return ALL[name].build(DEVICE, dtype)


def step(patcher, name, patches=None, options=None, **more):
    return ALL[name].step(patcher, {"patches": patches or {}, **(options or {})}, **more)


def decoding_whole_weights(monkeypatch):
    """Gives a miniature's packed layers the kernel that a large call takes."""
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setitem(vars(linear.OP), "candidates", (linear.OP.named("triton.decode+cublas"),))


def with_epilogues(monkeypatch, least_tokens=64):
    """Lets a miniature's layers, in float32, take the paths of large ones."""
    monkeypatch.setattr(epilogues, "LEAST_TOKENS", least_tokens)
    monkeypatch.setattr(epilogues, "HALVES", (torch.float32,))
