"""Language models with llama.cpp's tensor names, on ComfyUI's own text-encoder classes."""

import functools
import math
from typing import Any, NamedTuple

import comfy.text_encoders.llama
import torch
from torch import Tensor

from ..dispatch import Settings
from ..gguf import GGUFFile, ModelFileError, dequantize, language, language_names
from ..gguf.metadata import Keys
from ..gguf.prism import read_rotation
from . import loading
from .basis import Basis, Hadamard
from .packed import is_packed, repack


class _HostClass(NamedTuple):
    name: str  # under which it looks for a config override
    generates: bool = True  # one that does not has no use for a head


# The host picks the class by the width, which is also what a diffusion model depends on.
_HOST_CLASSES = {
    ("llama", 4096): _HostClass("llama", generates=False),
    ("qwen2", 2048): _HostClass("qwen25_3b", generates=False),
    ("qwen2", 3584): _HostClass("qwen25_7b"),
    ("qwen3", 1024): _HostClass("qwen3_06b"),
    ("qwen3", 2048): _HostClass("qwen3_2b", generates=False),
    ("qwen3", 2560): _HostClass("qwen3_4b"),
    ("qwen3", 4096): _HostClass("qwen3_8b"),
    ("qwen35", 1024): _HostClass("qwen35_08b"),
    ("qwen35", 2048): _HostClass("qwen35_2b"),
    ("qwen35", 2560): _HostClass("qwen35_4b"),
    ("qwen35", 4096): _HostClass("qwen35_9b"),
    ("qwen35", 5120): _HostClass("qwen35_27b"),
}
_BY_TYPE = {("qwen3", 4096, "ideogram4"): _HostClass("qwen3vl_8b", generates=False)}
# The host brings its own tokenizers. How many ids each gives out, by type or else by architecture:
TOKENS = {"hunyuan_video": 128259, "llama": 128256, "qwen2": 151665, "qwen3": 151669, "qwen35": 248070}
_HEAD_SIZE = 128  # fixed in all of those classes but qwen35's
_OTHER_NODE = "generate text with it through the Sear Load Language Model node, or use a safetensors text encoder"


def is_language_model(file: GGUFFile) -> bool:
    return file.metadata.get("general.architecture") in language.ARCHITECTURES and language.EMBEDDING in file.tensors


class LanguageEncoder:
    """One file. The host builds its class with `options()` and loads `weights()`; `finish` completes the result."""

    def __init__(self, file: GGUFFile, type_name: str) -> None:
        self.file, self.type_name = file, type_name
        self.config, self.rotation = language.read_config(file), read_rotation(file)
        self.base = Keys(file, f"{self.config.architecture}.").number("rope.freq_base", 10000.0)
        self.shapes = language.tensor_shapes(self.config)
        self.host = self._host_class()
        if not self.host.generates:
            self.shapes.pop(language.HEAD, None)

    def _host_class(self) -> _HostClass:
        config = self.config
        kind = config.architecture, config.width
        host = _BY_TYPE.get((*kind, self.type_name), _HOST_CLASSES.get(kind))
        tokens = TOKENS.get(self.type_name, TOKENS[config.architecture])
        turned = 2 * len(config.frequencies)
        others = (name.removesuffix(".weight") + ".bias" for name in self.shapes)
        biases = [name for name in others if name in self.file.tensors and name not in self.shapes]
        if host is None:
            oddity = f"a width of {config.width}"
        elif config.architecture != "qwen35" and not config.head_size == turned == _HEAD_SIZE:
            oddity = f"heads of {config.head_size} and RoPE on {turned}"
        elif config.vocabulary < tokens:
            oddity = f"{config.vocabulary} tokens instead of at least {tokens}"
        elif biases:
            oddity = f"the tensor '{biases[0]}'"
        else:
            return host
        cause = f"is a {config.architecture} model with {oddity}, which fits none of ComfyUI's text encoders"
        raise ModelFileError(self.file.path, cause, _OTHER_NODE)

    def _sizes(self) -> dict[str, Any]:
        config, delta = self.config, self.config.delta
        sizes: dict[str, Any] = {
            "vocab_size": config.vocabulary,
            "hidden_size": config.width,
            "intermediate_size": config.ffn_width,
            "num_hidden_layers": config.layers,
            "num_attention_heads": config.heads,
            "num_key_value_heads": config.kv_heads,
            "lm_head": language.HEAD in self.shapes,
        }
        if config.architecture == "qwen35":
            sizes |= {
                "head_dim": config.head_size,
                # The host rounds the product with the head's size down.
                "partial_rotary_factor": (2 * len(config.frequencies) + 0.5) / config.head_size,
                "layer_types": ["linear_attention" if kind else "full_attention" for kind in config.recurrent],
            }
        if delta is not None:
            sizes |= {
                "linear_num_key_heads": delta.key_heads,
                "linear_num_value_heads": delta.value_heads,
                "linear_key_head_dim": delta.key_size,
                "linear_value_head_dim": delta.value_size,
                "conv_kernel_size": delta.conv_taps,
            }
        return sizes

    def options(self) -> dict[str, Any]:
        constants = {"rms_norm_eps": self.config.eps, "rope_theta": self.base}
        return {f"{self.host.name}_model_config": self._sizes() | constants}

    def weights(self, settings: Settings) -> dict[str, Tensor]:
        """The state dict of the model that the converter was given."""
        config, rotation = self.config, self.rotation
        hadamards = {}
        if rotation is not None:
            by_width = {width: Hadamard(rotation.block, signs) for width, signs in rotation.signs.items()}
            listed = rotation.forward | ({language.EMBEDDING} if rotation.inverse else set())
            hadamards = {name: by_width[shape[1]] for name, shape in self.shapes.items() if name in listed}

        weights = {}
        stored: dict[str, Any] = loading.read_weights(self.file, {name: name for name in self.shapes}, settings)
        for name, value in stored.items():
            rows = language_names.original_rows(config, name, value.shape[0])
            tiled, hadamard = language_names.tiled_columns(config, rotation, name), hadamards.get(name)
            basis = Basis(tiled, hadamard) if tiled or hadamard else None
            if is_packed(value) and "conv1d" not in name:
                value = repack(value, value._qdata if rows is None else value._qdata[rows], basis=basis)
            else:
                info = self.file.tensors[name]
                value = dequantize(self.file.raw(name), info.type.name, info.shape, torch.float32)
                value = language_names.original_values(config, name, value if rows is None else value[rows])
                value = value if basis is None else basis.leave(settings, value)
            weights[language_names.original_name(config, name)] = value
        return weights

    def finish(self, encoder: torch.nn.Module) -> None:
        """Give the host's model what its config cannot express."""
        wrapper = next((module for module in encoder.modules() if self._is_held_by(module)), None)
        if wrapper is None:
            cause = f"is a {self.config.architecture} model, which type {self.type_name} does not use with these files"
            raise ModelFileError(self.file.path, cause, "choose the type that matches your diffusion model")
        self._complete(wrapper)

    def _is_held_by(self, module: Any) -> bool:
        model = getattr(getattr(module, "transformer", None), "model", None)
        if not isinstance(model, comfy.text_encoders.llama.Llama2_):
            return False
        maths = {"qkv_bias": self.config.architecture == "qwen2", "rms_norm_add": self.config.architecture == "qwen35"}
        fits = all(getattr(model.config, key, None) == value for key, value in (self._sizes() | maths).items())
        table = model.embed_tokens
        return fits and table.weight is not None and not any(key.startswith("model.") for key in table.load_missed)

    def _complete(self, wrapper: Any) -> None:
        config, transformer, model = self.config, wrapper.transformer, wrapper.transformer.model
        if isinstance(wrapper.layer, list) and max(wrapper.layer) > config.layers:
            cause = f"has {config.layers} layers, and type {self.type_name} reads layer {max(wrapper.layer)}"
            raise ModelFileError(self.file.path, cause, "use the text encoder that your diffusion model was made for")

        plain = (
            model.config.rope_theta ** (-pair / len(config.frequencies)) for pair in range(len(config.frequencies))
        )
        if config.rope_gain != 1 or not all(map(math.isclose, config.frequencies, plain)):
            if not hasattr(model, "compute_freqs_cis"):
                cause = "uses RoPE scaling, which Sear cannot add to this version of ComfyUI's text encoder"
                raise ModelFileError(self.file.path, cause, _OTHER_NODE)
            periods = torch.tensor([1 / frequency for frequency in config.frequencies], device="cpu")
            model.compute_freqs_cis = functools.partial(_scaled_rope, periods, config.rope_gain)

        head = model.lm_head if language.HEAD in self.shapes else model.embed_tokens
        if hasattr(transformer, "logits") and is_packed(head.weight):
            transformer.logits = functools.partial(_logits, head if language.HEAD in self.shapes else head.project)
        if hasattr(transformer, "visual"):
            transformer.visual = _NoVision(self.file.path)


def _scaled_rope(periods: Tensor, gain: float, position_ids: Tensor, device: torch.device) -> tuple[Tensor, ...]:
    """The host's tables for any frequencies: with a base of 1, its scale alone sets them."""
    tables = comfy.text_encoders.llama.precompute_freqs_cis(
        2 * len(periods), position_ids, 1.0, rope_scale=periods.to(device), device=device
    )
    return tuple(table * gain for table in tables)


def _logits(head: Any, x: Tensor) -> Tensor:
    """The host's version takes the bare weight, so it loses a LoRA, and decodes the whole head for each token."""
    logits: Tensor = head(x[:, -1:])
    return logits


class _NoVision(torch.nn.Module):
    """Stands for the vision tower that the host always builds, and that the file has no weights for."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self.path = path

    def forward(self, *_: Any, **__: Any) -> None:
        raise ModelFileError(self.path, "has no vision tower, so it cannot read images", "use its safetensors version")
