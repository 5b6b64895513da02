"""`comfy-sear quantize`: a GGUF file from a diffusion model or a text encoder."""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import TYPE_CHECKING

from tqdm import tqdm

from .common import Commands, fail, interruptible, note, say, user_path

if TYPE_CHECKING:
    from ..gguf.making.meter import Status
    from ..gguf.making.model import Model

WORKERS = {"cpu": 0, "cuda": 3}  # on a CPU, torch has every core at work already
LINE_SECONDS = 30  # between lines of progress, anywhere but on a terminal
# ComfyUI joins these families' q, k and v as it loads them.
_RENAMED = ("flux", "sd3", "aura", "lumina2", "pixart")


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("quantize", help="make a GGUF file from a diffusion model or a text encoder")
    parser.add_argument(
        "input", metavar="IN", type=user_path, help="a safetensors or GGUF file, any shard of a set, or its folder"
    )
    parser.add_argument("output", metavar="OUT", type=user_path, help="the .gguf file to make, which must not exist")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument("--type", metavar="NAME", type=str.upper, help="a type such as Q8_0, or a mix such as Q4_K_M")
    goal.add_argument(
        "--fit", metavar="SIZE", type=_bytes, help="choose each tensor's type to fit a size, such as 11GB"
    )
    parser.add_argument(
        "--imatrix", metavar="FILE", type=user_path, help="importance, from Sear Importance or llama-imatrix"
    )
    parser.set_defaults(command=_quantize)


def _bytes(size: str) -> int:
    if not (match := re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", size.upper(), re.ASCII)):
        raise argparse.ArgumentTypeError(f"'{size}' is not a size such as 11GB, 7.5GiB or 900MB")
    return round(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " "))


@interruptible()
def _quantize(options: argparse.Namespace) -> int:
    import torch

    from ..gguf import ModelFileError
    from ..gguf.making import imatrix, mixes
    from ..gguf.making.make import make
    from ..ops.quantize import quantize

    if options.type is not None and options.type not in mixes.MIXES:
        return fail(f"there is no type '{options.type}'. Choose from {', '.join(mixes.names())}.")
    if options.output.suffix.lower() != ".gguf":
        return fail(f"no loader would list '{options.output}'. Give it a name that ends in .gguf.")
    device, progress = torch.device("cuda" if torch.cuda.is_available() else "cpu"), _Progress()
    try:
        importance = None if options.imatrix is None else imatrix.read(str(options.imatrix))
        model = _model(str(options.input), options.type)
        goal, workers = options.type or options.fit, WORKERS[device.type]
        made = make(model, options.output, goal, importance, device, quantize, progress.show, workers)
    except (ModelFileError, OSError) as error:
        return fail(str(error))
    except torch.cuda.OutOfMemoryError:
        return fail("the GPU is full. Close what uses it, or set CUDA_VISIBLE_DEVICES=-1 to work on the CPU.")
    finally:
        progress.close()
    for line in made.lines():
        say(line)
    if made.path != options.output:
        return fail(f"another program has made '{options.output}' meanwhile, so the model is in '{made.path}'.")
    return 0


def _model(path: str, type_name: str | None) -> "Model":
    from ..gguf.making import labels, source
    from ..headless.locate import import_comfyui

    model = source.read_model(path)
    if type_name:
        source.refuse_no_gain(model, type_name)
    label = labels.label_for([weight.name for weight in model.weights])
    if label == labels.UNKNOWN:
        note("Sear does not know this model's family, so it cannot tell whether ComfyUI will load it.")
    if label in _RENAMED and any(weight.name.endswith(".to_q.weight") for weight in model.weights):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            import_comfyui(Path(folder))
        from ..host.save.renaming import with_host_names

        model = with_host_names(model)
    return model


class _Progress:
    """A bar on a terminal. Anywhere else, a line as soon as there is an estimate, and then now and again."""

    def __init__(self) -> None:
        self._bar: tqdm[None] | None = None
        self._due = 0.0

    def show(self, status: "Status") -> None:
        if sys.stderr.isatty():
            if self._bar is None:
                self._bar = tqdm(total=1, bar_format="{desc:<40}|{bar}|", leave=False, dynamic_ncols=True, miniters=0)
            self._bar.set_description_str(str(status), refresh=False)
            self._bar.update(status.share - self._bar.n)
        elif status.seconds_left is not None and time.monotonic() >= self._due:
            self._due = time.monotonic() + LINE_SECONDS
            note(str(status))

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
