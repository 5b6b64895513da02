import folder_paths
import pytest


@pytest.fixture
def models_folder(tmp_path, monkeypatch):
    folders = [tmp_path / "models" / name for name in ("unet", "diffusion_models")]
    folders[1].mkdir(parents=True)
    known = folder_paths.folder_names_and_paths
    own = {name: (list(map(str, folders)), known["diffusion_models"][1]) for name in ("diffusion_models",)}
    monkeypatch.setattr(folder_paths, "folder_names_and_paths", known | own)
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path / "models"))
    monkeypatch.setattr(folder_paths, "output_directory", str(tmp_path / "output"))
    return folders[1]
