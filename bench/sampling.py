"""Sampling with a diffusion model, and stock models to compare with."""

import itertools
import statistics
from typing import Any

import comfy.sample
import comfy.sd
import torch
from torch import Tensor

from ..dispatch import Settings
from ..gguf import GGUFFile
from ..host.load import diffusion
from . import measure, weights


class Sampler:
    """Euler steps without CFG through the function behind KSampler: 512 text tokens, one latent."""

    def __init__(self, latent: tuple[int, ...], text_width: int, timed_steps: int = 4) -> None:
        self._noise, self._timed_steps = weights.random_dense("noise", latent) * 5, timed_steps
        text, pooled = weights.random_dense("text", (1, 512, text_width)), weights.random_dense("pooled", (1, 768))
        # Exact in bf16, also times 1000. Rounding 3.5 would change a random model's output by half, and hide any fault.
        self._prompt = [[text, {"pooled_output": pooled, "guidance": 4.0}]]

    def sample(self, model: Any, steps: int = 1, callback: Any = None) -> Tensor:
        latent: Tensor = comfy.sample.sample(
            model, self._noise, steps, 1.0, "euler", "simple", self._prompt, self._prompt,
            torch.zeros_like(self._noise), callback=callback, disable_pbar=True, seed=0,
        )  # fmt: skip
        return latent

    def step_ms(self, model: Any) -> float:
        ends: list[float] = []
        self.sample(model, self._timed_steps + 1, lambda *_: ends.append(measure.now()))
        return statistics.median(end - start for start, end in itertools.pairwise(ends))


def dense_twin(file: GGUFFile, device: torch.device, dtype: torch.dtype) -> Any:
    """Stock ComfyUI's model on the file's decoded values. Built on blanks, so that they are never held twice."""
    blanks = weights.blanks(weights.shapes_of(file), dtype, device)
    home = measure.roomy(device, 2 * dtype.itemsize * sum(blank.numel() for blank in blanks.values()))
    with home:
        patcher = comfy.sd.load_diffusion_model_state_dict(blanks, {"dtype": dtype, "offload_device": home})
    weights.fill(patcher.model.diffusion_model, file, device)
    return patcher


def in_float32(model: Any) -> Any:
    exact = model.clone()
    exact.set_model_compute_dtype(torch.float32)
    return exact


def exact_twin(file: GGUFFile) -> Any:
    """The reference for a packed model. A dense twin's rounded weights would count against kernels that round none."""
    return in_float32(diffusion.load(str(file.path), Settings(backend="torch")))
