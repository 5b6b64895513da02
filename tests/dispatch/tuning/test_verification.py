"""Each real op's sampled reference must pass a sound kernel and catch the faults that kernels really have."""

import dataclasses
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F

from comfy_sear.dispatch import DISPATCHER, Settings
from comfy_sear.dispatch.op import Candidate, Needs
from support import ops, verdicts
from support.examples import DTYPE_OPS, MODULES, assert_its_kernels_ran, example, on_triton
from support.injected import Rig, X, kernel

ANYTHING = Needs(gpu=False, epilogues=("bias", "residual", "lora", "scale", "shift", "branch", "gate", "factor"))


def without(*positions):
    return lambda sound, args: sound(*[None if i in positions else arg for i, arg in enumerate(args)])


def changed(**arguments):
    return lambda sound, args: sound(*args._replace(**arguments))


def spoiled(*index, output=0):
    def fault(sound, args):
        out = sound(*args)
        (args[output] if out is None else out[output] if isinstance(out, list) else out)[index] = 0.5
        return out

    return fault


def bordered(mode):
    def fault(sound, args):
        out = sound(*args)
        return F.pad(out[..., 1:-1, 1:-1].float(), (1, 1, 1, 1, 0, 0), mode=mode).to(out.dtype)

    return fault


FAULTS = {
    ("linear", "dropped bias"): without(3),
    ("linear", "dropped LoRA"): without(4, 5),
    ("linear", "last row"): spoiled(-1, -1),
    ("linear", "last column"): spoiled(..., -1),
    ("decode", "last row"): spoiled(-1),
    ("conv3d", "dropped bias"): without(2),
    ("conv3d", "dropped residual"): without(3),
    ("conv3d", "replicated border"): bordered("replicate"),
    ("conv3d", "carried frames swapped"): lambda sound, a: sound(*a._replace(older=a.newer, newer=a.older)),
    ("conv3d", "last voxel"): spoiled(-1, -1, -1, -1, -1),
    ("norm_pad", "dropped bias"): without(2),
    ("norm_pad", "zero border"): bordered("constant"),
    ("norm_pad", "replicated border"): bordered("replicate"),
    ("norm_pad", "last corner"): spoiled(-1, -1, -1, -1, -1),
    ("norm_pad", "statistics of the whole clip"): changed(norm="clip"),
    ("rms_rope", "transposed rotation"): lambda sound, a: sound(*a._replace(table=a.table.transpose(-1, -2))),
    ("rms_rope", "k left alone"): lambda sound, a: sound(*a._replace(k=a.k.clone())),
    ("rms_rope", "q's scale on k"): lambda sound, a: sound(*a._replace(k_scale=a.q_scale)),
    ("rms_rope", "interleaved"): changed(interleaved=True),
    ("rms_rope", "last token"): spoiled(-1, -1, -1, -1, output=1),
    ("add_norm", "dropped gate"): without(2),
    ("add_norm", "not centred"): changed(centred=False),
    ("add_norm", "last token of the sum"): spoiled(-1, -1, output=1),
    ("activate", "dropped factor"): without(2),
    ("activate", "another function"): changed(function="gelu_tanh"),
    ("activate", "last token"): spoiled(-1),
}


@pytest.mark.parametrize("name, fault", FAULTS)
def test_a_fault_is_caught(name, fault, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    module, args = example(name)
    sound = module.OP.baseline.run
    faulty = Candidate("faulty", lambda call: FAULTS[name, fault](sound, call), ANYTHING)
    DISPATCHER.call(
        dataclasses.replace(module.OP, candidates=(faulty, Candidate("sound", module.OP.baseline.kernel, ANYTHING))),
        Settings(),
        args,
    )
    (op,) = ops()
    assert op["chosen"] == "sound"
    assert verdicts(op)["faulty"]["status"] == "wrong" and "above the limit" in verdicts(op)["faulty"]["reason"]
    assert verdicts(op)["sound"]["error"] < 1e-3


@pytest.mark.parametrize("name", MODULES)
def test_our_kernels_pass_and_nothing_keeps_their_arguments(name, monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    module, args = example(name)
    module.run(on_triton(name, monkeypatch), *args)
    assert_its_kernels_ran(name)
    watched = [weakref.ref(arg) for arg in args if isinstance(arg, torch.Tensor)]
    del args
    gc.collect()
    assert not any(ref() is not None for ref in watched)


def test_a_kernel_that_leaves_rows_unwritten_fails_although_it_gets_the_last_results_memory():
    memory = torch.empty_like(X)  # as a caching allocator hands it out

    def writing(rows):
        def run(x):
            memory[:rows] = 3 * x[:rows]
            return memory

        return run

    rig = Rig(kernel("short", 1, writing(-1)), kernel("whole", 50, writing(None)), baseline=writing(None))
    assert rig.call() == "whole" and rig.verdict("short")["status"] == "wrong" and torch.equal(rig.result, 3 * X)


def test_an_in_place_op_is_applied_once_however_often_it_is_tried():
    module, (q, k, *rest) = example("rms_rope", torch.float32)
    _, (q_once, k_once, *_) = example("rms_rope", torch.float32)
    module.OP.baseline.run(q_once, k_once, *rest)
    op = dataclasses.replace(module.OP, candidates=(Candidate("twin", module.OP.baseline.kernel, ANYTHING),))
    DISPATCHER.call(op, Settings(), op.arguments(q, k, *rest))
    assert verdicts(ops()[0])["twin"]["us"] and torch.equal(q, q_once) and torch.equal(k, k_once)


@pytest.mark.parametrize(
    "name, position",
    [
        (name, position)
        for name, positions in {
            "linear": (0, 3),
            "norm_pad": (1, 2),
            "conv3d": (2, 3, 5),
            "rms_rope": (1, 2, 4),
            "add_norm": (1, 3),
            "activate": (1, 2),
        }.items()
        for position in positions
    ],
)
def test_arguments_that_do_not_fit_never_reach_a_kernel(name, position):
    module, args = example(name)
    args = [arg[..., :-1] if i == position else arg for i, arg in enumerate(args)]
    broadcast = (name, position) in (("rms_rope", 2), ("add_norm", 3))  # which have no one right shape to name
    with pytest.raises(ValueError, match="does not fit" if broadcast else "got"):
        module.run(Settings(backend="triton"), *args)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["strict", "fast"])
@pytest.mark.parametrize("name", DTYPE_OPS)
def test_every_admitted_kernel_passes_and_is_timed_on_the_gpu(name, precision):
    module, args = example(name)
    state = torch.cuda.get_rng_state()
    module.run(Settings(precision), *args)
    (op,) = ops()
    assert op["source"] == "timed" and torch.equal(torch.cuda.get_rng_state(), state)
    for verdict in op["candidates"]:
        assert verdict["status"] == "refused" or (verdict["status"] in ("chosen", "passed") and verdict["us"] > 0), (
            verdict
        )
    assert any(v["name"].startswith("triton") and v["us"] for v in op["candidates"])


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["norm_pad", "conv3d", "rms_rope", "add_norm"])
def test_kitchen_runs_where_it_has_the_op(name):
    module, args = example(name)
    module.run(Settings("fast", "kitchen"), *args)
    verdict = next(v for v in ops()[0]["candidates"] if v["name"].startswith("kitchen"))
    if verdict["status"] == "refused" and "comfy-kitchen" in verdict["reason"]:
        pytest.skip(verdict["reason"])
    assert verdict["status"] == "chosen"
