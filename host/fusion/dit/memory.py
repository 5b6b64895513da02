"""Tells ComfyUI that a long clip needs less memory in chunks, so that it keeps more of the weights on the card."""

from collections.abc import Sequence
from typing import Any

from comfy.patcher_extension import WrappersMP

from ... import compat
from .. import refusals
from ..replacement import Refusal, Replacement
from . import chunks
from .steps import Steps

KEY = "sear_memory"


class _Estimate:
    def __init__(self, chunking: chunks.Chunking, replacements: Sequence[Replacement], steps: Steps) -> None:
        self._chunking, self._replacements, self._steps = chunking, replacements, steps

    def _will_chunk(self, patcher: Any, latent: Sequence[int], options: dict[str, Any]) -> bool:
        """As far as is known before the model is loaded."""
        if compat.is_training() or not chunks.is_long(self._steps, self._chunking.tokens(latent)):
            return False
        own = options.get("transformer_options", {})
        if own.get("patches_replace") or any(key.startswith("diffusion_model") for key in patcher.object_patches):
            return False
        wrappers = (
            name
            for kind in (WrappersMP.APPLY_MODEL, WrappersMP.DIFFUSION_MODEL)
            for name in patcher.wrappers.get(kind, ())
        )
        if (
            "model_function_wrapper" in options
            or patcher.injections
            or not all(str(name).startswith("sear_") for name in wrappers)
        ):
            return False
        return all(self._is_ready(patcher.model.get_submodule(each.path), each, own) for each in self._replacements)

    def _is_ready(self, block: Any, replacement: Replacement, options: dict[str, Any]) -> bool:
        if refusals.to_taking_over(block, replacement) or not chunks.is_unobserved(block, options):
            return False
        survey = refusals.survey(block, replacement)
        return not isinstance(survey, str) and not isinstance(
            replacement.trial.gate(block, replacement, survey), Refusal
        )

    def __call__(self, executor: Any, patcher: Any, latent: Sequence[int], *args: Any, **kwargs: Any) -> Any:
        model, factor = patcher.model, patcher.model.memory_usage_factor
        if self._will_chunk(patcher, latent, kwargs.get("model_options") or patcher.model_options):
            model.memory_usage_factor = factor * self._chunking.memory_share
        try:
            return executor(patcher, latent, *args, **kwargs)
        finally:
            model.memory_usage_factor = factor


def install(
    patcher: Any, families: Sequence[chunks.Chunking], replacements: Sequence[Replacement], steps: Steps
) -> None:
    """In place of any that `patcher` has inherited."""
    patcher.remove_wrappers_with_key(WrappersMP.PREPARE_SAMPLING, KEY)
    network = type(getattr(patcher.model, "diffusion_model", None))
    for chunking in (each for each in families if network in each.networks and replacements):
        patcher.add_wrapper_with_key(WrappersMP.PREPARE_SAMPLING, KEY, _Estimate(chunking, replacements, steps))
