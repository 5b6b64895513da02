"""What the steps suite samples: each family's model, and its latent and prompt at the size of ComfyUI's template."""

import dataclasses
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from . import models, outliers, weights
from .comparison import Work
from .sampling import Sampler

IMAGE_STEPS = 19  # timed, so a run has the 20 of most templates


class Workload(NamedTuple):
    shapes: weights.Shapes
    works: tuple[Work, ...]
    metadata: Mapping[str, str] = {}
    other_types: Mapping[str, str] = {}
    zero_centred: tuple[str, ...] = ()
    edit: Callable[[str, torch.Tensor], bool] | None = None
    architecture: str | None = None  # ComfyUI-GGUF's name for it. Without one, that pack is not timed

    def write(self, path: Path, device: torch.device) -> Path:
        more = self.metadata, self.other_types, self.zero_centred, self.edit
        return weights.write_gguf(path, self.shapes, "Q4_K", self.architecture, device, *more)


def _side(miniature: bool, pixels: int = 1024) -> tuple[int, int]:
    side = pixels // (64 if miniature else 8)  # with fewer values, an error would vary by more than its limit allows
    return side, side


def _tokens(miniature: bool, count: int) -> int:
    return 8 if miniature else count


def _shortened(sampler: Sampler, sound: tuple[int, ...] | None = None) -> Sampler:
    """Two latent frames, the fewest that have a position in time."""
    return dataclasses.replace(sampler, latent=(*sampler.latent[:2], 2, *sampler.latent[3:]), sound=sound)


def _steps(miniature: bool) -> int:
    return 1 if miniature else IMAGE_STEPS


def _targets(strict: float, fast: float | None = None) -> dict[str, float]:
    return {"Q4_K, strict": strict} | ({} if fast is None else {"Q4_K, fast": fast})


def _picture(name: str, sampler: Sampler, max_ratios: Mapping[str, float]) -> Work:
    return Work(name, sampler, rounds=1, max_ratios=max_ratios)


def flux(miniature: bool) -> Workload:
    shapes = models.flux(miniature)
    text_width, tokens = shapes["txt_in.weight"][1], _tokens(miniature, 512)
    large, small = (Sampler((1, 16, *_side(miniature, n)), text_width, _steps(miniature), tokens) for n in (1024, 512))
    targets = _targets(0.71, 0.52) | {"ComfyUI's int8 file, fused": 0.78}
    works = _picture("Flux.1, 1024x1024", large, targets), _picture("Flux.1, 512x512", small, _targets(0.78))
    return Workload(shapes, works, architecture="flux")


def flux_with_outliers(miniature: bool) -> Workload:
    plain = flux(miniature)
    work = _picture("Flux.1 with outliers, 1024x1024", plain.works[0].sampler, {"Q4_K, fast": 0.56})
    return Workload(plain.shapes, (work,), edit=outliers.in_flux)


def qwen_image(miniature: bool) -> Workload:
    layers = 30  # all of them take 38 GiB dense
    sampler = Sampler((1, 16, 1, *_side(miniature)), 3584, _steps(miniature), _tokens(miniature, 128))
    work = _picture(f"Qwen-Image, {layers} of 60 layers, 1024x1024", sampler, _targets(0.75, 0.6))
    return Workload(models.qwen_image(1 if miniature else layers), (work,), architecture="qwen_image")


def z_image(miniature: bool) -> Workload:
    sampler = Sampler((1, 16, *_side(miniature)), 2560, _steps(miniature), _tokens(miniature, 128))
    work = _picture("Z-Image, 1024x1024", sampler, _targets(0.81, 0.6))
    tokens = dict.fromkeys(("x_pad_token", "cap_pad_token"), "F32")  # as in published files
    return Workload(models.z_image(miniature), (work,), other_types=tokens, architecture="lumina2")


def krea_2(miniature: bool) -> Workload:
    shapes = models.krea_2(miniature)
    text_width = shapes["txtfusion.projector.weight"][1] * shapes["txtmlp.1.weight"][1]  # several layers' states
    sampler = Sampler((1, 16, 1, *_side(miniature)), text_width, _steps(miniature), _tokens(miniature, 128))
    scales = tuple(name for name in shapes if name.endswith(".scale"))
    return Workload(shapes, (_picture("Krea 2, 1024x1024", sampler, _targets(0.77, 0.55)),), zero_centred=scales)


def sdxl(miniature: bool) -> Workload:
    sampler = Sampler(
        (1, 4, *_side(miniature)), 2048, _steps(miniature), _tokens(miniature, 77), pooled_width=1280, cfg=8.0
    )
    shapes = models.sdxl(miniature)
    # Many of its matrices are 640 wide, which no block of Q4_K fits. ComfyUI-GGUF's converter leaves such rows in F16.
    halves = {name: "F16" for name, shape in shapes.items() if len(shape) > 1 and (len(shape) > 2 or shape[1] % 256)}
    work = _picture("SDXL with CFG, 1024x1024", sampler, _targets(0.8))
    return Workload(shapes, (work,), other_types=halves, architecture="sdxl")


def wan(miniature: bool) -> Workload:
    sampler = Sampler((1, 16, 3, 8, 8) if miniature else (1, 16, 21, 60, 104), 4096, 1, _tokens(miniature, 512))
    work = Work("Wan 14B, 81x480x832", sampler, _shortened(sampler), 0, _targets(0.74, 0.55))
    return Workload(models.wan(miniature), (work,), architecture="wan")


def wan_720(miniature: bool) -> Workload:
    layers = 2  # which need as much beside their weights as all 40
    sampler = Sampler((1, 16, 3, 8, 8) if miniature else (1, 16, 21, 90, 160), 4096, 1, _tokens(miniature, 512))
    work = Work(f"Wan 14B, {layers} of 40 layers, 81x720x1280", sampler, _shortened(sampler), 0)
    return Workload(models.wan(miniature, layers), (work,))


def minimax_h3(miniature: bool) -> Workload:
    layers = 8  # all of them take 37 GiB dense
    shapes = models.miniature_h3() if miniature else models.minimax_h3(layers)
    video, sound = ((7, 4, 4), 37) if miniature else ((37, 48, 84), 207)
    # From its second step on, the sound has a timestep of its own, and so kernels may be chosen then too.
    sampler = Sampler(
        (1, 24, *video), shapes["condition_proj.weight"][1], 3, _tokens(miniature, 128), (1, 32, 2, sound)
    )
    name, short = f"MiniMax H3, {layers} of 50 layers, 124x768x1344", _shortened(sampler, (1, 32, 2, 8))
    return Workload(shapes, (Work(name, sampler, short, 0, _targets(0.72, 0.55)),))


def ltx_2(miniature: bool) -> Workload:
    """The template's second stage, which has the final size and no CFG."""
    layers = 24  # all of them take 36 GiB dense
    config = models.ltx_2_config(miniature, layers)
    video, sound, tokens = ((3, 2, 3), 18, 8) if miniature else ((16, 22, 40), 127, 1024)
    # The prompt is as it leaves the text connectors: one half for the video, and one for the sound.
    sampler = Sampler((1, 128, *video), 2 * config["caption_channels"], 3, tokens, (1, 8, sound, 16))
    work = Work(
        f"LTX 2, {layers} of 48 layers, 121x704x1280", sampler, _shortened(sampler, (1, 8, 10, 16)), 0, _targets(0.85)
    )
    return Workload(models.ltx_2(config), (work,), {"config": json.dumps({"transformer": config})})


WORKLOADS: dict[str, Callable[[bool], Workload]] = {
    "flux": flux, "qwen": qwen_image, "z-image": z_image, "krea2": krea_2, "sdxl": sdxl, "wan": wan,
    "wan720": wan_720, "h3": minimax_h3, "ltx2": ltx_2, "flux-outliers": flux_with_outliers,
}  # fmt: skip
