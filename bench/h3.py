"""The MiniMax H3 VAE through the stock encode and decode nodes, fused against stock."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import nodes
import torch
import torch.nn.functional as F

from ..dispatch import DISPATCHER, Settings
from ..dispatch.timing import compare
from ..host.vae import Fusion, fuse
from . import measure, models, weights

ENCODE_SPEEDUP, DECODE_SPEEDUP = 2.4, 1.1
ROUNDS = 5


def _clip(frames: int, height: int, width: int, device: torch.device) -> torch.Tensor:
    """Noise at several scales, which has a photograph's mix of flat areas and detail."""
    octaves = [
        F.interpolate(
            weights.random_dense(f"clip{n}", (1, 3, 4, n, n), device), (frames, height, width), mode="trilinear"
        )
        for n in (4, 16, 64, 256)
    ]
    return (0.5 + torch.stack(octaves).sum(0)).clamp(0, 1)[0].permute(1, 2, 3, 0).contiguous().cpu()


def _row(
    work: str,
    node: Callable[[Any], torch.Tensor],
    stock: Any,
    reference: torch.Tensor,
    speedup: float,
    limit_peak: bool,
) -> measure.Row:
    DISPATCHER.forget()
    ours = fuse(stock, Fusion(Settings()))
    comfy.model_management.load_models_gpu([stock.patcher])  # peaks are counted above the weights
    expected, stock_peak = measure.with_peak(lambda: node(stock))
    result, first_peak = measure.with_peak(lambda: node(ours))
    errors = measure.checked_errors(work, result, expected, reference)
    _, peak = measure.with_peak(lambda: node(ours))
    runs = {"ours": functools.partial(node, ours), "stock": functools.partial(node, stock)}
    times = compare({name: functools.partial(measure.elapsed, run) for name, run in runs.items()}, ROUNDS)
    return measure.Row(
        work, "stock", times["ours"], times["stock"], *errors, peak, stock_peak, first_peak,
        1 / speedup, stock_peak if limit_peak else None, measure.ops_used(stock.device),
    )  # fmt: skip


def run(job: measure.Job) -> Iterator[measure.Row]:
    device, miniature = job.device, job.miniature
    size = (5, 32, 48) if miniature else (22, 768, 1344)
    pixels, label = _clip(*size, device), "x".join(map(str, size))

    def encode(vae: Any) -> torch.Tensor:
        samples: torch.Tensor = nodes.VAEEncode().encode(vae, pixels)[0]["samples"]
        return samples

    def decode(vae: Any) -> torch.Tensor:
        images: torch.Tensor = nodes.VAEDecode().decode(vae, {"samples": latent})[0]
        return images

    home = measure.roomy(device, 20 * measure.GIB)  # the float32 model, and the values that fill it
    with measure.exact_float32():
        exact = models.h3_vae(miniature, torch.float32, home)
        latent = encode(exact)
        images = decode(exact)
    del exact
    measure.release_models()
    stock = models.h3_vae(miniature, device=home)
    yield _row(f"H3 encode, {label}", encode, stock, latent, ENCODE_SPEEDUP, limit_peak=True)
    yield _row(f"H3 decode, {label}", decode, stock, images, DECODE_SPEEDUP, limit_peak=False)
