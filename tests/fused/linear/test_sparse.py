"""2:4 sparse weights: finding them, their compressed form, and the candidate that is only for them."""

import pytest
import torch

from comfy_sear.dispatch import Settings, gates
from comfy_sear.dispatch.backends import CUDA
from comfy_sear.dispatch.environment import Device
from comfy_sear.fused.linear.reference import Linear
from comfy_sear.fused.linear.sparse import is_sparse
from comfy_sear.fused.linear.sparse_triton import compress
from comfy_sear.gguf import quantize
from comfy_sear.host.packed.layers import Operations
from comfy_sear.host.packed.tensor import pack
from comfy_sear.ops import linear
from support import DEVICE, GPU, error, noise, ops, oracle_decode
from support.wgmma import pruned

ON_HOPPER = GPU and CUDA.problem() is None


def packed(type_name, n=70, k=320):
    return quantize(pruned(noise(n, k) / k**0.5), type_name)


@pytest.mark.parametrize("type_name", ["Q8_0", "Q4_0"])
def test_the_values_in_their_places_are_the_decoded_weight(type_name):
    raw = packed(type_name)
    values, kept = compress(raw, type_name, torch.float16)
    # As PTX lays them out: [block, step, warp, row, unit, row + 8], and four bits for each four weights.
    words = kept.view(torch.int16).view(2, 5, 4, 8, 4, 2).permute(0, 2, 5, 3, 1, 4).reshape(128, 20, 1).long()
    places = (words >> torch.arange(0, 16, 2, device=DEVICE) & 3).view(128, 80, 2)
    assert (places[..., 0] < places[..., 1]).all() and len(places.flatten(0, 1).unique(dim=0)) == 6
    weight = values.new_zeros((70, 80, 4)).scatter_(2, places[:70], values.view(70, 80, 2))
    assert torch.equal(weight.flatten(1).cpu(), oracle_decode(raw, type_name).half())


def test_one_third_weight_anywhere_makes_it_dense():
    weight = pruned(noise(70, 320))
    assert is_sparse(quantize(weight, "Q8_0"), "Q8_0")
    weight[-1, -3:] = 1
    assert not is_sparse(quantize(weight, "Q8_0"), "Q8_0")


@pytest.mark.parametrize("sparse", [False, True])
def test_the_candidate_is_only_for_a_weight_that_is_known_to_be_sparse(sparse, monkeypatch):
    monkeypatch.setattr(gates, "_library_refusal", lambda _: None)
    call, hopper = (
        Linear(noise(200, 320).half(), packed("Q8_0", 72), "Q8_0", sparse=sparse),
        Device("cuda", "", (9, 0), 1 << 20),
    )
    refusal = gates.refusal(linear.OP.named("cuda.sparse"), [], linear.OP.describe(call), hopper, Settings())
    assert refusal == (None if sparse else "needs a weight that is 2:4 sparse")


@torch.no_grad()
def test_layers_of_one_shape_each_take_the_kernel_for_their_own_weight(monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    monkeypatch.setattr(type(CUDA), "state", lambda *_: (True, None))
    x, layer = noise(200, 320).half(), Operations.Linear(320, 72, bias=False, dtype=torch.float16)
    for raw in (packed("Q8_0", 72), quantize(noise(72, 320), "Q8_0")):
        layer.load_state_dict({"weight": pack(raw, "Q8_0", torch.float16, Settings())})
        assert error(layer(x), x.cpu().double() @ oracle_decode(raw, "Q8_0").double().T) < 5e-4
    chosen = [("2:4 sparse" in op["key"], op["chosen"] == "cuda.sparse") for op in ops("linear")]
    assert chosen == [(True, ON_HOPPER), (False, False)]
