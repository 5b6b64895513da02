"""What Sear makes of a ComfyUI that has lost or renamed something."""

import inspect
import pkgutil
import sys

import comfy.model_management
import comfy.model_patcher
import comfy.sd1_clip
import pytest
import torch

from comfy_sear.bench import models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import ModelFileError
from comfy_sear.host import names
from comfy_sear.host.guard import GuardedPatcher
from comfy_sear.host.load import diffusion, text_encoder
from comfy_sear.host.load.language import EnginePatcher
from comfy_sear.host.packed.patcher import PackedPatcher
from support.patching import SHAPES, run

PATCHER = "comfy.model_patcher.ModelPatcher"


@pytest.fixture(scope="module")
def used():
    return names.used()


@pytest.fixture
def rename(monkeypatch, used):
    monkeypatch.setattr(names, "used", lambda: used)  # the source stays as it is

    def rename(name):
        """In every class of the host's that has it, as a new version would."""
        owner_name, _, member = name.rpartition(".")
        owner = pkgutil.resolve_name(owner_name)
        for each in (*owner.__mro__, *owner.__subclasses__()) if inspect.isclass(owner) else [owner]:
            if member in vars(each) and not getattr(each, "__module__", "").startswith("comfy_sear"):
                monkeypatch.setattr(each, f"{member}_v2", vars(each)[member], raising=False)
                monkeypatch.delattr(each, member)

    return rename


def test_nothing_is_missing_from_this_comfyui():
    assert names.missing() == []


@pytest.mark.parametrize(
    "name",
    [
        "comfy.lora.calculate_shape",
        "folder_paths.get_full_path_or_raise",
        "comfy.weight_adapter.LoRAAdapter",  # imported by name
        "comfy.patcher_extension.WrappersMP.OUTER_SAMPLE",
        "comfy.model_management.ensure_pin_budget",  # through a local name
        "comfy.model_management.cuda_device_context",  # through one of two local names
        "comfy.sd.VAE.decode_tiled",
        f"{PATCHER}.get_combined_hook_patches",  # only called
        f"{PATCHER}.patch_hooks",  # overridden in a subclass of a subclass
        "comfy.ops.manual_cast.Conv2d.forward_comfy_cast_weights",  # which never calls the host's
        "comfy_api.latest.io.ComfyNode.fingerprint_inputs",
        "comfy.sd1_clip.SD1Tokenizer.tokenize_with_weights",
    ],
)
def test_a_renamed_name_is_reported(rename, name):
    rename(name)
    assert names.missing() == [name]


def test_a_lost_module_is_reported_once(rename, monkeypatch):
    rename("comfy.hooks")
    monkeypatch.setitem(sys.modules, "comfy.hooks", None)
    assert names.missing() == ["comfy.hooks"]


def test_what_is_optional_or_an_adapters_is_not_asked_for(rename, used):
    rename("comfy.text_encoders.flux.load_mistral_tokenizer")
    assert names.missing() == [] and not [name for name in used if name.startswith("comfy.ldm.wan")]


def test_every_method_that_the_patchers_override_is_checked(used):
    ours = {name for each in (GuardedPatcher, PackedPatcher, EnginePatcher) for name in vars(each)}
    overridden = {name for name in ours if inspect.isfunction(vars(comfy.model_patcher.ModelPatcher).get(name))}
    assert len(overridden) > 12 and {f"{PATCHER}.{name}" for name in overridden} <= used


@pytest.fixture(scope="module")
def flux(module_folder):
    return str(weights.write_gguf(module_folder("flux") / "flux.gguf", SHAPES, "Q8_0"))


@pytest.mark.parametrize("method", ["load", "patch_hook_weight_to_device", "partially_load"])
def test_a_model_does_not_load_if_its_patches_could_be_lost(rename, flux, method):
    rename(f"{PATCHER}.{method}")
    with pytest.raises(ModelFileError, match=rf"'flux\.gguf' cannot be run safely, .* has '{method}': update Sear"):
        diffusion.load(flux, Settings())


def test_a_model_runs_without_an_override_that_only_saves_time(rename, flux):
    expected = run(diffusion.load(flux, Settings()))
    rename(f"{PATCHER}.pin_weight_to_device")
    assert torch.equal(run(diffusion.load(flux, Settings())), expected)
    comfy.model_management.unload_all_models()


def test_an_encoder_does_not_load_if_its_results_would_go_unchecked(rename, tmp_path):
    path = weights.write_gguf(tmp_path / "t5.gguf", models.miniature_t5(), "Q8_0")
    rename("comfy.sd1_clip.SD1ClipModel.encode_token_weights")
    with pytest.raises(ModelFileError, match=r"'t5\.gguf' cannot be run safely, .* has 'encode_token_weights'"):
        text_encoder.load([str(path)], "chroma", None, False, Settings())
