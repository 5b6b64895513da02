"""What importance and --fit gain at the output of trained models, on other inputs than they were calibrated with."""

import copy

import pytest
import skimage.data
import skimage.transform
import torch
import transformers

from comfy_sear.gguf.making.imatrix import Importance, Inputs
from comfy_sear.gguf.making.make import make
from comfy_sear.gguf.making.model import Model, of_tensor
from comfy_sear.ops.quantize import quantize
from support import DEVICE, ROOT, error
from support.making import values

MODELS = {
    "google/flan-t5-small": "T5EncoderModel",
    "google/vit-base-patch16-224": "ViTForImageClassification",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "AutoModelForCausalLM",
    "HuggingFaceTB/SmolVLM-256M-Instruct": "AutoModel",  # its vision tower, by which no rule of --fit was chosen
}


def photographs(*names):
    pictures = [skimage.transform.resize(getattr(skimage.data, name)(), (224, 224)) for name in names]
    return torch.stack([torch.from_numpy(each).float().permute(2, 0, 1) * 2 - 1 for each in pictures])


def inputs(name):
    """To calibrate with, and to judge by."""
    if "vit" in name or "VLM" in name:
        return photographs("astronaut", "coffee", "rocket"), photographs("chelsea", "hubble_deep_field", "retina")
    ids = transformers.AutoTokenizer.from_pretrained(name)((ROOT / "LICENSE").read_text(encoding="utf-8")).input_ids
    return torch.tensor(ids[:4096]).view(2, 8, 256)


def result(model, given):
    """The last hidden states, of every token."""
    with torch.no_grad():
        output = model(given, output_hidden_states=True)
    return output.last_hidden_state if "last_hidden_state" in output else output.hidden_states[-1]


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS, ids=lambda name: name.partition("/")[2])
def test_fit_with_importance_beats_q4_k_m_of_the_same_size(name, tmp_path):
    try:
        model = getattr(transformers, MODELS[name]).from_pretrained(name, dtype=torch.float32).eval()
    except OSError as failure:
        pytest.skip(f"needs {name} from huggingface.co ({failure})")
    model = getattr(model, "vision_model", model)
    (known, unseen), seen, watched = inputs(name), {}, copy.deepcopy(model)
    for path, layer in watched.named_modules():
        if isinstance(layer, torch.nn.Linear) and path != "lm_head":

            def record(_, args, path=path):
                rows = args[0].flatten(0, -2)
                seen[f"{path}.weight"] = Inputs(rows.square().sum(0), len(rows))

            layer.register_forward_pre_hook(record)
    result(watched, known)
    expected = result(model, unseen)
    source = Model(name, "test", [of_tensor(key, each.detach().bfloat16()) for key, each in model.named_parameters()])

    def error_of(file, goal, importance):
        path = make(source, tmp_path / file, goal, importance, DEVICE, quantize, lambda status: None).path
        twin = copy.deepcopy(model)
        twin.load_state_dict(values(path), strict=False)
        return error(result(twin, unseen), expected), path.stat().st_size

    plain, size = error_of("plain.gguf", "Q4_K_M", None)
    weighted, _ = error_of("weighted.gguf", "Q4_K_M", Importance("", seen))
    fitted, fitted_size = error_of("fitted.gguf", size, Importance("", seen))
    print(f"{name}: Q4_K_M {plain:.2%}, with importance {weighted:.2%}, and --fit with importance {fitted:.2%}")
    assert fitted_size <= size and fitted < weighted < plain
