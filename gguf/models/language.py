"""Decoder-only language models: their sizes from the metadata, and the tensors that those call for."""

from dataclasses import dataclass

from ..errors import OTHER_CONVERSION, ModelFileError
from ..header import LazyArray
from ..metadata import Keys
from ..reader import GGUFFile
from ..types.blocks import BLOCK_TYPES
from .rope import DIVISORS, read_rope
from .t5 import encoder_names

ARCHITECTURES = ("llama", "qwen2", "qwen3", "qwen35")
# Labels that only the text encoders take. For text, each is the architecture beside it.
KIN = {"mistral3": "llama", "qwen2vl": "qwen2", "qwen3vl": "qwen3"}
EMBEDDING, HEAD = "token_embd.weight", "output.weight"
# Far above real models: Llama 3.1 405B has 126 layers, and Qwen3.5 heads of 256.
MAX_LAYERS = 1024
MAX_HEAD_SIZE = 4096

_GEMMAS = ("gemma2", "gemma3", "gemma4", "gemma4_unified")
_SUPPORTED = "use a dense llama, qwen2, qwen3 or qwen35 model"
_BIASED = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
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
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "logit_scale": (0, 1),
    "residual_scale": (0, 1),
}


@dataclass(frozen=True)
class DeltaNet:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_taps: int


@dataclass(frozen=True)
class DecoderConfig:
    architecture: str
    layers: int  # without any draft layer for multi-token prediction
    width: int
    ffn_width: int
    vocabulary: int
    context: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    interleaved_rope: bool  # adjacent pairs, for which the converter shuffles the rows of q and k; otherwise halves
    frequencies: tuple[float, ...]  # one inverse frequency for each rotated pair, with all scaling folded in
    rope_gain: float  # multiplies cos and sin
    recurrent: tuple[bool, ...]  # per layer: a gated delta net instead of attention
    delta: DeltaNet | None
    tied: bool  # the embedding is also the head

    @property
    def gated_attention(self) -> bool:
        """Whether each head's query rows in attn_q are followed by as many gate rows."""
        return self.architecture == "qwen35"

    @property
    def qk_norm(self) -> bool:
        return self.architecture in ("qwen3", "qwen35")

    @property
    def ffn_norm(self) -> str:
        return "post_attention_norm" if self.architecture == "qwen35" else "ffn_norm"


def tensor_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    """Every required tensor by its GGUF name, in PyTorch order."""
    width, table = config.width, (config.vocabulary, config.width)
    shapes: dict[str, tuple[int, ...]] = {EMBEDDING: table, "output_norm.weight": (width,)}
    if not config.tied:
        shapes[HEAD] = table
    for layer, recurrent in enumerate(config.recurrent):
        block = {
            "attn_norm.weight": (width,),
            **(_delta_shapes(config.delta, width) if recurrent and config.delta else _attention_shapes(config)),
            f"{config.ffn_norm}.weight": (width,),
            "ffn_gate.weight": (config.ffn_width, width),
            "ffn_up.weight": (config.ffn_width, width),
            "ffn_down.weight": (width, config.ffn_width),
        }
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in block.items()}
    return shapes


def _attention_shapes(config: DecoderConfig) -> dict[str, tuple[int, ...]]:
    inner, kv = config.heads * config.head_size, config.kv_heads * config.head_size
    rows = {"attn_q": 2 * inner if config.gated_attention else inner, "attn_k": kv, "attn_v": kv}
    shapes: dict[str, tuple[int, ...]] = {f"{name}.weight": (count, config.width) for name, count in rows.items()}
    shapes["attn_output.weight"] = (config.width, inner)
    if config.architecture == "qwen2":
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
    if config.qk_norm:
        shapes["attn_q_norm.weight"] = shapes["attn_k_norm.weight"] = (config.head_size,)
    return shapes


def _delta_shapes(delta: DeltaNet, width: int) -> dict[str, tuple[int, ...]]:
    values = delta.value_heads * delta.value_size
    channels = 2 * delta.key_heads * delta.key_size + values
    return {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_alpha.weight": (delta.value_heads, width),
        "ssm_beta.weight": (delta.value_heads, width),
        "ssm_conv1d.weight": (channels, delta.conv_taps),
        "ssm_a": (delta.value_heads,),
        "ssm_dt.bias": (delta.value_heads,),
        "ssm_norm.weight": (delta.value_size,),
        "ssm_out.weight": (width, values),
    }


def read_config(file: GGUFFile) -> DecoderConfig:
    """The file's model. Raises unless the decoder computes exactly that model, from all of its tensors."""
    config = stated_config(file, _architecture(file))
    _check_tensors(file, tensor_shapes(config), draft_prefixes(Keys(file, f"{config.architecture}.")))
    return config


def stated_config(file: GGUFFile, label: str) -> DecoderConfig:
    """The model that the keys under `label` describe, whichever tensors the file has."""
    architecture, keys = KIN.get(label, label), Keys(file, f"{label}.")
    refuse_experts(keys, _SUPPORTED)
    drafts = draft_prefixes(keys)
    blocks = keys.integer("block_count", most=MAX_LAYERS)
    layers = blocks - len(drafts)

    width, context = keys.integer("embedding_length"), keys.integer("context_length")
    heads = keys.integer("attention.head_count")
    kv_heads = keys.integer("attention.head_count_kv", heads)
    if heads % kv_heads:
        raise keys.wrong("attention.head_count_kv", f"a divisor of the {heads} heads")
    head_size = keys.integer("attention.key_length", width // heads, least=2, most=MAX_HEAD_SIZE)
    _refuse_other_maths(keys, head_size, context)
    frequencies, rope_gain = read_rope(keys, head_size, context)
    recurrent = _recurrent(keys, blocks)[:layers] if architecture == "qwen35" else (False,) * layers

    return DecoderConfig(
        architecture=architecture,
        layers=layers,
        width=width,
        ffn_width=keys.integer("feed_forward_length"),
        vocabulary=_vocabulary(file),
        context=context,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=keys.number("attention.layer_norm_rms_epsilon", most=1),
        interleaved_rope=architecture == "llama",
        frequencies=frequencies,
        rope_gain=rope_gain,
        recurrent=recurrent,
        delta=_delta_net(keys) if any(recurrent) else None,
        tied=HEAD not in file.tensors,
    )


def refuse_experts(keys: Keys, remedy: str) -> None:
    if keys.integer("expert_count", 0, least=0):
        raise ModelFileError(keys.file.path, "is a mixture-of-experts model, which Sear does not support", remedy)


def draft_prefixes(keys: Keys) -> tuple[str, ...]:
    """How the names of the draft layers' tensors start. Those layers come last, and `block_count` includes them."""
    if keys.get("nextn_predict_layers", 0) == 0:
        return ()
    blocks = keys.integer("block_count", most=MAX_LAYERS)
    drafts = keys.integer("nextn_predict_layers", least=0, most=blocks - 1)
    return tuple(f"blk.{layer}." for layer in range(blocks - drafts, blocks))


def _architecture(file: GGUFFile) -> str:
    """Converters borrow each other's labels, so the tensors' names decide what else the file may be."""
    stated, kind = Keys(file, "general.").text("architecture", "not stated"), file.metadata.get("general.type")
    if encoder_names(list(file.tensors)):
        raise ModelFileError(file.path, "is a T5 encoder, not a language model", "use the Sear Load Text Encoder node")
    if kind in ("mmproj", "clip-vision", "adapter"):
        cause = f"is {'a LoRA' if kind == 'adapter' else 'a vision projector'}, not a language model"
        raise ModelFileError(file.path, cause, "choose the main file of the model")
    if file.tensors and not any(name == EMBEDDING or name.startswith("blk.") for name in file.tensors):
        cause = f"is not a language model with llama.cpp's tensor names (its architecture is {stated})"
        remedy = "use Sear Load Diffusion Model for diffusion models, and Sear Load Text Encoder for text encoders"
        raise ModelFileError(file.path, cause, remedy)
    if stated in KIN or stated in _GEMMAS:
        cause = f"is a {stated} model, which Sear Load Language Model does not run"
        raise ModelFileError(file.path, cause, "load it with the Sear Load Text Encoder node, for Generate Text too")
    if stated not in ARCHITECTURES:
        raise ModelFileError(file.path, f"has an architecture that Sear does not support ({stated})", _SUPPORTED)
    return stated


def _refuse_other_maths(keys: Keys, head_size: int, context: int) -> None:
    changed = [key for key, neutral in _NEUTRAL.items() if keys.get(key, neutral[0]) not in neutral]
    if keys.prefix == "mistral3.":  # its queries grow only past the original context, which no prompt reaches
        changed = [key for key in changed if key != "attention.temperature_scale"]
    if 0 < keys.integer("attention.sliding_window", 0, least=0) < context:
        changed.append("attention.sliding_window")
    if keys.integer("attention.value_length", head_size) != head_size:
        changed.append("attention.value_length")
    scale = keys.number("attention.scale", 0.0, least=0)
    if scale and abs(scale * head_size**0.5 - 1) > 1e-6:
        changed.append("attention.scale")
    if changed:
        cause = f"sets '{keys.prefix}{changed[0]}' to {keys.shown(changed[0])}, which Sear does not support"
        raise ModelFileError(keys.file.path, cause, "use another model")


def _recurrent(keys: Keys, blocks: int) -> tuple[bool, ...]:
    key = "attention.recurrent_layers"
    if key not in keys:
        interval = keys.integer("full_attention_interval", 4)
        return tuple((layer + 1) % interval != 0 for layer in range(blocks))
    if isinstance(keys.get(key), LazyArray):
        return tuple(keys.array(key, bool, blocks))
    return (keys.flag(key, False),) * blocks


def _delta_net(keys: Keys) -> DeltaNet:
    key_heads, value_heads = keys.integer("ssm.group_count"), keys.integer("ssm.time_step_rank")
    if value_heads % key_heads:
        raise keys.wrong("ssm.group_count", f"a divisor of the {value_heads} value heads")
    value_size, rest = divmod(keys.integer("ssm.inner_size"), value_heads)
    if rest:
        raise keys.wrong("ssm.inner_size", f"a multiple of the {value_heads} value heads")
    key_size = keys.integer("ssm.state_size", most=MAX_HEAD_SIZE)
    return DeltaNet(key_heads, value_heads, key_size, value_size, keys.integer("ssm.conv_kernel"))


def _vocabulary(file: GGUFFile) -> int:
    shape = _shape(file, EMBEDDING)
    if len(shape) != 2 or 0 in shape:
        raise ModelFileError(file.path, f"gives the tensor '{EMBEDDING}' shape {list(shape)}", OTHER_CONVERSION)
    return shape[0]


def _shape(file: GGUFFile, name: str) -> tuple[int, ...]:
    if name not in file.tensors:
        raise ModelFileError(file.path, f"lacks the tensor '{name}'", OTHER_CONVERSION)
    return file.tensors[name].shape


def require_tensor(file: GGUFFile, name: str, shape: tuple[int, ...]) -> None:
    if (found := _shape(file, name)) != shape:
        cause = f"gives the tensor '{name}' shape {list(found)}, where its metadata calls for {list(shape)}"
        raise ModelFileError(file.path, cause, OTHER_CONVERSION)


def _check_tensors(file: GGUFFile, required: dict[str, tuple[int, ...]], drafts: tuple[str, ...]) -> None:
    expected = dict(required)
    for name, shape in required.items():
        stem = name.removesuffix(".weight")
        if stem.endswith(_BIASED) and f"{stem}.bias" in file.tensors:
            expected[f"{stem}.bias"] = shape[:1]
    for name, shape in expected.items():
        require_tensor(file, name, shape)
        if (kind := file.tensors[name].type.name) not in BLOCK_TYPES:
            raise ModelFileError(file.path, f"stores the weight '{name}' as {kind}", OTHER_CONVERSION)
    for name in file.tensors:
        if name not in expected and name != DIVISORS and not name.startswith(drafts):
            raise ModelFileError(file.path, f"has the tensor '{name}', which Sear would have to ignore", _SUPPORTED)
