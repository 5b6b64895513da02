"""Files made by the command and by Sear Save GGUF load as the same model, in Sear and in ComfyUI-GGUF."""

import asyncio
import os
import sys
from pathlib import Path

import comfy.sd
import folder_paths
import nodes
import pytest

from comfy_sear.host.save import saving
from support import diffusion, error
from support.making import dense, keys, quantised, save, types, values

INCUMBENT = os.environ.get("SEAR_INCUMBENT")
pytestmark = pytest.mark.usefixtures("float32_models", "exact_float32")


@pytest.fixture(params=diffusion.FAMILIES)
def family(request, monkeypatch):
    family = diffusion.FAMILIES[request.param]
    family.narrow(monkeypatch)
    return family


@pytest.fixture(params=["command", "node"])
def made(request, family, models_folder):
    """(the file, the model that it was made from)"""
    source = save(models_folder / "source.safetensors", dense(family.shapes), family.metadata)
    model = comfy.sd.load_diffusion_model(str(source))
    by_node = request.param == "node"
    return saving.save(model, "Q8_0", "", None).path if by_node else quantised(source), model


def stock_twin(path, family):
    return comfy.sd.load_diffusion_model_state_dict(values(path), metadata=family.metadata)


def test_sear_loads_it(made, family):
    path, original = made
    loaded = diffusion.load(path)
    result = diffusion.sample(loaded, family)
    assert type(loaded.model.model_config).__name__ == family.host and "Q8_0" in types(path).values()
    assert error(result, diffusion.sample(stock_twin(path, family), family)) < 1e-4
    assert 0 < error(result, diffusion.sample(original, family)) < 0.03
    assert ("config" in keys(path)) == bool(family.config)


@pytest.mark.skipif(not INCUMBENT, reason="needs SEAR_INCUMBENT to name a ComfyUI-GGUF checkout")
def test_comfyui_gguf_loads_it(made, family, monkeypatch):
    if family.host == "MiniMaxH3":
        pytest.skip("ComfyUI-GGUF does not know this family")
    if family.config and "metadata=" not in Path(INCUMBENT, "nodes.py").read_text(encoding="utf-8"):
        pytest.skip("this version of ComfyUI-GGUF reads no config")
    monkeypatch.setattr(nodes, "NODE_CLASS_MAPPINGS", dict(nodes.NODE_CLASS_MAPPINGS))
    monkeypatch.setattr(nodes, "NODE_DISPLAY_NAME_MAPPINGS", {})
    for name in [name for name in sys.modules if Path(INCUMBENT).name in name]:
        monkeypatch.delitem(sys.modules, name)
    folder_paths.folder_names_and_paths.pop("unet_gguf", None)
    assert asyncio.run(nodes.load_custom_node(INCUMBENT, set()))
    (loaded,) = nodes.NODE_CLASS_MAPPINGS["UnetLoaderGGUF"]().load_unet(made[0].name)
    expected = diffusion.sample(stock_twin(made[0], family), family)
    assert error(diffusion.sample(loaded, family), expected) < 5e-3  # it decodes in float16
    with pytest.raises(ValueError, match="another pack's own format"):
        saving.save(loaded, "Q4_0", "", None)


@pytest.mark.parametrize("name", diffusion.DIFFUSERS_NAMES)
def test_diffusers_names_become_comfyuis(name, tmp_path):
    family, source = (
        diffusion.FAMILIES[name],
        save(tmp_path / "in.safetensors", dense(diffusion.diffusers_shapes(name))),
    )
    path = quantised(source, "--type", "BF16")
    assert types(path).keys() == family.shapes.keys()
    expected = diffusion.sample(comfy.sd.load_diffusion_model(str(source)), family)
    assert error(diffusion.sample(diffusion.load(path), family), expected) < 1e-4
