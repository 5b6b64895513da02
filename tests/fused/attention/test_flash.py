"""Sear's own exact attention, for heads of 64."""

import pytest
import torch

from comfy_sear.dispatch import Settings, policy
from comfy_sear.fused.attention.arguments import Attention
from comfy_sear.ops import attention
from support import GPU, HALVES, assert_triton_ran, noise, ops
from support.attention import errors_of, offer

NAME = "triton.flash"


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("sharpness, offset", [(0.01, 0), (1, 0), (30, 1000)], ids=["flat", "noise", "sharp and large"])
def test_it_is_as_exact_as_torch_on_ragged_views(sharpness, offset, dtype):
    q, k, v = noise(2, 1797 if GPU else 261, 3, 3, 64, dtype=dtype).unbind(3)
    ours, torchs = errors_of(Attention(q[:, 3:] * sharpness, k, v + offset, None, 0.125), NAME, "torch")
    assert policy.violation(ours, torchs, None) is None


@pytest.mark.parametrize("keys", [1, 77, 256])
def test_grouped_heads_first_and_keys_that_end_anywhere(keys):
    q, (k, v) = noise(1, 4, 70, 64, dtype=torch.float16), noise(2, 1, 2, keys + 9, 64, dtype=torch.float16, seed=1)
    k[:, :, keys:] = v[:, :, keys:] = torch.nan
    call = Attention(*(x.transpose(1, 2) for x in (q, k[:, :, :keys], v[:, :, :keys])), None, 0.2)
    assert errors_of(call, NAME)[0].l2 < 5e-4


@pytest.mark.parametrize("scale, repeated, taken", [(0.125, False, True), (-0.125, False, False), (0.125, True, False)])
def test_the_op_takes_it_only_for_what_it_can_do(scale, repeated, taken, monkeypatch):
    offer(monkeypatch, NAME)
    q, k, v = noise(3, 2, 20, 1, 64, dtype=torch.float16)
    attention.run(Settings(backend="triton"), q, k[:1].expand(k.shape) if repeated else k, v, None, scale, "torch")
    if taken:
        assert_triton_ran(ops("attention"))
    else:
        assert [op["chosen"] for op in ops("attention")] == ["torch"]
