"""What Sear does around a whole call of a diffusion model's network, inside every other node's wrappers.

`run.py` replays short calls as CUDA graphs, where `rehearsal.py` allows it and `verdict.py` says that it pays.
"""

import contextlib
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from comfy.patcher_extension import WrapperExecutor, WrappersMP
from torch.nn import Module
from torch.utils._pytree import tree_leaves

from ....dispatch import DISPATCHER
from ... import callbacks, compat
from ...int8.run import CURRENT as INT8
from ...packed.decoded import Decoded
from ..attention import override_in
from ..dit.schedule import Modulations, Schedule
from ..notes import Notes
from ..replacement import Refusal
from .inputs import Inputs
from .run import Call, Run
from .verdict import Verdict

KEY, PART = callbacks.FORWARD_KEY, "step graph"


def _is_compiled(model: Module) -> bool:
    return any("_orig_mod" in m._modules or m._compiled_call_impl for m in model.modules())


class Forwards:
    """Shared by a patcher and its clones."""

    def __init__(self, modulations: Sequence[Modulations], notes: Notes) -> None:
        self._modulations, self._notes = modulations, notes
        self._verdicts: weakref.WeakKeyDictionary[Module, dict[Hashable, Verdict]] = weakref.WeakKeyDictionary()
        self._running: dict[Module, tuple[Run | None, Schedule, Decoded | None]] = {}
        self._clearings = DISPATCHER.clearings
        self.replays = 0  # in the last run

    def __deepcopy__(self, memo: dict[int, Any]) -> "Forwards":
        return self

    def start(self, patcher: Any) -> None:
        self.stop(patcher)
        if self._clearings != DISPATCHER.clearings:
            self._clearings = DISPATCHER.clearings
            self._verdicts.clear()
        model, self.replays = patcher.model, 0
        self._notes.drop([PART])
        if not compat.is_training() and hasattr(model, "memory_required"):
            eager, device = not _is_compiled(model), patcher.load_device
            decoded = Decoded(patcher) if eager and hasattr(model, "sear_packed") else None
            replays = eager and compat.has_cuda_graphs(device)
            run = Run(patcher, self._verdicts.setdefault(model, {}), decoded) if replays else None
            self._running[model.diffusion_model] = run, Schedule(patcher, self._modulations), decoded

    def stop(self, patcher: Any) -> None:
        run, _, decoded = self._running.pop(getattr(patcher.model, "diffusion_model", patcher.model), (None,) * 3)
        if run is not None:
            run.close()
            self.replays = run.replays
            if run.replays:
                self._notes.add(PART, None, f"{run.replays} of {run.calls} calls replayed")
            elif run.obstacle:
                self._notes.add(PART, Refusal(run.obstacle), quiet=True)
        if decoded is not None:  # last, so that freeing the graphs can leave this memory in torch's cache
            decoded.end()

    def last(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        """The loader's wrapper would otherwise come first."""
        if torch.compiler.is_compiling() or torch.is_grad_enabled() or executor.class_obj not in self._running:
            return executor(*args, **kwargs)
        wrappers = [*executor.wrappers[executor.idx + 1 :], self._call]
        return WrapperExecutor.new_class_executor(executor.original, executor.class_obj, wrappers).execute(
            *args, **kwargs
        )

    def _call(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        run, schedule, decoded = self._running[executor.class_obj]
        options = next((each for each in (*args, *kwargs.values()) if type(each) is dict and "sigmas" in each), None)
        if options is None or "sample_sigmas" not in options:  # not a sampler's call
            return executor(*args, **kwargs)
        steps = len(options["sample_sigmas"]) - 1
        latent = next((x.shape for x in tree_leaves(args[:1]) if isinstance(x, torch.Tensor)), None)
        keeping = decoded.around(latent, steps) if decoded and latent else contextlib.nullcontext()
        with keeping, schedule.following(executor.original, args, kwargs, options):
            if run is None or torch.is_autocast_enabled() or "multigpu_thread_device" in options:
                return executor(*args, **kwargs)
            override = override_in(options)
            inputs = Inputs(args, kwargs, options["sigmas"].device, override)
            attention = override.run if override else None
            return run.result_of(Call(executor, inputs, attention, INT8.get(), schedule, options["sigmas"], steps))


def install(patcher: Any, modulations: Sequence[Modulations] | None, notes: Notes) -> None:
    """In place of any that `patcher` has inherited. With None, the network is called as ComfyUI calls it."""
    callbacks.remove(patcher, KEY, WrappersMP.DIFFUSION_MODEL)
    if modulations is not None:
        forwards = Forwards(modulations, notes)
        callbacks.around_runs(patcher, KEY, forwards.start, forwards.stop)
        patcher.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, KEY, forwards.last)
        patcher.set_attachments(KEY, forwards)


def replays(patcher: Any) -> int:
    """How many calls of the last run were replayed."""
    forwards = patcher.get_attachment(KEY)
    return int(forwards.replays) if forwards else 0
