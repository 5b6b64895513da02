"""Each linear family's rounding on SmolLM2-135M's trained weights and real activations.

This emulates their rounding in torch. Random inputs flatter a lossy scheme: int8 activations, in groups of 32 or
rotated and scaled by row, are near 1% on those, and reach 14 to 17% on single rows here.
"""

import gguf
import pytest
import torch
import transformers

from comfy_sear.dispatch import policy

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Write one line about a copper pan on a blue flame, photographed at dusk in 1987: def f(x): return x ** 2"


def in_bf16(x, weight):
    return x.bfloat16().double() @ weight.bfloat16().double().T


FAMILIES = {
    "bf16 weights (decode, merge, fused and bf16+cublas)": in_bf16,
    "exact weights (gemv)": lambda x, weight: x.bfloat16().double() @ weight.T,
}


def test_every_layer_stays_within_the_bound():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL).float()
        tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt")
    except OSError as error:
        pytest.skip(f"{MODEL} could not be downloaded: {error}")
    errors = {name: [] for name in FAMILIES}

    def record(layer, args, output):
        kind = gguf.GGMLQuantizationType.Q4_0
        weight = torch.from_numpy(gguf.dequantize(gguf.quantize(layer.weight.detach().numpy(), kind), kind)).double()
        x = args[0][0].double()
        for name, family in FAMILIES.items():
            errors[name].append(policy.measure(family(x, weight).bfloat16(), x @ weight.T))

    for layer in model.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(record)
    with torch.inference_mode():
        model(**tokens)
    for name, found in errors.items():
        print(f"{name}: worst layer {max(e.l2 for e in found):.1e}, worst row {max(e.worst_row for e in found):.1e}")
    assert all(len(found) == 210 for found in errors.values())
    assert all(error.worst_row <= policy.LOSSY_ROW_BOUND for found in errors.values() for error in found)
