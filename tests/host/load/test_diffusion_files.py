"""The forms that a diffusion model's GGUF file comes in, and the accidents that befall it."""

import dataclasses
import os
import re
import tracemalloc

import comfy.memory_management
import comfy.model_management
import comfy.sd
import gguf
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from comfy_sear.bench import measure, models, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.host.load import common
from comfy_sear.host.load.stored_shapes import holds
from comfy_sear.host.packed.tensor import is_packed
from support import error, write_file
from support.diffusion import FAMILIES, as_converters_do, load, sample, twin, twin_weights, write_sparse
from support.headers import write_shards

pytestmark = pytest.mark.usefixtures("exact_float32", "float32_models")
FLUX, WAN = FAMILIES["Flux 1"], FAMILIES["Wan"]
PREFIX = "model.diffusion_model."
DEEP_PATCHES = {"patch_size": [2, 4, 4], "out_dim": 16}


@pytest.fixture(scope="module")
def wan(module_folder):
    """A small file, as (bytes, type name) by tensor name, and what the stock loader samples from its twin."""
    path = weights.write_gguf(module_folder("wan") / "wan.gguf", WAN.shapes, "Q4_0", "wan")
    tensors = {t.name: (np.array(t.data), t.tensor_type.name) for t in gguf.GGUFReader(path).tensors}
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode(), measure.exact_float32():
        patch.setattr(comfy.model_management.args, "fp32_unet", True)
        return tensors, sample(twin(path, WAN), WAN)


def assert_samples(path, expected):
    assert error(sample(load(path), WAN), expected) < 1e-5


def unlabelled(writer):
    writer.kv_data[0].clear()


@pytest.mark.parametrize("label", ["pig", "a_new_name", "flux", "llama"])
def test_the_label_is_ignored(label, wan, tmp_path):
    assert_samples(write_file(tmp_path / "näme.GGUF", wan[0], label), wan[1])


@pytest.mark.parametrize("prefix", ["", PREFIX, "diffusion_model.", "model.model.", "net.", "model."])
def test_a_file_with_no_keys_is_detected_under_any_prefix(prefix, wan, tmp_path):
    path = write_file(tmp_path / "wan.gguf", {prefix + key: value for key, value in wan[0].items()}, "", unlabelled)
    assert not GGUFFile(path).metadata
    assert_samples(path, wan[1])


def test_of_a_whole_checkpoint_only_the_diffusion_model_is_read(wan, tmp_path, monkeypatch):
    others = {
        "first_stage_model.decoder.conv_in.weight": np.ones((8, 4, 3, 3), np.float16),
        "cond_stage_model.transformer.text_model.embeddings.position_ids": np.arange(77),
        "model.model.ema.decay": np.ones(1, np.float32),
    }
    path = write_file(tmp_path / "all.gguf", {PREFIX + key: value for key, value in wan[0].items()} | others)
    read, raw = [], GGUFFile.raw
    monkeypatch.setattr(GGUFFile, "raw", lambda file, name: read.append(name) or raw(file, name))
    assert_samples(path, wan[1])
    assert read and not others.keys() & read


def kernel_forms(kernel):
    key = "patch_embedding.weight"
    return {
        "merged": {key: kernel.reshape(-1, 1, 2, 2)},
        "squeezed": {key: kernel[:, :, 0]},
        "transposed": {key: kernel.reshape(16, 256, 1, 2, 2)},
        "frames last": {key: kernel.reshape(256, 16, 2, 2, 1)},
        "matrix": {key: kernel.reshape(256, 64)},
    }


@pytest.mark.parametrize("form", ["merged", "squeezed"])
def test_a_3d_kernel_with_four_axes_gives_the_same_output(form, wan, tmp_path):
    changed = kernel_forms(wan[0]["patch_embedding.weight"][0])[form]
    assert_samples(write_file(tmp_path / "wan.gguf", wan[0] | changed), wan[1])


@pytest.mark.parametrize("form", ["transposed", "frames last", "matrix"])
def test_an_unrelated_shape_of_equal_size_is_refused(form, wan, tmp_path):
    changed = kernel_forms(wan[0]["patch_embedding.weight"][0])[form]
    with pytest.raises(ModelFileError, match=r"^'wan\.gguf' does not fit .*'patch_embedding\.weight' has shape"):
        load(write_file(tmp_path / "wan.gguf", wan[0] | changed))


@pytest.mark.parametrize("form", ["five axes", "merged", "halves"])
def test_a_kernel_of_two_frames_in_each_form(form, tmp_path):
    family = dataclasses.replace(WAN, sizes={**WAN.sizes, **DEEP_PATCHES}, config=DEEP_PATCHES)
    whole = weights.write_gguf(tmp_path / "whole.gguf", family.shapes, "Q4_0")
    tensors = {t.name: (t.data, t.tensor_type.name) for t in gguf.GGUFReader(whole).tensors}
    kernel = np.array(tensors.pop("patch_embedding.weight")[0])
    stored = {
        "five axes": {"": kernel},
        "merged": {"": kernel.reshape(-1, 2, 4, 4)},
        "halves": {"": kernel[:, :, 0].copy(), ".1": kernel[:, :, 1].copy()},
    }[form]
    tensors |= {f"patch_embedding.weight{end}": value for end, value in stored.items()}
    path = write_file(
        tmp_path / "wan.gguf", tensors, "wan", lambda w: w.add_string("config", family.metadata["config"])
    )
    assert error(sample(load(path), family), sample(twin(whole, family), family)) < 1e-5


def test_which_shapes_hold_the_same_tensor():
    assert holds((8,), (1, 8)) and holds((8, 8, 1, 1), (8, 8)) and holds((1,), ()) and holds((8, 4), (8, 1, 4))
    assert holds((24, 2, 4, 4), (8, 3, 2, 4, 4)) and holds((8, 3, 2, 4, 4), (24, 2, 4, 4))
    assert not any(holds(shape, (8, 3, 2, 4, 4)) for shape in [(8, 6, 4, 4), (3, 8, 2, 4, 4), (24, 32), (768,)])
    assert not holds((8, 1), (1, 8)) and not holds((4, 8), (8, 4)) and not holds((32,), (8, 4))


def test_an_extra_unit_axis_does_not_cost_a_matrix_its_kernels(wan, tmp_path):
    codes, kind = wan[0]["blocks.0.ffn.2.weight"]
    model = load(write_file(tmp_path / "wan.gguf", wan[0] | {"blocks.0.ffn.2.weight": (codes[None, None], kind)}))
    assert model.model.diffusion_model.blocks[0].ffn[2].weight._qdata.shape == codes.shape
    assert error(sample(model, WAN), wan[1]) < 1e-5


def test_a_quantised_three_row_embedding_gives_its_values(tmp_path):
    base = FAMILIES["Hunyuan Video"]
    family = dataclasses.replace(base, sizes={**base.sizes, "use_cond_type_embedding": True})
    path = weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0")
    assert GGUFFile(path).tensors["cond_type_embedding.weight"].type.name == "Q8_0"
    assert error(sample(load(path), family), sample(twin(path, family), family)) < 1e-5


@pytest.mark.parametrize("kind", ["Q1_0", "Q2_0"])
def test_types_that_gguf_py_cannot_decode_sample(kind, tmp_path):
    """test_blocks.py holds the decoder that makes this twin to vectors from the types' reference code."""
    file = GGUFFile(weights.write_gguf(tmp_path / "wan.gguf", WAN.shapes, kind))
    stock = comfy.sd.load_diffusion_model_state_dict({key: weights.decoded(file, "cpu", key) for key in file.tensors})
    assert_samples(file.path, sample(stock, WAN))


def test_shards_load_from_either_and_a_missing_one_is_named(wan, tmp_path):
    first, second = write_shards(tmp_path / "wan.gguf", wan[0], len(wan[0]) // 2 + 1)
    for path in (first, second):
        assert_samples(path, wan[1])
    homes = set()
    for weight in filter(is_packed, load(first).model.parameters()):  # dynamic VRAM reads these places itself
        place = weight._qdata.untyped_storage()._comfy_tensor_file_slice
        place.file_ref.seek(place.offset)
        assert place.file_ref.read(place.size) == weight._qdata.numpy().tobytes()
        homes.add(place.file_ref.name)
    assert homes == {str(first), str(second)}
    alone = tmp_path / "alone" / first.name
    alone.parent.mkdir()
    alone.write_bytes(first.read_bytes())
    with pytest.raises(ModelFileError, match=f"lacks '{second.name}'"):
        load(alone)


def test_without_an_offload_stream_dynamic_vram_is_not_sent_to_the_disk(wan, tmp_path, monkeypatch):
    monkeypatch.setattr(comfy.memory_management, "aimdo_enabled", True)
    file, key = GGUFFile(write_file(tmp_path / "wan.gguf", wan[0])), "blocks.0.ffn.0.weight"
    for streams in (0, 2):
        monkeypatch.setattr(comfy.model_management, "NUM_STREAMS", streams)
        weight = common.read_weights(file, {key: key}, Settings())[key]
        assert hasattr(weight._qdata.untyped_storage(), "_comfy_tensor_file_slice") == bool(streams)


THREE_BLOCKS = models.declared_shapes(FLUX.model, **{**FLUX.sizes, "depth": 2, "depth_single_blocks": 3})


@pytest.mark.parametrize(
    "lost",
    [
        "double_blocks.1.img_attn.proj.weight",  # square
        "double_blocks.1.img_attn.proj.bias",
        "single_blocks.2.norm.query_norm.weight",
        "double_blocks.0.img_attn.norm.key_norm.weight",  # the host knows Flux by these two
        "img_in.weight",
        "guidance_in.in_layer.weight",  # without it, the host builds Flux schnell
        "single_blocks.1.",  # the host would stop at the block before
    ],
)
def test_a_missing_tensor_is_named_at_load(lost, tmp_path):
    shapes = {key: shape for key, shape in THREE_BLOCKS.items() if not key.startswith(lost)}
    path = write_sparse(tmp_path / "flux.gguf", shapes, as_converters_do(shapes, "Q8_0"))
    with pytest.raises(ModelFileError, match=f"^'flux.gguf' lacks the tensor '{re.escape(lost)}"):
        load(path)


def test_a_missing_tensor_that_detection_reads_is_named_too(wan, tmp_path):
    tensors = {key: value for key, value in wan[0].items() if key != "blocks.0.ffn.0.weight"}
    with pytest.raises(ModelFileError, match=r"^'wan\.gguf' lacks the tensor 'blocks\.0\.ffn\.0\.weight'"):
        load(write_file(tmp_path / "wan.gguf", tensors))


@pytest.mark.parametrize(
    ("tensor", "advice"),
    [
        ("token_embd.weight", "is a language model.* models/text_encoders and use the Sear Load Language Model"),
        ("enc.blk.0.attn_k.weight", "is a text encoder.* models/text_encoders and use the Sear Load Text Encoder"),
        ("decoder.conv_in.weight", "is a VAE.* models/vae and use the Sear Load VAE"),
    ],
)
def test_another_kind_of_model_is_sent_to_its_node_and_folder(tensor, advice, tmp_path):
    with pytest.raises(ModelFileError, match=f"^'other.gguf' {advice}"):
        load(write_file(tmp_path / "other.gguf", {tensor: np.ones((2, 2), np.float32)}, "flux"))


@pytest.mark.parametrize("kind", ["Q4_K", "Q8_0", "F16"])
def test_activations_near_a_million_in_bf16_stay_finite(kind, tmp_path, bf16_models):
    path = weights.write_gguf(tmp_path / "flux.gguf", FLUX.shapes, kind)
    ours, peaks = load(path), []
    ours.model.diffusion_model.txt_in.register_forward_hook(lambda _, x, y: peaks.append(y.abs().max()))
    result, stock = (sample(model, FLUX, text_scale=1e6) for model in (ours, twin(path, FLUX)))
    exact = comfy.sd.load_diffusion_model_state_dict(twin_weights(path, FLUX.shapes), {"dtype": torch.float32})
    exact = sample(exact, FLUX, text_scale=1e6)
    assert peaks[0].dtype == torch.bfloat16 and peaks[0] > 1e6 and result.isfinite().all()
    assert error(result, exact) < 1.5 * error(stock, exact)


class Allocations(TorchDispatchMode):
    """Counts the bytes of every new tensor, whether or not it is kept or ever written."""

    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        inputs = {memory(arg).data_ptr() for arg in args if isinstance(arg, torch.Tensor)}
        if isinstance(result, torch.Tensor) and not result.is_meta and memory(result).data_ptr() not in inputs:
            self.nbytes += memory(result).nbytes()
        return result


def memory(tensor):
    return (tensor._qdata if is_packed(tensor) else tensor).untyped_storage()


@pytest.mark.parametrize("kind", ["Q8_0", "BF16"])
def test_loading_copies_no_weights(kind, tmp_path):
    shapes = models.declared_shapes(FLUX.model, **{**FLUX.sizes, "hidden_size": 2048, "num_heads": 16})
    path = write_sparse(tmp_path / "flux.gguf", shapes, as_converters_do(shapes, kind))
    tracemalloc.start()
    try:
        with Allocations() as allocations:
            model = load(path)
        python_peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    size = os.path.getsize(path)
    assert size > 200e6 and 0 < allocations.nbytes + python_peak < 0.02 * size
    assert abs(model.model_size() - size) < 0.01 * size
