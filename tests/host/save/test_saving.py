"""What Sear Save GGUF writes, against the weights that ComfyUI itself merges, and where it writes."""

import json

import comfy.model_management
import comfy.sd
import gguf
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfy_sear.bench import weights
from comfy_sear.host.save import saving
from support import diffusion, error, oracle_weights
from support.making import dense, save, types, values

FLUX = diffusion.FAMILIES["Flux 1"]
LAYER = "double_blocks.0.img_mlp.0.weight"
pytestmark = pytest.mark.usefixtures("float32_models", "exact_float32", "models_folder")


def stock(tensors=None):
    return comfy.sd.load_diffusion_model_state_dict(tensors or dense(FLUX.shapes, torch.float32))


def with_lora(model, strength=1.0, seed=""):
    return comfy.sd.load_lora_for_models(model, None, weights.random_lora(FLUX.shapes, seed=seed), strength, 0)[0]


def saved(model, kind="BF16", prefix=""):
    return saving.save(model, kind, prefix, None).path


def merged(model):
    """As ComfyUI holds them once it has loaded the model."""
    comfy.model_management.load_models_gpu([model], force_full_load=True, force_patch_weights=True)
    return {name: value.cpu().clone() for name, value in model.model.diffusion_model.state_dict().items()}


def assert_holds(path, expected):
    got, kinds = values(path), types(path)
    assert got.keys() == expected.keys()
    for name, value in got.items():
        assert error(value, expected[name]) < (2**-8 if kinds[name] == "BF16" else 1e-6), name


def test_loras_and_a_merge_are_applied_whichever_clone_is_loaded():
    base, other = stock(), stock({name: value.flip(0) for name, value in dense(FLUX.shapes, torch.float32).items()})
    model = with_lora(base)
    model.add_patches(with_lora(other, seed="b").get_key_patches("diffusion_model."), 0.25, 0.75)
    plain, expected = merged(base), merged(model)
    assert error(expected[LAYER], plain[LAYER]) > 0.1
    assert_holds(saved(base), plain)
    merged(with_lora(base, seed="c"))
    assert_holds(saved(model), expected)
    assert error(merged(base)[LAYER], plain[LAYER]) == 0


def test_a_gguf_model_keeps_its_bytes_where_nothing_changed_and_a_small_lora_survives(tmp_path):
    path = weights.write_gguf(tmp_path / "flux-Q4_K_S.gguf", FLUX.shapes, "Q4_K")
    model, before = diffusion.load(path), oracle_weights(path)
    copy = saved(model, "Q8_0")
    assert copy.name == "flux-Q8_0.gguf" and types(copy)[LAYER] == "Q4_K"
    assert torch.equal(values(copy)[LAYER], before[LAYER])

    change = merged(with_lora(stock(dict(before)), 0.02))[LAYER] - before[LAYER]
    made = saving.save(with_lora(model, 0.02), "Q4_K", "", None)
    kept = ((values(made.path)[LAYER] - before[LAYER]) * change).sum() / change.square().sum()
    assert made.path.name == "flux-merged-Q4_K.gguf" and 0.85 < kept < 1.15
    assert types(made.path)[LAYER] != "Q4_K" and "would round their LoRAs away" in "".join(made.lines())


@pytest.mark.parametrize(
    ("layout", "description", "options"),
    [
        ("TensorCoreFP8Layout", {"format": "float8_e4m3fn"}, {"scale": "recalculate"}),
        (
            "TensorWiseINT8Layout",
            {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64},
            {"per_channel": True, "convrot": True, "convrot_groupsize": 64},
        ),
    ],
)
def test_comfyuis_own_formats_are_decoded_under_a_lora(layout, description, options, tmp_path, monkeypatch):
    # On a GPU, ComfyUI would load the rest of such a file in 16 bits, whatever its flags say.
    monkeypatch.setattr(comfy.model_management, "unet_manual_cast", lambda *_, **__: torch.float32)
    tensors = dense(FLUX.shapes, torch.float32)
    weight = QuantizedTensor.from_float(tensors[LAYER], layout, **options)
    stated = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
    file = tensors | weight.state_dict(LAYER) | {LAYER.replace("weight", "comfy_quant"): stated}
    model = comfy.sd.load_diffusion_model(str(save(tmp_path / "in.safetensors", file)))
    assert isinstance(model.model.diffusion_model.get_parameter(LAYER), QuantizedTensor)
    decoded = stock(tensors | {LAYER: weight.dequantize()})
    assert_holds(saved(model), merged(decoded))
    assert_holds(saved(with_lora(model)), merged(with_lora(decoded)))


def test_a_patch_that_resizes_a_layer_is_saved_at_the_new_size():
    model, change = stock(), weights.random_dense("wider", (256, 128))
    model.add_patches({"diffusion_model.img_in.weight": ("diff", (change, {"pad_weight": True}))})
    path = saved(model)
    assert_holds(path, merged(model))
    assert diffusion.load(path).model.diffusion_model.img_in.in_features == 128


@pytest.mark.parametrize(
    "markers",
    [
        {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)},
        {"edm_mean": torch.zeros(1, 4, 1, 1), "edm_std": torch.ones(1, 4, 1, 1)},
        {"edm_vpred.sigma_max": torch.tensor(90.0), "edm_vpred.sigma_min": torch.tensor(0.25)},
    ],
)
def test_sdxl_keeps_its_way_of_sampling(markers, monkeypatch):
    (family := diffusion.FAMILIES["SDXL"]).narrow(monkeypatch)
    model = stock(dense(family.shapes) | markers)
    again = diffusion.load(saved(model)).model
    assert again.model_type == model.model.model_type != stock(dense(family.shapes)).model.model_type
    assert torch.equal(again.model_sampling.sigmas, model.model.model_sampling.sigmas)


def test_a_change_that_is_no_weight_is_refused_and_not_left_out(models_folder):
    bypassed = comfy.sd.load_bypass_lora_for_models(stock(), None, weights.random_lora(FLUX.shapes), 1, 0)[0]
    replaced = stock()
    replaced.add_object_patch("diffusion_model.img_in", torch.nn.Linear(64, 256))
    for model, words in ((bypassed, "has a bypass LoRA"), (replaced, "has had its part .* replaced")):
        with pytest.raises(ValueError, match=words):
            saved(model)
    assert not list(models_folder.iterdir())


@pytest.mark.parametrize(
    "prefix", ["../a", "a/../../b", "/tmp/a", "C:\\a", "\\\\host\\share\\a", "..\\a", "a/", "a\x00b", "nul", ".git/a"]
)
def test_the_prefix_cannot_leave_the_folder(prefix, tmp_path):
    with pytest.raises(ValueError, match="is not a name within models/diffusion_models"):
        saved(stock(), prefix=prefix)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_no_file_is_replaced_or_hidden(models_folder):
    (theirs := models_folder.with_name("unet") / "crème/a-BF16.gguf").parent.mkdir(parents=True)
    theirs.write_bytes(b"theirs")
    paths = [saved(stock(), prefix=prefix) for prefix in ("crème/a", "crème\\a.gguf")]
    assert paths == [models_folder / f"crème/a-BF16-{count}.gguf" for count in (2, 3)]
    assert theirs.read_bytes() == b"theirs" and paths[0].read_bytes() == paths[1].read_bytes()


def test_cancel_leaves_nothing(models_folder, monkeypatch):
    write = gguf.GGUFWriter.write_tensor_data

    def then_cancel(*args):
        write(*args)
        comfy.model_management.interrupt_current_processing()

    monkeypatch.setattr(gguf.GGUFWriter, "write_tensor_data", then_cancel)
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        saved(stock(), prefix="new/folder/a")
    assert not list(models_folder.iterdir())
