"""A block's layers write their results where the block wants them, with the bytes that a call and a copy would give."""

import pytest
import torch

from comfy_sear.bench import weights
from comfy_sear.fused.linear import ahead
from comfy_sear.host.fusion.dit import linears
from comfy_sear.host.fusion.dit.steps import copy_, repeated
from support import DEVICE, noise, ops
from support.diffusion import load
from support.patching import SHAPES, adapt


@pytest.fixture(autouse=True)
def every_stream_is_long(monkeypatch):
    monkeypatch.setattr(ahead, "ROWS", range(2, 5))


def streams(patcher, batch):
    patcher.patch_model(DEVICE)
    block = patcher.model.diffusion_model.double_blocks[0]
    width = block.img_attn.qkv.in_features
    return ([block.txt_attn.qkv], noise(batch, 3, width)), ([block.img_attn.qkv], noise(batch, 9, width, seed=1))


@pytest.mark.parametrize(
    "kind, batch, in_place", [(None, 1, True), ("LoKr", 1, True), ("LoRA", 1, False), (None, 2, False)]
)
def test_two_streams_are_joined_as_by_cat(kind, batch, in_place, packed_file):
    model = load(packed_file)
    if kind:
        model = adapt(model, weights.random_lora(SHAPES) if kind == "LoRA" else weights.random_adapter(kind, SHAPES, 4))
    first, second = streams(model, batch)
    with torch.no_grad():
        linears.joined(first, second)  # which finds out how the op would do it
        before, (result,) = sum(op["calls"] for op in ops("linear")), linears.joined(first, second)
        assert sum(op["calls"] for op in ops("linear")) - before == (0 if kind == "LoKr" else 1 if in_place else 2)
        expected = torch.cat([layer(x) for (layer,), x in (first, second)], dim=1)
    torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)


def test_a_layer_with_a_hook_is_called(packed_file):
    first, second = streams(load(packed_file), 1)
    second[0][0].register_forward_hook(lambda layer, args, out: out * 0)
    with torch.no_grad():
        (result,) = linears.joined(first, second)
    assert result[:, :3].any() and not result[:, 3:].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("columns", [slice(8), slice(1, 9), slice(7), slice(0, 16, 2)])
def test_copies_by_words_keep_every_value(columns, dtype):
    x = noise(2, 3, 2, 16, dtype=dtype)[..., columns]
    assert torch.equal(repeated(x, 6), x.repeat_interleave(3, dim=2))
    out = x.new_zeros(2, 3, 2, 16)
    copy_(out[..., 4 : 4 + x.shape[3]], x)
    assert torch.equal(out[..., 4 : 4 + x.shape[3]], x) and out.count_nonzero() == x.numel()
