"""A language model as a text encoder: its family, its tensors under ComfyUI's names, and its stated constants."""

from dataclasses import dataclass, field
from typing import Any

from ..errors import ModelFileError
from ..metadata import Keys
from ..reader import GGUFFile
from . import language, language_names
from .architectures import ARCHITECTURES, MAX_HEAD_SIZE
from .encoder_names import LTX_PROJECTION, TOKENIZERS, bare_names
from .layers import DecoderConfig, DeltaNet, tensor_shapes
from .rope import DIVISORS
from .vision import IMAGE_PARTS, SIDECAR_PREFIXES, SOUND_PARTS

_FAMILIES = {
    **{family: family for family in language_names.TABLES},
    "mistral3": "llama",
    "qwen2vl": "qwen2",
    "gemma4_unified": "gemma4",
}
_SUPPORTED = "use a dense Llama, Mistral, Qwen or Gemma model"
_ONLY_GENERATES = f"{_SUPPORTED}, or generate text with this one through the Sear Load Language Model node"
# transformers' names that ComfyUI's modules spell otherwise.
_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "model.lm_head.",
    "lm_head.": "model.lm_head.",
    "model.visual.": "visual.",
    "vision_tower.vision_model.": "vision_model.",
}
_TOWERS = tuple(f"{part}." for part in IMAGE_PARTS + SOUND_PARTS)
# For ComfyUI's names: the first family with this part in any layer.
_TELLING_PARTS = {
    "qwen35": "linear_attn.in_proj_qkv.weight",
    "gemma4": "layer_scalar",
    "gemma2": "post_feedforward_layernorm.weight",
    "qwen3": "self_attn.q_norm.weight",
    "qwen2": "self_attn.k_proj.bias",
    "llama": "mlp.gate_proj.weight",
}


@dataclass(frozen=True)
class Layout:
    family: str  # a key of language_names.TABLES
    names: dict[str, str]  # stored name to key
    converted: bool = False  # by llama.cpp, which also changes values
    stated: dict[str, Any] = field(default_factory=dict)  # the file's constants, as ComfyUI's configs name them
    config: DecoderConfig | None = None  # for a converted model other than Gemma

    def stored_name(self, key: str) -> str:
        return language_names.stored_name(language_names.TABLES[self.family], key) if self.converted else key


def read_layout(file: GGUFFile) -> Layout | None:
    """None if the file holds no decoder-only language model."""
    if any(name.startswith("blk.") for name in file.tensors):
        return _converted(file)
    bare = bare_names(file.tensors)
    names = {name: _respelled(key) for name, key in bare.items()}
    names = {name: key for name, key in names.items() if key.startswith(("model.", *_TOWERS))}
    parts = {key.split(".", 3)[-1] for key in names.values() if key.startswith("model.layers.")}
    family = next((family for family, part in _TELLING_PARTS.items() if part in parts), None)
    if family == "gemma2" and _TELLING_PARTS["qwen3"] in parts:
        family = "gemma3"
    elif family == "qwen3" and (
        file.metadata.get("general.architecture") == "qwen3vl"
        or any(key.startswith(("visual.", "model.visual.", "model.language_model.")) for key in bare.values())
    ):
        family = "qwen3vl"
    return None if family is None else Layout(family, names)


def _respelled(key: str) -> str:
    return next((new + key.removeprefix(old) for old, new in _PREFIXES.items() if key.startswith(old)), key)


def _converted(file: GGUFFile) -> Layout:
    label = Keys(file, "general.").text("architecture", "not stated")
    if label not in _FAMILIES:  # some tools replace the label, and leave the keys that were under it
        label = next((known for known in _FAMILIES if f"{known}.block_count" in file.metadata), label)
    if label not in _FAMILIES:
        cause = f"has an architecture for which ComfyUI has no text encoder that Sear can fill ({label})"
        raise ModelFileError(file.path, cause, _ONLY_GENERATES if label in ARCHITECTURES else _SUPPORTED)
    family, keys = _FAMILIES[label], Keys(file, f"{label}.")
    if keys.integer("expert_count", 0, least=0):
        raise ModelFileError(
            file.path, "is a mixture-of-experts model, which is no text encoder of ComfyUI's", _SUPPORTED
        )
    config = None if family.startswith("gemma") else language.stated_config(file, label)

    names, skipped = {}, (DIVISORS, LTX_PROJECTION, *TOKENIZERS, *SIDECAR_PREFIXES, *language.draft_prefixes(keys))
    for name in (name for name in file.tensors if not name.startswith(skipped)):
        tower = _respelled(name)
        key = tower if tower.startswith(_TOWERS) else language_names.rename(language_names.TABLES[family], name)
        if key is None:
            raise ModelFileError(file.path, f"has the tensor '{name}', which Sear would have to ignore", _SUPPORTED)
        names[name] = key
    if config is None:
        return Layout(family, names, True, _gemma_constants(family, keys))
    for name, shape in tensor_shapes(config).items():
        if name in file.tensors:
            language.require_tensor(file, name, shape)
    return Layout(family, names, True, _constants(family, keys, config), config)


def _constants(family: str, keys: Keys, config: DecoderConfig) -> dict[str, Any]:
    size, pairs = config.attention.head_size, len(config.attention.rope.frequencies)
    stated: dict[str, Any] = {
        "num_hidden_layers": len(config.layers),
        "head_dim": size,
        "rms_norm_eps": config.eps,
        "rope_theta": keys.number("rope.freq_base", 10000.0),
    }
    if "rope.dimension_sections" in keys:
        sections = keys.array("rope.dimension_sections", int)[:3]
        if len(sections) != 3 or min(sections) < 0 or sum(sections) != pairs:
            raise keys.wrong("rope.dimension_sections", f"three sections that add up to {pairs}")
        stated["mrope_section" if family == "qwen35" else "rope_dims"] = sections
    if family == "qwen35":
        # The host rounds the product with the head's size down.
        stated["partial_rotary_factor"] = (2 * pairs + 0.5) / size
        recurrent = (isinstance(layer.mixer, DeltaNet) for layer in config.layers)
        stated["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
    if config.delta is not None:
        stated["linear_key_head_dim"] = config.delta.key_size
    return stated


def _gemma_constants(family: str, keys: Keys) -> dict[str, Any]:
    stated: dict[str, Any] = {
        "num_hidden_layers": keys.integer("block_count", most=language.MAX_LAYERS),
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon", 1e-6, most=1),
    }
    if family == "gemma2":
        return stated | {"head_dim": keys.integer("attention.key_length", 256, most=MAX_HEAD_SIZE)}
    stated["rope_theta"] = [keys.number("rope.freq_base", 1e6, 2), keys.number("rope.freq_base_swa", 1e4, 2)]
    if "attention.sliding_window" in keys:
        stated["sliding_window"] = keys.integer("attention.sliding_window")
    if "rope.scaling.factor" in keys:
        if family != "gemma3" or keys.text("rope.scaling.type", "linear") != "linear":
            cause = "uses a RoPE scaling that ComfyUI's Gemma lacks"
            raise ModelFileError(keys.file.path, cause, "use a file of the model without that scaling")
        stated["rope_scale"] = [keys.number("rope.scaling.factor", least=1e-6), 1.0]
    if family == "gemma4":
        most = stated["num_hidden_layers"] - 1
        stated["num_kv_shared_layers"] = keys.integer("attention.shared_kv_layers", 0, least=0, most=most)
        stated["final_logit_softcapping"] = keys.number("final_logit_softcapping", 0.0, least=0)
    return stated
