"""SearLoadVAE's files, and the trained VAEs of Stable Diffusion."""

import os

import comfy.sd
import gguf
import huggingface_hub
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import vaes
from comfy_sear.cli import main
from comfy_sear.gguf import ModelFileError
from comfy_sear.host.server import WorkflowError
from comfy_sear.host.vae import loading
from support import GPU, assert_triton_ran, error, oracle_decode, ops, write_file
from support.vaes import assert_within_strict, decoded, fused, notes, photograph
from support.workflows import new_work, node

pytestmark = pytest.mark.usefixtures("exact_float32")


def write(path, family, tensors, shapes=None):
    def describe(writer):
        for key, value in family.metadata.items():
            writer.add_string(key, value)
        for name, shape in (shapes or {}).items():
            writer.add_array(f"comfy.gguf.orig_shape.{name}", list(shape))

    return str(write_file(path, tensors, "pig", describe))


def as_ggml_stores_it(weight):
    """With at most four axes, and no unit ones beside a single other."""
    if weight.dim() == 5:
        return weight.flatten(0, 1)
    return weight.flatten() if weight.numel() == max(weight.shape, default=1) else weight


@pytest.mark.parametrize("form", ["safetensors", "five axes", "four axes"])
@pytest.mark.parametrize("name", ["flux2", "wan2.1", "hunyuan1.5", "ltx", "h3"])
def test_a_file_loads_to_the_weights_that_it_was_made_from(name, form, tmp_path):
    family, path = vaes.FAMILIES[name], str(tmp_path / "vae.safetensors")
    weights = vaes.weights(family, True)
    if form == "safetensors":
        safetensors.torch.save_file({f"vae.{key}": value for key, value in weights.items()}, path, family.metadata)
    else:
        stored = torch.atleast_1d if form == "five axes" else as_ggml_stores_it
        path = write(tmp_path / "vae.gguf", family, {key: stored(value) for key, value in weights.items()})
    with vaes.sized(family, True):
        vae = loading.load(path, "float32")
    loaded = vae.get_sd()
    assert type(vae) is comfy.sd.VAE and loaded.keys() == weights.keys()
    assert all(torch.equal(loaded[key], value.float()) for key, value in weights.items())
    assert decoded(fused(vae), vae.encode(photograph(1, 64, 64))).isfinite().all() and not notes("passed through")


def test_quantised_convolutions_and_the_chosen_dtype(tmp_path, caplog):
    family = vaes.FAMILIES["wan2.1"]
    weights = vaes.weights(family, True)
    shapes = {key: value.shape for key, value in weights.items() if value.numel() % 256 == 0}
    packed = {
        key: gguf.quantize(weights[key].float().view(-1, 256).numpy(), gguf.GGMLQuantizationType.Q8_0) for key in shapes
    }
    path = write(
        tmp_path / "vae.gguf", family, {**weights, **{key: (raw, "Q8_0") for key, raw in packed.items()}}, shapes
    )
    with vaes.sized(family, True):
        vae = loading.load(path, "float16")
        assert vae.patcher.cached_patcher_init[0](path, "float16").model.conv1.weight.dtype == torch.float16
    assert vae.vae_dtype == torch.float16 and packed and "does not run" not in caplog.text
    for key, raw in packed.items():
        assert torch.equal(vae.get_sd()[key], oracle_decode(torch.from_numpy(raw), "Q8_0").half().view(shapes[key]))


def test_a_decoder_alone_loads_and_a_doubtful_dtype_is_logged(tmp_path, caplog):
    family = vaes.FAMILIES["sd"]
    weights = {key: value for key, value in vaes.weights(family, True).items() if key.startswith("decoder.")}
    with vaes.sized(family, True):
        vae = loading.load(write(tmp_path / "vae.gguf", family, weights), "float16")
    assert vae.latent_channels == 16 and "does not run" in caplog.text


def damaged(changes):
    def make(path):
        weights = {**vaes.weights(vaes.FAMILIES["sd"], True), **changes}
        write_file(path, {key: value for key, value in weights.items() if value is not None})

    return make


BAD_FILES = {
    "lacks the tensor 'decoder.conv_out.bias'": ("gguf", damaged({"decoder.conv_out.bias": None})),
    "does not fit the model": ("gguf", damaged({"decoder.conv_out.weight": torch.ones(32, 3, 3, 3)})),
    "holds no VAE": ("gguf", lambda path: write_file(path, {"token_embd.weight": np.ones((2, 2), np.float32)})),
    "holds no VAE that": ("safetensors", lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path)),
    "cannot be read": ("safetensors", lambda path: path.write_text("<html>")),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path):
    suffix, make = BAD_FILES[cause]
    make(tmp_path / f"bad.{suffix}")
    with vaes.sized(vaes.FAMILIES["sd"], True), pytest.raises(ModelFileError, match=f"^'bad.{suffix}' {cause}"):
        loading.load(str(tmp_path / f"bad.{suffix}"))


def test_the_benchmark_refuses_a_file_that_is_not_there(tmp_path, capsys):
    assert main(["bench", "vae", "--file", str(tmp_path / "absent")]) == 1 and "give --file" in capsys.readouterr().err
    assert main(["bench", "--file", __file__]) == 1 and "is for the vae suite" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["wan2.1", "h3", "ltx"])
def test_through_the_server(server, family):
    """On a GPU, that is with dynamic VRAM."""
    vae, clip = (
        node("MiniatureVAE", family=family),
        node("EmptyImage", width=64, height=64, batch_size=9, color=0x4080C0),
    )
    _, before = server.compute(clip)
    (pixels, report), (expected, _) = (
        server.compute(node("VAEDecode", samples=node("VAEEncode", pixels=clip, vae=v), vae=v))
        for v in (node("SearFuseVAE", vae=vae, backend="triton"), vae)
    )
    assert error(pixels, expected) < (3e-2 if GPU and family != "h3" else 5e-3 if GPU else 1e-5)  # bf16, fp16, fp32
    used = new_work(before, report)
    assert used and {block["status"] for block in report["blocks"]} == {"fused"}
    if GPU:
        assert_triton_ran(used)


@pytest.fixture(scope="module")
def trained():
    """Stability AI's fine-tuned VAE for Stable Diffusion 1, in the diffusers format."""
    if "SEAR_TRAINED_VAE" in os.environ:
        return os.environ["SEAR_TRAINED_VAE"]
    try:
        return huggingface_hub.hf_hub_download("stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors")
    except OSError as error:
        pytest.skip(f"stabilityai/sd-vae-ft-mse could not be downloaded: {error}")


def test_a_trained_vae_matches_stock_on_a_photograph(trained):
    stock, pixels = loading.load(trained, "float32"), photograph(1, 96, 128)
    ours, latent = fused(stock), stock.encode(pixels)
    image = ours.decode(latent)
    print(f"trained: latents {error(ours.encode(pixels), latent):.1e}, pixels {error(image, stock.decode(latent)):.1e}")
    assert error(ours.encode(pixels), latent) < 1e-4 and error(image, stock.decode(latent)) < 1e-4
    assert error(image, pixels) < 0.25 and ops("conv3d") and not notes("passed through")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_trained_vae_stays_within_strict_on_a_photograph(trained, dtype):
    exact, half = loading.load(trained, "float32"), loading.load(trained, dtype)
    assert_within_strict(exact, half, fused(half, "triton"), photograph(1, 504, 504))
    assert_triton_ran(ops())


def test_the_loader_node_matches_the_stock_loader_and_survives_a_bad_file(server, trained):
    name = "trained" + os.path.splitext(trained)[1]
    server.place("vae", name).symlink_to(os.path.realpath(trained))
    server.place("vae", "empty.gguf").write_bytes(b"")
    image = node("EmptyImage", width=32, height=32, batch_size=1, color=0x4080C0)

    def encode(loader, **inputs):
        return server.compute(node("VAEEncode", pixels=image, vae=node(loader, **inputs)))

    with pytest.raises(WorkflowError, match=r"'empty\.gguf' is empty"):
        encode("SearLoadVAE", vae_name="empty.gguf")
    latent, report = encode("SearLoadVAE", vae_name=name)
    assert {"model": "SD/Flux", "block": "encoder", "status": "fused", "reason": ""} in report["blocks"]
    assert error(latent, encode("VAELoader", vae_name=name)[0]) < (5e-2 if GPU else 1e-4)  # bf16 on a GPU
