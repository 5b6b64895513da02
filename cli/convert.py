"""`comfy-sear convert`: an API workflow, rewritten to Sear's nodes."""

import argparse
import json
import os
import shutil
from pathlib import Path
from typing import Any

from ..convert import api_form, rules
from . import workflows
from .common import Commands, fail, say, user_path

# ComfyUI's folder keys, and the folders in `models` that each covers.
FOLDERS = {
    "diffusion_models": ("unet", "diffusion_models"),
    "text_encoders": ("text_encoders", "clip"),
    "checkpoints": ("checkpoints",),
}
LARGEST_WORKFLOW = 1 << 28  # bytes, so that a model is not read to find that it is none


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("convert", help="rewrite an API workflow to Sear's nodes, and say what changed")
    parser.add_argument("source", metavar="IN", type=user_path, help="a workflow saved with Export (API)")
    parser.add_argument("target", metavar="OUT", type=user_path, help="the file to write")
    parser.add_argument("--gguf", action="store_true", help="use a model's GGUF version, where one is present")
    parser.add_argument(
        "--models", metavar="DIR", type=user_path, help="where to look for those (ComfyUI's models folder)"
    )
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    source, target = options.source, options.target
    try:
        workflow = workflows.workflow_in(saved := workflows.json_in(source))
    except workflows.BadInput as error:
        return fail(f"{source} {error}")
    if workflows.is_from_editor(workflow):
        remedy = f"open it in ComfyUI and choose Edit > Convert to Sear. For this command, {workflows.EXPORT}"
        return fail(f"{source} is in the editor's format: {remedy}")
    if target.suffix.lower() == ".png":
        return fail(f"{target} is a picture's name, and the result is a workflow: name a .json file")
    if os.path.isfile(target) and not _may_be_replaced(target):
        return fail(f"{target} exists, and is no API workflow, so it is not replaced: choose another name")
    try:
        models = _models_folder(options.models, needed=options.gguf)
    except FileNotFoundError as error:
        return fail(str(error))
    plan = rules.plan(api_form.describe(workflow), _files(models) if models else {})
    taken = plan.offers if options.gguf else []
    result = api_form.apply(workflow, plan, taken)
    if saved is not workflow:  # the body of a request, which keeps its other fields
        result = saved | {"prompt": result}
    try:
        _write(target, result)
    except OSError as error:
        return fail(f"{target} cannot be written ({error.strerror}): name a file in a folder that you can write to")

    for step in (*plan.changes, *plan.kept):
        say(f"{step.title} (node {step.node}) {step.text}")
    for offer in plan.offers:
        verb, advice = ("now loads", "") if taken else ("could load", ": add --gguf")
        say(f"{offer.title} (node {offer.node}) {verb} {offer.choices[0]!r} in place of {offer.file!r}{advice}")
    say(f"Wrote {target}" + ("" if plan.changes or taken else ", with nothing to convert"))
    return 0


def _may_be_replaced(target: Path) -> bool:
    """Not the editor's file above all, whose layout an API workflow cannot bring back."""
    size = target.stat().st_size
    try:
        return size == 0 or (size <= LARGEST_WORKFLOW and not workflows.is_from_editor(workflows.read(target)))
    except workflows.BadInput:
        return False


def _models_folder(named: Path | None, needed: bool) -> Path | None:
    from ..headless import locate

    if named is not None:
        if not named.is_dir():
            raise FileNotFoundError(f"{named} is no folder: name the one that holds diffusion_models")
        return named
    if (base := locate.find_base()) is None and needed:
        raise FileNotFoundError("ComfyUI was not found, so --gguf has no files to choose from: add --models DIR")
    return base / "models" if base else None


def _files(models: Path) -> rules.Files:
    return {
        key: [
            os.path.relpath(os.path.join(parent, name), models / folder)
            for folder in folders
            for parent, _, names in os.walk(models / folder, followlinks=True)
            for name in names
        ]
        for key, folders in FOLDERS.items()
    }


def _write(target: Path, content: dict[str, Any]) -> None:
    """In one step, since OUT may be IN."""
    # Half an emoji, which a browser can save, becomes its JSON escape again.
    text = (json.dumps(content, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
    if not target.is_file():  # also a pipe or a device, which must not be replaced
        target.write_bytes(text)
        return
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_bytes(text)
        shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
