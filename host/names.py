"""Holds the names of ComfyUI's that Sear's source uses or overrides against the running ComfyUI.

A lost name fails when it is used, which may be late. An override of a renamed method never fails: it is never called.
"""

import ast
import importlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import PACK
from ..gguf import ModelFileError

_HOST = {"comfy", "comfy_api", "comfy_execution", "comfy_extras", "comfy_kitchen", "folder_paths", "nodes", "server"}
# Every other public method of a subclass of the host's is an override. Only some hosts have `host_rows`.
_NOT_OVERRIDES = {"adopt", "checked", "decoded", "forward_packed", "host_rows", "take_over", "unconverted"}
# Without these, memory is counted or pinned less well, and results stay right.
_DISPENSABLE = {"_load_list", "loaded_size", "model_size", "pin_weight_to_device", "unpin_weight"}
# What Sear replaces on objects whose class the host picks at run time, or imitates, by a class that has it.
_REPLACED = {
    "comfy.sd.CLIP": ("decode", "generate", "tokenize"),
    "comfy.sd1_clip.SD1ClipModel": ("encode_token_weights", "generate", "load_sd", "set_clip_options"),
    "comfy.sd1_clip.SD1Tokenizer": ("tokenize_with_weights",),
    "comfy.text_encoders.llama.BaseGenerate": ("logits",),
    "comfy.text_encoders.llama.Llama2_": ("compute_freqs_cis",),
}
_FUNCTION = (ast.FunctionDef, ast.AsyncFunctionDef)


def missing() -> list[str]:
    """Dotted, and cut after the first part that is absent. ComfyUI must be importable."""
    return sorted({absent for name in used() if (absent := _absent(name))})


def used() -> set[str]:
    """Read from the source, since a module that needs a lost name may not import. Adapters have their own trial."""
    paths = [path for folder in ("host", "nodes") for path in (PACK / folder).rglob("*.py")]
    trees = {path: ast.parse(path.read_bytes()) for path in paths if path.parent.name != "families"}
    names = {f"{owner}.{method}" for owner, methods in _REPLACED.items() for method in methods}
    for path, tree in trees.items():
        optional = _strings(tree) if path == Path(PACK, "host", "compat.py") else set()
        names.update(name for name in _dotted_names(tree) if optional.isdisjoint(name.split(".")[1:]))
    return names | set(_methods(list(trees.values())))


def require(path: str, host_class: type, methods: Iterable[str]) -> None:
    """For a loader, before it relies on its overrides of these methods."""
    for method in methods:
        if _is_override(method) and method not in _DISPENSABLE and not hasattr(host_class, method):
            cause = f"cannot be run safely, because this ComfyUI's {host_class.__name__} no longer has '{method}'"
            raise ModelFileError(path, cause, "update Sear, or go back to an earlier ComfyUI")


def _is_override(method: str) -> bool:
    return method in _DISPENSABLE or not (method.startswith("_") or method in _NOT_OVERRIDES)


def _absent(name: str) -> str | None:
    parts = name.split(".")
    owner: Any = None
    for count, part in enumerate(parts, 1):
        so_far = ".".join(parts[:count])
        if count > 1 and not (inspect.ismodule(owner) or inspect.isclass(owner)):
            break  # a value, whose attributes are not the host's to keep
        try:
            owner = getattr(owner, part) if count > 1 and hasattr(owner, part) else importlib.import_module(so_far)
        except ImportError:
            return so_far
    return None


def _strings(tree: ast.AST) -> set[str]:
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _imports(tree: ast.AST) -> Iterator[tuple[str, str, str]]:
    """The local name, what it stands for, and what must exist for the import to work."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                top = whole.partition(".")[0]
                if top in _HOST:
                    bare = isinstance(node, ast.Import) and not alias.asname
                    yield (top, top, whole) if bare else (alias.asname or alias.name, whole, whole)


def _dotted(node: ast.AST, bound: Mapping[str, str]) -> str | None:
    if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
        return (owner := _dotted(node.value, bound)) and f"{owner}.{node.attr}"
    return bound.get(node.id) if isinstance(node, ast.Name) else None


def _dotted_names(tree: ast.AST) -> Iterator[str]:
    imports = list(_imports(tree))
    bound = {local: meaning for local, meaning, _ in imports}
    yield from (whole for *_, whole in imports)
    yield from filter(None, (_dotted(node, bound) for node in ast.walk(tree)))
    for function in (node for node in ast.walk(tree) if isinstance(node, _FUNCTION)):
        if short := dict(_short_names(function, bound)):
            yield from filter(None, (_dotted(node, short) for node in ast.walk(function)))


def _short_names(function: ast.AST, bound: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """Such as `host = comfy.model_management`."""
    for node in ast.walk(function):
        if isinstance(node, ast.Assign):
            targets, values = (getattr(side, "elts", [side]) for side in (node.targets[0], node.value))
            for target, value in zip(targets, values, strict=False):
                if isinstance(target, ast.Name) and len(targets) == len(values) and (name := _dotted(value, bound)):
                    yield target.id, name


def _methods(trees: list[ast.Module]) -> Iterator[str]:
    """Those that subclasses of the host's classes override, or call on themselves without having them."""
    classes = {
        node: {local: meaning for local, meaning, _ in imports}
        for tree, imports in ((tree, list(_imports(tree))) for tree in trees)
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef)
    }
    by_name = {node.name: node for node in classes}

    def ancestry(node: ast.ClassDef) -> list[ast.ClassDef]:
        ours = (
            by_name.get(ast.unparse(base).rpartition(".")[2]) for base in node.bases if not _dotted(base, classes[node])
        )
        return [node, *(each for base in ours if base and base is not node for each in ancestry(base))]

    for node in classes:
        family = ancestry(node)
        bases = [name for each in family for base in each.bases if (name := _dotted(base, classes[each]))]
        if bases:
            own = {name for each in family for name in _members(each)}
            overridden = (item.name for item in node.body if isinstance(item, _FUNCTION) and _is_override(item.name))
            yield from (f"{bases[0]}.{name}" for name in (*overridden, *(set(_called_on_self(node)) - own)))


def _members(definition: ast.ClassDef) -> Iterator[str]:
    for node in ast.walk(definition):
        if isinstance(node, _FUNCTION):
            yield node.name
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.attr if isinstance(node, ast.Attribute) else node.id


def _called_on_self(definition: ast.ClassDef) -> Iterator[str]:
    for method in (item for item in definition.body if isinstance(item, _FUNCTION)):
        for call in (node.func for node in ast.walk(method) if isinstance(node, ast.Call)):
            if isinstance(call, ast.Attribute) and ast.unparse(call.value) in ("self", "super()"):
                yield call.attr
