"""The steps suite. test_benchmark.py runs its miniatures; here its full sizes run on tensors that have no data."""

import collections
import gc
import json
import weakref

import comfy.model_detection
import comfy.model_patcher
import comfy.sd
import comfy_extras.nodes_minimax_h3
import folder_paths
import pytest
import torch
from torch.utils._pytree import tree_map_only

from comfy_sear.bench import STEP_MODELS, Sweep, measure, miniatures, steps, weights
from comfy_sear.bench.sampling import Sampler
from comfy_sear.bench.workloads import WORKLOADS
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile
from comfy_sear.host.load import diffusion, ltx2
from comfy_sear.nodes import SearFuseModel
from support import DEVICE, run_python

CPU, META = weights.CPU, torch.device("meta")
# The host's class, billions of weights, and how often a step attends from so many tokens to so many.
FULL_SIZE = {
    "flux": ("Flux", 11.9, {(4608, 4608): 57}),
    "flux-outliers": ("Flux", 11.9, {(4608, 4608): 57}),
    "qwen": ("QwenImage", 10.2, {(4224, 4224): 30}),
    "z-image": ("ZImage", 6.2, {(4224, 4224): 30, (4096, 4096): 2, (128, 128): 2}),
    "krea2": ("Krea2", 12.8, {(4224, 4224): 28, (12, 12): 2, (128, 128): 2}),
    "sdxl": ("SDXL", 2.6, {(4096, 4096): 10, (4096, 77): 10, (1024, 1024): 60, (1024, 77): 60}),
    "wan": ("WAN21_T2V", 14.3, {(32760, 32760): 40, (32760, 512): 40}),
    "wan720": ("WAN21_T2V", 0.94, {(75600, 75600): 2, (75600, 512): 2}),
    "h3": ("MiniMaxH3", 3.9, {(37838, 37838): 8}),
    "ltx2": (
        "LTXAV", 10.3,
        dict.fromkeys([(14080, 14080), (14080, 1024), (14080, 127), (127, 127), (127, 1024), (127, 14080)], 24),
    ),
}  # fmt: skip


class WithoutData(torch.nn.Module):
    """Lets a sampler on the CPU call a network on the meta device, and hides its weights from the patcher."""

    def __init__(self, network):
        super().__init__()
        vars(self).update(network=network, dtype=network.dtype)

    def __getattr__(self, name):
        value = getattr(self.network, name)
        return (lambda *args, **kwargs: self.call(value, args, kwargs)) if name == "preprocess_text_embeds" else value

    def forward(self, x, timestep, transformer_options, **kwargs):
        if type(self.network).__name__ != "MiniMaxH3Model":  # which reads its value
            timestep = tree_map_only(torch.Tensor, lambda t: t.to(META), timestep)
        return self.call(
            lambda x, **more: self.network(x, timestep, transformer_options=transformer_options, **more), [x], kwargs
        )

    @staticmethod
    def call(function, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(META), (args, kwargs))
        return tree_map_only(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype), function(*args, **kwargs))


def test_the_command_offers_every_workload_and_peer():
    families, variants = map(set, zip(*map(steps._parts, STEP_MODELS), strict=True))
    assert families == set(WORKLOADS) == set(FULL_SIZE) and variants == {"", *steps.VARIANTS}


@pytest.mark.parametrize("name", FULL_SIZE)
def test_comfyui_builds_the_model_whose_shapes_a_full_size_file_has(name):
    """As `dense_twin` builds it on a GPU: with a default device that is not the CPU."""
    workload, (host, billions, _) = WORKLOADS[name](False), FULL_SIZE[name]
    blanks, options = weights.blanks(workload.shapes, torch.bfloat16, META), {"offload_device": META}
    with META:
        model = comfy.sd.load_diffusion_model_state_dict(blanks, options, dict(workload.metadata)).model
    built = model.diffusion_model.state_dict()
    assert type(model.model_config).__name__ == host
    assert {key: tuple(value.shape) for key, value in built.items()} == workload.shapes
    assert sum(value.numel() for value in built.values()) / 1e9 == pytest.approx(billions, abs=0.05)


@pytest.mark.cpu
@pytest.mark.parametrize("name", FULL_SIZE)
def test_ksampler_takes_the_full_size_latent_and_prompt(name, monkeypatch):
    workload, attended = WORKLOADS[name](False), collections.Counter()
    blanks = weights.blanks(workload.shapes, torch.bfloat16, META)
    config = comfy.model_detection.model_config_from_unet(blanks, "", metadata=workload.metadata)
    config.set_inference_dtype(torch.bfloat16, None)
    model = config.get_model(blanks, "", device=META)
    model.diffusion_model = WithoutData(model.diffusion_model.to(META))
    model.memory_usage_factor = 0  # or it would split a batch for want of RAM
    patcher = comfy.model_patcher.ModelPatcher(model, CPU, CPU)

    def attention(original, q, k, *args, **kwargs):
        attended[q.shape[-2], k.shape[-2]] += 1
        return miniatures.torch_attention(original, q, k, *args, **kwargs)

    patcher.model_options["transformer_options"]["optimized_attention_override"] = attention
    monkeypatch.setattr(
        "comfy.model_management.get_free_memory", lambda _=None, both=False: (1e12,) * 2 if both else 1e12
    )
    work = workload.works[0]
    with torch.inference_mode():
        prediction = work.sampler.predict(patcher)
        assert attended == FULL_SIZE[name][2]
        assert len(prediction) == sum(
            torch.Size(shape).numel() for shape in (work.sampler.latent, work.sampler.sound) if shape
        )


def test_h3s_latents_are_those_of_its_node():
    (work,) = WORKLOADS["h3"](False).works
    for sampler, frames in ((work.sampler, 124), (work.short, 5)):
        latent = comfy_extras.nodes_minimax_h3.EmptyMiniMaxH3LatentAV.execute(1344, 768, frames)[0]["samples"]
        assert [part.shape for part in latent.unbind()] == [sampler.latent, sampler.sound]


def test_ltx_2_has_the_settings_that_the_loader_knows_for_its_release():
    workload, supplied = WORKLOADS["ltx2"](False), {}
    ltx2.supply_config("ltx.gguf", workload.shapes, supplied)
    ours, released = (json.loads(each["config"])["transformer"] for each in (workload.metadata, supplied))
    assert released.pop("connector_num_layers") == 2 and released.items() <= ours.items()


def test_krea_2s_norms_scale_by_about_one(tmp_path):
    """They add 1 to what is stored. At twice the scale, bf16 is too far from float32 to check by."""
    file = GGUFFile(WORKLOADS["krea2"](True).write(tmp_path / "krea.gguf", CPU))
    norm = diffusion.load(str(file.path), Settings()).model.diffusion_model.blocks[0].prenorm
    scales = norm(torch.ones(256))
    assert scales.mean().item() == pytest.approx(1, abs=0.05) and scales.std().item() == pytest.approx(0.2, abs=0.05)


@pytest.fixture
def suite(tmp_path, monkeypatch):
    """Runs it on these models, and gives its rows' names and its failures."""
    folders, suffixes = folder_paths.folder_names_and_paths["diffusion_models"]
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "diffusion_models", ([*folders], suffixes))

    def run(*models):
        job = measure.Job(tmp_path, DEVICE, True, Sweep(models=models))
        with torch.inference_mode():
            return [row.work for row in steps.run(job)], job.failures

    return run


def test_a_failure_costs_only_its_own_rows_and_frees_its_models(suite, monkeypatch, tmp_path):
    loaded, load, run = [], diffusion.load, Sampler.run

    def watched(path, *args, **kwargs):
        if path.endswith("h3.gguf"):
            raise torch.OutOfMemoryError("no room")
        loaded.append(weakref.ref((patcher := load(path, *args, **kwargs)).model))
        return patcher

    def astray_at_full_size(sampler, model):
        result = run(sampler, model)
        loaded.append(weakref.ref(model.model))
        wrong = sampler.text_width == 4096 and hasattr(model.model, "sear_packed")
        return result._replace(prediction=result.prediction * 1.05) if wrong else result

    monkeypatch.setattr(diffusion, "load", watched)
    monkeypatch.setattr(Sampler, "run", astray_at_full_size)
    rows, (raised, wrong) = suite("h3", "wan", "krea2")
    assert raised == "h3 raised OutOfMemoryError('no room')"
    assert wrong.startswith("wrong result in Wan 14B, 81x480x832, Q4_K, strict: the full size is")
    assert rows == ["Wan 14B, 81x480x832, Q4_K, fast", *(f"Krea 2, 1024x1024, Q4_K, {p}" for p in ("strict", "fast"))]
    gc.collect()
    assert loaded and not any(model() for model in loaded) and not list((tmp_path / "steps").iterdir())


def test_a_model_that_should_be_fused_and_is_not_gets_no_row(suite, monkeypatch):
    monkeypatch.setattr(SearFuseModel, "execute", lambda model: [model])
    rows, (failure,) = suite("flux-int8")
    assert rows == ["Flux.1, 1024x1024, ComfyUI's int8 file"] and failure.endswith("file, fused: no block was fused")


def test_the_command_saves_the_other_rows_and_then_fails(tmp_path):
    script = (
        "import sys; from comfy_sear.cli import main; from comfy_sear.bench import weights\n"
        "write = weights.write_gguf\n"
        "weights.write_gguf = lambda path, *args: 1 / 0 if path.stem == 'wan' else write(path, *args)\n"
        "sys.exit(main('bench steps lookup --miniature --json out.json --models wan krea2'.split()))"
    )
    done = run_python(tmp_path, "-c", script)
    results = json.loads((tmp_path / "out.json").read_text())
    assert done.returncode == 1 and "some rows are missing:\n  wan raised ZeroDivisionError" in done.stderr
    assert [row["work"][:6] for row in results["rows"] if row["suite"] == "steps"] == ["Krea 2"] * 2
    assert results["finished"] == ["lookup"] and len(results["failures"]) == 1


@pytest.mark.slow
@pytest.mark.cpu  # on a GPU, test_benchmark.py runs them
@pytest.mark.parametrize("name", ["qwen", "z-image"])
def test_the_miniatures_of_a_fixed_width(name, suite):
    rows, failures = suite(name)
    assert [row.rpartition(" ")[2] for row in rows] == ["strict", "fast"] and not failures
