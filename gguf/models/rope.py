"""A decoder's rotary frequencies, from its `rope.*` keys."""

import dataclasses
import math

import torch

from ..errors import OTHER_CONVERSION, ModelFileError
from ..metadata import Keys
from ..reader import GGUFFile
from ..types.blocks import dequantize
from .layers import Rope

DIVISORS = "rope_freqs.weight"  # Llama 3's scaling, which the converter stores as one divisor for each pair
_UNSCALED = "use a file of the model without that scaling"
# Keys that Sear does not implement, with the values at which they do nothing.
_NEUTRAL = {"alpha": (0,), "yarn_log_multiplier": (0,), "yarn_ext_factor": (1, -1)}


def plain_rope(base: float, pairs: int) -> Rope:
    return Rope(tuple(base ** (-pair / pairs) for pair in range(pairs)))


def with_axes(rope: Rope, keys: Keys, dealt: bool) -> Rope:
    """Qwen gives its pairs to an image's time, rows and columns: `dealt` out in turn, or a section to each."""
    if "rope.dimension_sections" not in keys:
        return rope
    sections, pairs = [*keys.array("rope.dimension_sections", int), 0, 0, 0], range(len(rope.frequencies))
    if dealt:
        return dataclasses.replace(rope, axes=tuple(i % 3 if i < 3 * sections[i % 3] else 0 for i in pairs))
    return dataclasses.replace(rope, axes=tuple((i >= sections[0]) + (i >= sum(sections[:2])) for i in pairs))


def read_rope(keys: Keys, head_size: int, context: int) -> Rope:
    dims = keys.integer("rope.dimension_count", head_size, least=2, most=head_size)
    if dims % 2:
        raise keys.wrong("rope.dimension_count", "an even number")
    if "rope.dimension_sections" in keys and any(keys.array("rope.dimension_sections", int)[3:]):
        raise keys.wrong("rope.dimension_sections", "at most three sections")
    base = keys.number("rope.freq_base", 10000.0, least=2)

    scaling = Keys(keys.file, f"{keys.prefix}rope.scaling.")
    kind = scaling.text("type", "linear")
    if kind not in ("none", "linear", "yarn"):
        raise ModelFileError(keys.file.path, f"uses '{kind}' RoPE scaling, which Sear does not support", _UNSCALED)
    # Ministral divides YaRN's gain by a second one. Other architectures give that key other meanings.
    damping = scaling.number("yarn_log_multiplier", 0.0, least=0) if keys.prefix == "mistral3." else 0.0
    for key, neutral in _NEUTRAL.items():
        if scaling.get(key, neutral[0]) not in neutral and not (damping and key == "yarn_log_multiplier"):
            cause = f"uses RoPE scaling with {key} {scaling.shown(key)}, which Sear does not support"
            raise ModelFileError(keys.file.path, cause, _UNSCALED)
    factor_key = "rope.scaling.factor" if "factor" in scaling else "rope.scale_linear"
    factor = 1.0 if kind == "none" or keys.get(factor_key, 0) == 0 else keys.number(factor_key, least=1e-6)

    pairs = dims // 2
    slowed, gain = [1.0] * pairs, scaling.number("attn_factor", 1.0)
    if kind == "yarn":
        slowed = _yarn_ramp(scaling, pairs, base, context)
        growth = 0.1 * math.log(max(factor, 1))
        gain *= scaling.number("yarn_attn_factor", (1 + growth) / (1 + damping * growth))
    frequencies = tuple(
        base ** (-pair / pairs) / divisor * (1 - slowed[pair] + slowed[pair] / factor)
        for pair, divisor in enumerate(_divisors(keys.file, pairs))
    )
    return Rope(frequencies, gain)


def _yarn_ramp(scaling: Keys, pairs: int, base: float, context: int) -> list[float]:
    """How far each pair is slowed: not at all if it turns often within the original context, fully if seldom."""
    original = scaling.integer("original_context_length", context)

    def pair_turning(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), base)

    low = max(math.floor(pair_turning(scaling.number("yarn_beta_fast", 32.0))), 0)
    high = min(math.ceil(pair_turning(scaling.number("yarn_beta_slow", 1.0))), 2 * pairs - 1)
    return [min(max((pair - low) / max(high - low, 1), 0.0), 1.0) for pair in range(pairs)]


def _divisors(file: GGUFFile, pairs: int) -> list[float]:
    if DIVISORS not in file.tensors:
        return [1.0] * pairs
    info = file.tensors[DIVISORS]
    if info.shape == (pairs,):
        values = dequantize(file.raw(DIVISORS), info.type.name, info.shape, torch.float32).tolist()
        if all(0 < value < math.inf for value in values):
            return values
    raise ModelFileError(file.path, f"needs {pairs} positive numbers in the tensor '{DIVISORS}'", OTHER_CONVERSION)
