import os

import folder_paths
import numpy as np
import pytest

from comfy_sear.gguf import GGUFFile
from comfy_sear.host import folders, stamps
from comfy_sear.nodes.language import SearLoadLanguageModel
from comfy_sear.nodes.loaders import SearLoadTextEncoder
from support.headers import write_shards

TENSORS = dict.fromkeys("abc", np.ones(8, np.float32))


@pytest.fixture
def vae(tmp_path, monkeypatch):
    (tmp_path / "vae").mkdir()
    known = folder_paths.folder_names_and_paths
    monkeypatch.setattr(
        folder_paths, "folder_names_and_paths", {**known, "vae": ([str(tmp_path / "vae")], known["vae"][1])}
    )
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return tmp_path / "vae"


def test_a_set_of_shards_is_listed_once_and_any_of_them_is_accepted(vae):
    paths = write_shards(vae / "m.gguf", TENSORS, 1)
    assert folders.names("vae") == [paths[0].name] and f"vae/{paths[0].name}" in folders.qualified_names()
    assert folders.check("vae", *(path.name for path in paths), None) is True


def test_pickles_are_not_offered(vae):
    for name in ("a.ckpt", "b.pt", "c.bin", "d.sft", "e.safetensors", "f.GGUF"):
        (vae / name).touch()
    assert folders.names("vae") == ["d.sft", "e.safetensors", "f.GGUF"]
    assert "'b.pt' is not a GGUF or safetensors file" in folders.check("vae", "b.pt")


def test_missing_files_and_an_empty_choice_name_the_folder(vae):
    message = folders.check("vae", "b.pt", "x.gguf")
    assert "'b.pt'" in message and "'x.gguf'" in message and "models/vae" in message
    assert "models/LLM" in folders.check(folders.language_models(), "x.gguf")
    with pytest.raises(FileNotFoundError, match=r"No file is chosen.*models/vae"):
        folders.path("vae", None)


def test_the_stamp_follows_every_shard_also_while_one_is_missing(vae):
    paths = write_shards(vae / "m.gguf", TENSORS, 1)
    seen = [stamps.of_input("vae", paths[0].name)]
    assert stamps.of_input("vae", paths[0].name) == seen[0]
    for change in (lambda: os.utime(paths[2], (1, 1)), paths[1].unlink, lambda: os.truncate(paths[2], 9)):
        change()
        seen.append(stamps.of_input("vae", paths[0].name))
    assert len(set(seen)) == 4


@pytest.mark.parametrize("loader, input", [(SearLoadTextEncoder, "clip_name1"), (SearLoadLanguageModel, "model_name")])
def test_a_loaders_stamp_follows_the_sidecars_beside_its_file(loader, input, vae):
    folder_paths.folder_names_and_paths["text_encoders"] = ([str(vae)], set())
    seen = []
    for name in ("qwen.gguf", "other.gguf", "mmproj-F16.gguf", "mmproj-F16.gguf"):
        (vae / name).write_text(str(len(seen)))
        seen.append(loader.fingerprint_inputs(**{input: "qwen.gguf"}))
    assert seen[0] == seen[1] != seen[2] != seen[3]


def test_no_name_reaches_outside_the_folder(vae, tmp_path):
    (tmp_path / "outside.gguf").touch()
    (vae / "sub").mkdir()
    for name in ("../outside.gguf", "sub/../../outside.gguf", str(tmp_path / "outside.gguf"), "..\\outside.gguf"):
        assert folders.check("vae", name) is not True and stamps.of_input("vae", name) is None
        for resolve in (folders.path, lambda *parts: folders.path(*folders.split("/".join(parts)))):
            with pytest.raises(FileNotFoundError):
                resolve("vae", name)
    for qualified in ("../outside.gguf", "custom_nodes/x.gguf", "outside.gguf", str(tmp_path / "outside.gguf")):
        with pytest.raises(FileNotFoundError, match="is not folder/name"):
            folders.split(qualified)


@pytest.mark.skipif(os.name == "nt", reason="links need privileges on Windows")
def test_links_in_a_model_folder_work_and_lead_no_further(vae, tmp_path):
    (tmp_path / "drive/models").mkdir(parents=True)
    (tmp_path / "drive/private.gguf").touch()
    (vae / "linked").symlink_to(tmp_path / "drive/models")
    # As in Hugging Face's cache, only the links have the shards' names.
    for index, path in enumerate(write_shards(tmp_path / "drive/models/m.gguf", TENSORS, 1)):
        path.symlink_to(path.rename(tmp_path / f"blob{index}"))
    [name] = folders.names("vae")
    assert list(GGUFFile(folders.path("vae", name)).tensors) == list(TENSORS)
    with pytest.raises(FileNotFoundError):
        folders.path("vae", "linked/../private.gguf")
