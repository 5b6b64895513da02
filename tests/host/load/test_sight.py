"""Images through Sear Load Language Model, against transformers on miniatures that llama.cpp's converter wrote."""

import copy
import functools
import shutil
from unittest import mock

import pytest
import torch
import transformers
from comfy_extras.nodes_textgen import TextGenerate

from comfy_sear.dispatch import Settings
from comfy_sear.gguf import ModelFileError
from comfy_sear.host.load.language import LanguageClip
from comfy_sear.host.load.sight import readers
from comfy_sear.llm import prompt
from comfy_sear.nodes.language import SearGenerateText
from support import converted, language
from support.generation import teacher_forced, worst_row
from support.vaes import photograph

pytestmark = [converted.needs_converter, pytest.mark.usefixtures("exact_float32")]
CONTROLS = [
    "<|vision_start|>",
    "<|image_pad|>",
    "<|vision_end|>",
    "<start_of_image>",
    "<end_of_image>",
    "<|image>",
    "<|image|>",
    "<image|>",
]
QWEN = "<|vision_start|><|image_pad|><|vision_end|>"
# Sizes that need no resizing, which each library does in its own way.
SIZES = {"qwen2.5-vl": [(56, 140), (84, 56)], "qwen3-vl-4b": [(64, 160), (96, 64)], "qwen3.5": [(64, 160), (96, 64)]}
SIZES["gemma3-4b"] = [(112, 112)] * 2
SIZES |= {f"gemma4-{size}": [(96, 144), (144, 96)] for size in ("e2b", "12b", "31b")}


@pytest.fixture(scope="module")
def made(module_folder):
    @functools.cache
    def made(name):
        (kind, config), tokenizer, _ = copy.deepcopy(converted.RECIPES[name])
        if name.startswith("gemma4"):  # as the published ones are set
            config["image_token_id"] = converted.IMAGE
            config["text_config"]["use_bidirectional_attention"] = None if "e2b" in name else "vision"
        recipe = (kind, config), tokenizer, functools.partial(language.write_vocabulary, controls=CONTROLS)
        with mock.patch.dict(converted.RECIPES, {name: recipe}):
            return converted.miniature(module_folder(name), name)

    return made


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    monkeypatch.setenv("SEAR_TUNE", "off")
    with torch.inference_mode():
        yield


def load(path, mmproj=None):
    return LanguageClip(str(path), "auto", Settings("strict"), mmproj and str(mmproj))


def pictures(name):
    return [(photograph(1, *size).roll(9 * i, 2) * 255).round() / 255 for i, size in enumerate(SIZES[name])]


def run(clip, text="What is this?", **inputs):
    return TextGenerate.execute(clip, text, 6, {"sampling_mode": "off"}, **inputs).args[0]


@pytest.mark.parametrize("chunk", [1024, 9])
@pytest.mark.parametrize("name", SIZES)
def test_logits_after_two_images_match_transformers(name, chunk, made, monkeypatch):
    monkeypatch.setattr(prompt, "CHUNK", chunk)
    monkeypatch.setattr(readers, "GEMMA_4_TOKENS", 6)
    clip, twin = load(made(name).path), made(name).twin
    tokens = clip.tokenize("What differs?", images=pictures(name))
    ids = [token for token, _ in tokens["language_model"][0]]
    got = teacher_forced(clip.engine, ids, len(ids) - 4, tokens.images)

    theirs, pixels = torch.tensor([ids]), [each[0].permute(2, 0, 1) for each in pictures(name)]
    for image in tokens.images:
        theirs[0, image.start : image.stop] = converted.IMAGE
    kinds = (theirs == converted.IMAGE).int()
    if name == "gemma3-4b":
        inputs = {"pixel_values": torch.stack(pixels) * 2 - 1, "token_type_ids": kinds}
    elif name.startswith("gemma4"):
        kind = transformers.Gemma4UnifiedImageProcessor if "12b" in name else transformers.Gemma4ImageProcessor
        inputs = {**kind(do_resize=False, max_soft_tokens=70)(pixels, do_rescale=False, return_tensors="pt")}
        inputs = {key: inputs[key] for key in ("pixel_values", "image_position_ids")} | {"mm_token_type_ids": kinds}
    else:
        patch, halves = twin.config.vision_config.patch_size, [0.5] * 3
        processor = transformers.Qwen2VLImageProcessor(patch_size=patch, image_mean=halves, image_std=halves)
        inputs = {**processor(pixels, do_rescale=False, return_tensors="pt"), "mm_token_type_ids": kinds}
    if name == "gemma4-12b":  # Left to itself it sees whole images in every layer, against its own docs and llama.cpp.
        stream = torch.empty(1, len(ids), 0)
        inputs["attention_mask"] = twin.create_masks_for_generate(twin.config, stream, None, None, None, kinds)
    expected = twin(theirs, **inputs).logits[0, -len(got) :]
    assert len(tokens.images) == 2 and worst_row(got, expected) < 1e-4


def test_llava_with_a_siglip_tower_matches_transformers(tmp_path):
    path, text_twin = language.miniature(tmp_path, "llama")
    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
    tower = transformers.SiglipVisionConfig(**tower, image_size=48, patch_size=14)
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=text_twin.config, image_token_index=0, vision_feature_select_strategy="full"
    )
    twin = converted.randomised(transformers.LlavaForConditionalGeneration, config)
    twin.model.language_model, twin.lm_head = text_twin.model, text_twin.lm_head
    sidecar, picture = converted.convert_llava_tower(twin, tmp_path), (photograph(1, 48, 48) * 255).round() / 255

    clip = load(path, sidecar)
    tokens = clip.tokenize("What is this?", image=picture)
    ids = [token for token, _ in tokens["language_model"][0]]
    expected = twin(torch.tensor([ids]), pixel_values=picture.permute(0, 3, 1, 2) * 2 - 1).logits[0]
    assert worst_row(teacher_forced(clip.engine, ids, len(ids) - 2, tokens.images), expected) < 1e-4
    with pytest.raises(ModelFileError, match="ends in an image: write some text"):
        run(clip, "Look: <image>", image=picture, use_default_template=False)
    with pytest.raises(ModelFileError, match="fits any Llama of its size: choose that file"):
        run(load(path), image=picture)


@pytest.mark.parametrize("size", [(512, 512), (301, 130), (1, 500), (480, 833), (100, 700)])
def test_gemma_4_scales_a_picture_as_transformers_does(size, made, monkeypatch):
    clip, picture, seen = load(made("gemma4-31b").path), torch.rand(1, *size, 3), []
    tower = clip._sight().patcher.model.vision_model
    monkeypatch.setattr(tower, "forward", lambda x: (seen.append(x.shape[2:]), x.new_ones(1, 1, 64))[1])
    clip.tokenize("Hi", image=picture)
    theirs = transformers.Gemma4ImageProcessor()(
        [picture[0].permute(2, 0, 1)], return_tensors="pt", input_data_format="channels_first"
    )
    across, down = (theirs.image_position_ids[0].amax(0) + 1).tolist()
    assert seen == [(16 * down, 16 * across)]


@pytest.fixture
def qwen(made):
    return load(made("qwen3-vl-4b").path)


def test_images_go_before_the_prompt_unless_it_places_them(qwen):
    def outline(text, **options):
        tokens = qwen.tokenize(text, image=torch.rand(2, 64, 64, 3), **options)
        ids = [token for token, _ in tokens["language_model"][0]]
        return qwen.decode([token for token in ids if token], False).replace("<|vision_start|><|vision_end|>", "#")

    assert outline("Hi").startswith("<|im_start|>user\n##Hi<|im_end|>")
    assert outline(f"a{QWEN}b{QWEN}").startswith("<|im_start|>user\na#b#<|im_end|>")
    assert outline(f"a{QWEN}b{QWEN}", skip_template=True) == "a#b#"
    for text, options in ((QWEN, {}), ("Hi", {"skip_template": True})):
        with pytest.raises(ModelFileError, match=r"got 2 image\(s\), and a prompt with . place.*write <\|vision_start"):
            outline(text, **options)


def test_a_text_is_the_same_whatever_image_came_before(qwen):
    first, second = pictures("qwen3-vl-4b")
    texts = [run(qwen), run(qwen, image=first), run(qwen, image=second)]
    assert len(set(texts)) == 3 and [run(qwen), run(qwen, image=first)] == texts[:2]


def test_transparency_grey_and_a_single_pixel_are_read(qwen):
    (picture, _), grey = pictures("qwen3-vl-4b"), torch.rand(1, 64, 64, 1)
    assert run(qwen, image=torch.cat([picture, torch.ones_like(picture[..., :1])], 3)) == run(qwen, image=picture)
    assert run(qwen, image=grey) == run(qwen, image=grey.repeat(1, 1, 1, 3))
    assert run(qwen, image=picture[:, :1, :1]) != run(qwen)


def test_a_batch_gets_a_caption_for_each_image(qwen):
    batch = torch.cat([photograph(1, 64, 64), torch.zeros(1, 64, 64, 3)])
    (texts,) = SearGenerateText.execute(qwen, "What is this?", image=batch, max_length=6, temperature=0).args
    assert texts == [run(qwen, image=picture[None]) for picture in batch] and texts[0] != texts[1]


def test_a_sidecar_that_is_missing_or_another_models_is_named(made, tmp_path):
    path, (picture, _) = shutil.copy(made("qwen3-vl-4b").path, tmp_path), pictures("qwen3-vl-4b")
    clip = load(path)
    with pytest.raises(ModelFileError, match="cannot read images, because it has no vision sidecar: put"):
        run(clip, image=picture)
    assert run(clip) and run(load(path, made("qwen3-vl-4b").sidecar), image=picture) != run(clip)
    with pytest.raises(ModelFileError, match=r"mmproj-F16.gguf' is the sidecar of a gemma3 model of width 2560"):
        load(path, made("gemma3-4b").sidecar)
    with pytest.raises(ModelFileError, match="not a vision sidecar"):
        load(path, path)


def test_a_model_without_the_sidecars_tokens_is_refused(tmp_path):
    files = converted.miniature(tmp_path, "gemma3-4b")
    with pytest.raises(ModelFileError, match="needs the token <start_of_image>"):
        load(files.path, files.sidecar)


@pytest.mark.parametrize("medium", ["video", "audio"])
def test_other_media_stay_an_error(qwen, medium):
    with pytest.raises(ModelFileError, match=f"got {medium} input: disconnect"):
        run(qwen, **{medium: torch.zeros(1, 8, 8, 3)})
