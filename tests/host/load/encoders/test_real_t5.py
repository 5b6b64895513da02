"""google/flan-t5-small's trained encoder, quantised by llama.cpp, against transformers on gguf-py's values."""

import os
import shutil
from pathlib import Path

import gguf
import pytest
import torch
import transformers

from comfy_sear.headless.locate import require_comfyui
from support import GPU, ROOT, assert_triton_ran, await_real_files, error, oracle_weights, slow
from support.workflows import new_work, node

FOLDER = Path(os.environ.get("SEAR_REAL_FILES", ROOT / ".dev/real"))
PROMPT = "A copper pan on a blue flame, photographed at dusk in Zürich in 1987."


def transformers_encoding(path):
    config = transformers.T5Config.from_json_file(FOLDER / "config.json")
    model, stored = transformers.T5EncoderModel(config).double().eval(), oracle_weights(path)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, config.num_layers)
    keys = [key for key in model.state_dict() if key != "encoder.embed_tokens.weight"]
    values = {key: stored[names.get_name(key, try_suffixes=[".weight"])] for key in keys}
    model.load_state_dict({**values, "encoder.embed_tokens.weight": values["shared.weight"]})
    tokenizer = transformers.T5TokenizerFast.from_pretrained(require_comfyui() / "comfy/text_encoders/t5_tokenizer")
    return model(input_ids=torch.tensor([tokenizer(PROMPT).input_ids])).last_hidden_state


TYPES = {
    "Q4_K_M": {"Q4_K", "Q6_K", "Q5_0"},
    "Q5_K_M": {"Q5_K", "Q6_K", "Q5_1"},
    "Q2_K": {"Q2_K", "Q3_K", "Q4_0", "Q6_K"},
    "IQ4_XS": {"IQ4_XS", "IQ4_NL", "Q5_K", "Q6_K"},
}


@pytest.mark.parametrize("recipe", [slow(name, when=name in ("Q5_K_M", "Q2_K")) for name in TYPES])
def test_matches_transformers(server, recipe):
    await_real_files()
    path = FOLDER / f"flan-t5-small-{recipe}.gguf"
    if not path.exists():
        pytest.skip("`scripts/dev.py test` makes this file, given llama-quantize and huggingface.co")
    shutil.copy(path, server.place("text_encoders", path.name))
    expected = transformers_encoding(path)

    def encode(**inputs):
        clip = node("SearLoadTextEncoder", clip_name1=path.name, **inputs)
        encoding, report = server.compute(node("CLIPTextEncode", clip=clip, text=PROMPT))
        return error(encoding[:, : expected.shape[1]], expected), report

    stock_error, before = encode(type="chroma", backend="torch")
    our_error, after = encode(type="chroma")
    print(f"{recipe}: error {our_error:.2e}, on the torch path {stock_error:.2e}")
    assert our_error < 1e-4 and our_error <= max(1.1 * stock_error, 1e-5)
    used = new_work(before, after)
    assert {op["op"] for op in used} == {"linear", "decode"} and {op["key"].split()[0] for op in used} == TYPES[recipe]
    if GPU:
        assert_triton_ran(used)
    if GPU or recipe == "Q4_K_M":
        assert encode(type="mochi")[0] < 1e-4  # pads to 256 tokens and masks them
