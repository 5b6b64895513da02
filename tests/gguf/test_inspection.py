import json
import os

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, vaes, weights
from comfy_sear.cli import main
from comfy_sear.gguf import ModelFileError
from comfy_sear.gguf.inspection import inspect
from comfy_sear.gguf.models import identity
from comfy_sear.gguf.safetensors_file import MAX_VALUES
from support import ROOT, await_real_files, diffusion, language, run_python, write_file
from support.headers import text, write_shards

REAL_T5 = ROOT / ".dev/real/flan-t5-small-Q4_K_M.gguf"


def named(path, names, label="pig", configure=None):
    """The report on a file with these tensors' names."""
    return inspect(str(write_file(path, dict.fromkeys(names, np.ones(8, np.float32)), label, configure)))


def contents(report):
    return [(content["kind"], content["family"]) for content in report["contents"]]


def nodes(report):
    return [loader["node"] for content in report["contents"] for loader in content["loaders"]]


@pytest.mark.parametrize("name", diffusion.FAMILIES)
def test_each_of_comfyuis_diffusion_models_is_known_with_any_prefix(name):
    expected = {"Wan from two frames": "Wan", "SD 1.5": "SD 1"}.get(name, name)
    for prefix in ("", "model.diffusion_model.", "net."):
        [(kind, family)] = identity.identify(prefix + key for key in diffusion.FAMILIES[name].shapes).items()
        assert kind is identity.DIFFUSION_MODEL and family.startswith(expected)


@pytest.mark.parametrize(
    ("module", "model", "kind", "family"),
    [
        ("minimax_music.dav", "MiniMaxMusic3DAV", identity.VAE, "MiniMax Music 3"),
        ("lightricks.vae.na_diffusion_decoder", "CausalDiffusionVAE", identity.VAE, "LTX 2.5"),
        ("minimax_music.dit", "MiniMaxMusic3DiT", identity.DIFFUSION_MODEL, "MiniMax Music 3"),
    ],
)
def test_the_families_of_a_later_comfyui_are_known(module, model, kind, family):
    build = getattr(pytest.importorskip(f"comfy.ldm.{module}", reason="needs ComfyUI 0.33 or later"), model)
    with torch.device("meta"):
        built = build(operations=torch.nn) if "minimax" in module else build()
    names = [name.replace("parametrizations.weight.original0", "weight_g") for name in built.state_dict()]
    assert identity.identify(names) == {kind: family}


def test_no_family_is_hidden_by_a_row_before_it():
    for kind, _, rows in identity._TABLES:
        for family, *names in rows:
            assert identity.identify(names)[kind] == family, names


VAES = {"sd": "SD, Flux 1 or Hunyuan Image", "wan2.1": "Wan 2.1 or Qwen-Image"}


@pytest.mark.parametrize("name", vaes.FAMILIES)
def test_each_of_comfyuis_vaes_is_known(tmp_path, name):
    report = named(tmp_path / "vae.gguf", vaes.weights(vaes.FAMILIES[name], miniature=True))
    assert contents(report) == [("vae", VAES.get(name, vaes.FAMILIES[name].label))]
    assert report["contents"][0]["loaders"] == [{"node": "SearLoadVAE", "input": "vae_name", "folder": "vae"}]
    assert not report["warnings"] and not report["fault"]


def test_a_checkpoint_has_several_contents_and_passes_for_each(tmp_path):
    names = [f"model.diffusion_model.{name}" for name in models.flux(miniature=True)]
    names += ["vae.decoder.conv_in.weight", *(f"text_encoders.t5xxl.transformer.{n}" for n in models.miniature_t5())]
    report = named(tmp_path / "all.gguf", names)
    assert [kind for kind, _ in contents(report)] == ["diffusion_model", "vae", "text_encoder"]
    identity.refuse_other_kind("all.gguf", names, identity.VAE)
    with pytest.raises(ModelFileError, match=r"is a diffusion model \(Flux 1\), not a language model: put it in"):
        identity.refuse_other_kind("all.gguf", names, identity.LANGUAGE_MODEL)


def test_a_controlnet_is_not_taken_for_the_model_that_it_copies():
    assert list(identity.identify([*models.flux(miniature=True), "controlnet_blocks.0.weight"])) == [
        identity.CONTROLNET
    ]


def test_a_lora_goes_to_the_stock_node_and_only_as_safetensors(tmp_path):
    shapes = models.flux(miniature=True)
    report = inspect(str(weights.write_lora(tmp_path / "lora.safetensors", shapes)))
    assert (contents(report), nodes(report), report["fault"]) == ([("lora", "LoRA")], ["LoraLoader"], None)
    report = named(tmp_path / "lora.gguf", weights.random_lora(shapes))
    assert nodes(report) == [] and "safetensors" in report["fault"]["remedy"]


def test_a_sidecar_goes_to_the_mmproj_input():
    names = ["v.patch_embd.weight", "v.patch_embd.weight.1", "v.blk.0.ffn_gate.weight", "mm.0.weight"]
    with pytest.raises(ModelFileError, match=r"vision sidecar \(Qwen2.5-VL\), not a text encoder: .* mmproj input"):
        identity.refuse_other_kind("f.gguf", names, identity.TEXT_ENCODER, identity.LANGUAGE_MODEL)


def test_an_unknown_file_is_no_fault(tmp_path):
    report = named(tmp_path / "new.gguf", ["novel.weight"], label="flux")
    assert (report["label"], report["contents"], report["fault"]) == ("flux", [], None)
    assert "matches no family" in report["warnings"][0]
    identity.refuse_other_kind("new.gguf", ["novel.weight"], identity.VAE)


def test_a_real_t5_from_llama_cpp_is_known_and_sound():
    await_real_files()
    if not REAL_T5.exists():
        pytest.skip("needs the real T5 files")
    report = inspect(str(REAL_T5))
    assert (contents(report), report["warnings"], report["fault"]) == ([("text_encoder", "T5")], [], None)
    assert {"Q4_K", "Q6_K"} < {row["type"] for row in report["types"]}


def test_the_totals_are_gguf_pys(tmp_path):
    path = weights.write_gguf(tmp_path / "wan.gguf", models.wan(miniature=True), "Q4_K", "flux")
    report, tensors = inspect(str(path)), gguf.GGUFReader(path).tensors
    for row, kind in zip(report["types"], ("Q4_K", "F32"), strict=True):
        own = [tensor for tensor in tensors if tensor.tensor_type.name == kind]
        sizes = {"parameters": sum(t.n_elements for t in own), "bytes": sum(t.n_bytes for t in own)}
        assert row == {"type": kind, "tensors": len(own), **sizes}
    assert (report["bytes"], report["tensors"]) == (path.stat().st_size, len(tensors))
    assert report["parameters"] == sum(tensor.n_elements for tensor in tensors)
    assert (report["label"], contents(report)) == ("flux", [("diffusion_model", "Wan")])


@pytest.mark.parametrize("lost", [None, "double_blocks.7.img_attn.proj.bias", "single_blocks.0.linear2.weight"])
def test_a_gap_in_a_stack_of_blocks_gets_a_warning(tmp_path, lost):
    report = named(tmp_path / "flux.gguf", [name for name in models.flux(miniature=False) if name != lost])
    assert [f"lacks the tensor '{lost}'" in warning for warning in report["warnings"]] == [True] * bool(lost)


def test_a_t5_that_lacks_a_tensor_is_faulty(tmp_path):
    shapes = dict(models.miniature_t5(layers=1), **{"shared.weight": (8, 512)})
    del shapes["encoder.final_layer_norm.weight"]
    fault = inspect(str(weights.write_gguf(tmp_path / "t5.gguf", shapes, "Q8_0")))["fault"]
    assert "lacks the T5 tensor 'encoder.final_layer_norm.weight'" in fault["cause"]


@pytest.mark.parametrize(
    "architecture, family", [("llama", "Llama"), ("qwen2", "Qwen2"), ("qwen3", "Qwen3 "), ("qwen35", "Qwen3.5")]
)
def test_language_models_are_known(tmp_path, architecture, family):
    report = inspect(str(language.miniature(tmp_path, architecture)[0]))
    [(kind, found)] = contents(report)
    assert kind == "language_model" and found.startswith(family) and "SearLoadLanguageModel" in nodes(report)
    assert (report["rotation"], report["warnings"], report["fault"]) == (None, [], None)


def test_a_family_that_the_decoder_lacks_goes_to_the_encoder_node_only(tmp_path):
    names = ["token_embd.weight", "blk.0.post_ffw_norm.weight", "blk.0.attn_q_norm.weight"]
    report = named(tmp_path / "gemma.gguf", names, "gemma3", lambda writer: writer.add_block_count(1))
    assert (contents(report), report["fault"]) == ([("language_model", "Gemma 3")], None)
    assert nodes(report) == ["SearLoadTextEncoder"]
    assert "(phi3)" in named(tmp_path / "phi.gguf", names, "phi3")["fault"]["cause"]


def test_a_language_model_that_lacks_a_tensor_is_faulty(tmp_path):
    path, _ = language.miniature(tmp_path, "llama", metadata={"llama.block_count": 9})
    assert "lacks the tensor 'blk." in inspect(str(path))["fault"]["cause"]


def test_a_rotation_is_described_or_is_a_fault(tmp_path):
    path, _ = language.miniature(tmp_path, "qwen3", rotated=64)
    listed = gguf.GGUFReader(path).fields["prism.hadamard.weight_names"].contents()
    assert inspect(str(path))["rotation"] == {"block": 64, "matrices": len(listed), "embedding": True}
    path, _ = language.miniature(tmp_path, "qwen3", rotated=64, metadata={"prism.hadamard.version": 7}, name="v7.gguf")
    assert "version 7" in inspect(str(path))["fault"]["cause"]
    report = named(tmp_path / "wan.gguf", ["head.modulation"], configure=lambda w: w.add_uint32("prism.hadamard.a", 1))
    assert "rotated weights" in report["fault"]["cause"]


def test_shards_are_listed_and_a_fault_names_the_one_that_has_it(tmp_path):
    paths = write_shards(tmp_path / "m.gguf", dict.fromkeys(["head.modulation", "b"], np.ones(8, np.float32)), 1)
    report = inspect(str(paths[1]))
    assert report["shards"] == [path.name for path in paths] and nodes(report) == ["SearLoadDiffusionModel"]
    assert report["bytes"] == sum(path.stat().st_size for path in paths)
    os.truncate(paths[0], 100)
    faulty = inspect(str(paths[1]))
    assert faulty["fault"]["file"] == paths[0].name and list(faulty) == list(report)


def test_safetensors_of_every_type_are_read_as_their_library_wrote_them(tmp_path):
    dtypes = {"F8_E4M3": torch.float8_e4m3fn, "BF16": torch.bfloat16, "BOOL": torch.bool, "I64": torch.int64}
    tensors = {name: torch.ones(3, 5).to(dtype) for name, dtype in dtypes.items()}
    tensors |= {"head.modulation": torch.tensor(1.0), "empty": torch.ones(0)}
    safetensors.torch.save_file(tensors, tmp_path / "m.SFT", {"modelspec.architecture": "x"})
    report = inspect(str(tmp_path / "m.SFT"))
    assert {row["type"]: row["bytes"] for row in report["types"]} == {"F32": 4} | {n: tensors[n].nbytes for n in dtypes}
    assert (report["format"], report["label"], report["fault"]) == ("safetensors", "x", None)


WHOLE = safetensors.torch.save({"a": torch.ones(4, 4)})
FAULTS = {
    f"it has {len(WHOLE) - 1} of {len(WHOLE)} bytes": WHOLE[:-1],
    "ends inside its header": WHOLE[:20],
    "is empty": b"",
    "is a web page": b"<html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\n",
    "is a GGUF file": b"GGUF" + bytes(20),
    "PyTorch pickle": b"PK\x03\x04" + bytes(20),
    "is not a safetensors file": bytes(range(200, 250)),
    f"claims {2**31} bytes": (2**31).to_bytes(8, "little") + b"{}",
    "is not JSON": text(b'{"a":' + b"[" * 100_000),
    f"more than {MAX_VALUES} values": text(b"{" + b"," * MAX_VALUES),
    "tensor 'a' do not fit": WHOLE.replace(b"[4,4]", b"[4,5]"),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_safetensors_file(tmp_path, cause):
    (tmp_path / "bad.safetensors").write_bytes(FAULTS[cause])
    assert cause in inspect(str(tmp_path / "bad.safetensors"))["fault"]["cause"]


def test_the_command_prints_nothing_that_a_terminal_would_obey(tmp_path, capsys):
    path = write_file(tmp_path / "m.gguf", {"head.modulation": np.ones(8, np.float16)}, "\x1b]0;\a\nFault\u202e")
    assert main(["inspect", str(path)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert all(map(str.isprintable, lines)) and r"Label     \x1b]0;\x07\nFault\u202e" in lines
    assert "Node      SearLoadDiffusionModel, input unet_name, from models/diffusion_models" in lines
    assert main(["inspect", str(path), "--json"]) == 0 and json.loads(capsys.readouterr().out) == inspect(str(path))
    assert main(["inspect", str(tmp_path / "absent.gguf"), "--json"]) == 1
    assert "cannot be read" in json.loads(capsys.readouterr().out)["fault"]["cause"]


def test_the_command_needs_no_comfyui_and_exits_1_on_a_fault(tmp_path):
    (tmp_path / "模型.gguf").write_bytes(b"<html>")
    environment = {"COMFYUI_PATH": str(tmp_path / "absent"), "PYTHONIOENCODING": "cp1252", "CUDA_VISIBLE_DEVICES": ""}
    done = run_python(tmp_path, "-m", "comfy_sear.cli", "inspect", "模型.gguf", **environment)
    assert (done.returncode, done.stderr) == (1, "")
    assert r"'\u6a21\u578b.gguf' is a web page, not the model: use the page's download link." in done.stdout
