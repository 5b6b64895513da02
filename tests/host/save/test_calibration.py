"""Sear Calibrate, Sear Importance and Sear Save GGUF, in process and in a running ComfyUI."""

import uuid

import comfy.sd
import gguf
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models
from comfy_sear.gguf.making import imatrix
from comfy_sear.headless.scratch_install import WorkflowError
from comfy_sear.host.fusion import dit
from comfy_sear.host.save import calibration, saving
from support import diffusion, error
from support.making import dense, quantised, save
from support.workflows import flatten, node, sampler


@pytest.mark.usefixtures("float32_models", "exact_float32")
@pytest.mark.parametrize("name", ["Flux 1", "SD 1.5"])
def test_the_sums_are_those_of_each_layers_inputs_and_the_picture_stays(name, models_folder, monkeypatch):
    (family := diffusion.FAMILIES[name]).narrow(monkeypatch)
    source = save(models_folder / "in.safetensors", dense(family.shapes, torch.float32))
    stock, seen = comfy.sd.load_diffusion_model(str(source)), {}
    layers = {path: each for path, each in stock.model.diffusion_model.named_modules() if hasattr(each, "weight")}
    for path, layer in layers.items():
        layer.register_forward_pre_hook(lambda _, args, path=path: seen.setdefault(path, []).append(args[0].clone()))
    expected = diffusion.sample(stock, family)

    plain = dit.fuse(comfy.sd.load_diffusion_model(str(source)))
    model = calibration.calibrating(plain)
    assert error(diffusion.sample(model, family), expected) < 1e-4
    diffusion.sample(plain, family, text_scale=9)
    found = calibration.importance_of(model)
    for path, layer in layers.items():
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            axis, inputs = -1 if isinstance(layer, torch.nn.Linear) else 1, found.layers[f"{path}.weight"]
            rows = torch.cat([x.movedim(axis, -1).flatten(0, -2) for x in seen[path]]).cpu()
            means = (inputs.squares / inputs.rows).view(layer.weight.shape[1], -1)
            assert inputs.rows == len(rows) and error(means, rows.square().mean(0)[:, None].expand_as(means)) < 1e-4
            assert means.numel() == layer.weight[0].numel()

    made = saving.save(plain, "Q4_0", "", found)
    by_command = quantised(source, "--type", "Q4_0", "--imatrix", found.path)
    assert made.weighted == len(made.errors) > 0
    ours, theirs = (
        {each.name: each.data.tobytes() for each in gguf.GGUFReader(p).tensors} for p in (made.path, by_command)
    )
    assert ours == theirs and by_command.read_bytes() != quantised(source, "--type", "Q4_0", name="b.gguf").read_bytes()


def sampled(model, seed):
    latent = sampler(model, models.MINIATURE_TEXT_WIDTH, node("EmptySD3LatentImage", width=32, height=32, batch_size=1))
    latent["inputs"]["seed"] = seed
    return latent


@pytest.fixture
def model(server):
    path = server.place("diffusion_models", f"{uuid.uuid4().hex}.safetensors")
    safetensors.torch.save_file(dense(models.flux(miniature=True)), path)
    return node("SearLoadDiffusionModel", unet_name=path.name)


def test_a_graph_calibrates_saves_and_the_loader_lists_the_file(server, model):
    calibrating = node("SearCalibrate", model=model)
    importance = node("SearImportance", model=calibrating, after=sampled(calibrating, 1))
    graph, (key,) = flatten(node("SearSaveGGUF", model=calibrating, type="Q5_0", importance=importance))
    (text,) = server.run(graph)[key]["text"]
    name = model["inputs"]["unet_name"].replace(".safetensors", "-Q5_0.gguf")
    assert text.startswith(f"{name}: ") and "quantised tensors had importance" in text
    (result, _), (expected, _) = (
        server.compute(sampled(each, 1)) for each in (node("SearLoadDiffusionModel", unet_name=name), model)
    )
    assert 0 < error(result, expected) < 0.05


def test_the_importance_is_that_of_the_samplers_before_it_whether_or_not_they_are_cached(server, model):
    calibrating = node("SearCalibrate", model=model)

    def squares(*seeds):
        first, *others = (sampled(calibrating, seed) for seed in seeds)
        after = node("LatentBlend", samples1=first, samples2=others[0], blend_factor=0.5) if others else first
        graph, (key,) = flatten(node("SearImportance", model=calibrating, after=after))
        name = server.run(graph)[key]["text"][0].partition("saved in ")[2]
        return imatrix.read(str(server.base / name)).layers["img_in.weight"].squares

    one, one_and_two, one_and_three, four = squares(1), squares(1, 2), squares(1, 3), squares(4)
    three_and_five, five = squares(3, 5), squares(5)
    assert error(one_and_three - one, three_and_five - five) < 1e-5
    assert error(one_and_two, one_and_three) > 1e-2 and 0.5 < four.sum() / one.sum() < 1.5

    for given, after, words in ((model, model, "has not come through"), (calibrating, model, "nothing was sampled")):
        with pytest.raises(WorkflowError, match=words):
            server.run(flatten(node("SearImportance", model=given, after=after))[0])
