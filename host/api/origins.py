"""Marks the model that a Sear node returns, so that what it does in later nodes is put down to that node."""

import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from ...dispatch import DISPATCHER
from ...dispatch.records import BlockNote
from .. import guard, int8, model_settings
from ..callbacks import around_runs
from ..fusion.dit import blocks
from ..fusion.notes import file_of, notes_of
from . import prompts
from .records import ModelKind, Origin, Use

KEY = "sear_origin"
_KINDS: dict[str, ModelKind] = {"MODEL": "diffusion_model", "VAE": "vae", "CLIP": "text_encoder"}
# The host has callbacks only for sampling.
_METHODS: dict[ModelKind, tuple[str, ...]] = {
    "vae": ("encode", "decode", "encode_tiled", "decode_tiled"),
    "text_encoder": ("encode_token_weights", "generate"),
    "language_model": ("generate",),
}


def _blocks(kind: ModelKind, patcher: Any, file: str) -> list[BlockNote]:
    known = list(notes.blocks.values()) if (notes := notes_of(patcher)) else []
    if kind == "diffusion_model":
        if fused := patcher.object_patches.get(blocks.KEY):
            return list(fused.outcome())
        return [note for note in known if note.block == int8.PART]  # the others are a fused clone's
    if kind == "language_model":
        return [note for note in DISPATCHER.notes() if (note.model, note.instance) == (file, 0)]
    return known


class _Watch:
    """Shared by a model and its clones. It adds nothing to a step: the dispatcher counts calls anyway."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self._before: dict[Any, int] | None = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Watch":
        return self

    def start(self, _: Any = None) -> None:
        self._before = DISPATCHER.counts()

    def stop(self, patcher: Any) -> None:
        before, self._before = self._before, None
        if before is not None and patcher is not None and (running := prompts.follow()):
            with prompts.harmless():
                prompt, node_id = running
                record = prompt.record(node_id)
                self._add(record.uses.setdefault(self.origin, Use()), before, patcher)
                prompt.used(record)

    def _add(self, use: Use, before: dict[Any, int], patcher: Any) -> None:
        use.blocks, use.clearings = _blocks(self.origin.kind, patcher, self.origin.file), DISPATCHER.clearings
        use.resident = patcher.loaded_size() if patcher.load_device.type == "cuda" else None
        for slot, choice in DISPATCHER.used_since(before).items():
            calls = choice.calls - before.get(slot, 0) + (use.ops[slot].calls if slot in use.ops else 0)
            use.ops[slot] = dataclasses.replace(choice, calls=calls)
            use.tuned |= slot not in before and choice.source in ("timed", "provisional")

    def around(self, patcher: Any, call: Callable[[], Any]) -> Any:
        if self._before is not None:  # one of the methods calls another
            return call()
        self.start()
        try:
            return call()
        finally:
            self.stop(patcher)


def _watched_method(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def watched(self: Any, *args: Any, **kwargs: Any) -> Any:
        watch, patcher = vars(self)[KEY]
        return watch.around(patcher(), lambda: method(self, *args, **kwargs))

    return watched


def _origin(prompt: prompts.Prompt, node_id: str, kind: ModelKind, model: Any, inputs: dict[str, Any]) -> Origin:
    patcher = model if kind == "diffusion_model" else model.patcher
    earlier = patcher.get_attachment(KEY)
    file = os.path.basename(model.path) if kind == "language_model" else file_of(patcher)
    found = [] if kind == "language_model" else _blocks(kind, patcher, file)
    network = getattr(patcher.model, "diffusion_model", None)
    return Origin(
        prompt.signature(node_id),
        kind,
        found[0].model if found else type(network).__name__ if network is not None else "",
        file,
        patcher.model_size(),
        found,
        [name for name, value in inputs.items() if value is False],
        inputs.get("backend") or model_settings.of(patcher).backend,
        (*earlier.origin.sources, earlier.origin) if earlier else (),
    )


def _mark(model: Any, origin: Origin) -> None:
    watch, patcher = _Watch(origin), model if origin.kind == "diffusion_model" else model.patcher
    patcher.set_attachments(KEY, watch)
    if origin.kind == "diffusion_model":
        # Last, so that the fusion's callbacks have written their notes.
        around_runs(patcher, KEY, watch.start, watch.stop)
        return
    owner = model.cond_stage_model if origin.kind == "text_encoder" else model
    if KEY not in vars(owner):
        methods = (getattr(type(owner), name, None) for name in _METHODS[origin.kind])
        guard.extend(origin.file, owner, *map(_watched_method, filter(None, methods)))
    vars(owner)[KEY] = watch, weakref.ref(patcher)


def _returned(kind: ModelKind, model: Any, given: Sequence[Any], inputs: dict[str, Any]) -> None:
    if running := prompts.follow():
        prompt, node_id = running
        if kind == "text_encoder" and not hasattr(model, "cond_stage_model"):
            kind = "language_model"
        origin = prompt.record(node_id).made = _origin(prompt, node_id, kind, model, inputs)
        if not any(model is each for each in given):  # a node never changes its input
            _mark(model, origin)


def _wrap(node: Any, name: str, after: Callable[[Any, tuple[Any, ...], dict[str, Any]], object]) -> None:
    """Where the method is defined, since one of ComfyUI-GGUF's nodes inherits from another."""
    owner = next(each for each in node.__mro__ if name in vars(each))
    member = vars(owner)[name]
    function = getattr(member, "__func__", member)

    @functools.wraps(function)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        with prompts.harmless():
            after(result, args, kwargs)
        return result

    if KEY not in vars(function):
        vars(wrapped)[KEY] = True
        setattr(owner, name, classmethod(wrapped) if isinstance(member, classmethod) else wrapped)


def watch_node(node: Any) -> None:
    """Has every prompt with this node followed, and its model marked if it returns one.

    The host asks each node whether it has changed before it runs any, also those whose results are cached.
    """
    v3 = hasattr(node, "define_schema")
    if v3 and "fingerprint_inputs" not in vars(node):
        node.fingerprint_inputs = classmethod(lambda cls, **_: False)
    _wrap(node, "fingerprint_inputs" if v3 else "IS_CHANGED", lambda *_: prompts.follow())
    run = "execute" if v3 else node.FUNCTION
    switches = [name for name, each in inspect.signature(getattr(node, run)).parameters.items() if each.default is True]

    def after_run(result: Any, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        prompts.follow()
        # A switch that is off by default has not been switched off.
        inputs = {name: value for name, value in inputs.items() if value is not False or name in switches}
        if kind := _KINDS.get(next(iter(node.RETURN_TYPES), "")):
            _returned(kind, result[0], (*args, *inputs.values()), inputs)

    _wrap(node, run, after_run)
