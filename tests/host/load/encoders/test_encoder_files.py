"""Text-encoder files as they come: sidecars, ComfyUI's names, shards, mixes, and what they may lack."""

import logging
import shutil

import comfy.ops
import comfy.sd
import comfy.text_encoders.llama
import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.gguf.models import sidecars
from comfy_sear.host import compat
from comfy_sear.host.load import text_encoder
from comfy_sear.host.packed.tensor import is_packed
from support import converted, error, oracle_weights, write_file
from support.encoders import (
    IDS,
    generated,
    image_token,
    last_hidden,
    load,
    picture,
    rewritten,
    tokens_of,
    transformer,
    transformers_t5,
    with_host_names,
)
from support.workflows import flatten, node

pytestmark = [converted.needs_converter, pytest.mark.usefixtures("exact_float32", "made")]
WITH_IMAGE = [*IDS, image_token(picture(64, 64)), 5]


def without(part):
    return lambda name: None if part in name else name


def beside(folder, model, *sidecar_names, name="Qwen3-VL-4B-Instruct-UD-Q4_K_XL.gguf"):
    for sidecar_name in sidecar_names:
        shutil.copy(model.sidecar, folder / sidecar_name)
    return shutil.copy(model.path, folder / name)


@pytest.mark.parametrize("name", ["qwen3-vl-4b", "gemma3-4b"])
def test_without_a_sidecar_text_works_and_an_image_asks_for_it(made, tmp_path, name):
    model = made(name)
    whole, alone = load(model.path), load(beside(tmp_path, model))
    assert type(transformer(alone)).__name__ == type(transformer(whole)).__name__
    assert torch.equal(last_hidden(alone), last_hidden(whole))
    assert alone.patcher.model_size() < whole.patcher.model_size()
    with pytest.raises(
        ModelFileError, match=r"Q4_K_XL.gguf' cannot read images, because it has no vision sidecar: put"
    ):
        last_hidden(alone, WITH_IMAGE)
    chosen = load(beside(tmp_path, model), mmproj=model.sidecar)
    assert torch.equal(last_hidden(chosen, WITH_IMAGE), last_hidden(whole, WITH_IMAGE))


OWN = "mmproj-Qwen3-VL-4B-Instruct-F16.gguf"


@pytest.mark.parametrize(
    ("present", "expected"),
    [
        (["mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["MMPROJ-model-f16.GGUF", "mmproj-Other-F16.gguf"], "MMPROJ-model-f16.GGUF"),
        ([OWN, "mmproj-F16.gguf", "mmproj-Qwen3-VL-4B-Instruct-abliterated-F16.gguf"], OWN),
        (["qwen3_vl_4b.mmproj-Q8_0.gguf", "mmproj-F16.gguf"], "qwen3_vl_4b.mmproj-Q8_0.gguf"),
        (["Other-mmproj-BF16.gguf"], "Other-mmproj-BF16.gguf"),
        (["One-mmproj-F16.gguf", "Other-mmproj-F16.gguf"], None),
        (["vision.gguf"], None),
    ],
)
def test_which_sidecar_is_taken(made, tmp_path, present, expected):
    model = made("qwen3-vl-4b")
    path = beside(tmp_path, model, *present)
    shutil.copy(made("gemma3-4b").sidecar, tmp_path / "mmproj-Qwen3-VL-4B-Instruct-BF16.gguf")  # of the same width
    (tmp_path / "mmproj-F32.gguf").write_bytes(b"")
    found = sidecars.find(str(path), "qwen3vl", 2560).sidecar
    assert (found and found.file.path) == (expected and str(tmp_path / expected))
    assert sidecars.find(str(path), "qwen3vl", 4096).sidecar is sidecars.find(str(path), "qwen35", 2560).sidecar is None


def test_sidecars_that_fit_equally_are_never_chosen_between_in_silence(made, tmp_path, caplog):
    model = made("qwen3-vl-4b")
    path = beside(tmp_path, model, "One-mmproj-F16.gguf", "Other-mmproj-F16.gguf")
    with pytest.raises(
        ModelFileError, match=r"'One-mmproj-F16.gguf' and 'Other-mmproj-F16.gguf' fit it equally: choose"
    ):
        last_hidden(load(path), WITH_IMAGE)
    beside(tmp_path, model, "mmproj-F16.gguf")
    converted.convert(model.source, tmp_path / "mmproj-Q8_0.gguf", sidecar=True)
    caplog.clear()
    with caplog.at_level(logging.WARNING):
        expected = last_hidden(load(path), WITH_IMAGE)
    assert caplog.messages == [
        f"Sear: '{path.name}' reads images with 'mmproj-F16.gguf', and not 'mmproj-Q8_0.gguf'; set mmproj to choose."
    ]
    assert error(last_hidden(load(path, mmproj=tmp_path / "mmproj-Q8_0.gguf"), WITH_IMAGE), expected) < 1e-5


def test_an_early_sidecar_with_its_feed_forward_layers_exchanged(made, tmp_path):
    model, other = made("gemma3-4b"), {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    early = rewritten(model.sidecar, tmp_path / "early.gguf", lambda n: ".".join(other.get(p, p) for p in n.split(".")))
    got, expected = (last_hidden(load(model.path, mmproj=path), WITH_IMAGE) for path in (early, model.sidecar))
    assert torch.equal(got, expected)


def test_shards_with_an_upper_case_suffix_and_a_borrowed_label(made, tmp_path):
    model = made("gemma3-4b")
    expected = last_hidden(load(model.path))
    converted.convert(model.source, tmp_path / "split.gguf", split_max_tensors=30)
    shards = [path.rename(path.with_suffix(".GGUF")) for path in sorted(tmp_path.glob("split-*"))]
    assert len(shards) == 3 and torch.equal(last_hidden(load(shards[1])), expected)
    assert torch.equal(last_hidden(load(rewritten(model.path, tmp_path / "cow.gguf", label="cow"))), expected)


@pytest.mark.parametrize("name", ["gemma3-4b", "qwen3-vl-4b"])
def test_weights_that_are_assigned_as_under_dynamic_vram(made, monkeypatch, name):
    def assigning(clip, weights):
        for module in clip.cond_stage_model.modules():
            module.can_assign_sd = True
        return clip.cond_stage_model.load_sd(weights)

    expected = last_hidden(load(made(name).path), WITH_IMAGE)
    monkeypatch.setattr(comfy.sd.CLIP, "load_sd", assigning)
    assert error(last_hidden(load(made(name).path), WITH_IMAGE), expected) < 1e-6


@pytest.mark.parametrize(("label", "kind"), [("pig", np.float32), ("cow", np.int8), ("flux", np.float16)])
def test_umt5_with_the_hosts_names_and_its_tokenizer_as_a_tensor(made, tmp_path, label, kind):
    model, pieces = made("umt5"), np.frombuffer(converted.umt5_pieces(), np.uint8).astype(kind)
    clip = load(with_host_names(model, tmp_path / "umt5.gguf", label, spiece_model=pieces), type="wan")
    assert clip.tokenizer.state_dict()["spiece_model"].numpy().tobytes() == converted.umt5_pieces()
    assert error(clip.encode("the  work 🦊"), load(model.path, type="wan").encode("the  work 🦊")) < 1e-6


def test_language_models_with_the_hosts_names(made, tmp_path):
    """No norm is offset and no row moved in these, and they state no constants."""
    pieces, choice = (np.frombuffer(data, np.int8) for data in (converted.gemma_pieces(), b"{}"))
    for name, extra in (
        ("gemma2", {"spiece_model": pieces, "model.layers.0.self_attn.comfy_attention.config": choice}),
        ("qwen3.5", {"model.draft.weight": np.ones(2, np.float32)}),
    ):
        model = made(name)
        if name == "gemma2":  # nothing in such a file tells the size of a head but the host's class
            config = model.twin.config.to_dict() | {"head_dim": 256, "query_pre_attn_scalar": 256}
            twin = converted.randomised(type(model.twin), type(model.twin.config)(**config))
            twin.save_pretrained(tmp_path / name)
            model = converted.Converted(twin, tmp_path / name, None, None)
        clip = load(with_host_names(model, tmp_path / f"{name}.gguf", "pig", **extra))
        assert error(last_hidden(clip), model.twin.model(torch.tensor([IDS])).last_hidden_state) < 1e-4
        assert is_packed(transformer(clip).model.embed_tokens.weight)
    own, published = (transformer(one).visual.state_dict() for one in (clip, load(model.path)))
    assert torch.equal(own["patch_embed.proj.weight"].cpu(), published["patch_embed.proj.weight"].cpu())


def test_a_tower_in_the_encoders_own_file_is_not_copied(made, tmp_path):
    model = made("qwen2.5-vl")
    clip = load(with_host_names(model, tmp_path / "whole.gguf", "pig"), type="qwen_image")
    layer, x = transformer(clip).visual.blocks[0].mlp.down_proj, torch.ones(2, 172)
    assert layer.in_features % 32 and is_packed(layer.weight)
    assert error(layer(x), model.twin.model.visual.blocks[0].mlp.down_proj(x)) < 1e-6


def test_a_scaled_fp8_encoder_beside_a_gguf_one(made, tmp_path):
    """Hunyuan Image's pair, of which the ByT5 is the GGUF file."""
    shapes = models.miniature_t5() | {"shared.weight": (1510, 512)}
    glyphs = weights.write_gguf(tmp_path / "byt5.gguf", shapes, "Q8_0")
    config = {"num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 64, "intermediate_size": 64}
    template = comfy.text_encoders.llama.Qwen25_7BVLI(config, None, "meta", comfy.ops.disable_weight_init).model
    values = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for key, value in template.state_dict(prefix="model.").items():
        values[key] = weights.random_dense(key, tuple(value.shape))
        if value.dim() == 2:
            values[key] = (values[key] * 64).to(torch.float8_e4m3fn)
            values[key.replace(".weight", ".scale_weight")] = torch.tensor(1 / 64)
    safetensors.torch.save_file(values, tmp_path / "scaled.safetensors")

    host = comfy.text_encoders.llama
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(host, "Qwen25_7BVLI_Config", lambda made=host.Qwen25_7BVLI_Config: made(**config))
        patch.setattr(host.qwen_vl, "Qwen2VLVisionTransformer", lambda **_: torch.nn.Identity())
        clip = load(tmp_path / "scaled.safetensors", glyphs, type="hunyuan_image")
        stock = comfy.sd.load_clip([str(tmp_path / "scaled.safetensors")], None, comfy.sd.CLIPType.HUNYUAN_IMAGE)
    ids = [token % 64 for token in IDS]
    assert error(last_hidden(clip, ids), last_hidden(stock, ids)) < 1e-5
    assert clip.patcher.model_size() < 1.02 * sum(path.stat().st_size for path in tmp_path.glob("*.*"))

    t5 = transformers_t5(oracle_weights(glyphs))
    tokens = tokens_of(clip, ids) | {"byt5": [[(token, 1.0) for token in IDS]]}
    got = clip.encode_from_tokens(tokens, return_dict=True)["conditioning_byt5small"]
    assert error(got, t5(input_ids=torch.tensor([IDS])).last_hidden_state) < 1e-4
    with pytest.raises(ModelFileError, match=r"'byt5.gguf' has no embedding for token \d+: choose the type"):
        load(glyphs, type="chroma").encode("copper")


def deep_qwen(path, width, layers, bias=False):
    """With the host's names, and as many layers as its types read."""
    rows = {f"self_attn.{part}_proj": 32 for part in "qkv"} | {"mlp.gate_proj": 32, "mlp.up_proj": 32}
    block = {f"{name}.weight": (128 if bias and "attn" in name else count, width) for name, count in rows.items()}
    block |= {"self_attn.o_proj.weight": (width, 128 if bias else 32), "mlp.down_proj.weight": (width, 32)}
    block |= {"input_layernorm.weight": (width,), "post_attention_layernorm.weight": (width,)}
    block |= {f"self_attn.{part}_proj.bias": (128,) for part in "qkv" if bias}
    block |= {f"self_attn.{part}_norm.weight": (32,) for part in "qk" if not bias}
    shapes = {f"model.layers.{at}.{key}": shape for at in range(layers) for key, shape in block.items()}
    shapes |= {"model.embed_tokens.weight": (converted.VOCABULARY, width), "model.norm.weight": (width,)}
    return weights.write_gguf(path, shapes, "Q4_0")


@pytest.mark.parametrize(
    ("width", "layers", "classes"),
    [
        (2560, 35, {"krea2": "Krea2TEModel_", "mage": "MageFlowTEModel_", "flux2": "Flux2TEModel_"}),
        (4096, 36, {"ideogram4": "Ideogram4TEModel_", "boogu": "BooguTEModel_", "joyimage": "JoyImageTEModel_"}),
        (3584, 3, {"longcat_image": "LongCatImageTEModel_", "hunyuan_image": "QwenImageTEModel_"}),
    ],
)
def test_each_type_gets_its_class_from_a_text_only_file(tmp_path, width, layers, classes):
    path = deep_qwen(tmp_path / "qwen.gguf", width, layers, bias=width == 3584)
    for type_name, expected in classes.items():
        clip = load(path, type=type_name)
        assert type(clip.cond_stage_model).__name__ == expected
        assert len(transformer(clip).model.layers) == layers


@pytest.mark.parametrize(
    ("type_name", "width", "has_2_1", "seeing"),
    [
        ("flux3", 2560, True, True),
        ("fibo2", 2560, True, True),
        ("qwen_image", 4096, True, True),
        ("qwen_image", 4096, False, False),
        ("qwen_image", 2560, True, False),
    ],
)
def test_a_file_labelled_qwen3_is_qwen3_vl_where_the_type_needs_that(
    tmp_path, monkeypatch, type_name, width, has_2_1, seeing
):
    monkeypatch.setattr(compat, "has_qwen_image_2_1", lambda: has_2_1)
    part = text_encoder._part(GGUFFile(deep_qwen(tmp_path / "qwen.gguf", width, 1)), type_name, Settings())
    assert comfy.sd.detect_te_model(part.shown()).name.startswith("QWEN3VL_" if seeing else "QWEN3_")


def test_an_encoder_that_only_holds_a_qwen3_does_not_pass_for_one(tmp_path):
    extra = {"model.audio_decoder.projection.weight": np.ones((2, 2), np.float32)}
    path = rewritten(deep_qwen(tmp_path / "qwen.gguf", 4096, 1), tmp_path / "music.gguf", **extra)
    with pytest.raises(ModelFileError, match=r"is the encoder of MiniMax Music 3, .*: use its safetensors version"):
        load(path, type="minimax")


def test_ltx_2_takes_gemma_and_its_projection_in_either_order(made, tmp_path):
    gemma = made("gemma3-12b").path
    with pytest.raises(ModelFileError, match=r"'lone.gguf' is a T5 encoder, which type ltxv does not use"):
        load(gemma, lone := weights.write_gguf(tmp_path / "lone.gguf", models.miniature_t5(), "Q4_0"), type="ltxv")
    name = "text_embedding_projection.aggregate_embed.weight"
    writer = gguf.GGUFWriter(lone, "ltxv")
    writer.add_tensor_info(name, (3840, 3840 * 49), None, 3840 * 3840 * 49 // 32 * 18, gguf.GGMLQuantizationType.Q4_0)
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_ti_data_to_file,
        writer.close,
    ):
        write()
    with lone.open("r+b") as file:
        file.truncate(4096 + 3840 * 3840 * 49 // 32 * 18)  # sparse
    clip = load(lone, gemma, type="ltxv")
    assert is_packed(clip.cond_stage_model.text_embedding_projection.weight)
    assert clip.cond_stage_model.dtypes == {torch.float32}  # with None there, the host keeps it off the GPU


@pytest.mark.parametrize(
    ("name", "type_name", "lost"),
    [
        ("umt5", "wan", "enc.blk.1.attn_rel_b.weight"),
        ("gemma3-4b", "lumina2", "blk.3.post_ffw_norm.weight"),
        ("gemma3-4b", "lumina2", "blk.0.ffn_gate.weight"),
        ("gemma3-4b", "lumina2", "blk.5."),
        ("qwen3-vl-4b", "wan", "output_norm.weight"),
        ("qwen3.5", "wan", "blk.2.ssm_a"),
    ],
)
def test_a_missing_tensor_is_named_at_load(made, tmp_path, name, type_name, lost):
    path = rewritten(made(name).path, tmp_path / "holed.gguf", without(lost))
    shown = "encoder.block.1.layer.0.SelfAttention.relative_attention_bias" if name == "umt5" else lost
    with pytest.raises(ModelFileError, match=f"'holed.gguf' lacks the (T5 )?tensor '{shown}"):
        load(path, type=type_name)


@pytest.mark.parametrize("lost", ["v.deepstack.3.fc2.bias", "v.blk.3.", "v.patch_embd.weight.1", "mm.2.weight"])
def test_a_tensor_missing_from_a_sidecar_is_named_at_load(made, tmp_path, lost):
    model = made("qwen3-vl-4b")
    with pytest.raises(ModelFileError, match=f"'holed.gguf' lacks the tensor '{lost}"):
        load(model.path, mmproj=rewritten(model.sidecar, tmp_path / "holed.gguf", without(lost)))


def test_the_wrong_file_names_the_right_node_or_input(made, tmp_path):
    qwen, gemma, umt5 = made("qwen3-vl-4b"), made("gemma3-4b"), made("umt5")
    diffusion = weights.write_gguf(tmp_path / "h3.gguf", models.miniature_h3(), "Q4_0")
    stranger = write_file(tmp_path / "stranger.gguf", {"x.weight": np.ones(2, np.float32)})
    torch.save({"x": torch.ones(1)}, tmp_path / "pickled.pt")
    bare = with_host_names(umt5, tmp_path / "bare.gguf", "pig")
    rounded = with_host_names(umt5, tmp_path / "rounded.gguf", "pig", spiece_model=np.full(8, 0.5, np.float32))
    deep = deep_qwen(tmp_path / "deep.gguf", 2560, 27)
    for message, attempt in {
        "'h3.gguf' is a diffusion model .*Sear Load Diffusion Model": lambda: load(diffusion),
        "'mmproj-F16.gguf' is a vision sidecar .*the mmproj input": lambda: load(qwen.sidecar),
        "'gemma3-4b-Q8_0.gguf' is a language model .*not a vision sidecar": lambda: load(qwen.path, mmproj=gemma.path),
        "is the sidecar of a gemma3 model of width 2560, and 'qwen3-vl": lambda: load(qwen.path, mmproj=gemma.sidecar),
        "type flux2 reads no images: set mmproj to none": lambda: load(deep, type="flux2", mmproj=qwen.sidecar),
        "'stranger.gguf' holds no text encoder": lambda: load(stranger),
        "'pickled.pt' .* never unpickles": lambda: load(umt5.path, tmp_path / "pickled.pt", type="flux"),
        "'umt5-Q8_0.gguf' is a UMT5 encoder, .*choose the type wan": lambda: load(umt5.path, type="chroma"),
        "'bare.gguf' lacks the tokenizer of UMT5": lambda: load(bare, type="wan"),
        "'rounded.gguf' has a damaged tokenizer": lambda: load(rounded, type="wan"),
        "is a gemma3 model, which type hunyuan_video does not use": lambda: load(
            gemma.path, qwen.path, type="hunyuan_video"
        ),
    }.items():
        with pytest.raises(ModelFileError, match=message):
            attempt()


def test_a_server_describes_an_image_once_the_sidecar_is_there(made, server):
    model = made("gemma3-4b")
    folder = server.place("text_encoders", "gemma")
    folder.mkdir()
    path = beside(folder, model, name="gemma.gguf")
    clip = node("SearLoadTextEncoder", clip_name1=str(path.relative_to(folder.parent)), type="lumina2")
    image = node("EmptyImage", width=64, height=64, batch_size=1, color=0x3070A0)
    text = node("TextGenerate", clip=clip, prompt="the work", image=image, max_length=1, sampling_mode="off")
    graph, (shown,) = flatten(node("PreviewAny", source=text))
    with pytest.raises(Exception, match="cannot read images, because it has no vision sidecar"):
        server.run(graph)

    shutil.copy(model.sidecar, folder)
    here, colour = load(path), torch.tensor([0x30, 0x70, 0xA0]).expand(1, 64, 64, 3) / 255
    tokens = here.tokenize("the work", image=colour, skip_template=False)
    logits = generated(here, lambda: here.generate(tokens, do_sample=False, max_length=1))[1][0]
    best = (logits > logits.max() - 0.25).nonzero()  # on a GPU the server generates in bf16
    assert server.run(graph)[shown]["text"][0] in [here.decode(token) for token in best.tolist()]
