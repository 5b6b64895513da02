"""A miniature Flux in a GGUF file, and its decoded weights in a safetensors file."""

import pytest
import safetensors.torch

from comfy_sear.bench import weights
from support import oracle_weights
from support.patching import SHAPES


@pytest.fixture(scope="session")
def packed_file(tmp_path_factory):
    return weights.write_gguf(tmp_path_factory.mktemp("flux") / "flux.gguf", SHAPES, "Q8_0")


@pytest.fixture(scope="session")
def dense_file(packed_file):
    safetensors.torch.save_file(oracle_weights(packed_file), path := packed_file.with_suffix(".safetensors"))
    return path
