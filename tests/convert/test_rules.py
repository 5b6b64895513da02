"""The rules, on workflows in the API's form. tests/web/test_convert.py holds them to ComfyUI's official workflows."""

import copy

import pytest

from comfy_sear.convert import api_form, matching, rules
from support.workflows import flatten, node


def planned(workflow, **files):
    return rules.plan(api_form.describe(workflow), files)


def converted(workflow, **files):
    given = copy.deepcopy(workflow)
    result = api_form.apply(workflow, planned(workflow, **files))
    assert workflow == given and not planned(result, **files).changes
    return result


def sampled(model):
    return flatten(node("KSampler", model=model))[0]


def types(workflow):
    return [each["class_type"] for each in workflow.values()]


@pytest.mark.parametrize(
    "old, new",
    [
        (
            node("UNETLoader", unet_name="sub\\A.SFT", weight_dtype="fp8_e5m2"),
            node("SearLoadDiffusionModel", unet_name="sub\\A.SFT", weight_dtype="fp8_e5m2"),
        ),
        (
            node("UnetLoaderGGUFAdvanced", unet_name="a.gguf", dequant_dtype="target", patch_on_device=False),
            node("SearLoadDiffusionModel", unet_name="a.gguf"),
        ),
        (
            node("CLIPLoader", clip_name="a.safetensors", type=["9", 0], device="cpu"),
            node("SearLoadTextEncoder", clip_name1="a.safetensors", type=["9", 0], device="cpu"),
        ),
        (
            node("TripleCLIPLoaderGGUF", clip_name1="a.gguf", clip_name2="b.gguf", clip_name3="c.sft"),
            node("SearLoadTextEncoder", clip_name1="a.gguf", clip_name2="b.gguf", clip_name3="c.sft", type="sd3"),
        ),
        (
            node("LTXAVTextEncoderLoader", text_encoder="a.sft", ckpt_name="b.sft", device="default"),
            node("SearLoadTextEncoder", clip_name1="a.sft", clip_name2="b.sft", device="default", type="ltxv"),
        ),
        (node("VAELoader", vae_name="pixel_space"), node("SearLoadVAE", vae_name="pixel_space")),
        (node("VAELoader", vae_name=None), node("SearLoadVAE", vae_name=None)),
    ],
)
def test_a_loader_is_replaced_under_its_id_and_title(old, new):
    others = {"_meta": {"title": "Mine"}, "a field of another tool": 1}
    assert converted({"5:2": old | others}) == {"5:2": new | others}


@pytest.mark.parametrize(
    "loader, files, reason",
    [
        (node("UNETLoader", unet_name="a.ckpt"), {}, "'a.ckpt' is not a GGUF or safetensors file"),
        (node("UNETLoader", unet_name=node("Chooser")), {}, "another node chooses its unet_name"),
        (node("UNETLoader", unet_name="a.sft", later=1), {}, "Sear's loader has no input later"),
        (node("UNETLoader"), {}, "it has no file name as unet_name"),
        (node("UnetLoaderGGUFAdvanced", unet_name="a.gguf", patch_dtype=node("Chooser")), {}, "no input patch_dtype"),
        (node("UnetLoaderGGUF", unet_name="a.gguf"), {"unet_gguf": ["a.gguf"]}, "is outside models/diffusion_models"),
        (node("CheckpointLoaderSimple", ckpt_name="a.ckpt"), {}, "it loads a whole checkpoint"),
        (node("TheirLoader", file="a.gguf"), {}, "Sear has no loader like it"),
    ],
)
def test_a_loader_that_must_stay_gets_a_fuse_node(loader, files, reason):
    workflow = sampled(loader)
    (step,) = planned(workflow, **files).changes
    result = converted(workflow, **files)
    fuse = result[result[list(workflow)[-1]]["inputs"]["model"][0]]
    assert reason in step.text and result[step.node] == workflow[step.node]
    assert (fuse["class_type"], fuse["inputs"]) == ("SearFuseModel", {"model": [step.node, 0]})


@pytest.mark.parametrize(
    "loader, files, reason",
    [
        (node("VAELoader", vae_name="taef1"), {}, "preview VAEs"),
        (node("VAELoader", vae_name="lighttaew2_1.safetensors"), {}, "preview VAEs"),
        (node("LTXVAudioVAELoader", ckpt_name="a.sft"), {}, "audio VAEs"),
        (node("CLIPLoader", clip_name="a.bin", type="wan"), {}, "'a.bin' is not a GGUF"),
        (
            node("LTXAVTextEncoderLoader", text_encoder="a.sft", ckpt_name="b.sft"),
            {"text_encoders": ["b.sft"], "checkpoints": ["b.sft"]},
            "models/text_encoders has another file named 'b.sft'",
        ),
    ],
)
def test_a_loader_that_would_gain_nothing_or_load_another_file_is_left(loader, files, reason):
    workflow = flatten(node("Reader", vae=loader))[0]
    (step,) = planned(workflow, **files).kept
    assert reason in step.text and converted(workflow, **files) == workflow


def test_each_used_output_of_a_checkpoint_is_fused_once_for_all_its_readers():
    workflow = {
        "7:40": node("CheckpointLoaderSimple", ckpt_name="a.sft"),
        "41": node("LoraLoader", model=["7:40", 0], clip=["7:40", 1], lora_name="b.safetensors"),
        "x": node("KSampler", model=["41", 0]),
        "y": node("Anything", one=["7:40", 2], other=["7:40", 2], size=[7, 40]),
        "z": node("CheckpointLoaderSimple", ckpt_name="unused.sft"),
    }
    result = converted(workflow)
    assert types(result) == [*types(workflow), "SearFuseModel", "SearFuseVAE"]
    assert result["41"]["inputs"] == workflow["41"]["inputs"] | {"model": ["42", 0]}
    assert result["y"]["inputs"] == {"one": ["43", 0], "other": ["43", 0], "size": [7, 40]}
    assert result["43"]["inputs"] == {"vae": ["7:40", 2]}


@pytest.mark.parametrize(
    "workflow",
    [
        sampled(node("SearFuseModel", model=node("TheirPatch", model=node("CheckpointLoaderSimple")), rope=False)),
        sampled(node("TheirLora", model=node("SearLoadDiffusionModel", unet_name="a.sft"), lora="b.safetensors")),
        sampled(node("FromPipe", pipe=node("TheirPipe", file="a.safetensors"))),
        flatten(node("WanVideoSampler", model=node("WanVideoModelLoader", model="a.safetensors")))[0],
        {"1": node("KSampler", model=["gone", 0]), "2": node("KSampler", model=["2", 0])},
    ],
    ids=["fused further on", "a patch", "a pipe", "a type of its own", "broken links"],
)
def test_nothing_is_added(workflow):
    assert converted(workflow) == workflow


PUBLISHED = {
    "flux1-dev.safetensors": "flux1-dev-Q4_K_S.gguf",
    "flux1-schnell-fp8.safetensors": "sub/flux1-schnell-IQ4_XS.gguf",
    "wan2.2_t2v_high_noise_14B_fp8_scaled.safetensors": "Wan2.2-T2V-A14B-HighNoise-Q4_K_M.gguf",
    "wan2.2_t2v_low_noise_14B_fp8_scaled.safetensors": "Wan2.2-T2V-A14B-LowNoise-Q8_0.gguf",
    "wan2.1_t2v_14B_fp16.safetensors": "wan2.1-t2v-14b-Q4_K_M.gguf",
    "wan2.1_i2v_480p_14B_fp16.safetensors": "wan2.1-i2v-14b-480p-Q5_K_S.gguf",
    "qwen_image_edit_2511_fp8mixed.safetensors": "qwen-image-edit-2511-Q4_K_M.gguf",
    "z_image_turbo_int8_convrot.safetensors": "z_image_turbo-Q5_K_M.GGUF",
    "t5xxl_fp8_e4m3fn_scaled.safetensors": "t5-v1_1-xxl-encoder-Q5_K_M.gguf",
    "umt5_xxl_fp8_e4m3fn_scaled.safetensors": "umt5-xxl-encoder-Q5_K_M.gguf",
    "qwen_2.5_vl_7b_fp8_scaled.safetensors": "Qwen2.5-VL-7B-Instruct-UD-Q4_K_XL.gguf",
    "qwen_3_4b.safetensors": "Qwen3-4B-Q8_0.gguf",
    "gemma_3_12B_it_fp4_mixed.safetensors": "gemma-3-12b-it-Q4_0-00001-of-00002.gguf",
}
NEAR_MISSES = [
    *("flux1-kontext-dev-Q4_K_S.gguf", "flux2-dev-Q4_K_S.gguf", "Wan2.2-I2V-A14B-HighNoise-Q4_K_M.gguf"),
    *("wan2.1-t2v-1.3b-Q8_0.gguf", "wan2.1-i2v-14b-720p-Q5_K_S.gguf", "qwen-image-edit-2509-Q4_K_M.gguf"),
    *("Qwen_Image_Edit-Q8_0.gguf", "z_image-Q8_0.gguf", "Qwen2.5-VL-7B-Instruct-mmproj-BF16.gguf"),
    *("Qwen3-4B-Instruct-2507-Q8_0.gguf", "Qwen3-14B-Q8_0.gguf", "Qwen3-VL-4B-Instruct-Q8_0.gguf", "Q8_0.gguf"),
    *("gemma-3-12b-it-Q4_0-00002-of-00002.gguf", "gemma-3-12b-it-abliterated-Q4_0.gguf", "flux1-dev-fp8.safetensors"),
]


def test_each_file_matches_its_own_gguf_version_and_no_other():
    present = [*PUBLISHED.values(), *NEAR_MISSES]
    assert {name: matching.gguf_versions(name, present) for name in PUBLISHED} == {
        name: [version] for name, version in PUBLISHED.items()
    }
    assert matching.gguf_versions("fp16.safetensors", present) == []


def test_offers_come_most_exact_first_and_only_for_sears_loaders():
    present = ["a-F16.gguf", "a-Q4_K_M.gguf", "a-Q8_0.gguf"]
    loaders = [
        node("UNETLoader", unet_name="a.safetensors"),
        node("SearLoadDiffusionModel", unet_name="a_bf16.safetensors"),
        node("UnetLoaderGGUF", unet_name="a-Q4_K_M.gguf"),
        node("UNETLoader", unet_name="a.ckpt"),
    ]
    offers = planned(flatten(*loaders)[0], diffusion_models=[*present, "a.safetensors"]).offers
    assert [(offer.node, offer.present, offer.choices) for offer in offers] == [
        ("0", True, present[::-1]),
        ("1", False, present[::-1]),
    ]
