"""The linear layers of one sampling run under `fast`: which of them gain from int8, and which stay within its bound.

Each is checked on its first call, and again whenever its noise seems to have grown. One that misses runs exactly for
the rest of the run. Nothing is kept from one run to the next, so a seed gives the same bytes.
"""

import math
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import comfy.ops
import torch
from torch import Tensor

from ...dispatch import DISPATCHER, Settings
from ...dispatch.each_layer import left_out
from ...dispatch.op import FLOATS
from ...dispatch.records import Choice
from ...fused.linear import int8_inputs
from ...fused.linear.int8_inputs import Activated, Input, Onto
from ...fused.linear.reference import Codes, Int8Linear, Int8Plan, Linear
from ...ops import int8_linear
from .. import callbacks, spare
from . import layers, precompile
from .group import Group, Products

# A check takes the CPU about this long, and the GPU as long as the exact layer would on so many tokens.
CHECK_US, CHECK_TOKENS = 1500, 400
EAGER_US = 300  # of Python for each layer of a step that is not replayed, below which a quicker kernel gains nothing
READ_ROWS = 32
MOST_MISSES = 24  # with no layer that has passed, after which the others are not worth their checks


class _Route(NamedTuple):
    choice: Choice
    plan: Int8Plan


CURRENT: ContextVar["Run | None"] = ContextVar("sear_int8", default=None)
CHUNKS = ContextVar("sear_chunks", default=1)  # of tokens, on which a layer is called in turn and checked once


class Run:
    def __init__(self, patcher: Any, settings: Settings, eligible: Sequence[Any]) -> None:
        self._settings, self._device, self._eligible = settings, patcher.load_device, set(eligible)
        self._least_us = 0 if patcher.get_attachment(callbacks.FORWARD_KEY) else EAGER_US
        self._groups: dict[tuple[Any, ...], Group] = {}
        self._routes: dict[Hashable, _Route | None] = {}
        with torch.inference_mode(False):  # which the thread for a second GPU may be outside of
            self._readings = torch.zeros((2 * len(eligible), READ_ROWS), device=self._device)  # a row for each group
        self._spare = spare.join(patcher, self._give_back)
        self._prompts: Hashable = None
        self._settled: set[Hashable] = set()
        self._steps, self._precompiled = 1, False
        self.outcome: dict[Any, bool] = {}  # for each layer that would gain, whether it runs in int8
        self.is_due = True  # whether this call of the model checks layers
        self.changes = 0  # to what a CUDA graph of it would hold

    def begin_forward(self, latent: Sequence[int], prompts: Hashable, steps: int) -> None:
        if self._groups and any(self.outcome.values()):
            readings = self._readings[: len(self._groups)].square().mean(1).sqrt().tolist()
            self._readings.zero_()
            pairs = zip(self._groups.values(), readings, strict=True)
            if sum(group.has_drifted(self._prompts, reading) for group, reading in pairs if reading):
                self._settled.clear()
        self._spare.review(latent)
        self._prompts, self._steps, self.is_due = prompts, steps, prompts not in self._settled
        self._settled.add(prompts)

    def end(self) -> None:
        self._spare.leave(self._give_back)

    def takes(self, layer: Any) -> bool:
        return layer in self._eligible

    def product(self, layer: Any, x: Tensor) -> Tensor | None:
        """In place of the layer's own. None if that is to run."""
        if layer not in self._eligible or x.numel() < int8_linear.LEAST_TOKENS * layer.in_features:
            return None
        if x.dim() == 3 and self._routes.get((layers.kind(layer), x.shape[:2], x.dtype, ""), True) is None:
            return None  # as most of a UNet's 700 layers are, which this spares the rest
        done = self.products((layer,), Activated(x if x.dim() == 3 else x.reshape(1, -1, x.shape[-1])))
        return None if done is None else done.results[0].view(*x.shape[:-1], -1)

    def products(
        self, members: tuple[Any, ...], given: Input, outs: Sequence[Tensor] = (), onto: Onto | None = None
    ) -> Products | None:
        """Of layers that it takes, on one input. None if they are to be called one by one.

        `onto` is for one layer, and the result says whether it was heeded.
        """
        x, group = given.x, self._groups.get(members)
        plain = type(x) is Tensor and x.dtype in FLOATS and not (torch.is_grad_enabled() or torch.is_autocast_enabled())
        if not (plain and x.device == self._device and int8_inputs.width(given) == members[0].in_features):
            return None
        if (group is not None and group.missed) or (route := self._route(members, given)) is None:
            return None
        if not self._spare.may_be_read(x):
            return None
        if group is None and (group := self._new_group(members)) is None:
            return None
        comfy.ops.run_every_op()
        if group.has_other_weights():
            self.changes += bool(group.give_back())
        fused = onto if onto and route.plan.adds else None
        weights = self._check(group, route, given, fused) if group.is_due(self._prompts, given, fused) else ()
        if group.missed:
            return None
        route.choice.calls += len(members)
        return group.products(route.plan, given, weights, [fused.place()] if fused else outs, fused)

    def _new_group(self, members: tuple[Any, ...]) -> Group | None:
        if len(self._groups) == len(self._readings) or not all(self.outcome.get(each, True) for each in members):
            return None
        if len(self.outcome) >= MOST_MISSES and not any(self.outcome.values()):
            self.outcome |= dict.fromkeys(members, False)
            return None
        return self._groups.setdefault(members, Group(members, self._settings, self._readings[len(self._groups)]))

    def _check(self, group: Group, route: _Route, given: Input, onto: Onto | None) -> Sequence[Codes]:
        short, weights = math.prod(given.x.shape[:2]) <= spare.MOST_TOKENS, []
        try:
            with DISPATCHER.unrecorded(self._device):  # the balance and kept weights outlive the block
                weights = group.check(
                    route.plan, given, self._prompts, lambda: short and self._spare.take(group.nbytes), onto
                )
        except Exception as error:
            left_out(route.choice.chosen, error)
            group.missed = list(group.members)
        self.outcome |= {layer: not group.missed for layer in group.missed or group.members}
        if group.missed:
            group.give_back()
            self.changes += 1
        return weights

    def _give_back(self) -> int:
        freed = sum(group.give_back() for group in self._groups.values())
        self.changes += bool(freed)
        return freed

    def _route(self, members: tuple[Any, ...], given: Input) -> _Route | None:
        # Any norm or activation costs the exact layer about one pass over x, as this one does.
        function = "" if isinstance(given, Activated) and not given.function else "gelu_tanh"
        if (key := (members, given.x.shape[:2], given.x.dtype, function)) not in self._routes:
            widest = max(members, key=lambda layer: layer.out_features)
            if (alike := (layers.kind(widest), *key[1:])) not in self._routes:
                self._routes[alike] = self._choose(widest, given, function)
                if self._routes[alike] is None:  # with its input made already, it would gain even less
                    self._routes.setdefault((*alike[:-1], ""), None)
            self._routes[key] = self._routes[alike]
        return self._routes[key]

    def _choose(self, layer: Any, given: Input, function: str) -> _Route | None:
        x, tokens = given.x, given.x.shape[0] * given.x.shape[1]
        products = tokens * layer.out_features * layer.in_features
        if tokens < int8_linear.LEAST_TOKENS or products < int8_linear.LEAST_PRODUCTS:
            return None
        blank = x.new_empty(layer.in_features).expand(tokens, -1)  # it is tuned on noise

        def choose(operands: Linear) -> Choice:
            asked = int8_linear.OP, self._settings, Int8Linear(*operands[:6], function)
            if not self._precompiled and DISPATCHER.needs_selection(DISPATCHER.admit(*asked)):
                self._precompiled = True
                precompile.for_layers(self._eligible, given, self._settings)
            return DISPATCHER.choose(*asked)

        choice = layers.with_operands(layer, blank, choose)
        choice.calls -= 1  # they are counted as they run
        if choice.chosen not in int8_linear.PLANS:
            return None
        if choice.chosen.startswith(self._settings.backend) or self._pays(choice, tokens):
            return _Route(choice, int8_linear.PLANS[choice.chosen])
        return None

    def _pays(self, choice: Choice, tokens: int) -> bool:
        times = {verdict.name: verdict.us for verdict in choice.candidates}
        exact, ours = times[int8_linear.OP.baseline.name], times[choice.chosen]
        if exact is None or ours is None:
            return True
        calls = self._steps * CHUNKS.get()
        return (exact - max(ours, self._least_us)) * calls >= CHECK_US + exact * CHECK_TOKENS / tokens
