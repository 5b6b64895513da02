"""Gathers the mean square of each layer's inputs while a model samples.

ComfyUI caches a sampler by its inputs. So the sums are kept by the same key, and the importance that a workflow gets is
that of its own samplers, whichever of them had to run and whatever ran before.
"""

import functools
import os
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import folder_paths
import torch
from comfy.patcher_extension import WrappersMP
from torch import Tensor
from torch.nn import Module

from ...dispatch import DISPATCHER
from ...gguf.making import imatrix
from ...gguf.making.imatrix import Importance, Inputs
from ..api import prompts
from ..callbacks import around_runs
from ..fusion.replacement import is_linear
from .saving import name_of

KEY = "sear_calibration"
PART_VALUES = 1 << 24  # of an input that is held in float32 at once


@dataclass
class _Sums:
    prompt_id: str
    layers: dict[str, Inputs] = field(default_factory=dict)
    calls: int = 0  # of the model


def _added(sums: dict[str, Inputs], name: str, more: Inputs) -> None:
    if (known := sums.get(name)) is not None:
        more = Inputs(known.squares.to(more.squares.device) + more.squares, known.rows + more.rows)
    sums[name] = more


def _squares(layer: Module, x: Tensor) -> Inputs:
    """Each tap of a convolution meets the same values, but for those at the border."""
    taps = 1
    if isinstance(layer, torch.nn.Conv2d):
        x, taps = x.movedim(-3, -1), layer.kernel_size[0] * layer.kernel_size[1]
    rows = x.detach().reshape(-1, x.shape[-1])
    parts = [part.float().square().sum(0) for part in rows.split(max(PART_VALUES // rows.shape[1], 1))]
    return Inputs(torch.stack(parts).sum(0).repeat_interleave(taps), len(rows))


class _Collector:
    """Shared by a patcher and its clones. Its hooks are on the layers only while one of them samples."""

    def __init__(self) -> None:
        self.by_sampler: dict[str, _Sums] = {}
        self._hooks: weakref.WeakKeyDictionary[Module, list[Any]] = weakref.WeakKeyDictionary()
        self._running = _Sums("")

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Collector":
        return self

    def start(self, patcher: Any) -> None:
        self.stop(patcher)
        sampler = prompt_id = ""
        if running := prompts.follow():
            prompt, node_id = running
            sampler, prompt_id = prompt.signature(node_id), prompt.id
            present = {sampler, *map(prompt.signature, prompt.graph.all_node_ids())}
            self.by_sampler = {key: sums for key, sums in self.by_sampler.items() if key in present}
        if sampler not in self.by_sampler or self.by_sampler[sampler].prompt_id != prompt_id:
            self.by_sampler[sampler] = _Sums(prompt_id)
        self._running = self.by_sampler[sampler]
        self._hooks[patcher.model] = [
            layer.register_forward_pre_hook(functools.partial(self._see, f"{path.replace('_orig_mod.', '')}.weight"))
            for path, layer in patcher.model.diffusion_model.named_modules()
            if is_linear(layer) or (isinstance(layer, torch.nn.Conv2d) and layer.groups == 1)
        ]

    @torch.compiler.disable
    def _see(self, name: str, layer: Module, args: tuple[Any, ...]) -> None:
        if args and type(args[0]) is Tensor and args[0].numel():
            with DISPATCHER.unrecorded(args[0].device):
                _added(self._running.layers, name, _squares(layer, args[0]))

    def count(self, executor: Any, *args: Any, **kwargs: Any) -> Any:
        self._running.calls += 1
        return executor(*args, **kwargs)

    def stop(self, patcher: Any) -> None:
        for hook in self._hooks.pop(patcher.model, ()):
            hook.remove()
        layers = self._running.layers
        layers.update({name: each._replace(squares=each.squares.cpu()) for name, each in layers.items()})


def calibrating(patcher: Any) -> Any:
    clone, collector = patcher.clone(), _Collector()
    clone.set_attachments(KEY, collector)
    around_runs(clone, KEY, collector.start, collector.stop)
    clone.remove_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY)
    clone.add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, collector.count)
    return clone


def _samplers(collector: _Collector) -> Iterable[_Sums]:
    """Those that the running node comes after, in an order that does not depend on which ran first."""
    running = prompts.follow()
    wanted = set(map(running[0].signature, running[0].upstream(running[1]))) if running else {""}
    return [collector.by_sampler[key] for key in sorted(wanted & collector.by_sampler.keys())]


def importance_of(patcher: Any) -> Importance:
    """Also saves it in the output folder."""
    if (collector := patcher.get_attachment(KEY)) is None:
        raise ValueError("this model has not come through Sear Calibrate: connect that node's output as model")
    layers: dict[str, Inputs] = {}
    for sums in (samplers := _samplers(collector)):
        for name, inputs in sums.layers.items():
            _added(layers, name, inputs)
    if not layers:
        remedy = "connect the result of a sampler that uses it as after. If it is, change that sampler's seed"
        raise ValueError(f"nothing was sampled with this model from Sear Calibrate: {remedy}")
    if bad := next((name for name, inputs in layers.items() if not inputs.squares.isfinite().all()), None):
        raise ValueError(f"the inputs of '{bad}' were not finite: calibrate with the model in bf16 or float32")
    prefix = os.path.join("importance", name_of(patcher).replace("%", "_"))
    folder, stem, number, *_ = folder_paths.get_save_image_path(prefix, folder_paths.get_output_directory())
    calls = max(sum(sums.calls for sums in samplers), 1)
    return Importance(str(imatrix.write(Path(folder, f"{stem}_{number:05}_.imatrix.gguf"), layers, calls)), layers)
