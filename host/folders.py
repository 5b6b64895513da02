"""ComfyUI's model folders, listed with their GGUF files."""

import os

import folder_paths

from ..gguf import safetensors_file, shards

# ComfyUI's own lists also offer pickles.
_SUFFIXES = {".gguf", *safetensors_file.SUFFIXES}
_INSPECTED = ("diffusion_models", "text_encoders", "LLM", "vae", "loras", "checkpoints")
_IN_CHECKPOINTS = ("diffusion_models", "text_encoders", "vae")
_LANGUAGE = "sear_language"
WITH_SIDECARS = ("text_encoders", _LANGUAGE)


def _directories(folder: str) -> list[str]:
    """For the host's folders, its live list. Other packs may have registered LLM, or nobody has."""
    known = folder_paths.folder_names_and_paths
    if folder == "LLM":
        return [*known.get(folder, [[]])[0], os.path.join(folder_paths.models_dir, folder)]
    directories: list[str] = known[folder][0]
    return directories


def _key(folder: str) -> str:
    if folder.startswith("sear_"):
        return folder
    # A key of our own: stock loaders must not start offering GGUF files.
    folder_paths.folder_names_and_paths[f"sear_{folder}"] = (_directories(folder), _SUFFIXES)
    return f"sear_{folder}"


def language_models() -> str:
    """A folder name for the GGUF files of text_encoders and then LLM."""
    directories = [*_directories("text_encoders"), *_directories("LLM")]
    folder_paths.folder_names_and_paths[_LANGUAGE] = (directories, {".gguf"})
    return _LANGUAGE


def publish_gguf_keys() -> None:
    """ComfyUI-GGUF's folder keys, through which other packs list GGUF files."""
    for key, folder in (("unet_gguf", "diffusion_models"), ("clip_gguf", "text_encoders")):
        # extra_model_paths.yaml makes any key that it names, with no suffixes.
        if not folder_paths.folder_names_and_paths.get(key, ([], ()))[1]:
            folder_paths.folder_names_and_paths[key] = (_directories(folder), {".gguf"})


def names(folder: str) -> list[str]:
    """A set of shards is listed once."""
    return shards.listed_once(folder_paths.get_filename_list(_key(folder)))


def loadable(folder: str) -> list[str]:
    """The folder's files and then the checkpoints, under the names that the stock loaders give them."""
    return list(dict.fromkeys([*names(folder), *names("checkpoints")]))


def holding(folder: str, name: str) -> str:
    """The folder from which a loader takes this name: its own, unless only checkpoints has it."""
    borrowed = name and folder in _IN_CHECKPOINTS and not find(folder, name) and find("checkpoints", name)
    return "checkpoints" if borrowed else folder


def check(folder: str, *chosen: object) -> bool | str:
    """For a node's input validation, where ComfyUI's own would refuse a shard that is not the listed one.

    None is an input that another node feeds.
    """
    present = folder_paths.get_filename_list(_key(folder))
    absent = [name for name in chosen if name is not None and name not in present]
    causes = " and ".join(f"{name!r} is not a GGUF or safetensors file" for name in absent)
    return f"{causes} in {_place(folder)}. Download it to that folder, or choose another." if absent else True


def _place(folder: str) -> str:
    return "models/text_encoders or models/LLM" if folder == _LANGUAGE else f"models/{folder}"


def path(folder: str, name: str) -> str:
    """The host resolves `..` and absolute names within the folder, and by their text, so links there still work."""
    if not name:  # the editor saves null for a list that was empty
        raise FileNotFoundError(f"No file is chosen. Put one in {_place(folder)}, press R in ComfyUI, and choose it.")
    return str(folder_paths.get_full_path_or_raise(_key(folder), name))


def find(folder: str, name: str) -> str | None:
    found: str | None = folder_paths.get_full_path(_key(folder), name)
    return found


def qualified_names() -> list[str]:
    return [f"{folder}/{name}" for folder in _INSPECTED for name in names(folder)]


def split(qualified: str) -> tuple[str, str]:
    """(folder, name) of one of `qualified_names`."""
    folder, _, name = str(qualified).partition("/")
    if folder not in _INSPECTED:
        raise FileNotFoundError(f"{qualified!r} is not folder/name, with the folder one of {', '.join(_INSPECTED)}")
    return folder, name


def is_gguf(path: str) -> bool:
    return path.lower().endswith(".gguf")
