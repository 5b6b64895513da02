"""Finds a ComfyUI installation, and imports it into a process that is not ComfyUI's own."""

import os
import sys
from pathlib import Path

PACK = Path(__file__).absolute().parent.parent
TEST_HOST = PACK / ".dev" / "ComfyUI"


def is_comfyui(folder: Path) -> bool:
    return (folder / "main.py").is_file() and (folder / "comfy" / "sd.py").is_file()


def find_comfyui() -> Path | None:
    """COMFYUI_PATH, the ComfyUI that the pack sits in, the one that this Python is part of, or the test host."""
    if named := os.environ.get("COMFYUI_PATH"):
        if not is_comfyui(Path(named)):
            raise FileNotFoundError(f"COMFYUI_PATH is {named}, which is no ComfyUI: name the folder with its main.py")
        return Path(named).absolute()
    return next(filter(is_comfyui, (*_surroundings(), TEST_HOST)), None)


def _surroundings() -> tuple[Path, ...]:
    around_python = Path(sys.prefix).parent  # of a venv in ComfyUI's folder, or of portable's Python beside it
    return PACK.parent.parent, around_python, around_python / "ComfyUI"


def _is_base(folder: Path) -> bool:
    """Desktop keeps these apart from ComfyUI's code, as --base-directory does."""
    return is_comfyui(folder) or ((folder / "custom_nodes").is_dir() and (folder / "models").is_dir())


def base_in(folder: Path) -> Path:
    """The folder that holds custom_nodes, given that one, custom_nodes itself, or the top folder of portable."""
    folder = Path(os.path.abspath(os.path.expanduser(folder)))  # Windows shells leave ~ to the program
    base = next(
        filter(_is_base, (folder.parent if folder.name == "custom_nodes" else folder, folder / "ComfyUI")), None
    )
    if base is None:
        raise FileNotFoundError(f"{folder} is no ComfyUI: name the folder that holds its custom_nodes and models")
    return base


def find_base() -> Path | None:
    if os.environ.get("COMFYUI_PATH"):
        # Desktop's users name its code there, and keep the pack elsewhere.
        around = next(filter(_is_base, _surroundings()), None)
        return around if around and not is_comfyui(around) else find_comfyui()
    return next(filter(_is_base, (*_surroundings(), TEST_HOST)), None)


def other_python(base: Path) -> Path | None:
    """The interpreter that came with this ComfyUI, unless that is the running one."""
    homes = [base.parent / "python_embeded", base / ".venv", base / "venv"]
    programs = ("python.exe", "Scripts/python.exe", "bin/python")
    found = {home.resolve(): home / name for home in homes for name in programs if (home / name).is_file()}
    return None if Path(sys.prefix).resolve() in found else next(iter(found.values()), None)


def require_comfyui() -> Path:
    folder = find_comfyui()
    if folder is None:
        raise FileNotFoundError("ComfyUI was not found: set COMFYUI_PATH to the folder with its main.py")
    return folder


def import_comfyui(base_directory: Path) -> None:
    """Make `comfy` importable, without dynamic VRAM, and with its user and model folders under `base_directory`."""
    import torch

    sys.path.insert(0, str(require_comfyui()))
    from comfy.cli_args import args

    args.base_directory = str(base_directory)
    args.cpu = not torch.cuda.is_available()
    args.cuda_malloc = False  # only main.py can switch torch's allocator

    from ..host import bridge

    bridge.connect()
