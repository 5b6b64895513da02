"""ComfyUI's own VAEs with random weights, at full and miniature size, built by its own loader."""

import contextlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import comfy.ldm.hunyuan_video.vae_refiner as hunyuan
import comfy.ldm.lightricks.vae.causal_video_autoencoder as ltx
import comfy.ldm.minimax.vae as h3
import comfy.ldm.modules.diffusionmodules.model as ldm
import comfy.ldm.wan.vae as wan21
import comfy.ldm.wan.vae2_2 as wan22
import comfy.memory_management
import comfy.sd
import torch
from torch import Tensor

from .weights import CPU, Shapes, random_dense


@dataclass(frozen=True)
class Family:
    label: str
    hints: Shapes  # tensors from which the loader works out the rest
    # The loader has most sizes fixed. For a miniature, these classes are built with these arguments instead.
    smaller: dict[type, dict[str, Any]]
    size: tuple[int, int, int]  # of the benchmark's clip
    speedups: tuple[float, float]  # the targets on an H100, for encoding and decoding
    peak: float  # the most memory, relative to stock's
    metadata: dict[str, str] = field(default_factory=dict)


_KL = {half: {"ch": 32, "num_res_blocks": 1} for half in (ldm.Encoder, ldm.Decoder)}
_DOWNSAMPLES = {"encoder.down.2.downsample.conv.weight": (1,)}
_WAN = {"decoder.middle.0.residual.0.gamma": (1,)}
_LTX = {half: {"base_channels": 16} for half in (ltx.Encoder, ltx.Decoder)}
FAMILIES = {
    "sd": Family(
        "SD/Flux", {**_DOWNSAMPLES, "decoder.conv_in.weight": (512, 16, 3, 3)}, _KL, (1, 1024, 1024), (2.8, 4.0), 0.75
    ),
    "wan2.1": Family(
        "Wan 2.1",
        {**_WAN, "decoder.head.0.gamma": (96,), "encoder.conv1.weight": (96, 3), "decoder.head.2.weight": (3,)},
        {wan21.WanVAE: {"dim": 24, "num_res_blocks": 1}},
        (33, 480, 832),
        (2.3, 3.4),
        0.75,
    ),
    "wan2.2": Family(
        "Wan 2.2",
        {**_WAN, "decoder.upsamples.0.upsamples.0.residual.2.weight": (1,)},
        {wan22.WanVAE: {"dim": 16, "dec_dim": 16, "num_res_blocks": 1}},
        (33, 704, 1280),
        (1.7, 1.9),
        0.75,
    ),
    "hunyuan": Family(
        "Hunyuan Video",
        {"decoder.conv_in.conv.weight": (512, 16), "post_quant_conv.weight": (16, 16)},
        _KL,
        (17, 480, 832),
        (2.7, 3.5),
        0.75,
    ),
    "ltx": Family(
        "LTX",
        {"decoder.up_blocks.0.res_blocks.0.conv1.conv.weight": (1024,)},
        _LTX,
        (49, 704, 1280),
        (1.5, 1.6),
        1,
        {"config": json.dumps({"vae": ltx.VideoVAE.get_default_config(None, 2)})},
    ),
    "h3": Family(
        "MiniMax H3",
        {"decoder.transformer_blocks.0.scale1": (1,), "encoder.down.5.block.0.conv1.weight": (1,)},
        {
            h3.MiniMaxH3VideoVAE: {"ch": 64, "ch_mult": (1, 1, 2, 2, 2, 2), "num_res_blocks": 1},
            h3.ViT3DDecoder: {"num_layers": 2, "heads": 2},
        },
        (22, 768, 1344),
        (3.0, 2.0),
        1.25,  # for four tiles at a time
    ),
    "flux2": Family(
        "Flux 2",
        {
            **_DOWNSAMPLES,
            "decoder.conv_in.weight": (512, 32, 3, 3),
            "post_quant_conv.weight": (32, 32),
            "bn.running_mean": (1,),
        },
        _KL,
        (1, 1024, 1024),
        (1.5, 1.5),
        1,
    ),
    "hunyuan1.5": Family(
        "Hunyuan Video 1.5",
        {"decoder.conv_in.conv.weight": (1024, 32)},
        {
            half: {"block_out_channels": [16, 32, 32, 64, 64], "num_res_blocks": 1}
            for half in (hunyuan.Encoder, hunyuan.Decoder)
        },
        (17, 480, 832),
        (1.5, 1.5),
        1,
    ),
}


@contextlib.contextmanager
def sized(family: Family, miniature: bool) -> Iterator[None]:
    """Surrounds any loading of the family's weights."""

    def overriding(init: Callable[..., None], sizes: dict[str, Any]) -> Callable[..., None]:
        return lambda self, *args, **kwargs: init(self, *args, **{**kwargs, **sizes})

    with contextlib.ExitStack() as stack:
        for cls, sizes in family.smaller.items() if miniature else ():
            stack.enter_context(mock.patch.object(cls, "__init__", overriding(vars(cls)["__init__"], sizes)))
        yield


def weights(family: Family, miniature: bool, device: torch.device = CPU) -> dict[str, Tensor]:
    """Exact in float16 and in bfloat16, so that a model has the same weights in every dtype."""
    with (
        sized(family, miniature),
        torch.device("meta"),
        # Under dynamic VRAM the host's linear layers have no weights until they are loaded.
        mock.patch.object(comfy.memory_management, "aimdo_enabled", False),
        mock.patch.object(torch.nn.Module, "load_state_dict", return_value=((), ())),
    ):
        hints = {name: torch.empty(shape) for name, shape in family.hints.items()}
        template = comfy.sd.VAE(sd=hints, metadata=family.metadata).first_stage_model.state_dict()
    values = {
        name: random_dense(name, tuple(tensor.shape), device)
        for name, tensor in template.items()
        if tensor.is_floating_point()
    }
    if "latents_mean" in values:
        values.update(latents_mean=torch.tensor(h3.LATENTS_MEAN), latents_std=torch.tensor(h3.LATENTS_STD))
    return {name: value.bfloat16().half().to(device) for name, value in values.items()}


def build(family: Family, miniature: bool, dtype: torch.dtype | None = None, device: torch.device = CPU) -> Any:
    """A stock `comfy.sd.VAE`, built on `device`."""
    values = weights(family, miniature, device)
    with sized(family, miniature), device:
        return comfy.sd.VAE(sd=values, dtype=dtype, metadata=family.metadata)
