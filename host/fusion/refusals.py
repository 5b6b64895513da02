"""Reasons not to take a block over that show without running it."""

from typing import Any

from torch.nn import Module

from . import source
from .replacement import Replacement, Survey, is_linear, join

PATCHED = "another pack has patched it"


class Ours:
    """Marks the methods that Sear put on a block."""


def is_patch(module: object, name: str, value: Any) -> bool:
    """Whether another pack has put this attribute on the module, in place of a method or as a callback."""
    if not callable(value) or isinstance(value, (Ours, Module, type)):
        return False
    own = getattr(type(module), name, None)
    # Unpatching leaves the class's own method bound on the instance.
    return source.is_foreign(value) if own is None else getattr(value, "__func__", None) is not own


def is_touched(module: Module, pre_hooks: bool = True) -> bool:
    """Whether it runs code that is neither ComfyUI's nor Sear's, leaving its children aside."""
    return bool(
        module._forward_hooks
        or (pre_hooks and module._forward_pre_hooks)
        or is_patch(module, "forward", vars(module).get("forward"))
        or is_patch(module, "forward_comfy_cast_weights", vars(module).get("forward_comfy_cast_weights"))
        or source.is_foreign(type(module).forward)
    )


def is_untouched(root: Module) -> bool:
    """Whether calling it runs only ComfyUI's code and Sear's."""
    return not (any(map(is_touched, root.modules())) if root._modules else is_touched(root))


def _to_replacing(block: Module, replacement: Replacement, beneath: Any) -> str | None:
    if type(block) is not replacement.expected:
        return f"is a {type(block).__name__}, not ComfyUI's {replacement.expected.__name__}"
    if not hasattr(block, replacement.method):
        return "does not exist in this ComfyUI"
    return PATCHED if is_patch(block, replacement.method, beneath) else None


def to_installing(patcher: Any, replacement: Replacement) -> str | None:
    """What is already settled when the node runs."""
    block = patcher.model.get_submodule(replacement.path)
    # The modules may still bear the patches of another clone, and the backup then holds what was under them.
    beneath = patcher.object_patches_backup.get(replacement.key, vars(block).get(replacement.method))
    taken = replacement.path in patcher.object_patches or replacement.key in patcher.object_patches
    return _to_replacing(block, replacement, beneath) or (PATCHED if taken else None)


def to_taking_over(block: Module | None, replacement: Replacement) -> str | None:
    """The same with all patches in place, of whatever is now at the block's path."""
    return PATCHED if block is None else _to_replacing(block, replacement, vars(block).get(replacement.method))


def _descendants(roots: list[Module], called: tuple[type, ...] = ()) -> tuple[list[Module], list[Module]]:
    """They and all below them but for linear layers, and apart from those the modules of the classes `called`."""
    pending, inside, left = roots[::-1], [], []
    while pending:
        module = pending.pop()
        if isinstance(module, called):
            left.append(module)
        elif not is_linear(module):
            inside.append(module)
            if module._modules:
                pending += [child for child in reversed(module._modules.values()) if child is not None]
    return inside, left


def survey(block: Module, replacement: Replacement) -> Survey | str:
    """Asked with all patches in place, including those of nodes further down the graph. A string is a refusal."""
    try:
        bypassed = [block.get_submodule(name) for name in replacement.bypassed]
        return _survey(block, replacement, *_descendants(bypassed, replacement.called))
    except AttributeError as error:
        return f"is built differently in this ComfyUI ({error})"


def _survey(block: Module, replacement: Replacement, inside: list[Module], called: list[Module]) -> Survey | str:
    def path(module: Module) -> str:
        return next(join(replacement.path, name) for name, each in block.named_modules() if each is module)

    cls, method, classes = type(block), replacement.method, frozenset(map(type, inside))
    if source.is_foreign(getattr(cls, method)):
        return PATCHED
    if replacement.known is not None and (unknown := classes.difference(replacement.known)):
        module = next(module for module in inside if type(module) in unknown)
        return f"{path(module)} is a {type(module).__name__}, which Sear does not know there"
    if reason := replacement.unsupported(block):
        return reason
    mirrored = source.read(cls, method, classes)
    for module in (block, *inside):
        own = module.__dict__
        hooked = module is not block and (own["_forward_hooks"] or own["_forward_pre_hooks"])
        if hooked or any(is_patch(module, name, own[name]) for name in mirrored.names.intersection(own)):
            return f"another pack has patched {path(module)}"
        if module is not block and (reason := replacement.unsupported(module)):
            return f"{path(module)} {reason}"
    # A trial would run what Sear only calls, too, and another pack's code may count its calls.
    called += [child for name, child in block.named_children() if name not in replacement.apart + replacement.bypassed]
    reached = source.read(cls, method, classes.union(map(type, _descendants(called)[0])))
    if replaced := mirrored.replaced or reached.replaced:
        return f"another pack has replaced {replaced}"
    return Survey(mirrored, reached, [block, *inside])
