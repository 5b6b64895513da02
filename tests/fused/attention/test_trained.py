"""The 8-bit attention on what trained image transformers attend to in a photograph."""

import statistics

import pytest
import torch
import torch.nn.functional as F

from comfy_sear.fused.attention.arguments import Attention
from comfy_sear.ops.attention import BOUND, OP, PLANS
from support import DEVICE, GPU, error, towers
from support.attention import HALF, emulated, errors, exact, refusal


@pytest.fixture(scope="module", params=towers.NAMES)
def layers(request):
    tower, found, attend = towers.load(request.param), [], F.scaled_dot_product_attention

    def noting(q, k, v, **options):
        found.append(Attention(*(x.transpose(1, 2).to(DEVICE, HALF) for x in (q, k, v)), None, q.shape[3] ** -0.5))
        return attend(q, k, v, **options)

    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(F, "scaled_dot_product_attention", noting)
        tower(pixel_values=towers.photograph(tower, "astronaut"))
    assert len(found) == 12
    return found


@pytest.mark.parametrize("name", ["triton.fp8", "triton.fp8_half_sums", "triton.fp16"])
def test_every_layer_is_within_the_bound(name, layers):
    calls = (call.cut(queries=slice(None, None, 8)) for call in layers)
    overall, worst = zip(*(errors(emulated(call, PLANS[name]), exact(call)) for call in calls), strict=True)
    print(f"{name}: median layer {statistics.median(overall):.1e}, worst {max(overall):.1e}, token {max(worst):.1e}")
    assert all(each <= BOUND.overall for each in overall) and all(each <= BOUND.row for each in worst)


@pytest.mark.parametrize("name", PLANS if GPU else ["triton.fp8", "triton.fp16"])
def test_the_kernels_round_those_layers_as_emulated(name, layers):
    for call in layers if GPU else [layers[5].cut(queries=slice(64), heads=slice(2))]:
        if reason := refusal(name, call):
            pytest.skip(reason)
        expected = emulated(call, PLANS[name])
        assert error(OP.named(name).kernel(call), expected) < 2e-3 + error(expected.to(HALF), expected)
