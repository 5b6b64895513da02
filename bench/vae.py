"""Each family of VAE through the stock encode and decode nodes, fused against stock."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import comfy.model_management
import nodes
import torch
import torch.nn.functional as F
from torch import Tensor

from ..dispatch import DISPATCHER, Settings
from ..dispatch.tuning.timing import compare
from ..gguf import ModelFileError
from ..host.fusion.vae import Fusion, family_of, fuse
from ..host.load import vae as vae_loader
from . import ceiling, measure, vaes, weights

SMALL_SIDE = 256
ROUNDS, MIN_TIMED_MS = 3, 1500  # a quick VAE gets more rounds


def _clip(size: tuple[int, int, int], device: torch.device) -> Tensor:
    """Noise at several scales, which has a photograph's mix of flat areas and detail."""
    octaves = (
        F.interpolate(weights.random_dense(f"clip{n}", (1, 3, 4, n, n), device), size, mode="trilinear")
        for n in (4, 16, 64, 256)
    )
    return functools.reduce(torch.add, octaves).add(0.5).clamp(0, 1)[0].permute(1, 2, 3, 0).contiguous().cpu()


def _row(work: str, node: Callable[[Any], Tensor], stock: Any, reference: Tensor, small: bool = False) -> measure.Row:
    DISPATCHER.forget()
    ours = fuse(stock, Fusion(Settings()))
    comfy.model_management.load_models_gpu([stock.patcher])  # peaks are counted above the weights
    expected, stock_peak = measure.with_peak(lambda: node(stock))
    result, first_peak = measure.with_peak(lambda: node(ours))
    if not (small and any(note.status == "native" for note in DISPATCHER.notes())):
        measure.require_fused(work, stock.device)
    errors = measure.checked_errors(work, result, expected, reference)
    del result, expected
    once, peak = measure.with_peak(lambda: measure.elapsed(lambda: node(ours)))
    runs = {"ours": functools.partial(node, ours), "stock": functools.partial(node, stock)}
    rounds = 1 if stock.device.type != "cuda" else min(max(ROUNDS, int(MIN_TIMED_MS / once) | 1), 21)
    times = compare({name: functools.partial(measure.elapsed, run) for name, run in runs.items()}, rounds)
    return measure.Row(
        work, "stock", times["ours"], times["stock"], *errors, peak, stock_peak, first_peak,
        ops=measure.ops_used(stock.device),
    )  # fmt: skip


def _small(exact: Any, latent: Tensor) -> dict[str, Callable[[Any], Tensor]]:
    """Single frames, on which the GPU waits for the CPU."""
    side, frame = SMALL_SIDE // exact.spacial_compression_decode(), latent[:, :, :1] if latent.dim() == 5 else latent
    one, several = ({"samples": frame[..., :cells, :cells].contiguous()} for cells in (side, 7 * side // 4))
    return {
        f"1x{SMALL_SIDE}x{SMALL_SIDE}": lambda vae: nodes.VAEDecode().decode(vae, one)[0],
        f"in tiles of {SMALL_SIDE}": lambda vae: nodes.VAEDecodeTiled().decode(vae, several, SMALL_SIDE, 64)[0],
    }


def _rows(job: measure.Job, family: vaes.Family, build: Callable[[torch.dtype | None], Any]) -> Iterator[measure.Row]:
    side = 64 if job.device.type == "cuda" or family.label == "LTX" else 32  # LTX reflects a latent 1/32 as wide
    size = job.sweep.size or (
        (min(family.size[0], 9 if side == 64 else 5), side, side) if job.miniature else family.size
    )
    pixels = _clip(size, job.device)

    def encode(vae: Any) -> Tensor:
        samples: Tensor = nodes.VAEEncode().encode(vae, pixels)[0]["samples"]
        return samples

    def decode(vae: Any) -> Tensor:
        vae.first_stage_model.decode_noise_scale = 0  # LTX's, whose values would depend on the dtype
        images: Tensor = nodes.VAEDecode().decode(vae, {"samples": latent})[0]
        return images

    with measure.exact_float32():
        exact = build(torch.float32)
        latent, encoding = ceiling.counted(functools.partial(encode, exact))
        images, decoding = ceiling.counted(functools.partial(decode, exact))
        small = (
            {name: (node, node(exact)) for name, node in _small(exact, latent).items()} if size == family.size else {}
        )
    del exact
    measure.release_models()
    stock = build(None)
    for (verb, node, reference, products), speedup in zip(
        (("encode", encode, latent, encoding), ("decode", decode, images, decoding)), family.speedups, strict=True
    ):
        row = _row(f"{family.label} {verb}, {'x'.join(map(str, size))}", node, stock, reference)
        row.ceiling_ms = products.least_ms(job.device, stock.vae_dtype)
        if size == family.size:
            row.max_ratio = 1 / speedup
            row.max_peak_gib = None if row.baseline_peak_gib is None else family.peak * row.baseline_peak_gib
            shape = latent.shape if verb == "decode" else (1, 3, *(size if latent.dim() == 5 else size[1:]))
            told = getattr(fuse(stock, Fusion(Settings())), f"memory_used_{verb}")(shape, stock.vae_dtype) / measure.GIB
            row.max_peak_gib = row.max_peak_gib and min(row.max_peak_gib, told)
        yield row
    for name, (work, reference) in small.items():
        row = _row(f"{family.label} decode, {name}", work, stock, reference, small=True)
        row.max_ratio = 1.0
        yield row


def _own_file(job: measure.Job, path: str) -> Iterator[measure.Row]:
    label = family_of(vae_loader.load(path))
    family = next((family for family in vaes.FAMILIES.values() if family.label == label), None)
    if family is None:
        raise ModelFileError(path, "is not a VAE that Sear fuses", "see docs/fusion.md for those that it does")
    yield from _rows(job, family, lambda dtype: vae_loader.load(path, "float32" if dtype else "default"))


def run(job: measure.Job) -> Iterator[measure.Row]:
    if job.sweep.file is not None:
        yield from _own_file(job, str(job.sweep.file))
        return
    for name in job.sweep.families:
        family, home = vaes.FAMILIES[name], measure.roomy(job.device, 20 * measure.GIB)  # H3's, twice, in float32
        yield from _rows(job, family, functools.partial(vaes.build, family, job.miniature, device=home))
        measure.release_models()
