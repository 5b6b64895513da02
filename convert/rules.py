"""Decides what becomes of each node. A loader is replaced only where Sear's reads the same files in the same way."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from . import matching
from .graph import Graph, Node, downstream
from .loaders import AUDIO_VAE, CHECKPOINTS, FOLDERS, FUSE_NODES, GGUF_INPUTS, SWAPS, TITLES, Swap

Files = Mapping[str, Collection[str]]  # the names in each of ComfyUI's model folders that is known
_LOADABLE = (".gguf", ".safetensors", ".sft")
_MODEL_FILES = (*_LOADABLE, ".ckpt", ".pt", ".pt2", ".pth", ".bin", ".pkl")
_PREVIEW_VAE = re.compile("(light)?tae")  # the stock loader takes these from models/vae_approx


@dataclass(frozen=True)
class Replacement:
    type: str
    inputs: dict[str, str]  # the new name of each input that is carried over
    values: dict[str, Any]  # for inputs that the old node lacks


@dataclass(frozen=True)
class Fuse:
    output: int
    type: str
    input: str
    title: str


@dataclass(frozen=True)
class Step:
    node: str
    title: str
    text: str
    replacement: Replacement | None = None
    fuses: list[Fuse] = field(default_factory=list)


@dataclass(frozen=True)
class Offer:
    node: str
    title: str
    input: str  # as the node has it now
    file: str
    present: bool
    choices: list[str]


@dataclass(frozen=True)
class Plan:
    changes: list[Step]
    kept: list[Step]  # loaders that stay as they are, with the reason
    offers: list[Offer]


def plan(graph: Graph, files: Files) -> Plan:
    made = Plan([], [], [])
    for key, node in graph.items():
        step = _step(graph, key, files)
        if step:
            (made.changes if step.replacement or step.fuses else made.kept).append(step)
        made.offers.extend(_offers(key, node, step.replacement if step else None, files))
    return made


def _step(graph: Graph, key: str, files: Files) -> Step | None:
    node = graph[key]
    if node.type == AUDIO_VAE:
        return Step(key, node.title, "stays, since Sear does not speed up audio VAEs")
    if node.type == "VAELoader" and _loads_previews(node):
        return Step(key, node.title, "stays, since Sear does not speed up preview VAEs")
    if swap := SWAPS.get(node.type):
        if (reason := next(_obstacles(node, swap, files), None)) is None:
            return _replaced(key, node, swap)
    elif node.type in CHECKPOINTS:
        reason = "it loads a whole checkpoint"
    elif not node.type.startswith("Sear") and _names_a_model(node):
        reason = "Sear has no loader like it"
    else:
        return None
    if fuses := list(_fuses(graph, node)):
        added = " and ".join(fuse.title for fuse in fuses)
        return Step(key, node.title, f"gets {added}, and stays, since {reason}", fuses=fuses)
    return Step(key, node.title, f"stays, since {reason}") if swap else None


def _replaced(key: str, node: Node, swap: Swap) -> Step:
    inputs = {old: new for old, new in swap.inputs.items() if old in node.inputs}
    text = f"becomes {TITLES[swap.type]}"
    changed = (name for name in swap.dropped if name in node.inputs)
    if lost := [name for name in changed if node.inputs[name].values not in (["default"], [False])]:
        text += f", which has no {' or '.join(lost)}"
    return Step(key, node.title, text, Replacement(swap.type, inputs, swap.fixed))


def _loads_previews(node: Node) -> bool:
    names = node.inputs["vae_name"].values if "vae_name" in node.inputs else [None]
    return all(isinstance(name, str) and _PREVIEW_VAE.match(name) for name in names)


def _obstacles(node: Node, swap: Swap, files: Files) -> Iterator[str]:
    for name, given in node.inputs.items():
        if name not in swap.inputs and (given.wired or name not in swap.dropped):
            yield f"Sear's loader has no input {name}"
    for name, (_, folder) in swap.files.items():
        for value in node.inputs[name].values if name in node.inputs else [False]:
            if value is None:
                yield f"another node chooses its {name}"
            elif not isinstance(value, str):
                yield f"it has no file name as {name}"
            elif value and (obstacle := _file_obstacle(value, folder, FOLDERS[swap.type], files)):
                yield obstacle


def _file_obstacle(name: str, old_folder: str, new_folder: str, files: Files) -> str | None:
    in_old, in_new = (name in files.get(folder, ()) for folder in (old_folder, new_folder))
    if old_folder == "vae" and _PREVIEW_VAE.match(name):
        return f"{name!r} is a preview VAE"
    if not name.lower().endswith(_LOADABLE) and (old_folder, name) != ("vae", "pixel_space"):
        return f"{name!r} is not a GGUF or safetensors file"
    if old_folder == "checkpoints":
        return f"models/{new_folder} has another file named {name!r}" if in_new else None
    return f"{name!r} is outside models/{new_folder}" if in_old and not in_new else None


def _names_a_model(node: Node) -> bool:
    values = (value for given in node.inputs.values() for value in given.values)
    return any(isinstance(value, str) and value.lower().endswith(_MODEL_FILES) for value in values)


def _fuses(graph: Graph, node: Node) -> Iterator[Fuse]:
    """A node that also takes a model only patches it, as a LoRA loader does. A Fuse node further on is the user's."""
    taken = {given.type for given in node.inputs.values()}
    for slot, output in sorted(node.outputs.items()):
        if output.type in FUSE_NODES and output.type not in taken and output.readers:
            fuse, name = FUSE_NODES[output.type]
            if not any(reader.type == fuse for reader in downstream(graph, output, output.type)):
                yield Fuse(slot, fuse, name, TITLES[fuse])


def _offers(key: str, node: Node, replacement: Replacement | None, files: Files) -> Iterator[Offer]:
    loader = replacement.type if replacement else node.type
    for name, given in node.inputs.items():
        # A widget that another node shares would give that one the GGUF file too.
        if (replacement.inputs.get(name) if replacement else name) in GGUF_INPUTS.get(loader, ()) and not given.shared:
            present = files.get(FOLDERS[loader], ())
            for file in dict.fromkeys(value for value in given.values if isinstance(value, str)):
                if choices := matching.gguf_versions(file, present):
                    found = file in present or file in files.get("checkpoints", ())
                    yield Offer(key, node.title, name, file, found, choices)
