"""ComfyUI's model folders, listed with their GGUF files."""

import os

import folder_paths


def _key(folder: str) -> str:
    if folder.startswith("sear_"):
        return folder
    # A key of our own, on the host's live list of directories: stock loaders must not start offering GGUF files.
    key = f"sear_{folder}"
    directories, extensions = folder_paths.folder_names_and_paths[folder][:2]
    folder_paths.folder_names_and_paths[key] = (directories, {*extensions, ".gguf"})
    return key


def language_models() -> str:
    """A folder name for the GGUF files of text_encoders and then LLM, which other packs may have registered too."""
    known = folder_paths.folder_names_and_paths
    directories = [*known["text_encoders"][0], *known.get("LLM", [[]])[0], os.path.join(folder_paths.models_dir, "LLM")]
    known["sear_language"] = (directories, {".gguf"})
    return "sear_language"


def names(folder: str) -> list[str]:
    return list(folder_paths.get_filename_list(_key(folder)))


def path(folder: str, name: str) -> str:
    return str(folder_paths.get_full_path_or_raise(folder, name))


def stamp(folder: str, name: str) -> tuple[int, int] | None:
    """Changes when the file does. A loaded model maps its file, so it must not outlive the file's contents."""
    try:
        status = os.stat(path(folder, name))
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")
