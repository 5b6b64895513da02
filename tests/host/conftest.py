import pytest
import torch

from support.workflows import ProbedServer


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    # float32 on a GPU too, so that results can be compared closely. Dynamic VRAM is on there, by default.
    with ProbedServer(tmp_path_factory.mktemp("comfyui"), "--fp32-unet") as running:
        yield running


@pytest.fixture(autouse=True)
def as_comfyui_runs_nodes():
    with torch.inference_mode():
        yield
