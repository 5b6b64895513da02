from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.gguf.models.prism import read_rotation
from support import write_file

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
UP, OUT = "blk.0.ffn_up.weight", "blk.0.ssm_out.weight"
SIGNS = {24: [1, -1, -1] * 8, 8: [-1, 1, 1, 1] * 2, 4: [1] * 4}
KEYS = {
    "version": 1,
    "block_size": 4,
    "transform": "normalized-sylvester-walsh-hadamard",
    "axis": "input-last-dimension",
    "sign_mode": "explicit",
    "sign_widths": list(SIGNS),
    "sign_values": [sign for signs in SIGNS.values() for sign in signs],
    "weight_names": [UP, OUT, HEAD],
    "inverse_weight_names": [EMBEDDING],
    "gdn_v_grouped": True,
    "qwen35.block_count": 2,
    "qwen35.ssm.group_count": 2,
    "qwen35.ssm.time_step_rank": 6,
}
TIED = {"version": 2, "tied_output": True, "weight_names": [UP, OUT]}
SHAPES = {EMBEDDING: (5, 8), HEAD: (5, 8), UP: (3, 8), OUT: (8, 24), "blk.0.ssm_beta.weight": (6, 8)}


@pytest.fixture
def read(tmp_path):
    """The rotation of a sound file with some keys and tensors replaced. None removes one."""

    def read(keys=(), tensors=(), architecture="qwen35"):
        keys = {key if "." in key else f"prism.hadamard.{key}": value for key, value in (KEYS | dict(keys)).items()}

        def configure(writer):
            for key, value in keys.items():
                if value is not None:
                    written = ["placeholder"] if value == [] else value
                    writer.add_key_value(key, written, gguf.GGUFValueType.get_type(written))

        arrays = {name: np.ones(shape, np.float32) for name, shape in (SHAPES | dict(tensors)).items() if shape}
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        file = GGUFFile(write_file(path, arrays, architecture, configure))
        # gguf-py writes no empty array.
        file.metadata |= {key: replace(file.metadata[key], count=0) for key, value in keys.items() if value == []}
        return read_rotation(file)

    return read


def test_a_file_without_the_keys_has_no_rotation(read):
    assert read(dict.fromkeys(KEYS) | {"prism.abliterate.strength": 1.0}) is None


def test_version_1(read):
    rotation = read()
    assert (rotation.block, rotation.forward, rotation.inverse) == (4, {UP, OUT, HEAD}, True)
    assert rotation.grouped == (2, 3, 4)
    assert {width: signs.tolist() for width, signs in rotation.signs.items()} == {8: SIGNS[8], 24: SIGNS[24]}
    assert rotation.signs[8].dtype == torch.float32


def test_version_2_rotates_the_input_of_the_tied_head(read):
    rotation = read(TIED, {HEAD: None})
    assert rotation.forward == {UP, OUT, EMBEDDING} and rotation.inverse


def test_a_plain_embedding_may_be_tied(read):
    rotation = read({"weight_names": [UP], "inverse_weight_names": None}, {HEAD: None})
    assert rotation.forward == {UP} and not rotation.inverse


def test_identity_signs_cover_every_width(read):
    rotation = read({"sign_mode": "identity", "sign_widths": None, "sign_values": None})
    assert {width: signs.tolist() for width, signs in rotation.signs.items()} == {8: [1] * 8, 24: [1] * 24}


@pytest.mark.parametrize(
    "keys", [{"gdn_v_grouped": False}, {"gdn_v_grouped": None}, {"qwen35.ssm.group_count": 6}, {"weight_names": [UP]}]
)
def test_heads_that_need_no_permutation(read, keys):
    assert read(keys).grouped == (0, 0, 0)


def test_the_draft_layer_is_skipped(read):
    names = [UP, "blk.1.attn_q.weight", "blk.1.nextn.eh_proj.weight"]
    assert read({"qwen35.nextn_predict_layers": 1, "weight_names": names}).forward == {UP}


@pytest.mark.parametrize("key", list(KEYS)[:8])
def test_a_missing_key_is_named(read, key):
    with pytest.raises(ModelFileError, match=f"lacks the key 'prism.hadamard.{key}'"):
        read({key: None})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *(("version", value) for value in ["1", 1.0, True]),
        *(("block_size", value) for value in [0, -4, 6, 4.0]),
        *(("sign_widths", value) for value in [[], [24, 12, 0], [40, -4], [24, 4, 4, 4], [24, 6, 6], [36.0], 36]),
        *(("sign_values", value) for value in [[1] * 35, [1] * 37, [1] * 35 + [0], [1.0] * 36, [True] * 36]),
        *(("weight_names", value) for value in [UP, [1], [[UP]]]),
        ("inverse_weight_names", EMBEDDING),
        ("transform", 1),
        ("gdn_v_grouped", 1),
        ("tied_output", "false"),
    ],
)
def test_a_mistyped_or_impossible_value_is_named(read, key, value):
    with pytest.raises(ModelFileError, match=f"needs .* in 'prism.hadamard.{key}'"):
        read({key: value})


@pytest.mark.parametrize(
    ("keys", "tensors", "message"),
    [
        ({"version": 0}, {}, "version 0.*update Sear"),
        ({"version": 3}, {}, "version 3.*update Sear"),
        ({"transform": "fourier"}, {}, "transform 'fourier'"),
        ({"axis": "output"}, {}, "axis 'output'"),
        ({"sign_mode": "seeded"}, {}, "sign_mode 'seeded'"),
        ({"tied_output": True}, {}, "contradicts version 1"),
        (TIED | {"tied_output": None}, {HEAD: None}, "contradicts version 2"),
        (TIED, {}, "ties the head"),
        (TIED | {"inverse_weight_names": None}, {HEAD: None}, "needs a rotated embedding"),
        ({"weight_names": [UP]}, {HEAD: None}, "needs an 'output.weight'"),
        ({"weight_names": []}, {}, "lists no matrix"),
        ({"weight_names": [UP, OUT, UP]}, {}, "twice"),
        ({"inverse_weight_names": [EMBEDDING] * 2}, {}, "twice"),
        ({"weight_names": [UP, EMBEDDING]}, {}, "twice"),
        ({"weight_names": [EMBEDDING], "inverse_weight_names": None}, {}, "cannot be rotated"),
        ({"weight_names": ["blk.0.ssm_beta.weight"]}, {}, "cannot be rotated"),
        ({"weight_names": [UP], "inverse_weight_names": [HEAD]}, {}, "only the embedding"),
        ({"weight_names": ["blk.1.attn_q.weight"]}, {}, "which the file lacks"),
        ({}, {EMBEDDING: None}, "which the file lacks"),
        ({}, {UP: (3, 6)}, "whole blocks of 4"),
        ({}, {UP: (8,)}, "no matrix"),
        ({}, {UP: (3, 12)}, "no signs for width 12"),
        ({}, {EMBEDDING: (5, 12)}, "no signs for width 12"),
        ({"qwen35.ssm.group_count": 4}, {}, "do not divide"),
        ({"qwen35.ssm.time_step_rank": 10}, {}, "do not divide"),
        ({"qwen35.ssm.group_count": 0}, {}, "group_count"),
    ],
)
def test_a_faulty_rotation_is_refused(read, keys, tensors, message):
    with pytest.raises(ModelFileError, match=message):
        read(keys, tensors)


def test_an_architecture_without_a_defined_rotation_is_refused(read):
    with pytest.raises(ModelFileError, match="architecture 'qwen2'"):
        read(architecture="qwen2")
