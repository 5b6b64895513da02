"""Tuning must not cost a workflow more memory than its real calls need."""

import dataclasses

import pytest
import torch

from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.dispatch.tuning import large_calls, trial_inputs
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.fused.conv.conv3d import Conv
from comfy_sear.fused.conv.norm_pad import NormPad
from comfy_sear.fused.transformer.rms_rope import RmsRope
from comfy_sear.ops import activate, conv3d, norm_pad, rms_rope
from support import assert_triton_ran, error, noise, ops
from support.injected import Rig, Toy, X, describe, kernel, raising, triple

OOM = torch.OutOfMemoryError("CUDA out of memory")
TALL = X.repeat(8, 1)


def short_of_memory(*kernels, budget=1500):
    return Rig(*kernels, scratch_budget=lambda device: budget)


@pytest.mark.parametrize("after", [0, 3], ids=["while verified", "while timed"])
def test_running_out_of_memory_while_tuning_makes_the_choice_provisional(after, tmp_path):
    rig = Rig(kernel("hungry", 1, raising(OOM, after)), kernel("b", 50))
    assert rig.call() == "b" and rig.verdict("hungry")["status"] == "skipped"
    assert rig.choice["source"] == "provisional" and not (tmp_path / "choices").exists()


def test_a_kernel_that_needs_more_than_the_budget_and_the_torch_path_is_not_tried():
    rig = short_of_memory(kernel("a", 1), budget=2999)
    rig.op = dataclasses.replace(rig.op, candidates=(dataclasses.replace(rig.op.candidates[0], workspace=3),))
    assert rig.call() == "torch" and "a" not in rig.ran and rig.choice["source"] == "provisional"


@pytest.mark.parametrize("budget", [1500, 999], ids=["only the kernel fits", "nothing fits"])
def test_a_kernel_is_verified_and_used_where_the_torch_path_does_not_fit(budget):
    rig = short_of_memory(kernel("wrong", 1, lambda x: x * 3.001), kernel("a", 500), budget=budget)
    assert rig.call() == "a" and "torch" not in rig.ran and rig.choice["source"] == "provisional"


def test_a_kernel_that_cannot_be_timed_for_memory_is_still_used():
    calls = iter([triple, raising(OOM)])
    rig = Rig(kernel("a", 500, lambda x: next(calls, triple)(x)))
    assert rig.call() == "a" and rig.choice["source"] == "provisional" and "memory" in rig.verdict("a")["reason"]


@pytest.fixture
def large(monkeypatch):
    """Makes rigs on which TALL is a large call, and which note the rows that each candidate was given."""
    monkeypatch.setattr(large_calls, "LEAST_BYTES", 0)

    def make(*kernels, **options):
        def noting(name, run):
            return lambda x: (rig.rows.setdefault(name, set()).add(len(x)), run(x))[1]

        noted = [(name, us, noting(name, run), needs) for name, us, run, needs in kernels]
        rig = Rig(*noted, baseline=noting("torch", triple), **options)
        rig.rows, rig.op = {}, dataclasses.replace(
            rig.op, describe=lambda call: dataclasses.replace(describe(call), scratch=call.x.nbytes),
            part=lambda share, call: Toy(call.x[: int(len(call.x) * share)]),
        )  # fmt: skip
        return rig

    return make


def test_only_the_winner_on_a_strip_and_those_close_behind_meet_the_whole_call(large):
    rig = large(kernel("own.a", 50), kernel("own.close", 55), kernel("own.far", 70))
    rig.us["own.close"] = iter([55] * 7 + [190] * 7)
    rig.us["own.a"] = iter([50] * 7 + [200] * 7)
    assert rig.call(TALL) == "own.close" and torch.equal(rig.result, TALL * 3) and rig.choice["source"] == "timed"
    assert rig.rows == {"torch": {12}, "own.a": {12, 48}, "own.close": {12, 48}, "own.far": {12}}
    assert [verdict["us"] for verdict in rig.choice["candidates"]] == [400, 200, 190, 280]


def test_a_winner_that_is_wrong_only_on_the_whole_call_is_caught(large):
    rig = large(kernel("a", 10, lambda x: x * (3 if len(x) < 48 else 3.001)), kernel("b", 70))
    assert rig.call(TALL) == "b" and rig.verdict("a")["status"] == "wrong"


def test_a_blank_part_does_not_keep_the_whole_from_deciding(large):
    rig = large(kernel("a", 10))
    assert rig.call(torch.cat([TALL * 0, TALL])) == "a" and rig.choice["source"] == "timed"


def test_the_torch_path_can_win_on_a_strip(large):
    rig = large(kernel("a", 99))
    assert rig.call(TALL) == "torch" and rig.rows["a"] == {12} and rig.verdict("torch")["us"] == 400


def test_a_strip_without_timing_still_verifies_the_whole(large, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    shown = []
    rig = large(kernel("a", 500), kernel("b", 1), show_tuning=lambda *step: shown.append(step[2:]))
    assert rig.call(TALL) == "a" and not rig.timed and rig.rows == {"torch": {12}, "a": {12, 48}}
    assert [step for step, done, total in shown if done < total] == ["checking torch", "checking a", "checking a"]


@pytest.mark.parametrize("stride", [(1, 1, 1), (1, 2, 2)])
def test_a_part_of_a_convolution_is_those_rows_of_the_whole(stride):
    x, frame, weight = channels_last(noise(2, 4, 2, 23, 7)), noise(2, 4, 1, 23, 7, seed=1), noise(5, 4, 3, 3, 3)
    call = Conv(x, weight, noise(5), None, stride, None, frame, zeros=1)
    call = call._replace(residual=noise(2, 5, *call.output_size))
    whole, part = (conv3d.OP.baseline.run(*args) for args in (call, conv3d.OP.part(0.25, call)))
    rows = whole.shape[3] // 4
    assert part.shape[3] == rows and error(part, whole.narrow(3, (whole.shape[3] - rows) // 2, rows)) < 1e-3


@pytest.mark.parametrize("op", [conv3d, norm_pad])
def test_real_kernels_pass_on_a_strip(op, monkeypatch):
    monkeypatch.setattr(large_calls, "LEAST_BYTES", 0)
    x, vector = channels_last(noise(1, 16, 1, 14, 6, dtype=torch.float16)), noise(16, dtype=torch.float16)
    call = NormPad(x, vector, vector, "frame", 4, 1e-6, True, (1, 1, 1, 1), "reflect")
    call = call if op is norm_pad else Conv(x, noise(16, 16, 1, 3, 3, dtype=x.dtype), vector)
    assert large_calls.share_for_strip(op.OP, op.OP.describe(call)) < 0.25
    assert error(op.run(Settings(backend="triton"), *call), op.OP.baseline.run(*call)) < 2e-3
    assert_triton_ran(ops())


@pytest.mark.parametrize("cancelled", [False, True])
def test_large_tensors_are_worked_on_where_they_lie_and_restored(cancelled, monkeypatch):
    monkeypatch.setattr(trial_inputs, "LARGE_BYTES", 0)
    monkeypatch.setattr(trial_inputs, "_twin", None)
    qkv, table = noise(1, 5, 3, 2, 16), noise(1, 5, 1, 8, 2, 2)
    expected, steps = qkv.clone(), []

    def show_tuning(*step):
        steps.append(step[2])
        if cancelled and step[2] == "timing":
            raise KeyboardInterrupt

    monkeypatch.setattr(DISPATCHER, "hooks", dataclasses.replace(DISPATCHER.hooks, show_tuning=show_tuning))
    try:
        rms_rope.run(Settings(backend="triton"), *RmsRope(*qkv.unbind(2)[:2], table))
    except KeyboardInterrupt:
        assert cancelled and torch.equal(qkv, expected) and "checking triton" in steps
    else:
        rms_rope.OP.named("triton").run(*RmsRope(*expected.unbind(2)[:2], table))
        assert not cancelled and torch.equal(qkv, expected)
        assert_triton_ran(ops())


@pytest.mark.gpu
@pytest.mark.parametrize("op", [conv3d, norm_pad, activate])
def test_the_first_call_fits_where_later_ones_just_do(op):
    """The limit leaves the torch path no room, and the host's estimate does not know of it."""
    empty = torch.empty(1, 9, 514, 514, 128, dtype=torch.bfloat16, device="cuda")
    x, vector = empty.normal_().permute(0, 4, 1, 2, 3), noise(128, dtype=empty.dtype)
    call = {
        conv3d: Conv(x, noise(128, 128, 3, 3, 3, dtype=x.dtype) / 60, vector, zeros=2),
        norm_pad: NormPad(x, vector, vector, "clip", 32, 1e-6, True, (1, 1, 1, 1), "replicate"),
        activate: (empty.view(-1, 4112), None, None, "gelu_tanh"),
    }[op]
    torch.cuda.empty_cache()
    room = (0 if op is activate else x.nbytes) + (96 << 20)
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / torch.cuda.mem_get_info()[1])
    try:
        op.run(Settings(), *call)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert ops()[0]["chosen"].startswith(("triton", "cuda", "kitchen")), ops()
