"""Each quantiser against ggml's, on trained weights and on the importance that real inputs give their columns."""

import functools

import pytest
import skimage.data
import torch
import transformers

from comfy_sear.gguf import dequantize, quantize
from comfy_sear.gguf.types.quantizers import QUANTIZERS
from support import DEVICE, ROOT, ggml

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "google/flan-t5-small", "google/vit-base-patch16-224"]
ROWS = 6  # of each layer, evenly spaced


@functools.cache
def layers(name):
    """Some rows of every linear layer, and the mean square of its input. Both are cut to whole blocks."""
    try:
        model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32)
        tokenizer = None if "vit" in name else transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"needs {name} from huggingface.co ({error})")
    found = []

    def record(layer, args):
        columns, step = layer.in_features // 256 * 256, layer.out_features // ROWS
        importance = args[0].flatten(0, -2).square().mean(0)
        found.append((layer.weight[::step, :columns][:ROWS].detach().clone(), importance[:columns]))

    for path, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and "pooler" not in path:  # which the checkpoint lacks
            layer.register_forward_pre_hook(record)
    if tokenizer is None:
        photograph = torch.from_numpy(skimage.data.astronaut()[:448:2, :448:2]).permute(2, 0, 1)[None]
        inputs = {"pixel_values": photograph / 127.5 - 1}
    else:
        ids = tokenizer((ROOT / "LICENSE").read_text(encoding="utf-8")[2000:3000], return_tensors="pt").input_ids
        inputs = {"input_ids": ids, **({"decoder_input_ids": ids} if "t5" in name else {})}
    with torch.no_grad():
        model(**inputs)
    return found


@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "with importance"])
@pytest.mark.parametrize("name", QUANTIZERS)
@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.partition("/")[2])
def test_the_error_on_real_weights_is_below_ggmls(model, name, weighted):
    ours = theirs = 0
    for weight, importance in layers(model):
        given = importance if weighted else None
        results = (
            dequantize(quantize(weight.to(DEVICE), name, given), name, weight.shape, torch.float32).cpu(),
            ggml.dequantize(ggml.quantize(weight, name, given), name),
        )
        mine, other = (((each - weight).square() * (importance if weighted else 1)).sum() for each in results)
        size = (weight.square() * (importance if weighted else 1)).sum()
        ours, theirs = ours + mine / size, theirs + other / size
    ratio = float(ours / theirs) ** 0.5
    print(f"{model}, {name}, {'with importance' if weighted else 'plain'}: {ratio:.3f} of ggml's error")
    assert ratio <= (0.98 if name in ("Q3_K", "Q4_K") and not weighted else 1)
