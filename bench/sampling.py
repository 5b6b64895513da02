"""Sampling with a diffusion model, and stock models to compare with."""

import contextlib
import functools
import itertools
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest import mock

import comfy.nested_tensor
import comfy.sd
import comfy.utils
import latent_preview
import nodes
import torch
from torch import Tensor

from ..dispatch import Settings
from ..gguf import GGUFFile
from ..host import spare
from ..host.fusion.forward import room
from ..host.load import common, diffusion
from . import measure, models, weights


class Run(NamedTuple):
    """Its first step is not timed: that also prepares the prompt, and may choose and check kernels."""

    prediction: Tensor  # as `Sampler.predict` gives it
    step_ms: float
    first_peak_gib: float | None  # of the first step, above what was held before the run
    peak_gib: float | None  # of the others
    whole_ms: float  # the node's, with the first step
    spare_gib: float | None = None  # the peak with VRAM to spare, where `peak_gib` is without


class _Enough(Exception):
    """Ends a run, as Cancel does."""


def _flat(latent: Any) -> Tensor:
    return torch.cat([part.flatten() for part in (latent.unbind() if latent.is_nested else [latent])]).cpu()


@dataclass(frozen=True)
class Sampler:
    """Euler steps through the stock KSampler node, on one latent and a random prompt."""

    latent: tuple[int, ...]
    text_width: int
    timed_steps: int = 4
    text_tokens: int = 512
    sound: tuple[int, ...] | None = None  # the latent beside a video's
    pooled_width: int = 768
    cfg: float = 1.0
    planned_steps: int = 0  # of a longer run, which is stopped after those that are timed. Sear plans by its length

    @functools.cached_property
    def _prompts(self) -> list[Any]:
        def prompt(name: str) -> Any:
            text = weights.random_dense(f"{name}text", (1, self.text_tokens, self.text_width))
            pooled = weights.random_dense(f"{name}pooled", (1, self.pooled_width))
            # Exact in bf16, also times 1000. Rounding 3.5 would change a random model's output by half, hiding faults.
            return [[text, {"pooled_output": pooled, "guidance": 4.0}]]

        return [prompt(""), prompt("negative ")]

    def sample(self, model: Any, steps: int = 1, after_step: Callable[[Any], None] = lambda _: None) -> Any:
        """The node's latent. `after_step` gets each step's prediction of it, in place of the node's preview."""
        empty = torch.zeros(self.latent)
        if self.sound is not None:
            empty = comfy.nested_tensor.NestedTensor((empty, torch.zeros(self.sound)))
        with (
            mock.patch.object(latent_preview, "prepare_callback", lambda *_: lambda _, x0, *__: after_step(x0)),
            mock.patch.object(comfy.utils, "PROGRESS_BAR_ENABLED", False),
        ):
            result = nodes.KSampler().sample(
                model, 0, steps, self.cfg, "euler", "simple", *self._prompts, {"samples": empty}
            )
        return result[0]["samples"]

    def predict(self, model: Any) -> Tensor:
        """The first step's prediction, flat. Only under `fast` does it depend on how many steps follow."""
        predictions: list[Tensor] = []
        self.sample(model, 1, lambda x0: predictions.append(_flat(x0)))
        return predictions[0]

    def run(self, model: Any) -> Run:
        first: list[tuple[Tensor, float | None]] = []
        ends: list[float] = []
        peak = measure.peak_meter()

        def after_step(x0: Any) -> None:
            if not first:
                first.append((_flat(x0), peak()))
            ends.append(measure.now())
            if self.timed_steps < len(ends) < self.planned_steps:
                raise _Enough

        def sample() -> None:
            with contextlib.suppress(_Enough):
                self.sample(model, max(self.timed_steps + 1, self.planned_steps), after_step)

        whole_ms = measure.elapsed(sample)
        step_ms = statistics.median(end - start for start, end in itertools.pairwise(ends))
        return Run(first[0][0], step_ms, first[0][1], peak(), whole_ms)

    def step_ms(self, model: Any) -> float:
        return self.run(model).step_ms


@contextlib.contextmanager
def nothing_to_spare() -> Iterator[None]:
    """As on a card that has room for the model and its activations, and none for kept weights or a CUDA graph."""
    with mock.patch.object(spare, "SPARE_BYTES", math.inf), mock.patch.object(room, "SPARE_BYTES", math.inf):
        yield


def dense_twin(file: GGUFFile, device: torch.device, dtype: torch.dtype) -> Any:
    """Stock ComfyUI's model on the file's decoded values. Built on blanks, so that they are never held twice."""
    blanks = weights.blanks(weights.shapes_of(file), dtype, device)
    home = measure.roomy(device, 2 * dtype.itemsize * sum(blank.numel() for blank in blanks.values()))
    with home, models.eager_layers():
        options = {"dtype": dtype, "offload_device": home}
        patcher = comfy.sd.load_diffusion_model_state_dict(
            blanks, options, common.scalar_metadata(file), disable_dynamic=True
        )
    weights.fill(patcher.model.diffusion_model, file, device)
    return patcher


def adapted(model: Any, loras: list[dict[str, Tensor]]) -> Any:
    for lora in loras:
        model = comfy.sd.load_lora_for_models(model, None, lora, 0.5, 0)[0]
    return model


def in_float32(model: Any) -> Any:
    exact = model.clone()
    exact.set_model_compute_dtype(torch.float32)
    return exact


def exact_twin(file: GGUFFile) -> Any:
    """The reference for a packed model. A dense twin's rounded weights would count against kernels that round none."""
    return in_float32(diffusion.load(str(file.path), Settings(backend="torch")))
