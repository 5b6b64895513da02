"""A Flux.1 sampling step from a GGUF file, against stock ComfyUI on the same weights, dense."""

import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sample
import comfy.sd
import torch

from ..dispatch import DISPATCHER, Settings
from ..dispatch.gates import dtype_name
from ..dispatch.timing import compare
from ..gguf import GGUFFile, dequantize
from ..host import diffusion
from . import measure, models, weights

MAX_RATIO, MAX_EXTRA_GIB = 1.15, 1.0
TIMED_STEPS, ROUNDS = 4, 3


class _Sampler:
    """Euler steps without CFG through the function behind KSampler: 512 text tokens, one image."""

    def __init__(self, pixels: int, text_width: int) -> None:
        self._noise = weights.random_dense("noise", (1, 16, pixels // 8, pixels // 8)) * 5
        text, pooled = weights.random_dense("text", (1, 512, text_width)), weights.random_dense("pooled", (1, 768))
        self._prompt = [[text, {"pooled_output": pooled, "guidance": 3.5}]]

    def sample(self, model: Any, steps: int = 1, callback: Any = None) -> torch.Tensor:
        latent: torch.Tensor = comfy.sample.sample(
            model, self._noise, steps, 1.0, "euler", "simple", self._prompt, self._prompt,
            torch.zeros_like(self._noise), callback=callback, disable_pbar=True, seed=0,
        )  # fmt: skip
        return latent

    def step_ms(self, model: Any) -> float:
        ends: list[float] = []
        self.sample(model, TIMED_STEPS + 1, lambda *_: ends.append(measure.now()))
        return statistics.median(end - start for start, end in itertools.pairwise(ends))


def _dense_twin(file: GGUFFile, device: torch.device, dtype: torch.dtype) -> Any:
    dense = {
        name: dequantize(file.raw(name).to(device), info.type.name, info.shape, dtype).cpu()
        for name, info in file.tensors.items()
    }
    return comfy.sd.load_diffusion_model_state_dict(dense, {"dtype": dtype})


def _row(path: Path, work: str, sampler: _Sampler, device: torch.device) -> measure.Row:
    DISPATCHER.forget()
    file, ours = GGUFFile(path), diffusion.load(str(path), Settings())
    packed_gib = sum(info.nbytes for info in file.tensors.values()) / measure.GIB

    def from_unloaded(model: Any) -> tuple[torch.Tensor, float | None]:
        comfy.model_management.unload_all_models()
        return measure.with_peak(lambda: sampler.sample(model))

    result, first_peak = from_unloaded(ours)
    _, peak = from_unloaded(ours)
    dtype = ours.model.get_dtype_inference()
    dense = _dense_twin(file, device, dtype)
    stock, dense_peak = from_unloaded(dense)
    exact = dense.clone()
    exact.set_model_compute_dtype(torch.float32)
    errors = measure.checked_errors(work, result, stock, sampler.sample(exact))

    times = compare({"ours": lambda: sampler.step_ms(ours), "dense": lambda: sampler.step_ms(dense)}, ROUNDS)
    return measure.Row(
        work, f"dense {dtype_name(dtype)}", times["ours"], times["dense"], *errors, peak, dense_peak, first_peak,
        MAX_RATIO, packed_gib + MAX_EXTRA_GIB, measure.ops_used(device),
    )  # fmt: skip


def run(scratch: Path, device: torch.device, miniature: bool) -> Iterator[measure.Row]:
    shapes, pixels = models.flux(miniature), 64 if miniature else 1024
    sampler = _Sampler(pixels, shapes["txt_in.weight"][1])
    for type_name in ("Q4_K", "Q8_0"):
        path = weights.write_gguf(scratch / f"flux-{type_name}.gguf", shapes, type_name, "flux", device)
        yield _row(path, f"Flux.1 step, {pixels}x{pixels}, {type_name}", sampler, device)
        comfy.model_management.unload_all_models()
