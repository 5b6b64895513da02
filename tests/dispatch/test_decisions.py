import contextlib
import dataclasses
import itertools
import random

import pytest
import torch
from comfy.model_management import InterruptProcessingException

from comfy_sear.dispatch.policy import Bound
from support import GPU
from support.injected import Rig, X, kernel, raising

OOM = torch.OutOfMemoryError("CUDA out of memory")


def test_the_first_result_comes_from_the_fastest_correct_kernel():
    rig = Rig(kernel("a", 60), kernel("b", 40), kernel("c", 10, lambda x: x * 3.01))
    assert rig.call() == "b" and torch.equal(rig.result, X * 3)
    assert [(v["status"], v["us"]) for v in rig.choice["candidates"]] == [
        ("passed", 100), ("passed", 60), ("chosen", 40), ("wrong", None)
    ]  # fmt: skip
    assert "relative error is 3.33e-03" in rig.verdict("c")["reason"] and "c" not in rig.timed


@pytest.mark.parametrize("us, winner", [(101, "torch"), (98, "torch"), (97.01, "torch"), (96.9, "a")])
def test_the_baseline_path_stays_unless_another_is_3_percent_faster(us, winner):
    assert Rig(kernel("a", us)).call() == winner


@pytest.mark.parametrize("hidden_us, winner", [(0, "a"), (3, "b")])
def test_time_that_a_kernel_spends_beside_earlier_ones_does_not_count(hidden_us, winner):
    rig = Rig(kernel("a", 12), kernel("b", 14))
    first, second = rig.op.candidates
    rig.op = dataclasses.replace(rig.op, candidates=(first, dataclasses.replace(second, hidden_us=hidden_us)))
    assert rig.call() == winner


def off_by(everywhere, in_the_last_row=0.0):
    return lambda x: torch.cat([x[:-1] * 3 * (1 + everywhere), x[-1:] * 3 * (1 + everywhere + in_the_last_row)])


@pytest.mark.parametrize(
    "bound, run, fault",
    [
        (None, off_by(0.019), "relative error"),
        (Bound(2e-2), off_by(0.019), None),
        (Bound(2e-2), off_by(0, 0.021), "the worst row's error is 2.10e-02, above the limit of 2.00e-02"),
        (Bound(6e-2, overall=3e-2), off_by(0, 0.05), None),
        (Bound(6e-2, overall=3e-2), off_by(0.035), "relative error is 3.50e-02, above the limit of 3.00e-02"),
        (Bound(6e-2, overall=4e-2), off_by(0, 0.061), "the worst row's error is 6.10e-02"),
    ],
)
def test_each_candidate_is_held_to_its_own_bound(bound, run, fault):
    rig = Rig(kernel("a", 1, run, bound), kernel("lax", 50, off_by(0.1), Bound(0.2)))
    assert rig.call(precision="fast") == ("lax" if fault else "a")
    assert (fault or "fastest") in rig.verdict("a")["reason"]


def test_a_candidate_with_a_bound_needs_fast_even_if_it_is_exact():
    rig = Rig(kernel("a", 1, bound=Bound(2e-2)))
    assert rig.call() == "torch" and rig.verdict("a")["reason"] == "is lossy, so it needs precision fast"


def test_timing_is_interleaved_in_rotating_order_and_by_median():
    rig = Rig(
        kernel("a", itertools.chain([5000, 5000], itertools.repeat(50))),
        kernel("b", itertools.chain([1], itertools.repeat(70))),
    )
    assert rig.call() == "a"
    assert rig.timed[:9] == ["torch", "a", "b", "a", "b", "torch", "b", "torch", "a"]


def test_the_real_calls_errors_reach_the_caller():
    with pytest.raises(torch.OutOfMemoryError):
        Rig(kernel("a", 1, raising(OOM)), baseline=raising(OOM)).call()
    with pytest.raises(IndexError):
        Rig(kernel("a", 1), baseline=raising(IndexError("bad input"))).call()


def test_cancel_stops_a_selection_and_leaves_nothing_behind():
    checks = iter(range(8))

    def check_cancel():
        if next(checks, None) == 7:
            raise InterruptProcessingException

    rig = Rig(kernel("a", 1), check_cancel=check_cancel)
    with pytest.raises(InterruptProcessingException):
        rig.call()
    assert rig.timed and rig.open_clocks == 0 and not rig.report["ops"]
    assert rig.call() == "a"


@pytest.mark.parametrize("cancelled", [False, True])
def test_a_selection_shows_its_steps_and_always_its_end(cancelled):
    shown = []

    def check_cancel():
        if cancelled and rig.timed:
            raise InterruptProcessingException

    rig = Rig(kernel("a", 1), kernel("b", 2), check_cancel=check_cancel, show_tuning=lambda *step: shown.append(step))
    with pytest.raises(InterruptProcessingException) if cancelled else contextlib.nullcontext():
        rig.call(), rig.call()
    assert {step[:2] for step in shown} == {("toy", "up to 8 rows, float32, bias")}
    assert [step[2:] for step in shown] == [
        ("checking torch", 0, 6), ("checking a", 1, 6), ("checking b", 2, 6), ("timing", 3, 6), ("done", 6, 6),
    ]  # fmt: skip


def test_selection_leaves_the_random_generators_alone():
    before = torch.get_rng_state(), random.getstate()
    Rig(kernel("a", 1)).call()
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]


def test_the_hosts_precision_flags_separate_choices():
    rig, matmul = Rig(kernel("a", 1)), torch.backends.cuda.matmul
    try:
        for matmul.allow_tf32, matmul.allow_fp16_accumulation in ((False, False), (False, True), (True, False)):
            rig.call()
    finally:
        matmul.allow_tf32 = matmul.allow_fp16_accumulation = False
    assert [op["source"] for op in rig.report["ops"]] == ["timed"] * 3


def test_the_report_has_the_published_fields():
    rig = Rig(kernel("a", 1))
    rig.call()
    report = rig.report
    assert report["schema"] == 1 and report["device"]["name"] == "Test card"
    assert set(report["backends"]) - ({"cuda"} if GPU else set()) == {"triton", "kitchen", "torch"}
    assert set(rig.choice) == {"op", "key", "precision", "backend", "chosen", "source", "calls", "candidates"}
    assert set(rig.verdict("a")) == {"name", "status", "reason", "error", "us"}
