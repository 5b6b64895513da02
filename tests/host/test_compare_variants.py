"""What `comfy-sear compare` makes of workflows, by a real ComfyUI's node classes."""

import asyncio
import copy

import pytest

from comfy_sear.cli.compare.timing import warm_up
from comfy_sear.cli.compare.variants import modes, variants_of
from comfy_sear.cli.inputs import InputFiles
from comfy_sear.cli.plan import Plan
from comfy_sear.cli.workflows import BadInput, checked
from comfy_sear.headless.client import Client
from support.running import picture, write
from support.workflows import node

GGUF = node("SearLoadDiffusionModel", unet_name="compared.gguf", precision="fast")
STOCK = node("UNETLoader", unet_name="compared.safetensors", weight_dtype="fp8_e4m3fn")
STOCK_VAE = node("VAELoader", vae_name="compared.safetensors")


@pytest.fixture(scope="module")
def classes(server):
    for folder in ("diffusion_models", "vae"):
        for suffix in ("gguf", "safetensors"):
            server.place(folder, f"compared.{suffix}").touch()
    return asyncio.run(Client(server.url).request("/object_info"))


def drawing(model=GGUF, vae=STOCK_VAE, seed=7, **further):
    text = ["text", 0]
    nodes = {
        "model": model,
        "vae": vae,
        "clip": node("SearLoadTextEncoder", clip_name1="t5.gguf", type="wan"),
        "text": node("CLIPTextEncode", clip=["clip", 0], text="a pan"),
        "lora": node("LoraLoaderModelOnly", model=["model", 0], lora_name="a.safetensors", strength_model=1),
        "sampler": node("KSampler", model=["lora", 0], positive=text, negative=text, seed=seed),
        "decode": node("VAEDecode", samples=["sampler", 0], vae=["vae", 0]),
        "save": node("SaveImage", images=["decode", 0]),
    }
    return checked(copy.deepcopy(nodes | further))


def bare(each):
    return node(each["class_type"], **each["inputs"])


def plain(each):
    return node(each["class_type"], **each["inputs"], backend="torch")


def test_a_stock_workflow_is_its_own_sear_off(classes):
    workflow = drawing(STOCK, clip=node("CLIPLoader", clip_name="t5.safetensors", type="wan"))
    before = copy.deepcopy(workflow)
    off, *on = modes(workflow, classes).values()
    assert off == workflow == before
    for each, precision in zip(on, ("strict", "fast"), strict=True):
        found = {node["class_type"]: node["inputs"].get("precision") for node in each.values()}
        assert [found[f"SearLoad{kind}"] for kind in ("DiffusionModel", "TextEncoder", "VAE")] == [precision] * 3


def test_off_takes_stock_loaders_where_they_read_the_file_and_skips_fuse_nodes(classes):
    ours = node("SearLoadVAE", vae_name="compared.safetensors", precision="fast")
    fusing = {
        "loader": node("SearLoadDiffusionModel", **STOCK["inputs"], fuse=True),
        "once": node("SearFuseModel", model=["loader", 0]),
    }
    off = modes(drawing(node("SearFuseModel", model=["once", 0]), ours, **fusing), classes)["Sear off"]
    assert (bare(off["loader"]), bare(off["vae"])) == (STOCK, STOCK_VAE)
    assert off["lora"]["inputs"]["model"] == ["loader", 0] and not {"once", "model"} & off.keys()

    half = node("SearLoadVAE", vae_name="compared.safetensors", dtype="float16")
    off = modes(drawing(GGUF, half), classes)["Sear off"]
    assert (bare(off["model"]), bare(off["vae"])) == (plain(GGUF), plain(half))
    assert off["clip"]["inputs"]["backend"] == "torch"


def test_comfyui_ggufs_loader_is_off_only_where_that_pack_runs_it(classes):
    workflow = drawing(node("UnetLoaderGGUF", unet_name="compared.gguf"))
    ours = node("SearLoadDiffusionModel", unet_name="compared.gguf")
    assert bare(modes(workflow, classes)["Sear off"]["model"]) == plain(ours)
    theirs = classes | {"UnetLoaderGGUF": classes["UnetLoaderGGUF"] | {"python_module": "custom_nodes.ComfyUI-GGUF"}}
    off, strict, _ = modes(workflow, theirs).values()
    assert off["model"] == workflow["model"] and strict["model"]["class_type"] == ours["class_type"]

    linked = drawing(node("UnetLoaderGGUF", unet_name=["name", 0]), name=node("PrimitiveString", value="a.gguf"))
    with pytest.raises(BadInput, match="node model runs Sear, and cannot be switched off"):
        modes(linked, classes)
    with pytest.raises(BadInput, match="has no model that Sear could load or fuse"):
        modes(checked(picture()), classes)


@pytest.mark.parametrize(
    ("given", "settings", "seed", "expected"),
    [
        ([7, 9], [], None, [7, 7]),
        ([7, 9], [], 4, [4, 4]),
        ([7], [], 4, [4, 4, 4]),
        ([7], ["sampler.seed=1", "sampler.seed=2"], 4, [1, 2]),
        ([["number", 0], 9], [], None, [5, 5]),
        ([["number", 0], ["number", 0]], [], None, [["number", 0]] * 2),
        ([["number", 0]], ["number.value=1", "number.value=2"], 4, [["number", 0]] * 2),
        ([["random", 0]], [], None, [0, 0, 0]),
    ],
)
def test_all_runs_have_one_seed_unless_it_is_what_varies(given, settings, seed, expected, classes, tmp_path):
    sources = {"number": node("PrimitiveInt", value=5), "random": node("PrimitiveInt", value=-1)}
    paths = [write(tmp_path / f"{at}.json", **drawing(seed=each, **sources)) for at, each in enumerate(given)]
    jobs = Plan(paths, settings, [], None, repeats_vary=True).jobs(classes, InputFiles(lambda name: None, "own"))
    variants = variants_of(list(jobs), classes, seed)
    assert [each.workflow["sampler"]["inputs"]["seed"] for each in variants] == expected


def test_the_warm_up_leaves_only_models_and_their_inputs_for_the_timed_run(classes):
    name = node("StringConcatenate", string_a=["stem", 0], string_b=".gguf", delimiter="")
    further = {
        "name": name,
        "stem": node("PrimitiveString", value="a"),
        "write": node("TextGenerate", clip=["clip", 0]),
    }
    workflow = drawing(node("SearLoadDiffusionModel", unet_name=["name", 0]), **further)
    run_again = {key for key, each in warm_up(workflow, classes).items() if each != workflow[key]}
    assert run_again == {"text", "write", "sampler", "decode", "save"}
