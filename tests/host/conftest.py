import contextlib
import functools
import gc
import json
from pathlib import Path

import comfy.model_management
import comfy.sd1_clip
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import measure, weights
from support import converted, encoders, oracle_weights
from support.patching import SHAPES
from support.workflows import ProbedServer


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory):
    # float32 on a GPU too, so that results can be compared closely. Dynamic VRAM is on there, by default.
    with ProbedServer(tmp_path_factory.mktemp("comfyui"), "--fp32-unet") as running:
        yield running


@pytest.fixture(scope="module")
def server(shared_server):
    yield shared_server
    # ComfyUI fails on a folder that it has listed and that has gone. Windows keeps a file that is mapped.
    for path in filter(Path.is_file, list(shared_server.base.glob("models/**/*"))):
        with contextlib.suppress(PermissionError):
            path.unlink()


@pytest.fixture(scope="module")
def made(module_folder):
    """`converted.miniature` by name, made once."""
    make = functools.cache(lambda name: converted.miniature(module_folder("encoder"), name))
    with encoders.small_vocabularies(converted.VOCABULARY):
        yield make
    make.cache_clear()


@pytest.fixture(scope="session")
def packed_file(tmp_path_factory):
    """A miniature Flux. `dense_file` has its decoded weights."""
    return weights.write_gguf(tmp_path_factory.mktemp("flux") / "flux.gguf", SHAPES, "Q8_0")


@pytest.fixture(scope="session")
def dense_file(packed_file):
    safetensors.torch.save_file(oracle_weights(packed_file), path := packed_file.with_suffix(".safetensors"))
    return path


@pytest.fixture(autouse=True)
def as_comfyui_runs_nodes():
    # The server collects between prompts. A dropped model that is collected while the next one loads
    # shortens the list that the host's free_memory is walking.
    if torch.cuda.is_available():
        gc.collect()
    with torch.inference_mode():
        yield


@pytest.fixture(autouse=True)
def small_inputs_stay_fused(monkeypatch):
    """On a GPU, whether a miniature VAE is fused would otherwise depend on a race."""
    monkeypatch.setattr("comfy_sear.host.fusion.vae.race.SMALL_PIXELS", 0)


@pytest.fixture
def exact_float32():
    with measure.exact_float32():
        yield


@pytest.fixture
def float32_models(monkeypatch):
    """As the server's --fp32-unet."""
    monkeypatch.setattr(comfy.model_management.args, "fp32_unet", True)


@pytest.fixture
def bf16_models(monkeypatch, float32_models):
    """Stored and computed in bf16, also on a CPU."""
    monkeypatch.setattr(comfy.model_management.args, "fp32_unet", False)
    monkeypatch.setattr(comfy.model_management.args, "bf16_unet", True)
    monkeypatch.setattr(comfy.model_management, "should_use_bf16", lambda *args, **kwargs: True)


@pytest.fixture
def clip_shapes(monkeypatch):
    """CLIP-L with two layers, as published: without a projection."""
    read = json.load
    monkeypatch.setattr(
        json, "load", lambda file: read(file) | {"num_hidden_layers": 2} if "sd1_clip" in file.name else read(file)
    )
    shapes = {k: tuple(v.shape) for k, v in comfy.sd1_clip.SDClipModel(device="meta").transformer.state_dict().items()}
    return {key: shape for key, shape in shapes.items() if key != "text_projection.weight"}
