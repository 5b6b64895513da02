"""A Flux.1 sampling step from a GGUF file, against stock ComfyUI on the same weights, dense."""

import contextlib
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
        # Exact in bf16, also times 1000. Rounding 3.5 would change a random model's output by half, and hide any fault.
        self._prompt = [[text, {"pooled_output": pooled, "guidance": 4.0}]]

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
    """Stock ComfyUI's model, filled one tensor at a time so that there is never a second copy of it."""
    blanks = {
        name: torch.zeros((), dtype=dtype, device=device).expand(info.shape) for name, info in file.tensors.items()
    }
    home = measure.roomy(device, sum(blank.numel() for blank in blanks.values()) * dtype.itemsize * 2)
    with home:
        twin = comfy.sd.load_diffusion_model_state_dict(blanks, {"dtype": dtype, "offload_device": home})
    for name, parameter in twin.model.diffusion_model.state_dict().items():
        info = file.tensors[name]
        parameter.copy_(dequantize(file.raw(name).to(device), info.type.name, info.shape, dtype))
    return twin


def _row(path: Path, work: str, sampler: _Sampler, device: torch.device) -> measure.Row:
    DISPATCHER.forget()
    file, ours = GGUFFile(path), diffusion.load(str(path), Settings())
    packed_gib = sum(info.nbytes for info in file.tensors.values()) / measure.GIB

    # Each peak starts from an empty card, and so includes the weights.
    result, first_peak = measure.with_peak(lambda: sampler.sample(ours))
    comfy.model_management.unload_all_models()
    _, peak = measure.with_peak(lambda: sampler.sample(ours))
    comfy.model_management.unload_all_models()
    dtype = ours.model.get_dtype_inference()

    def first_dense_run() -> tuple[Any, torch.Tensor]:
        twin = _dense_twin(file, device, dtype)
        return twin, sampler.sample(twin)

    (dense, stock), dense_peak = measure.with_peak(first_dense_run)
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
        measure.release_models()
        with contextlib.suppress(OSError):  # Windows keeps a file for as long as it is mapped
            path.unlink()
