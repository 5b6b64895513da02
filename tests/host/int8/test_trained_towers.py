"""Trained image transformers on photographs, with int8 layers and 8-bit attention, each under its own check."""

import statistics

import comfy.model_management
import comfy.model_patcher
import comfy.ops
import pytest
import torch
import torch.nn.functional as F
from comfy.patcher_extension import WrapperExecutor

from comfy_sear.dispatch import Settings
from comfy_sear.dispatch.each_layer import EXACT, Kernel, Layers
from comfy_sear.fused.attention.arguments import Attention
from comfy_sear.host import int8
from comfy_sear.ops import attention
from support import DEVICE, GPU, assert_triton_ran, error, ops, slow, towers
from support.attention import HALF, emulated
from support.int8 import everywhere


def as_a_model(tower):
    for layer in tower.modules():
        if type(layer) is torch.nn.Linear:
            layer.__class__ = comfy.ops.disable_weight_init.Linear
    holder = torch.nn.Module()
    holder.diffusion_model, holder.memory_required = tower, lambda shape: 0
    patcher = comfy.model_patcher.ModelPatcher(holder, DEVICE, DEVICE)
    int8.install(patcher, Settings("fast"))
    comfy.model_management.load_models_gpu([patcher])
    return patcher


def kernel(name):
    own = attention.OP.named(name).kernel
    return Kernel(name, own if GPU else lambda call: emulated(call, attention.PLANS[name]).to(HALF))


@pytest.mark.usefixtures("exact_float32")
@pytest.mark.parametrize("picture", ["astronaut", slow("chelsea")])
@pytest.mark.parametrize("name", towers.NAMES)
@torch.no_grad()
def test_the_embedding_stays_and_most_layers_keep_their_8_bits(name, picture, monkeypatch):
    everywhere(monkeypatch)
    patcher, errors, attend = as_a_model(tower := towers.load(name)), [], F.scaled_dot_product_attention
    pixels, checked = towers.photograph(tower, picture).to(DEVICE), Layers(attention.BOUND, attention.sampled_errors)

    def embedding(pixels):
        return tower(pixel_values=pixels).last_hidden_state.mean(1)

    def in_8_bits(q, k, v, **options):
        call = Attention(*(x.transpose(1, 2).to(HALF) for x in (q, k, v)), None, q.shape[3] ** -0.5)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(F, "scaled_dot_product_attention", attend)
            out = checked.run(object(), [kernel("triton.fp8"), kernel("triton.fp16")], 1, call)
        return attend(q, k, v, **options) if out is None else out.transpose(1, 2).to(q)

    expected = embedding(pixels)
    monkeypatch.setattr(F, "scaled_dot_product_attention", in_8_bits)
    for layer in int8.layers.in_blocks(tower):
        layer.register_forward_hook(lambda own, args, y: errors.append(error(y, type(own).forward(own, *args))))
    patcher.pre_run()
    wrappers = [patcher.get_attachment(int8.KEY).around_model]
    result = WrapperExecutor.new_class_executor(embedding, patcher.model, wrappers).execute(pixels)
    patcher.cleanup()
    cosine, share = float(F.cosine_similarity(result, expected)), int8.share_in_8_bits(patcher)
    print(f"{name}, {picture}: cosine {cosine:.5f}; {share:.0%} of layers in int8; attention {dict(checked.outcome())}")
    print(f"median {statistics.median(errors):.1e}, worst {max(errors):.1e}:", *(f"{each:.1e}" for each in errors))
    assert len(errors) == 72 and 5e-3 < max(errors) < 2e-2
    assert cosine >= 0.998 and share >= 0.9 and checked.outcome()[EXACT] <= 1
    assert_triton_ran(ops("int8_linear"))
