"""SmolVLM-256M-Instruct's trained weights, converted by llama.cpp, caption a photograph as they do in transformers."""

import json
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

from comfy_sear.dispatch import Settings
from comfy_sear.host.load.language import LanguageClip
from support import converted
from support.generation import generate, text_node
from support.workflows import node

pytestmark = converted.needs_converter
MODEL, QUESTION, COUNT = "HuggingFaceTB/SmolVLM-256M-Instruct", "Describe this photograph.", 20
SETTINGS = ("config", "generation_config", "preprocessor_config", "processor_config", "chat_template")
FILES = ["model.safetensors", *(f"{name}.json" for name in (*SETTINGS, "tokenizer", "tokenizer_config"))]
LONGEST = 1024  # in place of 2048, which makes 13 or 17 tiles of any picture and takes minutes without a GPU


@pytest.fixture(scope="module")
def files(module_folder):
    """The original's folder, the model and its sidecar."""
    source, folder = module_folder("source"), module_folder("smolvlm")
    try:
        for name in FILES:
            (source / name).symlink_to(huggingface_hub.hf_hub_download(MODEL, name))
    except OSError as error:
        pytest.skip(f"needs {MODEL} from huggingface.co ({error})")
    path = source / "preprocessor_config.json"
    settings = json.loads(path.read_bytes()) | {"size": {"longest_edge": LONGEST}}
    path.unlink()
    path.write_text(json.dumps(settings))
    model = converted.convert(source, folder / "smolvlm-F16.gguf", type_name="F16")
    return source, model, converted.convert(source, folder / "mmproj-smolvlm-F16.gguf", sidecar=True, type_name="F16")


def prepared(source, photo):
    processor = transformers.AutoProcessor.from_pretrained(source, backend="pil")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor, processor(text=text, images=[photo], return_tensors="pt")


def test_a_photographs_caption_equals_transformers(files, server):
    (source, *paths), photo = files, Image.fromarray(skimage.data.astronaut()[:250])
    processor, inputs = prepared(source, photo)
    twin = transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    expected = twin.generate(**inputs, do_sample=False, max_new_tokens=COUNT)[0, inputs.input_ids.shape[1] :]

    for path in paths:
        shutil.copy(path, server.place("LLM", Path(path).name))
    (server.base / "input").mkdir(exist_ok=True)
    photo.save(server.base / "input" / "astronaut.png")
    clip = node("SearLoadLanguageModel", model_name=paths[0].name, precision="strict", mmproj=paths[1].name)
    text, _ = generate(server, text_node(clip, QUESTION, COUNT, image=node("LoadImage", image="astronaut.png")))
    print(text)
    assert text == processor.decode(expected, skip_special_tokens=True) and "woman" in text


@pytest.mark.parametrize("size", [(512, 512), (301, 130), (7, 500), (257, 512)])
def test_the_tiles_and_tokens_equal_transformers(files, size, monkeypatch):
    photo, tiles = skimage.data.astronaut()[: size[0], : size[1]].copy(), []
    clip = LanguageClip(str(files[1]), "auto", Settings("strict", "torch"))
    tower = clip._sight().patcher.model.vision_model
    monkeypatch.setattr(tower, "forward", lambda x: (tiles.append(x.cpu()), [x.new_zeros(1, 1024, 768)])[1])
    tokens = clip.tokenize(QUESTION, image=torch.from_numpy(photo)[None] / 255)
    processor, inputs = prepared(files[0], Image.fromarray(photo))
    ids = inputs.input_ids[0].masked_fill(inputs.input_ids[0] == processor.image_token_id, 0)
    assert [token for token, _ in tokens["language_model"][0]] == ids.tolist()
    torch.testing.assert_close(torch.cat(tiles), inputs.pixel_values[0], rtol=0, atol=1e-6)
