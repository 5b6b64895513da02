"""The shortcut of Wan 2.2's upsampling levels, against ComfyUI's own module."""

import pytest
import torch
from comfy.ldm.wan.vae2_2 import DupUp3D

from comfy_sear.dispatch import Settings
from comfy_sear.fused.conv.channels_last import channels_last
from comfy_sear.ops import spread_add
from support import HALVES, assert_triton_ran, ops
from support.examples import MAKE

TRITON = Settings(backend="triton")


def by_comfyui(call, first):
    stock = DupUp3D(call.x.shape[1], call.out.shape[1], call.in_time, call.in_space)
    return call.out + stock(call.x, first)


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize("dtype", [*HALVES, torch.float32])
@pytest.mark.parametrize(
    "wide, c, in_time, first", [(24, 24, 2, True), (24, 24, 2, False), (1040, 520, 1, True), (48, 24, 2, True)]
)
def test_it_gives_comfyuis_bits_and_writes_nothing_else(wide, c, in_time, first, dtype, name):
    call = spread_add.sized(MAKE, (2, wide, 2, 3, 2), c, in_time, first, dtype)
    longer = channels_last(torch.cat([call.x, call.x.flip(2)], 2))
    padded = torch.nn.functional.pad(call.out.movedim(1, -1).flatten(), (4096, 4096), value=7)
    out = padded.as_strided(call.out.shape, call.out.stride(), 4096)
    spread_add.OP.named(name).run(out, longer[:, :, :2], in_time)
    assert torch.equal(out, by_comfyui(call, first))
    assert (padded[:4096] == 7).all() and (padded[-4096:] == 7).all()


@pytest.mark.parametrize("c, last, taken", [(16, True, True), (8, True, False), (16, False, False)])
def test_the_kernel_takes_only_what_it_can_do(c, last, taken):
    call = spread_add.sized(MAKE, (1, 32, 2, 2, 2), c, 2, False, torch.float16)
    call = call if last else call._replace(x=call.x.contiguous())
    expected = by_comfyui(call, False)
    spread_add.run(TRITON, *call)
    assert torch.equal(call.out, expected)
    if taken:
        assert_triton_ran(ops("spread_add"))
    else:
        assert [op["chosen"] for op in ops("spread_add")] == ["torch"]


def test_a_clip_of_another_size_is_refused():
    call = spread_add.example(MAKE)
    with pytest.raises(ValueError, match="out must be"):
        spread_add.run(TRITON, call.out[:, :, :2], *call[1:])


@pytest.mark.gpu
def test_the_far_end_of_a_clip_of_more_than_2_31_values():
    x = torch.randn(1, 20, 176, 320, 1024, device="cuda", dtype=torch.bfloat16).movedim(-1, 1)
    out = x.new_zeros((1, 20, 352, 640, 512)).movedim(-1, 1)
    spread_add.OP.named("triton").run(out, x, 1)
    assert torch.equal(out[:, :, -1:], DupUp3D(1024, 512, 1, 2)(x[:, :, -1:]))
