"""What `comfy-sear quantize` reads. With the type BF16, the file shows the values that were read."""

import json

import gguf
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor

from comfy_sear.bench import weights
from comfy_sear.ops.quantize import quantize
from support import DEVICE, error, oracle_weights, write_file, zero
from support.diffusion import FAMILIES
from support.making import PREFIX, command, dense, keys, quantised, save, stranger, types, values

TENSORS = dense(stranger())
LAYERS = ["tower.0.grow", "tower.1.mix.wq", "exit"]


def refusal(capsys, source, *flags):
    before = set(source.parent.iterdir())
    assert command(source, source.with_name("out.gguf"), *(flags or ("--type", "Q8_0"))) == 1
    assert set(source.parent.iterdir()) == before
    return capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "wide"), [(torch.bfloat16, "BF16"), (torch.float16, "F16"), (torch.float32, "F32")])
def test_layers_get_the_quantisers_bytes_and_all_else_keeps_its_values(tmp_path, dtype, wide):
    tensors = dense(stranger(), dtype)
    path = quantised(save(tmp_path / "in.safetensors", tensors), "--type", "Q5_0")
    found = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    assert found.keys() == tensors.keys() and types(path)["exit.weight"] == wide
    for name, value in values(path).items():
        if found[name].tensor_type.name == "Q5_0":
            expected = quantize(tensors[name].to(DEVICE), "Q5_0").cpu()
            assert found[name].data.tobytes() == expected.numpy().tobytes()
            assert error(value, tensors[name]) < 0.05
        else:
            assert torch.equal(value, tensors[name].float())


def sharded(folder, count=3):
    folder.mkdir()
    homes = {name: f"model-{at % count + 1:05}-of-{count:05}.safetensors" for at, name in enumerate(TENSORS)}
    for home in set(homes.values()):
        save(folder / home, {name: TENSORS[name] for name in homes if homes[name] == home})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


@pytest.mark.parametrize("named", ["", "model-00002-of-00003.safetensors", "model.safetensors.index.json"])
def test_shards_give_the_bytes_that_one_file_gives(tmp_path, named):
    whole = quantised(save(tmp_path / "in.safetensors", TENSORS), name="whole.gguf")
    assert quantised(sharded(tmp_path / "set") / named).read_bytes() == whole.read_bytes()


@pytest.mark.parametrize("named", ["model-00001-of-00003.safetensors", "model.safetensors.index.json"])
def test_a_missing_shard_is_named(tmp_path, capsys, named):
    (sharded(tmp_path / "set") / "model-00003-of-00003.safetensors").unlink()
    assert "lacks 'model-00003-of-00003.safetensors': download" in refusal(capsys, tmp_path / "set" / named)


def test_a_shard_with_the_number_zero_is_not_left_out(tmp_path):
    whole = quantised(save(tmp_path / "in.safetensors", TENSORS), name="whole.gguf")
    (folder := tmp_path / "set").mkdir()
    for at in range(3):  # as gpt-oss numbers them
        save(folder / f"model-{at:05}-of-00002.safetensors", dict(list(TENSORS.items())[at::3]))
    assert quantised(folder).read_bytes() == whole.read_bytes()


def test_a_mistyped_folder_is_said_to_be_absent(tmp_path, capsys):
    assert "'transfomer' does not exist" in refusal(capsys, tmp_path / "transfomer")


def test_a_checkpoint_gives_its_diffusion_model_its_markers_and_its_metadata(tmp_path):
    shapes = FAMILIES["SD 1.5"].shapes
    tensors = {PREFIX + name: value for name, value in dense(shapes).items()} | {"v_pred": torch.tensor([])}
    tensors |= dense({"first_stage_model.decoder.conv_in.weight": (64, 4, 3, 3), "alphas_cumprod": (1000,)})
    metadata = {"config": '{"a": "é"}', "modelspec.license": "MIT", "modelspec.hash_sha256": "0x0", "split.count": "2"}
    path = quantised(save(tmp_path / "in.safetensors", tensors, metadata), "--type", "BF16")
    assert types(path).keys() == {*shapes, "v_pred"}
    stated = {key: value for key, value in keys(path).items() if key in (*metadata, "general.architecture")}
    assert stated == {"config": '{"a": "é"}', "modelspec.license": "MIT", "general.architecture": "sd1"}


def in_format(layout, description, **options):
    """The tensors that ComfyUI saves, and the values that comfy-kitchen decodes them to."""
    tensors, expected = dict(TENSORS), {}
    for layer in LAYERS:
        weight = QuantizedTensor.from_float(TENSORS[f"{layer}.weight"].float(), layout, **options)
        tensors |= weight.state_dict(f"{layer}.weight")
        tensors[f"{layer}.comfy_quant"] = torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)
        expected[f"{layer}.weight"] = weight.dequantize()
    return tensors, expected


def fp8():
    return in_format("TensorCoreFP8Layout", {"format": "float8_e4m3fn"}, scale="recalculate")


def rotated():
    description = {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 64}
    return in_format("TensorWiseINT8Layout", description, per_channel=True, convrot=True, convrot_groupsize=64)


def assert_reads(source, expected):
    got = values(quantised(source, "--type", "BF16"))
    assert got.keys() == TENSORS.keys()
    for name, value in got.items():
        assert torch.equal(value, expected.get(name, TENSORS[name]).bfloat16().float()), name
        assert error(value, TENSORS[name]) < 0.04


@pytest.mark.parametrize(
    "make", [fp8, rotated, lambda: in_format("TensorWiseINT8Layout", {"format": "int8_tensorwise"})]
)
@pytest.mark.parametrize("in_header", [False, True])
def test_comfyuis_fp8_and_int8_are_decoded(tmp_path, make, in_header):
    (tensors, expected), metadata = make(), None
    if in_header:
        layers = {layer: json.loads(tensors.pop(f"{layer}.comfy_quant").numpy().tobytes()) for layer in LAYERS}
        metadata = {"_quantization_metadata": json.dumps({"layers": layers})}
    assert_reads(save(tmp_path / "in.sft", {PREFIX + name: each for name, each in tensors.items()}, metadata), expected)
    assert "_quantization_metadata" not in keys(tmp_path / "out.gguf")


@pytest.mark.parametrize("marked", [False, True])
def test_the_earlier_scaled_fp8_is_decoded(tmp_path, marked):
    tensors, expected = fp8()
    tensors = {key.replace("weight_scale", "scale_weight"): each for key, each in tensors.items() if "comfy" not in key}
    tensors["exit.scale_input"] = torch.ones(())
    tensors |= {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)} if marked else {}
    assert_reads(save(tmp_path / "in.safetensors", tensors), expected)


def test_rotated_int8_in_a_gguf_file_is_decoded(tmp_path):
    tensors, expected = rotated()
    arrays = {
        key: (each if each.dtype == torch.int8 else each.float()) for key, each in tensors.items() if "comfy" not in key
    }
    stated = json.dumps({"format": "int8_tensorwise", "convrot": True, "weight_rotated": True, "convrot_groupsize": 64})

    def describe(writer):
        for layer in LAYERS:
            writer.add_string(f"comfy.gguf.quant.{layer}.weight", stated)

    assert_reads(write_file(tmp_path / "in.gguf", arrays, configure=describe), expected)
    assert not [key for key in keys(tmp_path / "out.gguf") if key.startswith("comfy.")]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"exit.weight_scale": None}, "lacks the tensor 'exit.weight_scale'"),
        ({"exit.pre_quant_scale": torch.ones(256)}, "has the tensor 'exit.pre_quant_scale'"),
        ({"exit.weight_scale": torch.ones(3)}, "has the tensor 'exit.weight_scale'"),
        ({"exit.comfy_quant": torch.tensor(list(b'{"format": "nvfp4"}'), dtype=torch.uint8)}, "in the format nvfp4"),
        ({"exit.comfy_quant": torch.tensor(list(b"{"), dtype=torch.uint8)}, "damaged description"),
        ({"entry.0.weight": torch.ones(64, 256, dtype=torch.int8)}, "stores 'entry.0.weight' as integers"),
    ],
)
def test_codes_whose_meaning_is_not_known_are_refused(tmp_path, capsys, change, words):
    tensors = {name: value for name, value in (fp8()[0] | change).items() if value is not None}
    assert words in refusal(capsys, save(tmp_path / "in.safetensors", tensors))


def test_a_wider_gguf_is_quantised_again_but_what_is_narrow_already_keeps_its_bytes(tmp_path, capsys):
    others = {"tower.0.grow.weight": "Q3_K", "tower.0.norm.weight": "Q8_0"}
    source = weights.write_gguf(tmp_path / "in.gguf", stranger(), "Q8_0", "pig", other_types=others)
    assert "is already no larger than Q8_0" in refusal(capsys, source)
    path = quantised(source, "--type", "Q5_0")
    before, after, kinds = oracle_weights(source), values(path), types(path)
    assert [kinds[name] for name in (*others, "exit.weight", "tower.1.grow.weight")] == ["Q3_K", "F32", "Q8_0", "Q5_0"]
    for name, kind in kinds.items():
        assert 0 < error(after[name], before[name]) < 0.05 if kind == "Q5_0" else torch.equal(after[name], before[name])


def test_a_gguf_files_keys_keep_their_types(tmp_path):
    def configure(writer):
        writer.add_uint32("test.count", 7)
        writer.add_float32("test.epsilon", 1e-6)
        writer.add_key_value("test.kinds", [1, 3], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT16)
        writer.add_token_list([b"a", b"\xe4\xb8"])

    source = write_file(tmp_path / "in.gguf", dense(stranger(), torch.float16), "test", configure)
    before, after = (gguf.GGUFReader(path).fields for path in (source, quantised(source)))
    for key in (key for key in before if not key.startswith("GGUF.")):
        assert [part.tobytes() for part in after[key].parts] == [part.tobytes() for part in before[key].parts]


@pytest.mark.parametrize("name", ["tower.1.grow.weight", "exit.weight", "tower.1.norm.weight"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_weight_that_is_not_finite_is_named(tmp_path, capsys, name, value):
    source = save(tmp_path / "in.safetensors", TENSORS | {name: TENSORS[name].index_fill(0, torch.tensor(9), value)})
    assert f"'in.safetensors' has values that are not finite in the tensor '{name}'" in refusal(capsys, source)


@pytest.mark.parametrize("kind", ["F16", "Q4_0"])
def test_a_weight_too_large_for_the_type_is_named(tmp_path, capsys, kind):
    source = save(tmp_path / "in.safetensors", TENSORS | {"tower.1.grow.weight": TENSORS["tower.1.grow.weight"] * 1e8})
    message = refusal(capsys, source, "--type", kind)
    assert "'tower.1.grow.weight'" in message and "choose the type BF16" in message


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (weights.random_lora(stranger()), "is a LoRA, not a diffusion model"),
        (dense({"decoder.conv_in.weight": (64, 4, 3, 3)}), "is a VAE"),
        (dense({"a.weight": (256, 256)}), "has no numbered blocks"),
        ({}, "has no numbered blocks"),
    ],
)
def test_other_kinds_of_file_are_refused(tmp_path, capsys, tensors, words):
    assert words in refusal(capsys, save(tmp_path / "in.safetensors", tensors))


def test_files_that_cannot_be_read_are_refused(tmp_path, capsys):
    assert "'absent.safetensors' cannot be read" in refusal(capsys, tmp_path / "absent.safetensors")
    (tmp_path / "model.ckpt").touch()
    assert "never unpickles" in refusal(capsys, tmp_path / "model.ckpt")
    source = save(tmp_path / "in.safetensors", dense(stranger(width=8192)))
    assert "unfinished download" in refusal(capsys, zero(source, 1_000_001, 3 << 20))
    source.write_bytes(source.read_bytes()[:-9])
    assert "is incomplete" in refusal(capsys, source)
