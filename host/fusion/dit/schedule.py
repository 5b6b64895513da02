"""Modulation for all steps at once, where its weights would otherwise be copied to the card or merged on each.

It depends on the timestep and not on the latent. Each step still gets a call of its own, and so the same bytes, and a
result is used only for a vector that equals the one it was made from.
"""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ....dispatch import DISPATCHER, graphs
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


class _Prepared(NamedTuple):
    vector: Tensor
    results: dict[Module, Any]  # at the same addresses on each step


_CURRENT: ContextVar["Schedule | None"] = ContextVar("sear_schedule", default=None)


class Schedule:
    """Of one sampling run."""

    def __init__(self, patcher: Any, families: Sequence[Modulations]) -> None:
        self._model, self._device, network = patcher.model, patcher.load_device, patcher.model.diffusion_model
        self._family = next((family for family in families if type(network) is family.network), None)
        steady = not (patcher.hook_patches or patcher.weight_wrapper_patches)
        self._layers = set(layers_of(network, families) if steady else ())
        self._tables: list[_Table] = []
        self._call: tuple[Arguments, Arguments] = {}, {}
        self._found: tuple[Tensor, _Table | None, int] | None = None
        self._places: dict[Hashable, tuple[dict[Module, Any], list[Tensor]]] = {}
        self._prepared: _Prepared | None = None
        self._patches, self._calls = None, 0
        self.unused: Collection[Module] = ()  # the layers whose results this call would look up
        self.prepared: Hashable = None  # says where `prepare` has put those
        self.served: set[Module] = set()  # from there, so far. A block that is not fused calls its layers

    @contextlib.contextmanager
    def following(
        self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: Arguments, options: Arguments
    ) -> Iterator[None]:
        """Around a call of the network. If one layer is streamed or merged, all are looked up: more may be evicted."""
        self._calls += 1
        first = self._calls == 1
        if not any(each.needs_whole_weight() or compat.is_streamed(each, self._device, first) for each in self._layers):
            yield
            return
        if self._patches != self._model.current_weight_patches_uuid:
            self._patches, self._tables = self._model.current_weight_patches_uuid, []
        self._call, self.unused = (inspect.signature(forward).bind(*args, **kwargs).arguments, options), self._layers
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)
            self._call, self.unused, self.served = ({}, {}), (), set()
            self._found = self._prepared = self.prepared = None

    def prepare(self) -> bool:
        """Puts this call's results where a CUDA graph finds them. False if it looks any up, and they are not known."""
        if not self.unused or self._prepared is not None:
            return True
        if not self._may_foresee():
            return False
        timestep = list(self._call[0].values())[1]
        for like in {table.stacked.shape[1:]: table.vectors[0] for table in self._tables}.values():
            vector = self._foreseen(timestep, like)
            table, step = (None, 0) if vector is None else self._look_up(vector)
            if table is not None and table.results:
                self._place(table, step)
                return True
        return False

    def _place(self, table: _Table, step: int) -> None:
        results = {module: each[step] for module, each in table.results.items()}
        self.prepared = table.stacked.shape[1:], tuple(results)
        if self.prepared not in self._places:
            with DISPATCHER.unrecorded(table.stacked.device):
                copies = copy.deepcopy(list(results.values()))  # which keeps their strides, and so the kernels
            self._places[self.prepared] = dict(zip(results, copies, strict=True)), _tensors(copies)
        places, tensors = self._places[self.prepared]
        torch._foreach_copy_(tensors, _tensors(list(results.values())))
        self._prepared = _Prepared(table.vectors[step], places)

    def result(self, module: Module, vector: Tensor, rows: slice) -> Any:
        layers = [layer for layer in module.modules() if layer in self._layers]
        if not (layers and is_untouched(module)):
            return module(vector[rows])
        if self._prepared is not None and module in self._prepared.results and self._is_prepared_for(vector):
            self.served.update(layers)
            return self._prepared.results[module]
        if self._found is None or self._found[0] is not vector:
            self._found = vector, *self._find(vector)
        _, table, step = self._found
        if table is None:
            return module(vector[rows])
        if module not in table.results:
            with DISPATCHER.unrecorded(vector.device), at_hand.kept(layers, vector, decoded=False):
                table.results[module] = [module(each[rows]) for each in table.vectors]
        return table.results[module][step]

    def _is_prepared_for(self, vector: Tensor) -> bool:
        """A graph cannot ask. Its rehearsal and its trial have, and only known code makes the vector there."""
        assert self._prepared is not None
        if self._prepared.vector is vector or (vector.is_cuda and torch.cuda.is_current_stream_capturing()):
            return True
        with graphs.waits_are("default", vector.device):
            same = torch.equal(self._prepared.vector, vector)
        self._prepared = self._prepared._replace(vector=vector) if same else None
        return same

    def _look_up(self, vector: Tensor) -> tuple[_Table | None, int]:
        for table in self._tables:
            if (step := _index(table.stacked, vector)) is not None:
                return table, step
        return None, 0

    def _find(self, vector: Tensor) -> tuple[_Table | None, int]:
        if (found := self._look_up(vector))[0] is not None:
            return found
        sigmas = self._call[1]["sample_sigmas"][:-1]
        if (step := _index(sigmas[:, None], self._call[1]["sigmas"][:1])) is None:  # between two steps
            return None, 0
        self._tables = [table for table in self._tables if step < table.first_step + MOST_STEPS]
        if len(self._tables) < MOST_PROMPTS and (vectors := self._vectors(vector, sigmas[step : step + MOST_STEPS])):
            self._tables.append(_Table(step, vectors, torch.stack(vectors), {}))
            return self._tables[-1], 0
        return None, 0

    def _may_foresee(self) -> bool:
        """That calls the layers around the blocks once more, which another pack's code must not notice."""
        children = self._model.diffusion_model.children()
        return all(is_untouched(child) for child in children if not isinstance(child, torch.nn.ModuleList))

    def _foreseen(self, timestep: Tensor, like: Tensor) -> Tensor | None:
        assert self._family is not None  # or there would be no layers to look up
        try:
            return self._family.vector(self._model.diffusion_model, self._call[0], timestep, like)
        except (AttributeError, KeyError, TypeError):  # in a ComfyUI that makes the vector another way
            return None

    def _vectors(self, vector: Tensor, sigmas: Tensor) -> list[Tensor]:
        """For these sigmas, of which the first has given `vector`. Empty where they cannot be foreseen."""
        if len(sigmas) == 1 or not self._may_foresee():
            return []
        batch, sampling = len(next(iter(self._call[0].values()))), self._model.model_sampling
        vectors: list[Tensor] = []
        with DISPATCHER.unrecorded(vector.device):
            for sigma in sigmas:
                foreseen = self._foreseen(sampling.timestep(sigma.repeat(batch)).float(), vector)
                if foreseen is None or not (vectors or torch.equal(foreseen, vector)):
                    return []
                vectors.append(foreseen)
        return vectors


def _tensors(results: Any) -> list[Tensor]:
    if isinstance(results, Tensor):
        return [results]
    parts = vars(results).values() if dataclasses.is_dataclass(results) else results or ()
    return [tensor for part in parts for tensor in _tensors(part)]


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
