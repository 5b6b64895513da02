"""Which families this ComfyUI lets Sear fuse, found by running a miniature of each beside the stock one."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import comfy.model_management
import torch
from torch import Tensor

from ..dispatch import DISPATCHER, Settings
from ..host.fusion import dit, vae
from . import miniatures, vaes
from .weights import random_dense

# The rest of `miniatures.MODELS` are variants of these.
MODELS = ("Flux", "Flux 2", "Chroma", "Hunyuan Video", "Qwen-Image", "Wan", "LTX", "LTX 2, with sound", "SDXL")
TOLERANCE = 1e-2  # the models are in float32, but a GPU convolves that with fewer bits
Results = tuple[list[Tensor], Callable[[], list[Tensor]]]  # the stock model's, and how to get the fused one's


class Outcome(NamedTuple):
    family: str
    text: str
    fused: bool = False
    wrong: bool = False


def _model(name: str) -> Results:
    miniature = miniatures.MODELS[name]
    stock = miniature.build(comfy.model_management.get_torch_device())
    return [miniature.step(stock)], lambda: [miniature.step(dit.fuse(stock, backend="torch"))]


def _vae(family: vaes.Family) -> Results:
    stock, side = vaes.build(family, True, torch.float32), 64 if family.label == "LTX" else 32
    stock.first_stage_model.decode_noise_scale = 0  # LTX's
    pixels = random_dense("clip", (min(family.size[0], 9), side, side, 3)).add(0.5).clamp(0, 1)
    latent = stock.encode(pixels)

    def results(model: Any) -> list[Tensor]:
        torch.manual_seed(0)
        return [model.encode(pixels), model.decode(latent)]

    return results(stock), lambda: results(vae.fuse(stock, vae.Fusion(Settings(backend="torch"))))


def _outcome(family: str, prepare: Callable[[], Results]) -> Outcome:
    DISPATCHER.forget()
    try:
        expected, fused = prepare()
    except Exception as error:
        return Outcome(family, f"not tried, since Sear's miniature of it does not run in this ComfyUI ({error!r:.200})")
    try:
        worst = max(
            float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(fused(), expected, strict=True)
        )
    except Exception as error:
        return Outcome(family, f"raised {error!r:.200} when fused", wrong=True)
    if not worst <= TOLERANCE:
        return Outcome(family, f"differs from ComfyUI's own result by {worst:.0%} when fused", wrong=True)
    notes = DISPATCHER.report(expected[0].device)["blocks"]
    if not (left := [note for note in notes if note["status"] != "fused"]):
        return Outcome(family, "fused", fused=True)
    block = left[0]["block"].removeprefix("diffusion_model.") or "it"
    return Outcome(family, f"{'partly' if len(left) < len(notes) else 'not'} fused: {block}: {left[0]['reason']}")


def outcomes() -> Iterator[Outcome]:
    """On the ops' torch paths, so that nothing is compiled or tuned."""
    models = ((name.partition(",")[0], partial(_model, name)) for name in MODELS)
    autoencoders = ((f"{family.label} VAE", partial(_vae, family)) for family in vaes.FAMILIES.values())
    for family, prepare in itertools.chain(models, autoencoders):
        with torch.inference_mode():
            outcome = _outcome(family, prepare)
        yield outcome
