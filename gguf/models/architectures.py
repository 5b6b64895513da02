"""One function for each architecture, which completes a decoder's description from the file's keys."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from ..errors import ModelFileError
from ..header import LazyArray
from ..metadata import Keys
from .layers import Attention, DecoderConfig, DeltaNet, Experts, Gated, LayerSpec
from .rope import plain_rope, read_rope, with_axes

# Far above real models: Qwen3.5 has heads of 256, and up to 512 experts.
MAX_HEAD_SIZE = MAX_EXPERTS = 4096
# Keys that change the maths in ways that the decoder lacks, with the values at which they do nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.output_scale": (0, 1),
    "attention.shared_kv_layers": (0,),
    "attention.temperature_scale": (0,),
    "attention.value_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_count": (0,),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
}
_GEMMA_KEYS = ("attention.sliding_window", "final_logit_softcapping")


def _attention(keys: Keys, base: DecoderConfig, known: tuple[str, ...], kv_heads: int = 0, **traits: Any) -> Attention:
    """Refuses the keys that would change the maths, but for those that the caller has `known` and applies."""
    heads = keys.integer("attention.head_count")
    kv_heads = kv_heads or keys.integer("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise keys.wrong("attention.head_count_kv", f"a divisor of the {heads} heads")
    size = keys.integer("attention.key_length", base.width // heads, least=2, most=MAX_HEAD_SIZE)
    changed = [key for key, neutral in _NEUTRAL.items() if keys.get(key, neutral[0]) not in neutral]
    if 0 < keys.integer("attention.sliding_window", 0, least=0) < base.context:
        changed.append("attention.sliding_window")
    if keys.integer("attention.value_length", size) != size:
        changed.append("attention.value_length")
    scale = keys.number("attention.scale", 0.0, least=0)
    if scale and abs(scale * size**0.5 - 1) > 1e-6:
        changed.append("attention.scale")
    if key := next((key for key in changed if key not in known), None):
        cause = f"sets '{keys.prefix}{key}' to {keys.shown(key)}, which Sear does not support"
        raise ModelFileError(keys.file.path, cause, "use another model")
    return Attention(heads, kv_heads, size, read_rope(keys, size, base.context), **traits)


def _dense(keys: Keys) -> Gated:
    return Gated(keys.integer("feed_forward_length"))


def _experts(keys: Keys, shared: bool) -> Experts:
    count = keys.integer("expert_count", most=MAX_EXPERTS)
    always = Gated(keys.integer("expert_shared_feed_forward_length")) if shared else None
    return Experts(
        count, keys.integer("expert_used_count", most=count), keys.integer("expert_feed_forward_length"), always
    )


def _llama(keys: Keys, base: DecoderConfig, count: int, known: tuple[str, ...] = ()) -> DecoderConfig:
    attention = _attention(keys, base, known)
    attention = replace(attention, rope=replace(attention.rope, interleaved=True))
    return replace(base, layers=(LayerSpec(attention, _dense(keys)),) * count)


def _mistral3(keys: Keys, base: DecoderConfig, count: int) -> DecoderConfig:
    """Its queries grow past the original context. The decoder lacks that, and so ends there."""
    config = _llama(keys, base, count, ("attention.temperature_scale",))
    if not keys.number("attention.temperature_scale", 0.0, least=0):
        return config
    return replace(config, context=min(base.context, keys.integer("rope.scaling.original_context_length")))


def _qwen2(keys: Keys, base: DecoderConfig, count: int) -> DecoderConfig:
    attention = _attention(keys, base, (), bias=True)
    attention = replace(attention, rope=with_axes(attention.rope, keys, dealt=False))
    return replace(base, layers=(LayerSpec(attention, _dense(keys)),) * count)


def _qwen3(keys: Keys, base: DecoderConfig, count: int, mixture: bool = False) -> DecoderConfig:
    attention = _attention(keys, base, ("expert_count",) * mixture, qk_norm=True)
    attention = replace(attention, rope=with_axes(attention.rope, keys, dealt=True))
    return replace(base, layers=(LayerSpec(attention, _experts(keys, False) if mixture else _dense(keys)),) * count)


def _qwen35(keys: Keys, base: DecoderConfig, count: int, mixture: bool = False) -> DecoderConfig:
    attention = _attention(keys, base, ("expert_count",) * mixture, qk_norm=True, gated=True)
    attention = replace(attention, rope=with_axes(attention.rope, keys, dealt=True))
    key = "attention.recurrent_layers" if "attention.recurrent_layers" in keys else "full_attention_interval"
    recurrent = _pattern(keys, key, 4 if key == "full_attention_interval" else 0)[:count]
    if all(recurrent):
        raise keys.wrong(key, "at least one layer with attention")
    mlp = _experts(keys, True) if mixture else _dense(keys)
    mixers = (_delta_net(keys) if each else attention for each in recurrent)
    return replace(base, layers=tuple(LayerSpec(mixer, mlp, "post_attention_norm") for mixer in mixers))


def _gemma3(keys: Keys, base: DecoderConfig, count: int) -> DecoderConfig:
    full, mlp = _attention(keys, base, _GEMMA_KEYS, qk_norm=True, whole_images=True), replace(_dense(keys), gelu=True)
    if count == 62:  # The 27B divides its scores by another root. No key says so, and llama.cpp too goes by the depth.
        full = replace(full, sharpness=(full.head_size * full.heads / base.width) ** 0.5)
    rope = plain_rope(keys.number("rope.freq_base_swa", 1e4, least=2), len(full.rope.frequencies))
    window = keys.integer("attention.sliding_window", 0, least=0)
    near = replace(full, window=window, rope=rope) if window else full
    pattern = _pattern(keys, "attention.sliding_window_pattern", 6)[:count]
    return _gemma(keys, base, [LayerSpec(near if sliding else full, mlp, post_norms=True) for sliding in pattern])


def _gemma4(keys: Keys, base: DecoderConfig, count: int) -> DecoderConfig:
    pattern, layers = _pattern(keys, "attention.sliding_window_pattern", 6)[:count], []
    kv_heads, widths = (_each(keys, key, count) for key in ("attention.head_count_kv", "feed_forward_length"))
    own = count - keys.integer("attention.shared_kv_layers", 0, least=0, most=count - 1)
    sources = {sliding: index for index, sliding in enumerate(pattern[:own])}
    if set(pattern) - set(sources):
        raise keys.wrong("attention.shared_kv_layers", "a layer of each kind with keys of its own")
    side, known = (
        keys.integer("embedding_length_per_layer_input", 0, least=0),
        (*_GEMMA_KEYS, "attention.shared_kv_layers"),
    )
    for index, sliding in enumerate(pattern):
        mixer = _attention(keys, base, known, kv_heads[index], qk_norm=True, value_norm=True)
        if sliding:
            size = keys.integer("attention.key_length_swa", least=2, most=MAX_HEAD_SIZE)
            pairs = keys.integer("rope.dimension_count_swa", size, least=2, most=size) // 2
            rope = plain_rope(keys.number("rope.freq_base_swa", 1e4, least=2), pairs)
            mixer = replace(mixer, head_size=size, rope=rope, window=keys.integer("attention.sliding_window"))
            mixer = replace(mixer, whole_images=not side)  # no key says so: the small models are causal throughout
        valued, scaled = (
            f"blk.{index}.{name}.weight" in keys.file.tensors for name in ("attn_v", "layer_output_scale")
        )
        source = sources[sliding] if index >= own else None
        if source is not None and kv_heads[source] != kv_heads[index]:
            raise keys.wrong("attention.head_count_kv", "the same number for layers that share their keys")
        mixer = replace(mixer, sharpness=mixer.head_size**0.5, keys_as_values=not (valued or sliding), source=source)
        layers.append(LayerSpec(mixer, Gated(widths[index], True), post_norms=True, side_width=side, scaled=scaled))
    return _gemma(keys, base, layers)


def _gemma(keys: Keys, base: DecoderConfig, layers: list[LayerSpec]) -> DecoderConfig:
    cap = keys.number("final_logit_softcapping", 0.0, least=0)
    return replace(base, layers=tuple(layers), embedding_scale=base.width**0.5, logit_cap=cap)


def _pattern(keys: Keys, key: str, period: int) -> list[bool]:
    """A flag for each block. Given a usual `period`, the key may be a number: all but each block of that many."""
    blocks = keys.integer("block_count")
    if isinstance(keys.get(key, period), LazyArray):
        return keys.array(key, bool, blocks)
    if not period or isinstance(keys.get(key, period), bool):
        return [keys.flag(key, False)] * blocks
    period = keys.integer(key, period)
    return [(block + 1) % period != 0 for block in range(blocks)]


def _each(keys: Keys, key: str, count: int) -> list[int]:
    """A size that is stated once, or for each layer."""
    sizes = keys.array(key, int, count) if isinstance(keys.get(key), LazyArray) else [keys.integer(key)] * count
    if min(sizes) < 1:
        raise keys.wrong(key, "positive numbers")
    return sizes


def _delta_net(keys: Keys) -> DeltaNet:
    key_heads, value_heads = keys.integer("ssm.group_count"), keys.integer("ssm.time_step_rank")
    if value_heads % key_heads:
        raise keys.wrong("ssm.group_count", f"a divisor of the {value_heads} value heads")
    value_size, rest = divmod(keys.integer("ssm.inner_size"), value_heads)
    if rest:
        raise keys.wrong("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    key_size = keys.integer("ssm.state_size", most=MAX_HEAD_SIZE)
    return DeltaNet(key_heads, value_heads, key_size, value_size, keys.integer("ssm.conv_kernel"))


# Each takes the keys, the description so far and the number of layers.
ARCHITECTURES: dict[str, Callable[[Keys, DecoderConfig, int], DecoderConfig]] = {
    "llama": _llama,
    "mistral3": _mistral3,
    **dict.fromkeys(["qwen2", "qwen2vl"], _qwen2),
    **dict.fromkeys(["qwen3", "qwen3vl"], _qwen3),
    **dict.fromkeys(["qwen3moe", "qwen3vlmoe"], partial(_qwen3, mixture=True)),
    "qwen35": _qwen35,
    "qwen35moe": partial(_qwen35, mixture=True),
    "gemma3": _gemma3,
    **dict.fromkeys(["gemma4", "gemma4_unified"], _gemma4),
}
