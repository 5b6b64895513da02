"""Language-model files in SearLoadTextEncoder, against the stock loader on the dense twin."""

import functools
import os

import comfy.model_management
import comfy.sd
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
import transformers
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.headless.locate import require_comfyui
from comfy_sear.host.load import common, text_encoder
from comfy_sear.host.packed import layers
from comfy_sear.host.packed.tensor import is_packed
from support import DEVICE, GPU, HALVES, assert_triton_ran, error, language, noise, ops, oracle_weights, write_file
from support.encoders import generated, small_vocabularies, transformer
from support.workflows import flatten, node

pytestmark = pytest.mark.usefixtures("exact_float32")

PROMPT = "a copper pan"
VOCABULARY = 256 + 64
# The host knows a model by its width, so all else is as small as can be.
SMALL = {"layers": 1, "ffn": 256, "heads": 2, "kv_heads": 1, "head_size": 128, "vocabulary": VOCABULARY, "yarn": None}
DELTA = {"width": 1024, "layers": 3, "interval": 2, "key_heads": 2, "value_heads": 6}
TERNARY = {"rotated": 256, "type_name": "PTQ1_0"}
# The architecture, the node's type, the host's name for the encoder, and how the file is made.
CASES = {
    "qwen3 rotated, tied": ("qwen3", "lumina2", "qwen3_4b", {"width": 2560, "layers": 3, "tied": True, **TERNARY}),
    "qwen3 rotated": ("qwen3", "stable_diffusion", "qwen3_06b", {"width": 1024, "layers": 2, **TERNARY}),
    "qwen35 rotated": ("qwen35", "stable_diffusion", "qwen35_08b", DELTA | TERNARY),
    "qwen35 rotated in tiled order": ("qwen35", "stable_diffusion", "qwen35_08b", DELTA | TERNARY | {"grouped": False}),
    "qwen35": ("qwen35", "stable_diffusion", "qwen35_08b", DELTA | {"type_name": "Q4_K", "tied": True}),
    "qwen2": ("qwen2", "omnigen2", "qwen25_3b", {"width": 2048, "kv_heads": 2, "type_name": "Q8_0"}),
}


@pytest.fixture(scope="module", autouse=True)
def miniatures_pass():
    with small_vocabularies(VOCABULARY):
        yield


def with_few_tokens(clip):
    """Fold the host tokenizer's ids into the miniatures' vocabulary."""
    tokenize = clip.tokenizer.tokenize_with_weights

    def folded(*args, **kwargs):
        tokens = tokenize(*args, **kwargs)
        return {key: [[(token % VOCABULARY, 1.0) for token, _ in rows[0][:24]]] for key, rows in tokens.items()}

    clip.tokenizer.tokenize_with_weights = folded
    return clip


def load(path, type_name="stable_diffusion"):
    return with_few_tokens(text_encoder.load([str(path)], type_name, None, False, Settings()))


def stock(twin, type_name, host_name):
    config, values = twin.config, twin.state_dict()
    keys = ["vocab_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"]
    if hasattr(config, "linear_num_key_heads"):
        keys += ["head_dim", "layer_types", "linear_num_key_heads", "linear_num_value_heads"]
        values = {key.replace("model.", "model.language_model."): value for key, value in values.items()}
    sizes = {key: getattr(config, key) for key in keys} | {"lm_head": not config.tie_word_embeddings}
    options = {f"{host_name}_model_config": sizes, "dtype": torch.float32}
    clip_type = getattr(comfy.sd.CLIPType, type_name.upper())
    return with_few_tokens(comfy.sd.load_text_encoder_state_dicts([values], None, clip_type, options))


@pytest.fixture(scope="module")
def pair(module_folder):
    @functools.cache
    def make(case):
        architecture, type_name, host_name, options = CASES[case]
        path, twin = language.miniature(module_folder("encoder"), architecture, **SMALL | options)
        return load(path, type_name), stock(twin, type_name, host_name)

    yield make
    make.cache_clear()


def lora_for(dense):
    matrices = {key: value.shape for key, value in dense.cond_stage_model.state_dict().items() if "visual" not in key}
    return weights.random_lora(matrices, "text_encoders.")


def adapt(clip, lora):
    return comfy.sd.load_lora_for_models(None, clip, lora, 0, 1.0)[1]


def generate(clip):
    """TextGenerate's text, and the logits that it came from."""
    return generated(clip, lambda: TextGenerate.execute(clip, PROMPT, 3, {"sampling_mode": "off"}).args[0])


@pytest.mark.parametrize("case", CASES)
def test_encodes_as_stock_does_with_and_without_a_lora(pair, case):
    ours, dense = pair(case)
    plain, lora = dense.encode(PROMPT), lora_for(dense)
    expected = adapt(dense, lora).encode(PROMPT)
    assert error(adapt(ours, lora).encode(PROMPT), expected) < 1e-4 < 0.05 < error(expected, plain)
    assert error(ours.encode(PROMPT), plain) < 1e-4
    assert ours.patcher.model_size() < os.path.getsize(ours.patcher.model.sear_files[0].path)
    if GPU:
        # A delta net's gates are unquantised, and torch has nothing to decode there.
        assert_triton_ran([op for op in ops("linear") + ops("decode") if not op["key"].startswith("F32")])


@pytest.mark.parametrize("case", ["qwen3 rotated, tied", "qwen35 rotated"])
def test_generates_as_stock_does_with_and_without_a_lora(pair, case):
    ours, dense = pair(case)
    for lora in ({}, lora_for(dense)):
        (text, logits), (expected_text, expected) = (generate(adapt(clip, lora)) for clip in (ours, dense))
        assert text == expected_text and len(logits) == 3 and error(logits, expected) < 1e-4


def test_llama_gets_its_rows_back_in_order(tmp_path):
    options = {"width": 4096, "layers": 4, "rope_base": 5e5, **TERNARY}
    path, twin = language.miniature(tmp_path, "llama", **SMALL | options)
    ours, ids = load(path, "hidream"), torch.arange(3, 12)[None]
    ours.load_model()
    assert error(transformer(ours)(ids.to(DEVICE), dtype=torch.float32)[0], twin.model(ids).last_hidden_state) < 1e-4
    assert not hasattr(transformer(ours).model, "lm_head")  # the host's class cannot generate


def test_yarn_is_honoured(tmp_path):
    def both(yarn):
        options = {"width": 1024, "yarn": yarn, "context": 256, "type_name": "Q1_0", "name": f"{yarn}.gguf"}
        path, twin = language.miniature(tmp_path, "qwen3", **SMALL | options)
        clip = load(path)
        ids = torch.tensor([[token for token, _ in clip.tokenize(PROMPT * 4)["qwen3_06b"][0]]])
        return clip.encode(PROMPT * 4), twin.model(ids).last_hidden_state

    (got, expected), (_, unscaled) = both(4.0), both(None)
    assert error(got, expected) < 1e-4 < 0.05 < error(unscaled, expected)


def test_matrices_too_small_to_stay_packed_are_unrotated_at_load(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "MIN_PACKED_TOKENS", VOCABULARY + 1)
    options = {"width": 1024, "heads": 1, "ffn": 128, "rotated": 128, "type_name": "Q1_0", "tied": True}
    monkeypatch.setattr(common, "SMALL_BYTES", 20 << 10)
    path, twin = language.miniature(tmp_path, "qwen3", **SMALL | options)
    ours = load(path)
    assert not any(map(is_packed, ours.cond_stage_model.parameters()))
    assert error(generate(ours)[1], generate(stock(twin, "stable_diffusion", "qwen3_06b"))[1]) < 1e-4


@pytest.mark.parametrize("case", ["qwen35 rotated in tiled order", "qwen35"])
def test_every_way_to_read_a_weight_gives_the_plain_matrix(pair, case):
    ours, dense = pair(case)
    ours.encode(PROMPT), dense.encode(PROMPT)
    layer, plain = (transformer(clip).model.layers[0].linear_attn.out_proj for clip in (ours, dense))
    weight, expected, x = layer.weight, plain.weight.to(DEVICE), noise(2, plain.in_features)
    assert is_packed(weight)
    for read in (weight.dequantize(), weight.clone().cpu() + 0, layer.convert_weight(weight), weight.t().t()):
        assert error(read + 0, expected) < 1e-6
    assert error(F.linear(x, weight.to(DEVICE)), F.linear(x, expected)) < 1e-5
    for dtype in HALVES:
        assert error(weight.to(dtype).dequantize(), expected) < torch.finfo(dtype).eps / 2


def test_dora_and_merges_see_the_plain_matrix(pair):
    ours, dense = pair("qwen3 rotated")
    lora = {key: value for key, value in lora_for(dense).items() if "proj" in key}
    for key, up in [(key, value) for key, value in lora.items() if "lora_up" in key]:
        lora[key.replace("lora_up.weight", "dora_scale")] = 1 + 0.1 * noise(len(up), 1).cpu()
    plain, expected = dense.encode(PROMPT), adapt(dense, lora).encode(PROMPT)
    assert error(adapt(ours, lora).encode(PROMPT), expected) < 1e-4 < 0.05 < error(expected, plain)

    for first, second in ((ours, dense), (dense, ours)):
        second.patcher.detach()
        merged = first.clone()
        merged.add_patches({key: value for key, value in second.get_key_patches().items() if "proj" in key}, 0.5, 0.5)
        assert error(merged.encode(PROMPT), plain) < 1e-4


def test_a_partly_loaded_encoder_keeps_its_rotation(pair, monkeypatch):
    ours, dense = pair("qwen3 rotated")
    lora = lora_for(dense)
    adapted, expected = adapt(ours, lora), generate(adapt(dense, lora))[1]
    patcher = adapted.patcher
    patcher.detach()
    patcher.partially_load(DEVICE, patcher.model_size() * 0.4)
    monkeypatch.setattr(adapted, "load_model", lambda *_: patcher)
    assert error(generate(adapted)[1], expected) < 1e-4
    assert patcher.model.model_lowvram and 0 < patcher.loaded_size() < patcher.model_size()
    patcher.detach()


def test_an_image_is_refused(pair):
    ours, _ = pair("qwen35")
    image = {"type": "image", "data": torch.zeros(1, 64, 64, 3)}
    with pytest.raises(ModelFileError, match="cannot read images, because it has no vision sidecar"):
        ours.generate({"qwen35_08b": [[(1, 1.0), (image, 1.0)]]})


def test_what_the_host_has_no_class_for_is_refused(tmp_path):
    def made(name, **options):
        sizes = SMALL | {"width": 1024, "type_name": "Q8_0", "name": f"{name}.gguf"} | options
        return language.miniature(tmp_path, "qwen3", **sizes)[0]

    def with_a_bias(source):
        def copy_keys(writer):
            for key, value in GGUFFile(source).metadata.items():
                if key.startswith("qwen3."):
                    (writer.add_uint32 if type(value) is int else writer.add_float32)(key, value)

        tensors = oracle_weights(source) | {"blk.0.ffn_up.bias": np.ones(SMALL["ffn"], np.float32)}
        return write_file(tmp_path / "biased.gguf", tensors, "qwen3", copy_keys)

    elsewhere, fitting = ".*Sear Load Language Model", made("fitting")
    for message, attempt in {
        f"'narrow.gguf' is a qwen3 model with a width of 256{elsewhere}": lambda: load(made("narrow", width=256)),
        f"with heads of 128 and RoPE on 64{elsewhere}": lambda: load(
            made("heads", metadata={"qwen3.rope.dimension_count": 64})
        ),
        f"with 300 tokens instead of at least 320{elsewhere}": lambda: load(made("tokens", vocabulary=300)),
        f"with the tensor 'blk.0.ffn_up.bias'{elsewhere}": lambda: load(with_a_bias(fitting)),
        "has 1 layers, and type flux2 reads layer 27": lambda: load(made("short", width=2560), "flux2"),
        "'fitting.gguf' is a qwen3 model, which type sdxl does not use": lambda: text_encoder.load(
            [str(fitting)] * 2, "sdxl", None, False, Settings()
        ),
        "faulty Hadamard rotation": lambda: load(
            made("faulty", rotated=256, metadata={"prism.hadamard.tied_output": True})
        ),
    }.items():
        with pytest.raises(ModelFileError, match=message):
            attempt()


@pytest.mark.gpu
def test_a_bonsai_vocabulary_under_dynamic_vram(server):
    """Rotated and tied, with YaRN and 151669 tokens, through POST /prompt."""
    options = SMALL | TERNARY | {"width": 1024, "layers": 2, "vocabulary": 151669, "yarn": 4.0, "tied": True}
    path, twin = language.miniature(server.place("text_encoders", ""), "qwen3", **options)
    tokenizer = transformers.Qwen2Tokenizer.from_pretrained(require_comfyui() / "comfy/text_encoders/qwen25_tokenizer")
    ids = torch.tensor([tokenizer(PROMPT).input_ids])
    clip = node("SearLoadTextEncoder", clip_name1=path.name, type="stable_diffusion")
    encoding, report = server.compute(node("CLIPTextEncode", clip=clip, text=PROMPT))
    assert error(encoding, twin.model(ids).last_hidden_state) < 1e-4
    assert_triton_ran([op for op in report["ops"] if op["key"].startswith("PTQ1_0")])

    text = node("TextGenerate", clip=clip, prompt=PROMPT, max_length=1, sampling_mode="off")
    graph, (shown,) = flatten(node("PreviewAny", source=text))
    logits = twin(ids).logits[0, -1]
    best = (logits > logits.max() - 0.25).nonzero()  # the host generates in bf16
    assert server.run(graph)[shown]["text"][0] in tokenizer.batch_decode(best, skip_special_tokens=True)

    values, prefix = twin.state_dict(), "text_encoders.qwen3_06b.transformer."
    lora = weights.random_lora({key: value.shape for key, value in values.items() if "proj" in key}, prefix)
    safetensors.torch.save_file(lora, server.place("loras", "bonsai.safetensors"))
    for stem in (key.removesuffix(".alpha") for key in lora if key.endswith(".alpha")):
        change = lora[f"{stem}.lora_up.weight"].float() @ lora[f"{stem}.lora_down.weight"].float()
        values[f"{stem.removeprefix(prefix)}.weight"] += change * lora[f"{stem}.alpha"] / 8
    any_model = weights.write_gguf(
        server.place("diffusion_models", "beside-bonsai.gguf"), models.miniature_h3(), "Q4_K"
    )
    model, strengths = (
        node("SearLoadDiffusionModel", unet_name=any_model.name),
        {"strength_model": 0, "strength_clip": 1},
    )
    adapted = node("LoraLoader", model=model, clip=clip, lora_name="bonsai.safetensors", **strengths)
    encoded = node("CLIPTextEncode", clip=adapted, text=PROMPT)
    graph, (saved, encoder) = flatten(node("SaveTensor", value=encoded), encoded)
    graph[encoder]["inputs"]["clip"][1] = 1  # the loader's second output
    changed = safetensors.torch.load_file(server.run(graph)[saved]["path"][0])["value"]
    assert error(changed, twin.model(ids).last_hidden_state) < 1e-4 < 0.05 < error(changed, encoding)
