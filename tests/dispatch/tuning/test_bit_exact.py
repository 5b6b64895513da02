"""The rules of bit-exact selection, on a toy op with an injected clock whose timers stand for graph replays."""

import contextlib
import logging
import math
from typing import NamedTuple

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from comfy_sear.dispatch import Dispatcher, HostHooks, Settings
from comfy_sear.dispatch.op import Candidate, Op, Traits
from comfy_sear.fused.runtime.arguments import Scratch, Written
from comfy_sear.ops import prism, project
from support import ops, verdicts
from support.examples import MAKE
from support.injected import CARD, X


class Added(NamedTuple):
    out: Written
    x: torch.Tensor
    scratch: Scratch


class Exact:
    """The op adds 3 x to `out`, through a scratch buffer. The baseline takes 100 us."""

    def __init__(self, us, faults=None, imposed="", **hooks):
        self.us, self.faults = {"unfused": 100, **us}, faults or {}
        self.ran, self.timed, self.open_clocks, self.replaying, self.capturing = [], [], 0, False, False
        first, *others = (Candidate(name, self._kernel(name), allocates=False) for name in self.us)
        traits = Traits("toy", torch.float32, imposed=imposed)
        self.op = Op("toy", Added, first, tuple(others), lambda *_: traits, None)
        self.dispatcher = Dispatcher(HostHooks(**hooks), self._open_clock, lambda _: CARD, lambda _: self.capturing)

    def _kernel(self, name):
        def run(call):
            out, x, scratch = call
            fault = self.faults.get(name)
            self.ran.append(name)
            if fault == "raises":
                raise RuntimeError("no such kernel")
            if not (fault == "skips a step on replay" and self.replaying):
                scratch.copy_(3 * x)
            out += scratch
            if fault == "one bit" or (fault == "one bit on replay" and self.replaying):
                out.view(torch.int32)[-1, -1] ^= 1

        return run

    @contextlib.contextmanager
    def _open_clock(self, device, short_us, flush):
        def clock(run):
            def timer():
                self.replaying = True
                run()
                self.replaying = False
                self.timed.append(self.ran[-1])
                return self.us[self.ran[-1]]

            return timer

        assert short_us == math.inf  # graphs for all
        self.open_clocks += 1
        try:
            yield clock
        finally:
            self.open_clocks -= 1

    def call(self, x=X):
        out = x.clone()
        self.dispatcher.call(self.op, Settings(), Added(out, x, torch.zeros_like(x)))
        assert torch.equal(out, x + 3 * x) and self.open_clocks == 0
        return self.ran[-1]

    @property
    def choice(self):
        return self.dispatcher.report(torch.device("cpu"))["ops"][-1]


@pytest.mark.parametrize("us, winner", [(96.9, "triton.a"), (97.0, "unfused"), (120, "unfused")])
def test_a_candidate_must_be_over_3_percent_faster(us, winner):
    assert Exact({"triton.b": 99, "triton.a": us}).call() == winner


@pytest.mark.parametrize(
    "fault, status, reason",
    [
        ("one bit", "wrong", "differs from unfused when run eagerly"),
        ("one bit on replay", "wrong", "differs from unfused after CUDA-graph replay"),
        ("skips a step on replay", "wrong", "differs from unfused after CUDA-graph replay"),
        ("raises", "raised", "no such kernel"),
    ],
)
@pytest.mark.parametrize("tune", ["on", "off"])
def test_a_faulty_candidate_is_dropped_and_reported(fault, status, reason, tune, monkeypatch, caplog):
    monkeypatch.setenv("SEAR_TUNE", tune)
    rig = Exact({"triton.a": 10, "triton.b": 50}, {"triton.a": fault}, imposed="decode is set so")
    assert rig.call() == "triton.b"
    verdict = verdicts(rig.choice)["triton.a"]
    assert verdict["status"] == status and reason in verdict["reason"] and verdict["us"] is None
    assert status == "raised" or reason in caplog.text


def test_an_imposed_candidate_need_not_be_faster_but_must_be_equal():
    rig = Exact({"triton.a": 500}, imposed="decode is set to a")
    assert rig.call() == "triton.a" and verdicts(rig.choice)["triton.a"]["reason"] == "decode is set to a"
    assert Exact({"triton.b": 5}, {"triton.b": "one bit"}, imposed="decode is set to b").call() == "unfused"


def test_survivors_are_timed_in_rotating_order_and_one_line_is_logged(caplog):
    rig = Exact({"triton.a": 80, "triton.b": 60})
    with caplog.at_level(logging.INFO, "sear"):
        rig.call(), rig.call()
    names = list(rig.us)
    assert rig.timed[3:12] == names + names[1:] + names[:1] + names[2:] + names[:2]
    assert caplog.messages == ["Sear: toy (toy) runs on triton.b, 100.0 us before and 60.0 us after"]


@pytest.mark.parametrize("obstacle", ["capture", "zeros"])
def test_a_call_that_cannot_select_freezes_nothing(obstacle, tmp_path):
    rig = Exact({"triton.a": 10})
    rig.capturing = obstacle == "capture"
    assert rig.call(X * (obstacle != "zeros")) == "unfused"
    assert rig.choice["source"] == "undecided" and not rig.timed and not (tmp_path / "choices").exists()
    rig.capturing = False
    assert rig.call() == "triton.a"


def test_cancelling_closes_the_clock_and_decides_nothing():
    class Cancelled(BaseException):
        pass

    def cancel():
        if len(rig.timed) > 4:
            raise Cancelled

    rig = Exact({"triton.a": 10}, check_cancel=cancel)
    with pytest.raises(Cancelled):
        rig.call()
    assert rig.open_clocks == 0 and not rig.dispatcher.report(torch.device("cpu"))["ops"]


def test_the_real_op_selects_nothing_on_fake_tensors_or_while_tracing(tmp_path):
    call, settings = project.sized(MAKE, "PTQ1_0", 4, 512, block=512), Settings("fast", "triton")
    path = prism.Path("triton", "triton.ternary_int8")
    with FakeTensorMode() as mode:
        prism.run(settings, *[mode.from_tensor(a) if isinstance(a, torch.Tensor) else a for a in call], *path)
    assert not ops()
    make_fx(lambda x: prism.run(settings, *call._replace(x=x), *path))(call.x)
    assert [(op["chosen"], op["source"]) for op in ops()] == [("unfused", "undecided")]
    assert call.out.isfinite().all() and not (tmp_path / "choices").exists()
