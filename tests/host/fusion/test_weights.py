"""The weights of bypassed layers, against what ComfyUI's own cast gives."""

import comfy.ops
import pytest
import torch

from comfy_sear.host.fusion.weights import norm_vectors
from support import DEVICE, noise


@pytest.mark.parametrize("patched", ["", "weight_function", "bias_function"])
def test_a_norm_stored_in_another_dtype_is_cast_without_the_host_unless_it_is_patched(patched, monkeypatch):
    norm, x = comfy.ops.manual_cast.LayerNorm(8, device=DEVICE), noise(2, 8, dtype=torch.bfloat16)
    norm.load_state_dict({"weight": noise(8, seed=1), "bias": noise(8, seed=2)})
    if patched:
        setattr(norm, patched, [lambda vector: vector * 2])
    expected, casts, cast = comfy.ops.cast_bias_weight(norm, x), [], comfy.ops.cast_bias_weight
    monkeypatch.setattr(comfy.ops, "cast_bias_weight", lambda *a, **k: casts.append(a) or cast(*a, **k))
    torch.testing.assert_close(norm_vectors(norm, x), expected, rtol=0, atol=0)
    assert len(casts) == bool(patched)
