"""ComfyUI's model folders, listed with their GGUF files."""

import os

import folder_paths


def _key(folder: str) -> str:
    # A key of our own, on the host's live list of directories: stock loaders must not start offering GGUF files.
    key = f"sear_{folder}"
    directories, extensions = folder_paths.folder_names_and_paths[folder][:2]
    folder_paths.folder_names_and_paths[key] = (directories, {*extensions, ".gguf"})
    return key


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
