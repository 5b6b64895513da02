"""A sidecar of another release has the right shape, so only the metadata of the two files tells them apart."""

import os

import gguf
import numpy as np
import pytest
import torch
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.gguf import ModelFileError
from comfy_sear.host.load.encoders.towers import find_sidecar
from support import converted, write_file
from support.encoders import generated, load, picture

INSTRUCT, THINKING = "Qwen3-VL-4B-Instruct", "Qwen3-VL-4B-Thinking"
SNAPSHOT = "ebb281ec70b05090aa6165b016eac8ec08e71b17"  # a folder in Hugging Face's cache
TOWER = {"mm.2.weight": np.ones((8, 2), np.float32), "v.deepstack.0.norm.weight": np.ones(2, np.float32)}


@pytest.fixture
def write(module_folder, tmp_path):
    """`source` is the name of the converted folder, that and its card's base model, or the general.* keys."""

    def write(name, source):
        sidecar = "mmproj" in name

        def configure(writer):
            if sidecar:
                writer.add_string("clip.projector_type", "qwen3vl_merger")
            if isinstance(source, dict):
                for key, value in source.items():
                    writer.add_key_value(f"general.{key}", value, gguf.GGUFValueType.get_type(value))
                return
            folder_name, *bases = [source] if isinstance(source, str) else source
            folder = module_folder("source") / folder_name
            folder.mkdir()
            (folder / "README.md").write_text(f"---\nbase_model: {bases}\n---\n")
            parameters = 4 * 10**8 if sidecar else 4 * 10**9
            gguf.Metadata.load(model_path=folder, total_params=parameters).set_gguf_meta_model(writer)

        return str(write_file(tmp_path / name, TOWER if sidecar else {}, "clip" if sidecar else "qwen3vl", configure))

    return write


def taken(path):
    found = find_sidecar(path, "qwen3vl", 8)
    return None if isinstance(found, tuple) else os.path.basename(found.file.path)


@pytest.mark.parametrize(
    ("encoder", "sidecar"),
    [
        (INSTRUCT, THINKING),
        (THINKING, "qwen3vl-4b-instruct"),
        (f"Qwen_{INSTRUCT}", f"{THINKING}-FP8"),
        ({"name": f"Qwen/{INSTRUCT}"}, {"name": "Qwen3-Vl-4B-Thinking", "basename": "Qwen3-Vl-4B-Thinking"}),
        (INSTRUCT, {"basename": "Qwen3-VL", "size_label": "415M", "finetune": "4b-Thinking"}),
        (INSTRUCT, (SNAPSHOT, f"Qwen/{THINKING}")),
        (f"Huihui-{INSTRUCT}-abliterated", THINKING),
        (("Captioner-v2", f"Qwen/{INSTRUCT}"), THINKING),
        (("Qwen3-VL-4B-Captioner", f"Qwen/{INSTRUCT}"), THINKING),
        ("Qwen3-4B", INSTRUCT),
        ("Qwen3.5-27B", "Qwen3.6-27B"),
        ("Qwen3.6-27B-heretic", "Qwen3.5-27B"),
        (("Qwen3.5-4B", "Qwen/Qwen3.5-4B-Base"), "Qwen3.5-4B-Base"),
        (("gemma-3-4b-it", "google/gemma-3-4b-pt"), "gemma-3-4b-pt"),
        ("gemma-3-4b-it", ("medgemma-4b-it", "google/medgemma-4b-pt")),
        ("gemma-4-E4B-it", "gemma-4-E4B"),
    ],
    ids=str,
)
def test_another_releases_sidecar_is_left(write, encoder, sidecar):
    write("mmproj-F16.gguf", sidecar)
    assert taken(write("encoder.gguf", encoder)) is None


@pytest.mark.parametrize(
    ("encoder", "sidecar"),
    [
        (INSTRUCT, {"name": "Qwen3Vl 4b Instruct"}),
        *((THINKING, generic) for generic in ({}, {"name": 7}, "model", SNAPSHOT, "Qwen3-VL", "qwen3_vl_4b")),
        *((generic, THINKING) for generic in ({}, "text_encoder", "Qwen3", "Qwen3-VL-4B")),
        (f"Huihui-{INSTRUCT}-abliterated", INSTRUCT),
        ("Captioner-Thinking", INSTRUCT),
        ((f"{THINKING}-Distill", f"Qwen/{INSTRUCT}"), INSTRUCT),
        (("Merged", f"Qwen/{INSTRUCT}", f"Qwen/{THINKING}"), THINKING),
        ("Qwen3.5-4B-Captioner", "Qwen3.5-4B-Base"),
        ("Qwen3.5-4B-Instruct", "Qwen3.5-4B"),
        ((SNAPSHOT, "Qwen/Qwen3.5-4B-Base"), "Qwen3.5-4B"),
        ((SNAPSHOT, "google/gemma-3-4b-pt"), "gemma-3-4b-it"),
        (("gemma-3-4b-it-qat-q4_0-unquantized", "google/gemma-3-4b-it"), "gemma-3-4b-it"),
    ],
    ids=str,
)
def test_generic_names_and_fine_tunes_match(write, encoder, sidecar):
    write("mmproj-F16.gguf", sidecar)
    assert taken(write("encoder.gguf", encoder)) == "mmproj-F16.gguf"


@pytest.mark.parametrize(
    ("sidecars", "expected"),
    [
        ({"mmproj-Qwen3-VL-4B-F16.gguf": THINKING}, "mmproj-Qwen3-VL-4B-F16.gguf"),
        ({f"mmproj-{THINKING}-F16.gguf": THINKING}, None),
        ({f"mmproj-{THINKING}-F16.gguf": THINKING, "mmproj-F16.gguf": {}}, "mmproj-F16.gguf"),
        ({"mmproj-BF16.gguf": THINKING, "mmproj-F16.gguf": INSTRUCT}, "mmproj-F16.gguf"),
        ({"mmproj-F16.gguf": THINKING, "other-mmproj.gguf": INSTRUCT}, "other-mmproj.gguf"),
    ],
)
def test_only_the_encoders_own_name_wins_and_a_sidecar_that_is_left_blocks_no_other(write, sidecars, expected):
    for name, source in sidecars.items():
        write(name, source)
    assert taken(write("Qwen3-VL-4B-Q8_0.gguf", INSTRUCT)) == expected


def test_two_releases_are_not_taken_for_two_precisions(write):
    write("mmproj-BF16.gguf", THINKING)
    write("mmproj-F16.gguf", INSTRUCT)
    cause, _ = find_sidecar(write("encoder.gguf", {}), "qwen3vl", 8)
    assert "fit it equally" in cause


@converted.needs_converter
def test_an_image_is_an_error_that_names_both_until_the_sidecar_is_chosen(made, tmp_path):
    model = made("gemma3-4b")
    path = converted.convert(model.source, tmp_path / "gemma.gguf", model_name="Gemma 3 4b It")
    options = {"sidecar": True, "type_name": "F16", "model_name": "Gemma 3 4b Pt"}
    other = converted.convert(model.source, tmp_path / "mmproj-F16.gguf", **options)

    def logits(clip, **inputs):
        return generated(clip, lambda: TextGenerate.execute(clip, "the", 1, {"sampling_mode": "off"}, **inputs))[1]

    clip, whole, image = load(path), load(model.path), picture(64, 64)
    assert torch.equal(logits(clip), logits(whole))
    both = r"'gemma.gguf' cannot read images, because it is 'Gemma 3 4b It', and 'mmproj-F16.gguf' .* 'Gemma 3 4b Pt'"
    with pytest.raises(ModelFileError, match=both):
        logits(clip, image=image)
    assert torch.equal(logits(load(path, mmproj=other), image=image), logits(whole, image=image))
