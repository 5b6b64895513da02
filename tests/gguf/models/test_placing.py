"""The inspector's word on a file's folder, and on its need of VRAM."""

import json
from pathlib import PurePosixPath, PureWindowsPath

import comfy.sd
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, vaes, weights
from comfy_sear.cli import main
from comfy_sear.dispatch import Settings
from comfy_sear.fused.runtime import card
from comfy_sear.gguf.inspection import inspect
from comfy_sear.gguf.models import placing
from comfy_sear.host.load import diffusion
from comfy_sear.nodes.inspection import SearInspectModel
from support import GPU
from support.loaders import listed


@pytest.fixture(scope="module")
def flux(module_folder):
    (folder := module_folder("comfy") / "models/vae/new").mkdir(parents=True)
    return weights.write_gguf(folder / "flux.gguf", models.flux(True), "Q4_K")


@pytest.fixture(scope="module")
def vae(module_folder):
    path = module_folder("files") / "ae.safetensors"
    safetensors.torch.save_file(vaes.weights(vaes.FAMILIES["sd"], False), path)
    return path


def test_the_need_is_what_comfyui_counts_once_the_model_is_loaded(flux, vae, tmp_path, monkeypatch):
    monkeypatch.setattr("comfy.model_management.unet_dtype", lambda *_, **__: torch.bfloat16)
    dense = tmp_path / "flux.safetensors"
    safetensors.torch.save_file({name: torch.zeros(shape) for name, shape in models.flux(True).items()}, dense)
    loaded = {
        flux: diffusion.load(str(flux), Settings()),
        dense: comfy.sd.load_diffusion_model(str(dense)),
        vae: comfy.sd.VAE(safetensors.torch.load_file(vae), dtype=torch.bfloat16).patcher,
    }
    for path, patcher in loaded.items():
        assert inspect(str(path))["vram"]["weights"] == pytest.approx(patcher.model_size(), rel=0.05), path


def test_it_fits_only_with_room_for_a_picture(flux, monkeypatch, capsys):
    need = inspect(str(flux))["vram"]["weights"]
    for size, fits, words in ((need + 2**31, True, "2.0 GiB they fit"), (need + 2**30, False, "they do not fit")):
        monkeypatch.setattr(card, "memory", lambda size=size: size)
        assert inspect(str(flux), card=size)["vram"] == {"weights": need, "card": size, "fits": fits}
        assert main(["inspect", str(flux)]) == 0 and words in capsys.readouterr().out


def test_the_command_notices_the_wrong_folder(flux, capsys, monkeypatch):
    monkeypatch.chdir(flux.parent)
    assert main(["inspect", flux.name, "--json"]) == 0
    (warning,) = json.loads(capsys.readouterr().out)["warnings"]
    assert "but lies in models/vae" in warning and "models/diffusion_models" in warning


def test_the_node_notices_it_too_and_knows_the_card(vae):
    with listed(vae) as name:
        report = json.loads(SearInspectModel.execute(f"diffusion_models/{name}")[0])
    assert "is a VAE" in report["warnings"][0] and report["vram"]["fits"] == (GPU or None)


@pytest.mark.parametrize("folder", ["diffusion_models", "unet", "checkpoints", "another_packs", None])
def test_a_right_or_unknown_folder_is_no_fault(folder, flux):
    assert inspect(str(flux), folder)["warnings"] == []


def test_which_folder_a_path_is_in():
    assert placing.folder_of(PureWindowsPath(r"D:\models\ComfyUI\Models\loras\flux\a.safetensors")) == "loras"
    assert placing.folder_of(PurePosixPath("/home/vae/models/a.gguf")) is None
