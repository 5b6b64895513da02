"""What the stock loaders take besides a file in their own folder, with those loaders as the oracle."""

import json

import folder_paths
import nodes
import pytest
import safetensors.torch
import torch
from comfy_extras import nodes_lt_audio

from comfy_sear.bench import vaes, weights
from comfy_sear.gguf import ModelFileError
from comfy_sear.host import folders, stamps
from comfy_sear.nodes.inputs import Files
from comfy_sear.nodes.loaders import SearLoadDiffusionModel, SearLoadTextEncoder, SearLoadVAE
from support import diffusion, error, loaders, noise, official_models, slow, small_models, write_file

pytestmark = pytest.mark.usefixtures("exact_float32")
FLUX, LTX = diffusion.FAMILIES["Flux 1"], diffusion.FAMILIES["LTX 2"]
CHECKPOINT, GEMMA = "ltx-2-19b-distilled.safetensors", "gemma_3_12B_it_fp4_mixed.safetensors"


@pytest.fixture
def models(tmp_path, monkeypatch):
    known = dict(folder_paths.folder_names_and_paths)
    for key in ("diffusion_models", "text_encoders", "vae", "checkpoints"):
        (tmp_path / key).mkdir()
        known[key] = [str(tmp_path / key)], known[key][1]
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", known)
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return tmp_path


def choices(node, name):
    return node.INPUT_TYPES()["required"][name][1]["options"]


def test_ltx_2s_checkpoint_gives_its_four_parts(models, float32_models):
    for folder, name in (("checkpoints", CHECKPOINT), ("text_encoders", GEMMA)):
        official_models.WRITERS[name](models / folder / name)
    with small_models.shrunk(vaes):
        model, _, video = nodes.CheckpointLoaderSimple().load_checkpoint(CHECKPOINT)
        audio = nodes_lt_audio.LTXVAudioVAELoader.execute(CHECKPOINT)[0]
        clip = nodes_lt_audio.LTXAVTextEncoderLoader.execute(GEMMA, CHECKPOINT)[0]
        our_model = SearLoadDiffusionModel.execute(CHECKPOINT)[0]
        our_video, our_audio = (SearLoadVAE.execute(CHECKPOINT, part=part)[0] for part in ("default", "audio"))
        our_clip = SearLoadTextEncoder.execute(GEMMA, "ltxv", CHECKPOINT)[0]
    assert error(diffusion.sample(our_model, LTX), diffusion.sample(model, LTX)) < 1e-5
    latent, sound = noise(1, 128, 1, 2, 2).cpu(), noise(1, 8, 3, 16).cpu()
    assert error(our_video.decode(latent), video.decode(latent)) < (1e-4 if video.vae_dtype == torch.float32 else 3e-2)
    assert torch.equal(our_audio.decode(sound), audio.decode(sound))
    ours, stock = (each.encode_from_tokens(each.tokenize("a copper pan")) for each in (our_clip, clip))
    assert torch.equal(ours, stock) and stock.std() > 0


def test_a_gguf_checkpoint_gives_its_audio_vae_and_one_without_it_is_refused(models):
    tensors, config = official_models.ltx_audio_vae(), json.dumps(official_models.AUDIO)
    others = official_models.under("vae.", official_models.vae("sd"))
    write_file(models / "checkpoints/a.gguf", tensors | others, configure=lambda out: out.add_string("config", config))
    loaded = SearLoadVAE.execute("a.gguf", part="audio")[0].get_sd()
    assert all(
        torch.equal(loaded[key.replace("audio_vae.", "autoencoder.")].cpu().half(), tensors[key]) for key in tensors
    )
    safetensors.torch.save_file(others, models / "checkpoints/b.safetensors")
    with pytest.raises(ModelFileError, match=r"'b.safetensors' holds no audio VAE of LTX 2: set part to default"):
        SearLoadVAE.execute("b.safetensors", part="audio")


def test_checkpoints_are_listed_last_are_watched_and_never_hide_a_loaders_own_file(models):
    for name in ("checkpoints/a.safetensors", "checkpoints/both.gguf", "checkpoints/c.ckpt", "vae/both.gguf"):
        (models / name).touch()
    assert choices(SearLoadVAE, "vae_name") == ["both.gguf", "a.safetensors", "pixel_space"]
    for node, name in ((SearLoadDiffusionModel, "unet_name"), (SearLoadTextEncoder, "clip_name1")):
        assert choices(node, name) == ["a.safetensors", "both.gguf"]
    assert stamps.loading("vae", "both.gguf") == str(models / "vae/both.gguf")
    assert folders.names("vae") == ["both.gguf"]
    before = SearLoadVAE.fingerprint_inputs("a.safetensors")
    (models / "checkpoints/a.safetensors").write_bytes(b"new")
    assert SearLoadVAE.fingerprint_inputs("a.safetensors") != before


def test_only_the_shards_of_a_listed_set_pass_as_choices():
    listed = Files(["a.gguf", "m-00001-of-00003.gguf"])
    assert "m-00003-of-00003.gguf" in listed and "a.gguf" in listed
    for name in ("m-00002-of-00004.gguf", "../m-00002-of-00003.gguf", "m-00004-of-00003.gguf", "b.gguf", None, 1):
        assert name not in listed


def test_weight_dtype_has_the_stock_choices():
    ours = SearLoadDiffusionModel.INPUT_TYPES()["optional"]
    assert list(ours)[-2:] == ["fuse", "weight_dtype"]
    assert ours["weight_dtype"][1]["options"] == nodes.UNETLoader.INPUT_TYPES()["required"]["weight_dtype"][0]


@pytest.mark.parametrize("weight_dtype", ["fp8_e4m3fn", slow("fp8_e4m3fn_fast"), "fp8_e5m2"])
def test_weight_dtype_gives_the_stock_loaders_model(tmp_path, weight_dtype):
    path = tmp_path / "flux.safetensors"
    safetensors.torch.save_file(official_models.dense(FLUX.shapes), path)
    stock, ours = loaders.load_stock(path, weight_dtype), loaders.load(path, weight_dtype=weight_dtype, fuse=False)
    expected = diffusion.sample(stock, FLUX)
    assert torch.equal(diffusion.sample(ours, FLUX), expected)
    assert ours.model.model_config.optimizations == stock.model.model_config.optimizations
    reload, arguments = ours.cached_patcher_init
    assert reload(*arguments, disable_dynamic=True).model_dtype() == stock.model_dtype() != torch.float16
    fused = diffusion.sample(loaders.load(path, weight_dtype=weight_dtype), FLUX)
    assert error(fused, expected) < error(diffusion.sample(loaders.load_stock(path), FLUX), expected) / 2


def test_weight_dtype_leaves_a_gguf_file_as_it_is(tmp_path):
    path = weights.write_gguf(tmp_path / "flux.gguf", FLUX.shapes, "Q8_0", "flux")
    results = (loaders.load(path, backend="torch", weight_dtype=each) for each in ("default", "fp8_e5m2"))
    assert torch.equal(*(diffusion.sample(model, FLUX) for model in results))
    with pytest.raises(ValueError, match="weight_dtype must be one of default, fp8_e4m3fn"):
        loaders.load(path, weight_dtype="fp4")


def test_pixel_space_is_the_stock_loaders():
    stock, ours = nodes.VAELoader().load_vae("pixel_space")[0], SearLoadVAE.execute("pixel_space")[0]
    picture = noise(1, 8, 12, 3).cpu().sigmoid()
    assert torch.equal(latent := ours.encode(picture), stock.encode(picture)) and latent.shape == (1, 3, 8, 12)
    assert torch.equal(ours.decode(latent), stock.decode(latent))
