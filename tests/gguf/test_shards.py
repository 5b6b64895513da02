import os
import shutil
import subprocess

import numpy as np
import pytest
import torch

from comfy_sear.bench.weights import decoded, random_packed
from comfy_sear.gguf import GGUFFile, ModelFileError, shards
from support import oracle_weights, write_file
from support.headers import write_shards

# Sizes that are no multiple of any alignment, so that a wrong one moves the tensors.
TENSORS = {f"t{i}": (random_packed(f"t{i}", (3, 256), "Q6_K"), "Q6_K") for i in range(6)}
SPLIT = shutil.which("llama-gguf-split")
needs_split = pytest.mark.skipif(SPLIT is None, reason="needs llama-gguf-split on PATH")


def keys(alignment):
    def configure(writer):
        writer.add_custom_alignment(alignment)
        writer.add_array("comfy.gguf.orig_shape.t5", [3, 16, 16])  # in the first shard, for a tensor in the last

    return configure


def assert_same_model(paths, whole):
    expected = oracle_weights(whole)
    expected["t5"] = expected["t5"].view(3, 16, 16)
    for chosen in paths:
        file = GGUFFile(chosen)
        assert file.paths == list(map(str, paths)) and list(file.tensors) == list(expected)
        assert file.metadata["general.architecture"] == "test"
        for name, info in file.tensors.items():
            assert torch.equal(decoded(file, "cpu", name), expected[name])
            file.homes[name].handle.seek(info.offset)
            assert file.homes[name].handle.read(info.nbytes) == file.raw(name).numpy().tobytes()


@pytest.mark.parametrize("alignment", [8, 32, 64, 4096])
@pytest.mark.parametrize("small_first", [False, True])
def test_gguf_pys_shards_open_from_any_of_them(tmp_path, alignment, small_first):
    paths = write_shards(tmp_path / "mödel.gguf", TENSORS, 2, keys(alignment), small_first_shard=small_first)
    assert len(paths) == 3 + small_first
    assert_same_model(paths, write_file(tmp_path / "whole.gguf", TENSORS, configure=keys(alignment)))


@needs_split
@pytest.mark.parametrize("flags", [[], ["--no-tensor-first-split"]], ids=["plain", "empty-first"])
def test_llama_cpps_shards_and_their_merger_open(tmp_path, flags):
    whole, merged = write_file(tmp_path / "whole.gguf", TENSORS, configure=keys(32)), tmp_path / "merged.gguf"
    subprocess.run([SPLIT, "--split-max-tensors", "2", *flags, whole, tmp_path / "part"], check=True)
    paths = sorted(tmp_path.glob("part-*"))
    assert len(paths) == 3 + len(flags)
    assert_same_model(paths, whole)
    subprocess.run([SPLIT, "--merge", paths[0], merged], check=True)
    assert_same_model([merged], whole)


@needs_split
@pytest.mark.parametrize("alignment", [8, 64, 4096])
def test_llama_cpps_shards_of_a_file_with_another_alignment(tmp_path, alignment):
    whole = write_file(tmp_path / "whole.gguf", TENSORS, configure=keys(alignment))
    subprocess.run([SPLIT, "--split-max-tensors", "2", whole, tmp_path / "part"], check=True)
    assert_same_model(sorted(tmp_path.glob("part-*")), whole)


@pytest.fixture
def paths(tmp_path):
    return write_shards(tmp_path / "m.gguf", TENSORS, 2)


def refusal(path):
    with pytest.raises(ModelFileError) as caught:
        GGUFFile(path)
    return str(caught.value)


@pytest.mark.parametrize("lost", range(3))
def test_a_missing_shard_is_named(paths, lost):
    paths.pop(lost).unlink()
    for chosen in paths:
        assert f"lacks 'm-0000{lost + 1}-of-00003.gguf': download every shard" in refusal(chosen)


def test_a_cut_shard_is_named_whichever_was_chosen(paths):
    os.truncate(paths[1], paths[1].stat().st_size - 100)
    assert all(refusal(chosen).startswith("'m-00002-of-00003.gguf' is incomplete") for chosen in paths)


def test_a_renamed_shard_is_not_taken_for_the_model(paths, tmp_path):
    assert "ending in -00001-of-00003.gguf" in refusal(paths[0].rename(tmp_path / "model.gguf"))


def test_a_shard_under_anothers_name_is_refused(paths):
    shutil.copy(paths[2], paths[1])
    assert "should be shard 2 of 3, but calls itself 3 of 3" in refusal(paths[0])


@pytest.mark.parametrize(
    "names, cause", [([*"abcde", "t0"], "repeats the tensor 't0'"), ("abcde", "but the shards here hold 5")]
)
def test_a_shard_from_another_set_is_refused(paths, tmp_path, names, cause):
    write_shards(tmp_path / "other.gguf", dict.fromkeys(names, np.ones(8, np.float32)), 2)[2].replace(paths[2])
    assert cause in refusal(paths[0])


@pytest.mark.parametrize("count", [65535, "../../other.gguf"])
def test_the_files_keys_cannot_name_other_files(tmp_path, count):
    def configure(writer):
        writer.add_uint16("split.no", 0)
        (writer.add_string if isinstance(count, str) else writer.add_uint16)("split.count", count)

    assert "damaged header" in refusal(write_file(tmp_path / "m-00001-of-65535.gguf", {}, configure=configure))


def test_a_set_may_mix_the_suffixs_case(paths):
    paths[1].rename(paths[1].with_suffix(".GGUF"))
    assert len(GGUFFile(paths[0]).tensors) == 6


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file shrink")
def test_a_change_to_any_shard_is_noticed(paths):
    file = GGUFFile(paths[0])
    os.truncate(paths[2], 10)
    with pytest.raises(ModelFileError, match=r"'m-00003-of-00003\.gguf' has changed"):
        file.check_unchanged()


def test_a_set_is_listed_once_by_the_first_shard_that_is_there():
    kept = ["a-00001-of-00002.gguf", "a-00001-of-00003.gguf", "b-00002-of-00003.gguf", "c-00003-of-00002.gguf"]
    kept += ["d-00001-of-00002.safetensors", "d-00002-of-00002.safetensors", "sub/a-00002-of-00002.gguf"]
    assert shards.listed_once(["a-00002-of-00002.GGUF", "b-00003-of-00003.gguf", *kept]) == kept
