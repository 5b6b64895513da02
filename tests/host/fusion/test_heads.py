"""Under `fast`, a block leaves its norm and RoPE to the kernel that quantises q and k."""

import dataclasses

import comfy.ldm.flux.math
import comfy.ldm.krea2.model
import pytest
import torch

from comfy_sear.bench import weights
from comfy_sear.dispatch import Settings
from comfy_sear.dispatch.op import Needs
from comfy_sear.fused.attention import libraries
from comfy_sear.host.fusion import attention, dit
from comfy_sear.host.fusion.dit import heads
from comfy_sear.host.fusion.dit.steps import Steps
from comfy_sear.host.load import diffusion
from comfy_sear.ops.attention import OP
from support import diffusion as families
from support import error
from support.attention import offer
from support.loaders import load
from support.patching import sample

pytestmark = pytest.mark.usefixtures("float32_models", "exact_float32")
KREA_SIZES = {"features": 256, "heads": 2, "kvheads": 1, "layers": 2, "txtdim": 160, "txtlayers": 2}
KREA = families.Family("Krea2", comfy.ldm.krea2.model.SingleStreamDiT, KREA_SIZES, [(1, 16, 1, 4, 6)], 320)


@pytest.fixture
def taken(monkeypatch):
    """An exact stand-in for the kernel, which is off by `taken.fault` when it gets a norm. Lists those norms."""

    class Taken(list):
        fault = 0

    def kernel(call, pending=None):
        if pending is None:
            return libraries.by_torch(call)
        seen.append(pending)
        call = call._replace(q=call.q.clone(), k=call.k.clone())
        heads._apply_(Steps(Settings(), True, True, trial=True), call.q, call.k, pending)
        return libraries.by_torch(call) * (1 + seen.fault)

    seen = Taken()
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setattr(heads, "HEAD_SIZES", range(256))
    offer(monkeypatch, dataclasses.replace(OP.named("triton.fp16"), kernel=kernel, needs=Needs(gpu=False)))
    return seen


@pytest.mark.parametrize("name, streams", [("Flux 1", {1, 2}), ("Qwen-Image", {2}), ("Z-Image", {1}), ("Krea 2", {1})])
def test_each_family_gives_stocks_result(name, streams, taken, tmp_path, monkeypatch):
    family = KREA if name == "Krea 2" else families.FAMILIES[name]
    family.narrow(monkeypatch)
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0", metadata=family.metadata)
    ours = dit.fuse_loaded(diffusion.load(str(path), Settings("fast")))
    assert error(families.sample(ours, family), families.sample(families.twin(path, family), family)) < (
        2e-2 if torch.cuda.is_available() else 2e-5
    )
    assert {len(each.streams) for each in taken} == streams and attention.share_in_8_bits(ours) == 1


def test_a_layer_that_misses_gets_its_norm_once_and_runs_exactly(taken, packed_file):
    taken.fault, ours = 0.2, load(packed_file, precision="fast")
    assert error(sample(ours, 4), sample(load(packed_file, precision="fast", fuse=False), 4)) < 1e-3
    assert taken and attention.share_in_8_bits(ours) == 0


@pytest.mark.parametrize("way", ["override", "patch", "function"])
def test_another_pack_is_shown_q_and_k_as_ever(way, taken, packed_file, monkeypatch):
    ours, seen, theirs = load(packed_file, precision="fast").clone(), [], comfy.ldm.flux.math.optimized_attention

    def watch(function, q, *args, **kwargs):
        seen.append(q)
        return function(q, *args, **kwargs)

    if way == "override":
        ours.model_options["transformer_options"][attention.OVERRIDE] = watch
    elif way == "patch":
        ours.set_model_attn1_patch(lambda q, k, v, **_: seen.append(q) or {})
    else:
        monkeypatch.setattr(comfy.ldm.flux.math, "optimized_attention", lambda *a, **k: watch(theirs, *a, **k))
    sample(ours, 1)
    assert len(seen) >= 2 and not taken
