"""A real dispatcher around a toy op, whose candidates, clock, card and capture state a test controls."""

import contextlib
from typing import NamedTuple

import torch

from comfy_sear.dispatch import Dispatcher, HostHooks, Settings
from comfy_sear.dispatch.environment import Device
from comfy_sear.dispatch.op import Candidate, Needs, Op, Probe, Traits
from comfy_sear.fused.runtime.arguments import Written
from comfy_sear.ops.common import ceiling

CARD = Device("cuda", "Test card", (8, 6), 99 << 10)
X = torch.linspace(1, 2, 48).view(6, 8)


class Toy(NamedTuple):
    x: torch.Tensor


class InPlace(NamedTuple):
    x: Written


def triple(x):
    return x * 3


def describe(call):
    x = call.x
    layout = ("contiguous rows",) if x.is_contiguous() else ()
    return Traits(f"up to {ceiling(len(x))} rows", x.dtype, {"rows": len(x)}, layout, ("bias",), 1000)


def kernel(name, us, run=triple, bound=None, **needs):
    return name, us, run, (Needs(**{"epilogues": ("bias",), **needs}), bound)


class Rig:
    """The baseline takes 100 us on the injected clock."""

    def __init__(self, *kernels, baseline=triple, card=CARD, **hooks):
        self.ran, self.timed, self.open_clocks, self.capturing = [], [], 0, False
        self.us = {"torch": 100} | {name: us for name, us, _, _ in kernels}
        candidates = tuple(Candidate(name, self._logged(name, run), *more) for name, _, run, more in kernels)
        stock = Candidate("torch", self._logged("torch", baseline), workspace=2)
        self.op = Op("toy", Toy, stock, candidates, describe, lambda call: Probe(call.x.double() * 3, lambda y: y))
        self.dispatcher = Dispatcher(HostHooks(**hooks), self._open_clock, lambda _: card, lambda _: self.capturing)

    def _logged(self, name, run):
        def logged(call):
            self.ran.append(name)
            return run(call.x)

        return logged

    @contextlib.contextmanager
    def _open_clock(self, device, short_us, flush):
        def clock(run):
            def timer():
                run()
                self.timed.append(name := self.ran[-1])
                return next(self.us[name]) if hasattr(self.us[name], "__next__") else self.us[name]

            return timer

        self.open_clocks += 1
        try:
            yield clock
        finally:
            self.open_clocks -= 1

    def call(self, x=X, **settings):
        """The name of the candidate that produced the result, which is kept as `result`."""
        self.result = self.dispatcher.call(self.op, Settings(**settings), self.op.arguments(x))
        return self.ran[-1]

    @property
    def report(self):
        return self.dispatcher.report(torch.device("cpu"))

    @property
    def choice(self):
        return self.report["ops"][-1]

    def verdict(self, name):
        return next(verdict for verdict in self.choice["candidates"] if verdict["name"] == name)


def raising(error, after=0):
    calls = iter(range(after))

    def run(x):
        if next(calls, None) is None:
            raise error
        return triple(x)

    return run
