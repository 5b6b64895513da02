"""A fused step holds no more memory than one with ComfyUI's own blocks."""

import dataclasses
import functools
from unittest import mock

import pytest
import torch
from comfy.ldm.krea2.model import SingleStreamDiT
from comfy.ldm.modules.attention import attention_pytorch
from comfy.patcher_extension import WrappersMP

from comfy_sear.bench import weights
from comfy_sear.fused.attention import arguments, int8_triton, libraries
from comfy_sear.fused.runtime.launch_triton import Launch
from comfy_sear.host.fusion import dit
from comfy_sear.host.fusion.attention import OVERRIDE, calls
from comfy_sear.host.fusion.dit import chunks, linears
from comfy_sear.host.fusion.dit.steps import Steps
from comfy_sear.ops.attention import PLANS
from support import diffusion as families
from support.blocks import with_epilogues
from support.memory import Peak

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("float32_models")]
KREA = {"features": 256, "heads": 2, "kvheads": 1, "layers": 1, "txtdim": 160, "txtlayers": 2}
# With the real models' proportions.
FAMILIES = families.FAMILIES | {
    "Krea 2": families.Family("Krea2", SingleStreamDiT, KREA, (), 320),
    "Wan": families.FAMILIES["Wan"].resized(ffn_dim=704),
    "MiniMax H3": families.FAMILIES["MiniMax H3"].resized(hidden_size=384, num_attention_heads=4, ffn_hidden_size=1024),
}
# The pictures have about as many tokens for their width as at 1024x1024, so that a decoded weight has its true share.
LATENTS = {
    "Flux 1": [(1, 16, 32, 48)], "Flux 2": [(1, 128, 16, 24)], "Qwen-Image": [(1, 16, 1, 32, 48)],
    "Z-Image": [(1, 16, 32, 32)], "Krea 2": [(1, 16, 1, 24, 28)], "SDXL": [(1, 4, 32, 32)], "Wan": [(1, 16, 4, 32, 32)],
    "MiniMax H3": [(1, 24, 2, 32, 32), (1, 32, 2, 8)], "LTX 2": [(1, 128, 2, 16, 16), (1, 8, 3, 16)],
}  # fmt: skip
VECTORS = 1.005  # a block holds its modulation for longer than ComfyUI's does


def exactly(_, *args, **kwargs):
    """The CPU's own attention would hold its scores."""
    return attention_pytorch(*args, **kwargs)


def in_8_bits(plan, seen, _, *args, **kwargs):
    """Holds what the kernels hold, without the minutes that interpreting them would take."""
    call = calls.to_op(calls.EXACT, given := calls.named(args, kwargs))
    if call.mask is not None or call.k.shape[1] < plan.keys:
        return attention_pytorch(*args, **kwargs)
    with mock.patch.object(Launch, "__call__", lambda *_: seen.append(plan)):
        out = int8_triton.attention(plan, call)
    with torch._C.DisableTorchFunction():
        out.copy_(libraries.by_torch(call))
    return calls.from_op(out, given)


@pytest.fixture
def models(name, tmp_path, monkeypatch):
    """The stock one, the packed one, and what measures a step."""
    family = dataclasses.replace(FAMILIES[name], latents=LATENTS[name])
    family.narrow(monkeypatch)
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0", metadata=family.metadata)

    def peak(model, attention=exactly):
        counted, model = Peak(), model.clone()
        model.model_options["transformer_options"][OVERRIDE] = attention
        families.sample(model, family, steps=1)  # with the trials
        model.add_wrapper_with_key(WrappersMP.APPLY_MODEL, "peak", counted.around)
        families.sample(model, family, steps=1)
        return counted

    return families.twin(path, family), families.load(path), peak


@pytest.mark.parametrize("name", LATENTS)
def test_with_dense_and_packed_weights_and_with_the_activation_in_the_gemm(models, monkeypatch):
    *unfused, peak = models
    limits = [VECTORS * peak(model).nbytes for model in unfused]
    for _ in range(2):
        for model, limit in zip(unfused, limits, strict=True):
            ours = peak(dit.fuse(model))
            assert 0 < ours.nbytes <= limit and "add_norm" in ours.ops
        with_epilogues(monkeypatch)


@pytest.mark.parametrize("name", ["Flux 1", "Qwen-Image"])
def test_a_large_pictures_decoded_weights_fit_in_what_fusion_saves(models, monkeypatch):
    stock, packed, peak = models
    with_epilogues(monkeypatch)
    ours = peak(dit.fuse(packed))
    assert ours.nbytes < peak(stock).nbytes and "dense" in ours.ops


@pytest.mark.parametrize("name", LATENTS)
def test_8_bit_attention_adds_nothing_to_a_large_steps_peak(bf16_models, models, monkeypatch):
    monkeypatch.setattr(arguments, "AT_ONCE_BYTES", 0)
    stock, _, peak = models
    limit = VECTORS * peak(stock).nbytes
    for model in (stock, dit.fuse(stock)):
        for plan in (PLANS["triton.fp8"], PLANS["triton.fp16"]):
            assert peak(model, functools.partial(in_8_bits, plan, seen := [])).nbytes <= limit and seen


@pytest.mark.parametrize("name", ["MiniMax H3"])
def test_a_long_clip_holds_less_with_its_heads_projected_in_groups(monkeypatch, name, request):
    monkeypatch.setitem(LATENTS, name, [(1, 24, 4, 52, 52), (1, 32, 2, 8)])
    monkeypatch.setattr(dit, "Steps", functools.partial(Steps, chunk_tokens=585))
    monkeypatch.setattr(chunks, "is_unobserved", lambda *_: True)  # by the override that these tests set
    with_epilogues(monkeypatch)
    stock, packed, peak = request.getfixturevalue("models")
    limit, by_heads = peak(stock).nbytes, peak(dit.fuse(packed)).nbytes
    monkeypatch.setattr(linears, "may_split", lambda *_: False)
    by_tokens = peak(dit.fuse(packed)).nbytes
    assert by_heads < 0.9 * by_tokens and by_heads < 0.55 * limit
