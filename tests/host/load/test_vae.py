"""SearLoadVAE and its files."""

import comfy.sd
import gguf
import numpy as np
import pytest
import safetensors.torch
import torch

from comfy_sear.bench import Sweep, measure, vaes
from comfy_sear.bench import vae as suite
from comfy_sear.cli import main
from comfy_sear.gguf import ModelFileError
from comfy_sear.headless.scratch_install import WorkflowError
from comfy_sear.host.load import vae as loading
from support import DEVICE, GPU, assert_triton_ran, error, oracle_decode, write_file
from support.vaes import decoded, fused, notes, photograph
from support.workflows import fusion_states, new_work, node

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
    assert isinstance(vae, comfy.sd.VAE) and loaded.keys() - weights.keys() <= {"bn.num_batches_tracked"}
    assert all(torch.equal(loaded[key], value.float()) for key, value in weights.items())
    assert decoded(fused(vae), vae.encode(photograph(1, 64, 64))).isfinite().all() and not notes("passed through")


def test_quantised_convolutions_and_the_chosen_dtype(tmp_path):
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
        reload, arguments = vae.patcher.cached_patcher_init
        assert reload(*arguments).model.conv1.weight.dtype == torch.float16
    assert vae.vae_dtype == torch.float16 and packed
    for key, raw in packed.items():
        assert torch.equal(vae.get_sd()[key], oracle_decode(torch.from_numpy(raw), "Q8_0").half().view(shapes[key]))


def without(path, name, *parts):
    family = vaes.FAMILIES[name]
    weights = {key: value for key, value in vaes.weights(family, True).items() if not key.startswith(parts)}
    safetensors.torch.save_file(weights, path, family.metadata)
    with vaes.sized(family, True):
        return loading.load(str(path), "float32")


@pytest.mark.parametrize("name", ["sd", "flux2", "ltx", "hunyuan"])
def test_a_vae_without_its_encoder_decodes_and_refuses_to_encode(name, tmp_path):
    whole = without(tmp_path / "whole.safetensors", name, "nothing")
    half = without(tmp_path / "half.safetensors", name, "encoder.", "quant_conv.")
    pixels = photograph(1, 64, 64)
    latent = whole.encode(pixels)
    for wrap in (lambda vae: vae, fused):
        assert torch.equal(decoded(wrap(half), latent), decoded(wrap(whole), latent))
        for method in ("encode", "encode_tiled"):
            with pytest.raises(ModelFileError, match=r"^'half\.safetensors' is only a part of a VAE, without its enc"):
                getattr(wrap(half), method)(pixels)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("wan2.1", "conv2."),
        ("wan2.1", "encoder."),
        ("ltx", "per_channel_statistics.std-of-means"),
        ("flux2", "bn.running_var"),
    ],
)
def test_what_comfyui_cannot_do_without_is_named_at_load(name, lost, tmp_path):
    with pytest.raises(ModelFileError, match=f"^'vae.safetensors' lacks the tensor '{lost}"):
        without(tmp_path / "vae.safetensors", name, lost)


def test_an_overflow_in_a_dtype_that_comfyui_avoids_is_an_error(tmp_path):
    family = vaes.FAMILIES["sd"]
    with vaes.sized(family, True):
        vae = fused(loading.load(write(tmp_path / "vae.gguf", family, vaes.weights(family, True)), "float16"))
    latent = torch.ones(1, 16, 4, 4)
    assert vae.decode(latent).isfinite().all()
    with pytest.raises(ModelFileError, match=r"^'vae\.gguf' overflows in float16.*: set dtype to default"):
        vae.decode(1e5 * latent)


def damaged(changes):
    def make(path):
        weights = {**vaes.weights(vaes.FAMILIES["sd"], True), **changes}
        write_file(path, {key: value for key, value in weights.items() if value is not None})

    return make


BAD_FILES = {
    "lacks the tensor 'decoder.conv_out.bias'": ("gguf", damaged({"decoder.conv_out.bias": None})),
    "has the tensor 'decoder.conv_out.gain'": ("gguf", damaged({"decoder.conv_out.gain": torch.ones(3)})),
    "does not fit the model": ("gguf", damaged({"decoder.conv_out.weight": torch.ones(32, 3, 3, 3)})),
    "is a language model, not a VAE": (
        "gguf",
        lambda path: write_file(path, {"token_embd.weight": np.ones((2, 2), np.float32)}),
    ),
    "holds no VAE that": ("safetensors", lambda path: safetensors.torch.save_file({"a": torch.ones(1)}, path)),
    "is a web page": ("safetensors", lambda path: path.write_text("<html>")),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(cause, tmp_path):
    suffix, make = BAD_FILES[cause]
    make(tmp_path / f"bad.{suffix}")
    with vaes.sized(vaes.FAMILIES["sd"], True), pytest.raises(ModelFileError, match=f"^'bad.{suffix}' {cause}"):
        loading.load(str(tmp_path / f"bad.{suffix}"))


def test_the_benchmark_measures_a_users_file_and_refuses_one_that_is_not_fused(tmp_path):
    family, path = vaes.FAMILIES["wan2.1"], tmp_path / "own.safetensors"
    job = measure.Job(tmp_path, DEVICE, False, Sweep(file=path, size=(5, 16, 24)))
    safetensors.torch.save_file(vaes.weights(family, True), path)
    with vaes.sized(family, True):
        rows = list(suite.run(job))
    assert [row.work for row in rows] == ["Wan 2.1 encode, 5x16x24", "Wan 2.1 decode, 5x16x24"]
    assert all(row.ops and row.max_ratio is None for row in rows)
    path = tmp_path / "other.safetensors"
    safetensors.torch.save_file({"pixel_space_vae": torch.ones(1)}, path)
    with pytest.raises(ModelFileError, match="is not a VAE that Sear fuses"):
        list(suite.run(measure.Job(tmp_path, DEVICE, False, Sweep(file=path))))


def test_the_benchmark_refuses_a_file_that_is_not_there(tmp_path, capsys):
    assert main(["bench", "vae", "--file", str(tmp_path / "absent")]) == 1 and "give --file" in capsys.readouterr().err
    assert main(["bench", "--file", __file__]) == 1 and "is for the vae suite" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["wan2.1", "h3", "ltx"])
@pytest.mark.parametrize("known", [pytest.param(False, marks=pytest.mark.gpu), True], ids=["later ComfyUI", "this one"])
def test_through_the_server(server, family, known):
    """On a GPU, that is with dynamic VRAM."""
    vae, clip = (
        node("MiniatureVAE", family=family, known=known),
        node("EmptyImage", width=64, height=64, batch_size=9, color=0x4080C0),
    )
    _, before = server.compute(clip)
    (pixels, report), (expected, _) = (
        server.compute(node("VAEDecode", samples=node("VAEEncode", pixels=clip, vae=v), vae=v))
        for v in (node("SearFuseVAE", vae=vae, backend="triton"), vae)
    )
    assert error(pixels, expected) < (3e-2 if GPU and family != "h3" else 5e-3 if GPU else 1e-5)  # bf16, fp16, fp32
    used = new_work(before, report)
    assert used and fusion_states(report, last=1) == {"fused"}
    if GPU:  # no attention kernel is for so few tokens
        assert_triton_ran([op for op in used if op["op"] != "attention"])


def test_the_loader_node_matches_the_stock_loader_and_survives_a_bad_file(server):
    family = vaes.FAMILIES["sd"]
    weights = vaes.weights(family, miniature=False)
    safetensors.torch.save_file(weights, server.place("vae", "sd.safetensors"))
    write(server.place("vae", "sd.gguf"), family, weights)
    server.place("vae", "empty.gguf").write_bytes(b"")
    image = node("EmptyImage", width=32, height=32, batch_size=1, color=0x4080C0)

    def encode(loader, **inputs):
        return server.compute(node("VAEEncode", pixels=image, vae=node(loader, **inputs)))

    with pytest.raises(WorkflowError, match=r"'empty\.gguf' is empty"):
        encode("SearLoadVAE", vae_name="empty.gguf")
    expected, before = encode("VAELoader", vae_name="sd.safetensors")
    for name, dtype in (("sd.gguf", "default"), ("sd.safetensors", "float32")):
        latent, report = encode("SearLoadVAE", vae_name=name, dtype=dtype)
        assert error(latent, expected) < (5e-2 if GPU else 1e-4)  # stock is bf16 on a GPU
    assert any(op["op"] == "conv3d" and "float32" in op["key"] for op in new_work(before, report))
