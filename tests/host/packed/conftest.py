"""A miniature Flux and a miniature T5 from GGUF files, each with the stock model on its decoded weights."""

import comfy.model_management
import comfy.sd
import pytest
import torch
from comfy.cli_args import args

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.host.load import diffusion, text_encoder
from support import DEVICE, oracle_weights
from support.patching import SHAPES, stock_t5


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(args, "fp32_unet", True)
    monkeypatch.setitem(comfy.model_management.LORA_COMPUTE_DTYPES, DEVICE, torch.float32)
    yield
    comfy.model_management.unload_all_models()


@pytest.fixture(scope="session")
def path(tmp_path_factory):
    return weights.write_gguf(tmp_path_factory.mktemp("flux") / "flux.gguf", SHAPES, "Q4_K")


@pytest.fixture(scope="session")
def values(path):
    return oracle_weights(path)


@pytest.fixture
def ours(path):
    return diffusion.load(str(path), Settings())


@pytest.fixture
def twin(values):
    return comfy.sd.load_diffusion_model_state_dict(dict(values))


@pytest.fixture(scope="session")
def t5_path(tmp_path_factory):
    return weights.write_gguf(tmp_path_factory.mktemp("t5") / "t5.gguf", models.miniature_t5(), "Q8_0")


@pytest.fixture(scope="session")
def t5_values(t5_path):
    return oracle_weights(t5_path)


@pytest.fixture
def our_clip(t5_path):
    return text_encoder.load([str(t5_path)], "chroma", None, False, Settings())


@pytest.fixture
def twin_clip(t5_values):
    return stock_t5(t5_values)
