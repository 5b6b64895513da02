"""A description of a model file, from its header and a page in each MiB of its weights."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

from . import leftovers, safetensors_file
from .errors import OTHER_CONVERSION, ModelFileError, printable, sentence
from .model_file import reading
from .models import fused_qkv, identity, language, layers, placing, prism, t5, text_encoder, vision
from .models.encoder_names import bare_names, encoders_in
from .models.identity import Kind
from .reader import GGUFFile
from .safetensors_file import SafetensorsFile

SCHEMA = 1
_LONG_STACK = 8
_IN_BLOCK = re.compile(r"(\D*\.)([0-9]{1,4})(\..*\.(?:weight|bias))")


def inspect(path: str, folder: str | None = None, card: int | None = None) -> dict[str, Any]:
    """Every field is always there, and every string printable. A fault leaves those that it hides empty.

    `folder` is ComfyUI's name for the one that the file is in, and `card` the bytes of VRAM to compare it with.
    """
    report: dict[str, Any] = {
        "schema": SCHEMA, "file": printable(os.path.basename(path)), "format": None, "bytes": None, "shards": [],
        "label": None, "contents": [], "tensors": None, "parameters": None, "types": [], "rotation": None,
        "vram": None, "warnings": [], "fault": None,
    }  # fmt: skip
    try:
        file = _open(path)
        with reading([file]):
            _describe(file, report, folder, card)
    except ModelFileError as error:
        parts = {"file": os.path.basename(error.path), "cause": error.cause, "remedy": error.remedy}
        report["fault"] = {key: printable(text) for key, text in parts.items()}
    return report


def _open(path: str) -> GGUFFile | SafetensorsFile:
    """By its name, as the loaders do."""
    if path.lower().endswith(safetensors_file.SUFFIXES):
        return SafetensorsFile(path)
    return GGUFFile(path)


def _describe(file: GGUFFile | SafetensorsFile, report: dict[str, Any], folder: str | None, card: int | None) -> None:
    types, is_gguf = _types(file), isinstance(file, GGUFFile)
    if isinstance(file, GGUFFile):
        fused_qkv.split(file)
    found = identity.identify(file.tensors)
    label = file.metadata.get("general.architecture" if is_gguf else "modelspec.architecture")
    report.update(
        format="gguf" if is_gguf else "safetensors",
        bytes=file.nbytes,
        shards=[printable(os.path.basename(path)) for path in file.paths if len(file.paths) > 1],
        label=printable(label, 100) if isinstance(label, str) else None,
        contents=[_content(kind, family, is_gguf) for kind, family in found.items()],
        tensors=sum(row["tensors"] for row in types),
        parameters=sum(row["parameters"] for row in types),
        types=types,
        vram=placing.vram(file.tensors.values(), next(iter(found), None), card),
    )
    if wrong_folder := placing.misplaced(found, folder):
        report["warnings"].append(sentence(file.path, *wrong_folder))
    if not file.tensors:
        raise ModelFileError(file.path, "holds no tensors", "choose the file with the model's weights")
    if unread := [kind for kind in found if is_gguf and not kind.takes_gguf]:
        raise ModelFileError(file.path, f"is {unread[0].noun} in GGUF, which no node takes", "use its safetensors file")
    if not found:
        cause, remedy = "matches no family that Sear knows by name", "try the loader that its publisher names"
        report["warnings"].append(sentence(file.path, cause, remedy))
    file.check_tail()
    file.check_whole()
    if identity.LORA not in found:
        leftovers.take_out(file)
    if identity.LORA not in found and (name := _odd_one_out(file.tensors)):
        cause = f"lacks the tensor '{name}', which the other blocks have"
        report["warnings"].append(sentence(file.path, cause, f"if it does not load, {OTHER_CONVERSION}"))
    if isinstance(file, GGUFFile):
        _check_gguf(file, found, report)


def _content(kind: Kind, family: str, is_gguf: bool) -> dict[str, Any]:
    loaders = kind.loaders if kind.takes_gguf or not is_gguf else ()
    nodes = [{"node": loader.node, "input": loader.input, "folder": loader.folder} for loader in loaders]
    return {"kind": kind.id, "family": family or None, "loaders": nodes}


def _types(file: GGUFFile | SafetensorsFile) -> list[dict[str, Any]]:
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for tensor in file.tensors.values():
        total = totals[tensor.type_name]
        total["tensors"] += 1
        total["parameters"] += math.prod(tensor.shape)
        total["bytes"] += tensor.nbytes
    rows = sorted(totals.items(), key=lambda row: -row[1]["bytes"])
    return [{"type": printable(name, 20), **total} for name, total in rows]


def _odd_one_out(names: Iterable[str]) -> str | None:
    """A tensor that only one block of a stack lacks. The last often differs by design, as does a VAE's first level."""
    blocks: dict[str, set[int]] = defaultdict(set)
    holders: dict[tuple[str, str], set[int]] = defaultdict(set)
    for match in filter(None, map(_IN_BLOCK.fullmatch, names)):
        blocks[match[1]].add(int(match[2]))
        holders[match[1], match[3]].add(int(match[2]))
    for (stack, rest), held in holders.items():
        if len(held) == len(blocks[stack]) - 1 >= 3:
            [lacking] = blocks[stack] - held
            if lacking < max(held) and (lacking > min(held) or len(held) >= _LONG_STACK):
                return f"{stack}{lacking}{rest}"
    return None


def _check_gguf(file: GGUFFile, found: dict[Kind, str], report: dict[str, Any]) -> None:
    """Those of the loaders' own checks that need no ComfyUI."""
    main = next(iter(found), None)
    if main is identity.LANGUAGE_MODEL:
        _check_language_model(file, report)
        return
    identity.refuse_rotated(file.path, file.metadata)
    if main is identity.VISION_SIDECAR:
        vision.read_sidecar(file)
        return
    for own in encoders_in(file):
        stored = {key: name for name, key in bare_names(own.tensors).items()}
        if names := t5.encoder_names(list(stored)):
            shapes = {key: file.tensors[stored[name]].shape for name, key in names.items()}
            t5.encoder_config(file.path, shapes, file.metadata)


def _check_language_model(file: GGUFFile, report: dict[str, Any]) -> None:
    if rotation := prism.read_rotation(file):
        report["rotation"] = {"block": rotation.block, "matrices": len(rotation.forward), "embedding": rotation.inverse}
    try:
        language.read_config(file)
    except ModelFileError:
        # The text encoders take more families than the decoder does.
        if (layout := text_encoder.read_layout(file)) is None:
            raise
        for name, shape in layers.tensor_shapes(layout.config).items() if layout.config else ():
            language.require_tensor(file, name, shape)
        content = report["contents"][0]
        content["loaders"] = [each for each in content["loaders"] if each["node"] != identity.LANGUAGE_NODE.node]
