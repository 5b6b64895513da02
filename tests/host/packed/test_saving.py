"""The stock nodes that save and merge, on GGUF models and on their dequantised twins."""

import comfy.sd
import folder_paths
import pytest
import safetensors.torch
import torch
from comfy_extras import nodes_lora_extract
from comfy_extras import nodes_model_merging as merging

from comfy_sear.bench import vaes
from support import DEVICE, error
from support.patching import DORA, LAYER, LOKR, LORA, T5_LORA, adapt, encode, factors, predict, run, tensors

BIAS = tensors(LAYER, diff_b=(256,))


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Takes the one file that a node has just saved."""
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))

    def take():
        (file,) = (tmp_path / "output").iterdir()
        saved = safetensors.torch.load(file.read_bytes())
        file.unlink()
        return saved

    return take


def assert_alike(saved, expected):
    torch.testing.assert_close(saved, expected, rtol=1e-5, atol=1e-6)


def adapt_clip(clip):
    return comfy.sd.load_lora_for_models(None, clip, T5_LORA, 0, 0.5)[1]


def test_a_saved_model_has_its_patches_and_loads_in_the_stock_loader(ours, twin, written):
    stem = "diffusion_model.img_in"
    wider = {**factors(stem, 256, 128), f"{stem}.reshape_weight": torch.tensor([256, 128])}
    for loras in ([wider], [DORA, BIAS, factors("diffusion_model.txt_in", 256, 512)]):
        files = []
        for model in (twin, ours):
            merging.ModelSave().save(adapted := adapt(model, *loras), "model")
            files.append(written())
        assert_alike(files[1], files[0])
    assert error(run(comfy.sd.load_diffusion_model_state_dict(dict(files[1]))), expected := run(adapted)) < 1e-5

    adapted.partially_unload(adapted.offload_device, adapted.model_size())
    offloaded = safetensors.torch.load(safetensors.torch.save(adapted.state_dict_for_saving()))
    assert_alike(offloaded, files[0])
    assert error(predict(adapted), expected) < 1e-6


def test_a_checkpoint_and_a_text_encoder(ours, twin, our_clip, twin_clip, written):
    vae, files = vaes.build(vaes.FAMILIES["sd"], miniature=True), []
    for model, clip in ((ours, our_clip), (twin, twin_clip)):
        merging.CheckpointSave().save(adapt(model, LORA), adapt_clip(clip), vae, "checkpoint")
        files.append(written())
        merging.CLIPSave().save(clip, "clip")
        files.append(written())
    assert_alike(files[0], files[2])
    torch.testing.assert_close(files[1], files[3], rtol=0, atol=0)


def test_merged_text_encoders(our_clip, twin_clip):
    def merged(first, second):
        return encode(merging.CLIPMergeSimple().merge(first, adapt_clip(second), 0.4)[0])

    plain, mixed = (
        encode(our_clip),
        [merged(our_clip, twin_clip), merged(twin_clip, our_clip), merged(our_clip, our_clip)],
    )
    expected = encode(comfy.sd.load_lora_for_models(None, twin_clip, T5_LORA, 0, 0.5 * 0.6)[1])
    assert all(error(result, expected) < 1e-4 * error(plain, expected) for result in mixed)
    assert torch.equal(encode(our_clip), plain)


def test_an_extracted_lora_is_the_change_that_was_made(ours, twin, written):
    files = []
    for model in (ours, twin):
        (difference,) = merging.ModelSubtract().merge(adapt(model, LOKR, BIAS), model, 1.0)
        nodes_lora_extract.LoraSave.execute("lora", 4, "full_diff", True, difference)
        files.append(written())
    torch.testing.assert_close(*files)
    expected = run(adapt(ours, LOKR, BIAS))
    extracted = comfy.sd.load_lora_for_models(ours, None, files[0], 1.0, 0)[0]
    assert error(run(extracted), expected) < 1e-3 * error(run(ours), expected)  # the file is float16


def test_extraction_from_layers_that_are_offloaded(ours, twin):
    for key in (f"{LAYER}.weight", "diffusion_model.txt_in.weight"):
        got, expected = (adapt(m, LORA).patch_weight_to_device(key, DEVICE, return_weight=True) for m in (ours, twin))
        assert type(got) is torch.Tensor and error(got, expected) < 1e-6
