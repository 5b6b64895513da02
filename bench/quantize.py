"""Making a GGUF file: the whole command against its reading and writing, and the quantiser against ggml's."""

import ctypes
import functools
import math
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import safetensors.torch
import torch
from torch import Tensor

from .. import PACK
from ..dispatch import DISPATCHER
from ..dispatch.tuning.timing import compare
from ..gguf import GGUFFile, dequantize
from ..ops.quantize import quantize
from . import ggml, measure, models, weights

LAYER = "double_blocks.0.img_mlp.0.weight"
MOST_ERROR = 0.08  # Q4_K loses 7% of Gaussian weights
PIECE, SHARD_BYTES = 1 << 24, 1 << 32


def _error(raw: Tensor, values: Tensor) -> float:
    decoded = dequantize(raw.to(values.device), "Q4_K", values.shape, torch.float32)
    return float((decoded - values).norm() / values.float().norm())


def _write_shards(folder: Path, shapes: weights.Shapes, device: torch.device) -> list[Path]:
    """So that the model is never in RAM whole."""
    count = math.ceil(sum(2 * math.prod(shape) for shape in shapes.values()) / SHARD_BYTES)
    paths = [folder / f"flux-{at + 1:05}-of-{count:05}.safetensors" for at in range(count)]
    for at, path in enumerate(paths):
        own = {
            name: weights.random_dense(name, shapes[name], device).bfloat16().cpu() for name in list(shapes)[at::count]
        }
        safetensors.torch.save_file(own, path)
    return paths


def _command(source: Path, target: Path) -> tuple[float, float]:
    """Its milliseconds from start to end, and the most GiB of RAM that it held beyond mapped files."""
    target.unlink(missing_ok=True)
    words, start, most = [sys.executable, PACK, "quantize", source, target, "--type", "Q4_K_M"], measure.now(), 0
    with subprocess.Popen(list(map(str, words)), cwd=target.parent, stdout=subprocess.DEVNULL) as process:
        watched = psutil.Process(process.pid)
        while process.poll() is None:
            memory = watched.memory_info()
            most = max(most, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
    if process.returncode:
        raise measure.WrongResult(f"comfy-sear quantize, which ended with status {process.returncode}")
    return measure.now() - start, most / measure.GIB


def _read_and_write(sources: list[Path], target: Path, size: int) -> None:
    piece = bytearray(PIECE)
    for source in sources:
        with source.open("rb", buffering=0) as file:
            while file.readinto(piece):
                pass
    with target.open("wb", buffering=0) as out:
        for at in range(0, size, PIECE):
            out.write(memoryview(piece)[: size - at])
        os.fsync(out.fileno())


def _whole_file(job: measure.Job) -> measure.Row:
    work, shapes, target = "Flux.1, bf16 to Q4_K_M, file to file", models.flux(job.miniature), job.scratch / "made.gguf"
    if not job.miniature:  # an earlier use of the command would have compiled and chosen its kernels
        (small,) = _write_shards(job.scratch, models.flux(True), job.device)
        _command(small, target)
        small.unlink()
    sources = _write_shards(job.scratch, shapes, job.device)
    try:
        ours, ram = _command(sources[0], target)
        size, values = target.stat().st_size, weights.random_dense(LAYER, shapes[LAYER], job.device).bfloat16()
        if not (error := _error(GGUFFile(target).raw(LAYER), values)) < MOST_ERROR:
            raise measure.WrongResult(f"{work}: the error of {LAYER} is {error:.3e}")
        target.unlink()
        copying = measure.elapsed(functools.partial(_read_and_write, sources, target, size))
    finally:
        for path in (*sources, target):
            path.unlink(missing_ok=True)
    return measure.Row(
        work, "reading and writing", ours, copying, error, None, ram, max_ratio=1.5, max_peak_gib=3e9 / measure.GIB
    )


def _alone(job: measure.Job, library: ctypes.CDLL) -> measure.Row:
    shape, cores = models.flux(job.miniature)[LAYER], os.cpu_count() or 1
    work, values = f"Quantising {shape[0]}x{shape[1]} to Q4_K", weights.random_dense(LAYER, shape, job.device)
    parts = values.cpu().chunk(4 * cores)
    with ThreadPoolExecutor(cores) as pool:
        runs = {
            "ours": lambda: quantize(values, "Q4_K"),
            "ggml": lambda: torch.cat(list(pool.map(lambda part: ggml.quantize(library, part, "Q4_K"), parts))),
        }
        error, theirs = (_error(run(), values) for run in runs.values())
        if not error <= theirs:
            raise measure.WrongResult(f"{work}: the error is {error:.3e}, and ggml's is {theirs:.3e}")
        ms = compare({name: functools.partial(measure.elapsed, run) for name, run in runs.items()})
    ops = measure.ops_used(job.device)
    return measure.Row(work, f"ggml on {cores} cores", ms["ours"], ms["ggml"], error, theirs, max_ratio=1 / 30, ops=ops)


def run(job: measure.Job) -> Iterator[measure.Row]:
    DISPATCHER.forget()
    if (library := ggml.library()) is None:
        print(f"The row against ggml {ggml.NEEDS}.")
    else:
        yield _alone(job, library)
    yield _whole_file(job)
