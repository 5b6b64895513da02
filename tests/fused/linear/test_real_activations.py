"""Each linear family on SmolLM2-135M's trained weights, in Q4_0, and on the activations that they produce.

Random inputs flatter a lossy scheme: int8 without its balance is near 1% on those, and passes 10% on single rows here.
"""

import os

import gguf
import pytest
import torch
import transformers

from comfy_sear.dispatch import policy
from comfy_sear.fused.linear import int8_reference
from comfy_sear.fused.linear.int8_balance import balanced, neutral
from comfy_sear.fused.linear.int8_triton import int8_linear
from comfy_sear.fused.linear.reference import Int8Linear
from comfy_sear.ops.common import ROW_BOUND
from comfy_sear.ops.int8_linear import NARROW_BOUND, PLANS
from support import DEVICE, oracle_decode
from support.layers import CANDIDATES, HALF, refusal, run

MODEL = os.environ.get("SEAR_SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
TEXT = (
    "Write one line about a copper pan on a blue flame, photographed at dusk in 1987: def f(x): return x ** 2\n"
    "The kitchen was narrow, and its only window looked over the railway. Every twenty minutes a train shook the "
    "spoons in their jar. She measured 250 g of flour, 3 eggs and a pinch of salt, then forgot all three, because "
    "the telephone rang. Question: who was calling? Answer: {'caller': null, 'minutes': 14}"
)


@pytest.fixture(scope="module")
def layers():
    """For each linear layer: its input, its packed weight, and the exact values of that."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float()
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    except OSError as error:
        pytest.skip(f"{MODEL} could not be downloaded: {error}")
    found = []

    def quantise(layer, args):
        raw = torch.from_numpy(gguf.quantize(layer.weight.numpy(), gguf.GGMLQuantizationType.Q4_0))
        layer.weight.copy_(oracle_decode(raw, "Q4_0"))
        found.append((args[0].to(DEVICE), raw.to(DEVICE), layer.weight.to(DEVICE)))

    for layer in model.requires_grad_(False).model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(quantise)
    model(**tokens)
    assert len(found) == 210
    return found


def measured(y, x, weight):
    return policy.measure(y, x.double() @ weight.double().T)


def assert_within_the_bound(name, errors):
    worst_row = max(error.worst_row for error in errors)
    print(f"{name}, {len(errors)} layers: worst layer {max(e.l2 for e in errors):.1e}, worst row {worst_row:.1e}")
    assert all(error.worst_row <= ROW_BOUND.row for error in errors)


def in_bf16(x, weight):
    return x.double() @ weight.bfloat16().double().T


def in_groups(x, weight):
    return int8_reference.in_groups(x) @ weight.double().T


@pytest.mark.parametrize("family", [in_bf16, in_groups])
def test_each_familys_emulation_stays_within_the_bound_on_every_layer(family, layers):
    inputs = [(x[0].bfloat16(), weight) for x, _, weight in layers]
    assert_within_the_bound(family.__name__, [measured(family(*both).bfloat16(), *both) for both in inputs])


def test_the_balance_mends_the_layers_that_rotating_alone_would_spoil(layers):
    tables = [balanced(x[0, 1::2], weight.square().sum(0)) for x, _, weight in layers]
    plain, ours = (
        [
            measured(int8_reference.rotated_product(x[0, ::2], weight, table), x[0, ::2], weight)
            for (x, _, weight), table in zip(layers, each, strict=True)
        ]
        for each in ([neutral(table.shape[1], DEVICE) for table in tables], tables)
    )
    passed = [sum(policy.violation(e, e, NARROW_BOUND) is None for e in errors) for errors in (plain, ours)]
    print(f"int8: {passed} layers within the bound; at worst {[max(each) for each in zip(*ours, strict=True)]}")
    assert passed[0] < passed[1] >= 0.98 * len(layers)
    worst = max(range(len(layers)), key=lambda at: plain[at].l2 / ours[at].l2)
    (_, raw, weight), x = layers[worst], layers[worst][0][0, :16:2].to(HALF)
    y = int8_linear(PLANS["triton.gather"], Int8Linear(x, raw, "Q4_0"), tables[worst])
    assert plain[worst].l2 > NARROW_BOUND.overall > measured(y, x, weight).l2


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name.removeprefix("triton.") for name in CANDIDATES if "merge" not in name])
def test_each_kernel_stays_within_the_bound_on_every_layer_that_it_takes(name, layers):
    errors = []
    for x, raw, weight in layers:
        args = (x if name == "bf16+cublas" else x.bfloat16(), raw, "Q4_0", None, None, None)
        if "a multiple of" not in (refusal(name, args) or ""):
            errors.append(measured(run(name, args), args[0][0], weight))
    assert len(errors) in (30, 210)  # 30 are 1536 wide, and the others 576
    assert_within_the_bound(name, errors)
