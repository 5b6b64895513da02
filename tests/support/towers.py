"""Trained image transformers, and photographs for them."""

import pytest
import skimage.data
import torch
import torch.nn.functional as F
import transformers

from support import slow

NAMES = ["facebook/dinov2-small", slow("google/vit-base-patch16-224"), slow("HuggingFaceTB/SmolVLM-256M-Instruct")]


def load(name):
    try:
        model = transformers.AutoModel.from_pretrained(name, attn_implementation="sdpa").float()
    except OSError as failure:
        pytest.skip(f"{name} could not be downloaded: {failure}")
    return getattr(model, "vision_model", model).requires_grad_(False)


def photograph(tower, name):
    side = min(tower.config.image_size, 512) // tower.config.patch_size * tower.config.patch_size
    pixels = torch.tensor(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 127.5 - 1
    return F.interpolate(pixels, side, mode="area")
