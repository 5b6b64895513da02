"""ComfyUI's ControlNets that take weights from the diffusion model."""

import comfy.cldm.cldm
import comfy.controlnet
import comfy.ldm.modules.diffusionmodules.mmdit
import comfy.model_management
import comfy.ops
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import models, weights
from support import error
from support.diffusion import FAMILIES, load, sample, twin, twin_weights, write_flattened

pytestmark = pytest.mark.usefixtures("exact_float32", "float32_models")


def test_a_control_lora_builds_on_packed_weights(tmp_path, monkeypatch):
    family = FAMILIES["SD 1.5"]
    family.narrow(monkeypatch)
    path = write_flattened(tmp_path / "model.gguf", family)
    sizes = {key: value for key, value in family.sizes.items() if key != "out_channels"}
    shapes = models.declared_shapes(comfy.cldm.cldm.ControlNet, **sizes, hint_channels=3)
    own = {key: shape for key, shape in shapes.items() if key not in family.shapes}
    own |= {"middle_block.0.in_layers.2.up": (128, 4, 1, 1), "middle_block.0.in_layers.2.down": (4, 128, 3, 3)}
    control = comfy.controlnet.ControlLora({key: weights.random_dense(key, shape) for key, shape in own.items()})
    control.set_cond_hint(weights.random_dense("hint", (1, 3, 64, 64)))
    ours = load(path)
    result = sample(ours, family, control=control.copy())
    assert error(result, sample(twin(path, family), family, control=control.copy())) < 1e-5
    assert error(result, sample(ours, family)) > 0.02


def test_a_state_dict_gives_values_counts_packed_bytes_and_cannot_be_written_or_saved(tmp_path):
    family = FAMILIES["SD3"]
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0")
    embedder, values = load(path).model.diffusion_model.y_embedder, twin_weights(path, family.shapes)
    copy = comfy.ldm.modules.diffusionmodules.mmdit.VectorEmbedder(2048, 256, operations=comfy.ops.disable_weight_init)
    copy.load_state_dict(embedder.state_dict())  # as the SD3.5 ControlNets do
    assert all(torch.equal(value, values[f"y_embedder.{key}"]) for key, value in copy.state_dict().items())
    assert comfy.model_management.module_size(embedder) == (2048 + 256) * 256 * 34 // 32 + 2 * 256 * 4
    with pytest.raises(RuntimeError, match="in place"):
        embedder.state_dict()["mlp.0.weight"].mul_(2)
    with pytest.raises(RuntimeError, match="use ComfyUI's save nodes"):
        safetensors.torch.save_file(embedder.state_dict(), tmp_path / "saved.safetensors")
