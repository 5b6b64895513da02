"""Each linear family's rounding on SmolLM2-135M's trained weights and real activations.

This runs the families' torch emulations, to which test_linear.py holds the kernels.
"""

import gguf
import pytest
import torch
import transformers

from comfy_sear.dispatch import policy
from comfy_sear.fused import int8

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Write one line about a copper pan on a blue flame, photographed at dusk in 1987: def f(x): return x ** 2"


def in_bf16(x, weight):
    return x.bfloat16().double() @ weight.bfloat16().double().T


FAMILIES = {
    "decode, merge and fused": in_bf16,
    "gemv": lambda x, weight: x @ weight.T,
    "gemv_int8": lambda x, weight: int8.dequantise(*int8.quantise_groups(x)) @ weight.T,
    "int8": lambda x, weight: int8.dequantise(*int8.rotate_rows(x)) @ int8.dequantise(*int8.rotate_rows(weight)).T,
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
        x = args[0][0].bfloat16().double()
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
