"""When a run records a CUDA graph."""

import pytest

from comfy_sear.host.fusion.forward.verdict import Clock, Verdict


def settled(python, gpu, replay, recording):
    call = Clock(python, max(python, gpu))
    verdict = Verdict(call, recording_s=recording, release_s=0.01)
    verdict.settle(Clock(0, replay + 0.005), call, Clock(0, replay))
    return verdict


def test_a_step_that_waits_for_the_cpu_pays_for_its_recording_after_a_few():
    verdict = settled(python=0.11, gpu=0.045, replay=0.04, recording=0.15)
    assert verdict.waits_for_cpu and verdict.is_short and verdict.delay_s == pytest.approx(0.155)
    assert not verdict.pays(2) and verdict.pays(3)


def test_a_busy_gpu_hides_the_recording():
    verdict = settled(python=0.05, gpu=0.2, replay=0.196, recording=0.1)
    assert not verdict.waits_for_cpu and not verdict.pays(3) and verdict.pays(4)


def test_a_replay_that_is_no_faster_never_pays():
    assert not settled(python=0.05, gpu=0.2, replay=0.201, recording=0.1).pays(1000)


@pytest.mark.parametrize("clock", [Clock(0.15, 0.6), Clock(3.5, 3.6)], ids=["a slow card", "a clip"])
def test_a_long_step_is_not_tried(clock):
    assert not Verdict(clock).is_short
