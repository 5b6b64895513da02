"""Each family of text encoders, as llama.cpp's converter writes it, against transformers."""

import dataclasses

import comfy.clip_model
import comfy.model_management
import comfy.sd
import pytest
import sentencepiece
import torch
from comfy.text_encoders.qwen_vl import process_qwen2vl_images
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.bench import weights
from comfy_sear.gguf import ModelFileError
from comfy_sear.host.load.encoders import classes
from comfy_sear.host.load.encoders.part import markers
from comfy_sear.host.packed import tensor
from support import DEVICE, converted, error, noise
from support.converted import IMAGE, IMAGE_START
from support.encoders import IDS, generated, image_token, last_hidden, load, picture, tokens_of, transformer

pytestmark = [converted.needs_converter, pytest.mark.usefixtures("exact_float32", "made")]
PROMPT = "the  copper pan\n\n一只狐狸 🦊"
STEPS = 3


def assert_generates(clip, tokens, twin, ids, **inputs):
    """Greedy tokens and their logits. `ids` are `tokens` as transformers wants them."""
    got, logits = generated(clip, lambda: clip.generate(tokens, do_sample=False, max_length=STEPS))
    whole = torch.tensor([[*ids, *got[:-1]]])
    if "image_grid_thw" in inputs:
        inputs["mm_token_type_ids"] = (whole == IMAGE).int()
    expected = twin(input_ids=whole, **inputs).logits[0, len(ids) - 1 :]
    assert got == expected.argmax(-1).tolist() and error(logits, expected) < 1e-4
    return got


def assert_mapped(clip, *paths):
    """Every large weight is still the file's own bytes."""
    large = [value for value in clip.cond_stage_model.parameters() if value.dim() == 2 and value.numel() > 1 << 17]
    assert large and all(map(tensor.is_packed, large))
    assert all(hasattr(value._qdata.untyped_storage(), "sear_file") for value in large)
    assert [file.path for file in clip.patcher.model.sear_files] == [str(path) for path in paths]


@pytest.mark.parametrize("type_name", ["wan", "ace"])
def test_umt5(made, type_name):
    model = made("umt5")
    clip = load(model.path, type=type_name)
    ids = sentencepiece.SentencePieceProcessor(model_proto=converted.umt5_pieces()).encode(PROMPT, add_eos=True)
    tokens = clip.tokenize(PROMPT)
    assert [token for token, _ in tokens["umt5xxl" if type_name == "wan" else "umt5base"][0]][: len(ids)] == ids
    expected = model.twin(input_ids=torch.tensor([ids])).last_hidden_state
    assert error(clip.encode_from_tokens(tokens)[:, : len(ids)], expected) < 1e-4


def test_mistral_for_flux_2(made):
    model = made("mistral")
    clip = load(model.path, type="flux2")
    assert_mapped(clip, model.path)
    tokens = clip.tokenize("the work", llama_template="[INST]{}[/INST]")
    ids = [1, *converted.tekken_tokenizer().encode("[INST]the work[/INST]").ids]
    assert [token for token, _ in tokens["mistral3_24b"][0]] == ids
    hidden = model.twin(torch.tensor([ids]), output_hidden_states=True).hidden_states
    assert error(clip.encode_from_tokens(tokens), torch.cat([hidden[at] for at in (10, 20, 30)], -1)) < 1e-4


@pytest.mark.parametrize("name", ["ministral", "gemma2", "gemma3-4b", "qwen3.5"])
def test_encodes_and_generates(made, name):
    model = made(name)
    clip = load(model.path)
    hidden = model.twin(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    assert error(clip.encode_from_tokens(tokens_of(clip, IDS)), hidden[-2]) < 1e-4
    assert_generates(clip, tokens_of(clip, IDS), model.twin, IDS)


def test_a_lora_reaches_rows_that_the_converter_moved(made):
    model = made("ministral")
    values = {key: value for key, value in model.twin.state_dict().items() if ".q_proj" in key or ".k_proj" in key}
    prefix = "text_encoders.ministral3_3b.transformer."
    lora = weights.random_lora({key: value.shape for key, value in values.items()}, prefix)
    clip = comfy.sd.load_lora_for_models(None, load(model.path), lora, 0, 1.0)[1]
    for key, value in values.items():
        up, down = (lora[prefix + key.replace("weight", f"lora_{side}.weight")].float() for side in ("up", "down"))
        values[key] = value + 0.15 * up @ down
    ids = torch.tensor([IDS])
    bare = {key.removeprefix("model."): value for key, value in values.items()}
    expected = torch.func.functional_call(model.twin.model, bare, (ids,)).last_hidden_state
    assert error(last_hidden(clip), expected) < 1e-4 < 0.02 < error(model.twin.model(ids).last_hidden_state, expected)


def with_image(image, **preprocessing):
    """The host's tokens, transformers' ids, and its other inputs."""
    pixels, grid = process_qwen2vl_images(image, **preprocessing)
    before, after = [*IDS[:4], IMAGE_START], IDS[4:]
    ids = [*before, *[IMAGE] * (len(pixels) // 4), *after]
    return [*before, image_token(image), *after], ids, {"pixel_values": pixels, "image_grid_thw": grid}


def states(twin, ids, **inputs):
    ids = torch.tensor([ids])
    return twin.model(input_ids=ids, mm_token_type_ids=(ids == IMAGE).int(), output_hidden_states=True, **inputs)


def test_qwen25_vl(made):
    model = made("qwen2.5-vl")
    clip = load(model.path, type="qwen_image")
    assert_mapped(clip, model.path, model.sidecar)
    block = transformer(clip).visual.blocks[0]
    assert block.mlp.down_proj.in_features % 32
    assert tensor.is_packed(block.attn.qkv.weight) and tensor.is_packed(block.mlp.down_proj.weight)
    tokens, ids, inputs = with_image(picture(140, 168))  # more than one window each way
    assert error(last_hidden(clip, tokens), states(model.twin, ids, **inputs).last_hidden_state) < 1e-4
    assert_generates(clip, tokens_of(clip, IDS), model.twin, IDS)


QWEN3_PIXELS = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def test_qwen3_vl_generates_with_and_without_an_image(made, monkeypatch):
    model = made("qwen3-vl-4b")
    clip = load(model.path)
    tokens, ids, inputs = with_image(picture(64, 96), **QWEN3_PIXELS)
    assert error(last_hidden(clip, tokens), states(model.twin, ids, **inputs).last_hidden_state) < 1e-4
    assert_generates(clip, tokens_of(clip, tokens), model.twin, ids, **inputs)

    assert_generates(clip, tokens_of(clip, IDS), model.twin, IDS)

    # In bfloat16, as on a GPU, the host's own head would decode its whole weight for each token.
    rows, decode = [], tensor._decode
    monkeypatch.setattr(tensor, "_decode", lambda raw, *rest: rows.append(len(raw)) or decode(raw, *rest))
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *_, **__: True)
    generated(clip, lambda: clip.generate(tokens_of(clip, IDS), do_sample=False, max_length=2))
    assert rows == [len(IDS), 1, 1]


def test_minimax_h3_reads_the_bare_output_of_the_first_layers(made, monkeypatch):
    model, kind = made("qwen3-vl-32b"), ("qwen3vl", 5120)
    with pytest.raises(ModelFileError, match="has 3 layers, and type minimax reads layer 50"):
        load(model.path, type="minimax")
    monkeypatch.setitem(classes.CLASSES, kind, dataclasses.replace(classes.CLASSES[kind], depth=1))
    clip = load(model.path, type="minimax")
    expected = states(model.twin, IDS).hidden_states[1]
    assert error(clip.encode_from_tokens(tokens_of(clip, IDS)), expected) < 1e-4
    assert len(transformer(clip).model.layers) == 1 and not hasattr(transformer(clip).model, "lm_head")
    image = picture(64, 64)
    assert error(seen(clip, image_token(image)), features(model.twin, image, **QWEN3_PIXELS)) < 1e-4


def seen(clip, token):
    """The embeddings that stand for an image or a sound."""
    clip.load_model()
    return transformer(clip).preprocess_embed(token, DEVICE)[0].flatten(0, -2)


def features(twin, image, **preprocessing):
    return twin.model.get_image_features(*process_qwen2vl_images(image, **preprocessing)).pooler_output[0]


def test_qwen35_reads_images(made):
    """Only its tower is compared: the host lays out an image's positions in another way than transformers."""
    model, image = made("qwen3.5"), picture(64, 96)
    clip = load(model.path)
    assert error(seen(clip, image_token(image)), features(model.twin, image, patch_size=16)) < 1e-4
    assert clip.generate(tokens_of(clip, [*IDS, image_token(image), 5]), do_sample=False, max_length=1)


@pytest.mark.parametrize("name", ["gemma3-4b", "gemma3-12b"])
def test_gemma3_in_text_generate(made, name):
    model, image = made(name), picture(896, 896)
    clip = load(model.path, type="lumina2")
    pieces = sentencepiece.SentencePieceProcessor(model_proto=converted.gemma_pieces())
    pixels = comfy.clip_model.clip_preprocess(image, 112, [0.5] * 3, [0.5] * 3)
    stock = type(clip.tokenizer)(tokenizer_data={"spiece_model": converted.gemma_pieces()})
    for shown, inputs in ((None, {}), (image, {"pixel_values": pixels})):
        tokens = stock.tokenize_with_weights(PROMPT, image=shown, skip_template=False, min_length=1)
        ids = [token for token, _ in (tokens["gemma3_4b"] if name == "gemma3-4b" else tokens)[0]]
        assert 105 in ids and sum(isinstance(token, dict) for token in ids) == len(inputs)
        ids = [one for token in ids for one in ([IMAGE] * 4 if isinstance(token, dict) else [token])]
        if name == "gemma3-12b":  # the host pads its prompts to 1024, and generates without a mask
            tokens, ids = [[pair for pair in tokens[0] if pair[0]]], [token for token in ids if token]
        expected = assert_generates(clip, tokens, model.twin, ids, **inputs)
        if name == "gemma3-4b":
            text = TextGenerate.execute(clip, PROMPT, STEPS, {"sampling_mode": "off"}, image=shown).args[0]
            assert text == pieces.decode(expected)
    with pytest.raises(ModelFileError, match="has no embedding for token 262144: connect an image"):
        clip.encode_from_tokens(clip.tokenize("the <image_soft_token>", min_length=1))


def patches_of(image, size):
    rows, columns = image.shape[1] // size, image.shape[2] // size
    patches = image.view(1, rows, size, columns, size, 3).transpose(2, 3).reshape(1, rows * columns, -1)
    return patches, torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(-1)[None]


@pytest.mark.parametrize("name", ["gemma4-e2b", "gemma4-12b", "gemma4-31b"])
def test_gemma4(made, name):
    """The host's class for it only generates."""
    model, image = made(name), picture(96, 144)
    clip, twin = load(model.path), model.twin.model
    assert_generates(clip, tokens_of(clip, IDS), model.twin, IDS)
    expected = twin.get_image_features(*patches_of(image, 48 if name == "gemma4-12b" else 16)).pooler_output[0]
    assert error(seen(clip, image_token(image)), expected) < 1e-4
    assert clip.generate(tokens_of(clip, [*IDS, image_token(image), 5]), do_sample=False, max_length=1)
    if name != "gemma4-31b":
        sound, heard = noise(1, 60, 640 if name == "gemma4-12b" else 128).cpu(), torch.ones(1, 60, dtype=torch.bool)
        expected = twin.get_audio_features(sound, heard).pooler_output[0]
        assert error(seen(clip, {"type": "audio", "data": sound, "mask": heard}), expected) < 1e-4


def test_the_host_takes_each_class_for_what_it_is_listed_as():
    detected = {
        kind: comfy.sd.detect_te_model(
            markers({key: [n] for key, n in (classes.COMMON_MARKERS | host.markers).items()})
        )
        for kind, host in classes.CLASSES.items()
    }
    assert {kind: model.name for kind, model in detected.items()} == {
        ("llama", 3072): "MINISTRAL_3_3B",
        ("llama", 4096): "LLAMA3_8",
        ("llama", 5120): "MISTRAL3_24B_PRUNED_FLUX2",
        **{("qwen2", width): f"QWEN25_{size}B" for width, size in ((2048, 3), (3584, 7))},
        **{("qwen3", width): f"QWEN3_{size}B" for width, size in ((1024, "06"), (2048, 2), (2560, 4), (4096, 8))},
        **{("qwen3vl", width): f"QWEN3VL_{size}B" for width, size in ((2560, 4), (4096, 8), (5120, 32))},
        **{
            ("qwen35", width): f"QWEN35_{size}B"
            for width, size in ((1024, "08"), (2048, 2), (2560, 4), (4096, 9), (5120, 27))
        },
        ("gemma2", 2304): "GEMMA_2_2B",
        **{("gemma3", width): f"GEMMA_3_{size}B" for width, size in ((2560, 4), (3840, 12))},
        **{
            ("gemma4", width): f"GEMMA_4_{size}B"
            for width, size in ((1536, "E2"), (2560, "E4"), (3840, 12), (5376, 31))
        },
    }
