"""Sear Save GGUF: where the file goes, and its progress."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.utils
import folder_paths

from ...gguf.making.imatrix import Importance
from ...gguf.making.make import Made, make
from ...gguf.making.meter import Status
from ...gguf.making.mixes import MIXES
from ...ops import quantize
from ..api import events
from ..fusion.notes import file_of
from .from_graph import model_of

FOLDER = "diffusion_models"
BAR_STEPS = 1000
# One rule for every system, since workflows travel. The loaders do not list a .git folder.
_NOT_A_NAME = re.compile(
    r'[\x00-\x1f\x7f<>:"|?*\ud800-\udfff]|^$|[. ]$|^\.git$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.I
)
_TYPE_AT_END = re.compile(r"[-_.](i?q\d\w*|b?f(p?\d+)\w*)$", re.IGNORECASE)


def name_of(patcher: Any) -> str:
    """Its file's, without the type. A model with patches is no version of that file, and must not be taken for one."""
    stem = _TYPE_AT_END.sub("", Path(file_of(patcher)).stem)
    return ("model" if _NOT_A_NAME.search(stem) else stem) + ("-merged" if patcher.patches else "")


def target_for(prefix: str, type_name: str) -> Path:
    *folders, name = re.split(r"[/\\]", prefix.removesuffix(".gguf"))
    if any(map(_NOT_A_NAME.search, (*folders, name))):
        remedy = "give a plain name, such as my-model or merges/my-model"
        raise ValueError(f"filename_prefix {prefix!r} is not a name within models/{FOLDER}: {remedy}")
    known = folder_paths.get_folder_paths(FOLDER)
    # The host's list begins with `unet`, the folder's earlier name, unless the user has made another the default.
    root = next((each for each in known if each != os.path.join(folder_paths.models_dir, "unet")), known[0])
    endings = itertools.chain([""], (f"-{count}" for count in itertools.count(2)))
    names = (Path(*folders, f"{name}-{type_name}{ending}.gguf") for ending in endings)
    # A name in any of the folders would hide the new file, or be hidden by it.
    return root / next(each for each in names if not any(os.path.lexists(folder / each) for folder in known))


@contextlib.contextmanager
def _folder_for(path: Path) -> Iterator[None]:
    """A failure leaves none of the folders that were made for it."""
    made = [folder for folder in path.parents if not os.path.lexists(folder)]
    try:
        with contextlib.suppress(OSError):  # writing the file then fails, and says why
            path.parent.mkdir(parents=True)
        yield
    except BaseException:
        with contextlib.suppress(OSError):
            for folder in made:
                folder.rmdir()
        raise


def save(patcher: Any, type_name: str, prefix: str, importance: Importance | None) -> Made:
    if type_name not in MIXES:
        raise ValueError(f"there is no type {type_name!r}: choose one of {', '.join(MIXES)}")
    path, bar, shown = target_for(prefix or name_of(patcher), type_name), comfy.utils.ProgressBar(BAR_STEPS), ""

    def show(status: Status) -> None:
        nonlocal shown
        comfy.model_management.throw_exception_if_processing_interrupted()
        bar.update_absolute(round(status.share * BAR_STEPS))
        if shown != (shown := str(status)):
            events.show_text(shown)

    # That takes other clones' patches off the weights, and leaves the card to the merging and quantising.
    comfy.model_management.unload_all_models()
    device = comfy.model_management.get_torch_device()
    device = device if device.type == "cuda" else comfy.model_management.unet_offload_device()
    model = model_of(patcher, file_of(patcher) or "model", device)
    with _folder_for(path):
        return make(model, path, type_name, importance, device, quantize.quantize, show)
