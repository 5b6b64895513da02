"""Exact attention for a VAE's one wide head."""

import pytest
import torch

from comfy_sear.dispatch import Settings, policy
from comfy_sear.fused.attention.arguments import Attention
from comfy_sear.ops import attention
from support import GPU, HALVES, assert_triton_ran, noise, ops
from support.attention import errors_of, offer

NAME = "triton.softmax+cublas"


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("sharpness, offset", [(0.01, 0), (1, 0), (30, 1000)], ids=["flat", "noise", "sharp and large"])
def test_it_is_as_exact_as_torch_in_several_chunks_of_ragged_views(sharpness, offset, dtype):
    q, k, v = noise(2, 4203, 3, 1, 320, dtype=dtype).unbind(2)
    call = Attention(q[:, : 1300 if GPU else 131] * sharpness, k, v + offset, None, 320**-0.5)
    call = call if GPU else call.cut(batch=slice(1, 2))
    ours, torchs = errors_of(call, NAME, "torch")
    assert policy.violation(ours, torchs, None) is None


def test_the_op_takes_it_for_a_wide_head(monkeypatch):
    offer(monkeypatch, NAME)
    attention.run(Settings(backend="triton"), *noise(3, 1, 20, 1, 384, dtype=torch.float16), None, 0.05, "torch")
    assert_triton_ran(ops("attention"))
