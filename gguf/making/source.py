"""The model in a file: a checkpoint's diffusion model, or a text encoder, under the names that loaders expect."""

import copy
import dataclasses
import re
from collections.abc import Collection
from typing import Any

from ..errors import ModelFileError
from ..header import MAX_NAME_BYTES, Cursor, LazyArray
from ..leftovers import NATIVE_KEY
from ..mapped import MappedFile
from ..model_file import ModelFile
from ..models import identity, t5
from ..models.encoder_names import TOKENIZERS, bare_names, encoders_in
from ..reader import GGUFFile
from .labels import label_for
from .mixes import MIXES, type_in
from .model import Key, Model, text
from .opening import open_input
from .places import Grade, places
from .stored import ALL_DESCRIPTIONS, weights_of

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "net.", "model.")
# What a checkpoint keeps outside its diffusion model, and ComfyUI builds that by: v-prediction above all.
_BESIDE = re.compile(
    r"v_pred$|ztsnr$|edm_(mean$|std$|vpred\.)|cc_projection\.|conditioner\.conditioners\.(seconds_|prompt\.padding)"
)
# They describe the file that they are in, and not the model.
_STALE = (
    "general.architecture", "general.alignment", "general.file_type", "general.quantization_version", "split.", "GGUF.",
    "quantize.", "comfy.gguf.orig_shape.", NATIVE_KEY, ALL_DESCRIPTIONS, "modelspec.hash",
)  # fmt: skip


def read_model(path: str) -> Model:
    file = open_input(path)
    wanted = identity.DIFFUSION_MODEL, identity.TEXT_ENCODER, identity.LANGUAGE_MODEL
    identity.refuse_other_kind(file.path, file.tensors, *wanted)
    found = identity.identify(file.tensors)
    is_text = identity.DIFFUSION_MODEL not in found and found.keys() & wanted
    names = _encoder_names(file) if is_text else diffusion_names(file.tensors)
    own = copy.copy(file)
    own.tensors = {name: file.tensors[name] for name in names}
    weights = [dataclasses.replace(weight, name=names[weight.name]) for weight in weights_of(own)]
    if isinstance(file, GGUFFile):
        label, metadata = str(file.metadata.get("general.architecture", "")), _typed_keys(file)
    else:
        label = label_for([weight.name for weight in weights])
        metadata = {key: text(value) for key, value in sorted(file.metadata.items()) if isinstance(value, str)}
    kept = {key: value for key, value in metadata.items() if not key.startswith(_STALE) and _is_name(key)}
    return Model(file.path, label, weights, kept, file.check_unchanged)


def refuse_no_gain(model: Model, type_name: str) -> None:
    """Where the file would be a copy under a name that promises more."""
    placed = places(model.weights)
    free = [weight for weight in model.weights if placed[weight.name].grade is Grade.FREE]
    types = [(weight, type_in(MIXES[type_name], weight, placed[weight.name])) for weight in free]
    if any(weight.packed for weight in free) and all(weight.stored == name for weight, name in types):
        cause = f"is already no larger than {type_name}, and more bits would bring nothing back"
        raise ModelFileError(model.path, cause, "choose a smaller type, or quantise the model's bf16 or fp16 weights")


def _is_name(key: str) -> bool:
    return key.isprintable() and 0 < len(key.encode()) <= MAX_NAME_BYTES


def diffusion_names(stored: Collection[str]) -> dict[str, str]:
    """Stored name to key. A checkpoint's other models are left out."""
    prefix = next((prefix for prefix in _PREFIXES if sum(name.startswith(prefix) for name in stored) > 5), "")
    if not identity.identify(stored) and prefix in _PREFIXES[-2:]:  # a stranger may be a text encoder
        prefix = ""
    return {name: name.removeprefix(prefix) for name in stored if name.startswith(prefix) or _BESIDE.match(name)}


def _encoder_names(file: ModelFile[Any]) -> dict[str, str]:
    encoders = encoders_in(file)
    if len(encoders) > 1:
        return {name: name for encoder in encoders for name in encoder.tensors}
    names = bare_names(encoders[0].tensors)
    if "encoder.block.0.layer.0.SelfAttention.k.weight" not in names.values():
        return names
    # No decoder and no head, and one of the copies of the table.
    needed = t5.encoder_names(list(names.values())) | {key: key for key in TOKENIZERS}
    beside = ("shared.", "scaled_fp8")
    return {name: needed.get(key, key) for name, key in names.items() if key in needed or key.startswith(beside)}


def _typed_keys(file: GGUFFile) -> dict[str, Key]:
    """The reader keeps no types, on which llama.cpp insists."""
    keys: dict[str, Key] = {}
    cursor = Cursor(MappedFile(file.paths[0]), 16)
    for _ in range(cursor.scalar("Q")):
        key, kind = cursor.string(), cursor.scalar("I")
        value = cursor.value(kind)
        if not isinstance(value, LazyArray):
            keys[key] = value, kind, None
        elif value.count:  # gguf-py writes no empty array
            keys[key] = value.read(), kind, value.kind
    return keys
