"""Files that are replaced between prompts, or while one runs, on a real server."""

import os
import shutil
import threading

import pytest
import torch

from comfy_sear.bench import models, weights
from comfy_sear.headless.scratch_install import WorkflowError
from support import language
from support.generation import generate, text_node
from support.workflows import flatten, node, sampler

IMAGE = node("EmptySD3LatentImage", width=32, height=32, batch_size=1)


def through_a_link(name):
    text = node("PrimitiveString", value=name)
    return node("ComfySwitchNode", switch=True, on_true=text, on_false=text)


def in_place(source, target):
    """As `cp -p` does, of a file with the same size and date."""
    before = target.stat()
    shutil.copyfile(source, target)
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def by_renaming(source, target):
    before = target.stat()
    os.utime(part := shutil.copy(source, target.with_suffix(".part")), ns=(before.st_atime_ns, before.st_mtime_ns))
    os.replace(part, target)


def two_versions(server, folder, stem, shapes, changed):
    """They differ in a few bytes of one vector."""
    first = weights.write_gguf(server.place(folder, f"{stem}-a.gguf"), shapes, "Q8_0")
    content, vector = first.read_bytes(), weights.random_dense(changed, shapes[changed])
    second = server.place(folder, f"{stem}-b.gguf")
    second.write_bytes(content.replace(vector.numpy().tobytes(), (-vector).numpy().tobytes()))
    return first, second


def flux(class_type):
    def graph(name):
        return sampler(node(class_type, unet_name=name), models.MINIATURE_TEXT_WIDTH, IMAGE, steps=1)

    return "diffusion_models", models.flux(miniature=True), "final_layer.linear.bias", graph


def t5(class_type, field):
    def graph(name):
        return node("CLIPTextEncode", clip=node(class_type, type="chroma", **{field: name}), text="a pan")

    return "text_encoders", models.miniature_t5(layers=1), "encoder.final_layer_norm.weight", graph


LOADERS = {
    "diffusion": lambda: flux("SearLoadDiffusionModel"),
    "diffusion alias": lambda: flux("UnetLoaderGGUF"),
    "encoder": lambda: t5("SearLoadTextEncoder", "clip_name1"),
    "encoder alias": lambda: t5("CLIPLoaderGGUF", "clip_name"),
}


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be replaced")
@pytest.mark.parametrize(("loader", "linked"), [("diffusion", False), *((loader, True) for loader in LOADERS)])
def test_a_replaced_file_gives_the_new_models_result(server, loader, linked):
    folder, shapes, changed, graph = LOADERS[loader]()
    versions = two_versions(server, folder, f"{loader}{linked}", shapes, changed)
    expected = [server.compute(graph(path.name))[0] for path in versions]
    assert not torch.equal(*expected)
    path = shutil.copy(versions[0], server.place(folder, f"{loader}{linked}.gguf"))
    used = graph(through_a_link(path.name) if linked else path.name)
    assert torch.equal(server.compute(used)[0], expected[0])
    for replace, at in ((in_place, 1), (by_renaming, 0)):
        replace(versions[at], path)
        assert torch.equal(server.compute(used)[0], expected[at])


def test_an_unchanged_file_behind_a_link_stays_cached(server):
    path = weights.write_gguf(server.place("diffusion_models", "kept.gguf"), models.flux(miniature=True), "Q8_0")
    graph, [saved] = flatten(node("SaveTensor", value=flux("SearLoadDiffusionModel")[3](through_a_link(path.name))))
    first = server.run(graph)[saved]
    weights.write_gguf(server.place("diffusion_models", "unrelated.gguf"), {"a": (2,)}, "Q8_0")
    assert server.run(graph)[saved] == first  # which has a random name


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file shrink")
def test_copying_the_same_bytes_over_a_generating_model_fails_that_prompt_only(server, tmp_path):
    source, _ = language.miniature(tmp_path, "llama", type_name="Q8_0")
    path = shutil.copy(source, server.place("LLM", "rewritten.gguf"))
    clip = node("SearLoadLanguageModel", model_name=through_a_link(path.name), backend="torch")
    expected, _ = generate(server, text_node(clip, "a pan", 4))
    ended = threading.Event()

    def copy_again_and_again():
        while not ended.wait(0.005):
            if "TextGenerate" in str(server.request("/queue")["queue_running"]) and not ended.wait(0.3):
                while not ended.is_set():
                    shutil.copyfile(source, path)

    writer = threading.Thread(target=copy_again_and_again)
    writer.start()
    try:
        with pytest.raises(WorkflowError, match=r"'rewritten\.gguf' has changed on disk since it was loaded"):
            generate(server, text_node(clip, "a pan", 4000))
    finally:
        ended.set()
        writer.join()
    assert generate(server, text_node(clip, "a pan", 4))[0] == expected
