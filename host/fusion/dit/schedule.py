"""Modulation for all steps at once, where its weights would otherwise be copied to the card or merged on each.

It depends on the timestep and not on the latent. Each step still gets a call of its own, and so the same bytes, and a
result is used only for a vector that equals the one it was made from.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ....dispatch import DISPATCHER
from ... import compat
from ...packed import at_hand
from ...packed.layers import PackedLayer
from ..refusals import is_untouched
from ..replacement import Arguments

MOST_PROMPTS, MOST_STEPS = 4, 50  # a step's results take 2 MiB in Flux.1, and 4 in Qwen-Image


class Modulations(NamedTuple):
    """Of one family."""

    network: type
    children: tuple[str, ...]  # of a block
    # Takes the network, its forward's arguments, a timestep and the blocks' vector. Gives the vector for that timestep.
    vector: Callable[[Any, Arguments, Tensor, Tensor], Tensor]


def layers_of(network: Module, families: Sequence[Modulations]) -> list[PackedLayer]:
    names = {name for family in families if type(network) is family.network for name in family.children}
    children = (child for block in network.modules() for name, child in block.named_children() if name in names)
    return [layer for child in children for layer in child.modules() if isinstance(layer, PackedLayer)]


class _Table(NamedTuple):
    first_step: int
    vectors: list[Tensor]
    stacked: Tensor
    results: dict[Module, list[Any]]


_CURRENT: ContextVar["Schedule | None"] = ContextVar("sear_schedule", default=None)


class Schedule:
    """Of one sampling run."""

    def __init__(self, patcher: Any, families: Sequence[Modulations]) -> None:
        self._model, self._device, network = patcher.model, patcher.load_device, patcher.model.diffusion_model
        self._family = next((family for family in families if type(network) is family.network), None)
        steady = not (patcher.hook_patches or patcher.weight_wrapper_patches)
        self._layers = layers_of(network, families) if steady else []
        self._tables: list[_Table] = []
        self._costly: set[Module] = set()
        self._call: tuple[Arguments, Arguments] = {}, {}
        self._found: tuple[Tensor, _Table | None, int] | None = None
        self._patches, self._calls = None, 0

    @contextlib.contextmanager
    def following(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments, options: Arguments
    ) -> Iterator[bool]:
        """Around a call of the network. Gives whether any of the layers is streamed or merged."""
        self._calls += 1
        self._costly = {
            layer
            for layer in self._layers
            if layer.needs_whole_weight() or compat.is_streamed(layer, self._device, self._calls == 1)
        }
        if not self._costly:
            yield False
            return
        if self._patches != self._model.current_weight_patches_uuid:
            self._patches, self._tables = self._model.current_weight_patches_uuid, []
        self._call = inspect.signature(forward).bind(*args, **kwargs).arguments, options
        token = _CURRENT.set(self)
        try:
            yield True
        finally:
            _CURRENT.reset(token)
            self._call, self._found = ({}, {}), None

    def result(self, module: Module, vector: Tensor, rows: slice) -> Any:
        layers = [layer for layer in module.modules() if layer in self._costly]
        if not (layers and is_untouched(module)):
            return module(vector[rows])
        if self._found is None or self._found[0] is not vector:
            self._found = vector, *self._find(vector)
        _, table, step = self._found
        if table is None:
            return module(vector[rows])
        if module not in table.results:
            with DISPATCHER.unrecorded(vector.device), at_hand.kept(layers, vector, decoded=False):
                table.results[module] = [module(each[rows]) for each in table.vectors]
        return table.results[module][step]

    def _find(self, vector: Tensor) -> tuple[_Table | None, int]:
        for table in self._tables:
            if (step := _index(table.stacked, vector)) is not None:
                return table, step
        sigmas = self._call[1]["sample_sigmas"][:-1]
        if (step := _index(sigmas[:, None], self._call[1]["sigmas"][:1])) is None:  # between two steps
            return None, 0
        self._tables = [table for table in self._tables if step < table.first_step + MOST_STEPS]
        if len(self._tables) < MOST_PROMPTS and (vectors := self._vectors(vector, sigmas[step : step + MOST_STEPS])):
            self._tables.append(_Table(step, vectors, torch.stack(vectors), {}))
            return self._tables[-1], 0
        return None, 0

    def _vectors(self, vector: Tensor, sigmas: Tensor) -> list[Tensor]:
        """For these sigmas, of which the first has given `vector`. None where they cannot be foreseen."""
        arguments, network, family = self._call[0], self._model.diffusion_model, self._family
        batch = len(next(iter(arguments.values())))
        around = (child for child in network.children() if not isinstance(child, torch.nn.ModuleList))
        if family is None or len(sigmas) == 1 or not all(map(is_untouched, around)):
            return []

        def foreseen(sigma: Tensor) -> Tensor:
            return family.vector(
                network, arguments, self._model.model_sampling.timestep(sigma.repeat(batch)).float(), vector
            )

        with DISPATCHER.unrecorded(vector.device):
            try:
                right = torch.equal(foreseen(sigmas[0]), vector)
            except (AttributeError, KeyError, TypeError):  # in a ComfyUI that makes the vector another way
                return []
            return list(map(foreseen, sigmas)) if right else []


def _index(stacked: Tensor, value: Tensor) -> int | None:
    if stacked.shape[1:] != value.shape or stacked.device != value.device:
        return None
    equal = (stacked == value).flatten(1).all(1).tolist()
    return equal.index(True) if True in equal else None


def modulation(module: Module, vector: Tensor, rows: slice = slice(None)) -> Any:
    """`module(vector[rows])`, which the caller must not write to."""
    schedule = None if torch.compiler.is_compiling() else _CURRENT.get()
    if schedule is None:
        return module(vector if rows == slice(None) else vector[rows])
    return schedule.result(module, vector, rows)
