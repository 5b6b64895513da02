"""Decoder-only language models: whether a file holds one that the decoder computes, and which."""

from collections.abc import Iterator

from ..errors import OTHER_CONVERSION, ModelFileError
from ..metadata import Keys
from ..reader import GGUFFile
from ..types.blocks import BLOCK_TYPES
from .architectures import ARCHITECTURES
from .layers import EMBEDDING, HEAD, Attention, DecoderConfig, tensor_shapes
from .rope import DIVISORS
from .t5 import encoder_names

MAX_LAYERS = 1024  # far above real models: Llama 3.1 405B has 126
_SUPPORTED = "use a Llama, Mistral 3, Qwen 2 to 3.5, or dense Gemma 3 or 4 model"
_BIASED = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")


def read_config(file: GGUFFile) -> DecoderConfig:
    """The file's model. Raises unless the decoder computes exactly that model, from all of its tensors."""
    config = stated_config(file, _architecture(file))
    drafts = draft_prefixes(Keys(file, f"{config.architecture}."))
    _check_tensors(file, tensor_shapes(config), (*drafts, *_unread(config)))
    return config


def stated_config(file: GGUFFile, label: str) -> DecoderConfig:
    """The model that the keys under `label` describe, whichever tensors the file has."""
    keys = Keys(file, f"{label}.")
    count = keys.integer("block_count", most=MAX_LAYERS) - len(draft_prefixes(keys))
    width, context = keys.integer("embedding_length"), keys.integer("context_length")
    eps = keys.number("attention.layer_norm_rms_epsilon", most=1)
    base = DecoderConfig(label, width, _vocabulary(file), context, eps, (), HEAD not in file.tensors)
    return ARCHITECTURES[label](keys, base, count)


def _unread(config: DecoderConfig) -> Iterator[str]:
    """Checkpoints keep weights for the keys and values of layers that read another's."""
    for index, layer in enumerate(config.layers):
        if isinstance(layer.mixer, Attention) and layer.mixer.source is not None:
            yield from (f"blk.{index}.attn_{name}.weight" for name in ("k", "v", "k_norm"))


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
    if stated == "gemma2":
        cause = f"is a {stated} model, which Sear Load Language Model does not run"
        raise ModelFileError(file.path, cause, "load it with the Sear Load Text Encoder node, for Generate Text too")
    if stated not in ARCHITECTURES:
        raise ModelFileError(file.path, f"has an architecture that Sear does not support ({stated})", _SUPPORTED)
    return stated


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
    if (found := _shape(file, name)) not in (shape, (1, *shape)):  # converters differ on a matrix of one row
        cause = f"gives the tensor '{name}' shape {list(found)}, where its metadata calls for {list(shape)}"
        raise ModelFileError(file.path, cause, OTHER_CONVERSION)


def _check_tensors(file: GGUFFile, required: dict[str, tuple[int, ...]], unread: tuple[str, ...]) -> None:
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
        if name not in expected and name != DIVISORS and not name.startswith(unread):
            raise ModelFileError(file.path, f"has the tensor '{name}', which Sear would have to ignore", _SUPPORTED)
