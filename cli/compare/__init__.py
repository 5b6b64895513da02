"""`comfy-sear compare`."""

import argparse
import contextlib
from pathlib import Path

from ...headless.companion.folder import Folder
from ..common import Commands, fail, interruptible, note, say, user_path
from ..inputs import InputFiles
from ..plan import Plan
from ..run import OURS
from ..scratch import scratch_in
from ..workflows import BadInput
from .variants import variants_of


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "compare",
        help="time workflows side by side, and say how their outputs differ",
        usage="%(prog)s WORKFLOW... [options] [-- COMFYUI_FLAG...]",
        epilog="One workflow with nothing varied is run with Sear off, at strict and at fast.",
    )
    parser.add_argument("workflows", nargs="+", metavar="WORKFLOW", help="a .json from ComfyUI, or a PNG that it saved")
    parser.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="NODE.INPUT=VALUE",
        help="change an input; set the same one again to compare its values",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="the seed of every run (the first workflow's)")
    parser.add_argument(
        "--out", type=user_path, default="sear-output", metavar="DIR", help="gets a folder, compare (%(default)s)"
    )
    parser.set_defaults(command=_run)


def _run(options: argparse.Namespace) -> int:
    out = options.out
    flags = {flag.partition("=")[0] for flag in options.comfyui_flags}
    if taken := flags.intersection(OURS):
        return fail(f"leave out {min(taken)}: this ComfyUI is private")
    if "--cache-none" in flags:
        return fail("leave out --cache-none: with it, the timed run would load its models again")
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(interruptible())
            plan = Plan(options.workflows, options.set, [], None, repeats_vary=True)
            out.mkdir(parents=True, exist_ok=True)
            scratch = stack.enter_context(scratch_in(out, ".running-"))
            folder = Folder(out, "compare", scratch)
            stack.callback(_remove_if_empty, folder.make())
            return _compare(plan, options, folder, scratch)
    except BadInput as error:
        return max(map(fail, error.args))
    except OSError as error:
        return fail(f"cannot write to {out} ({error.strerror}): give --out a folder with room to write")


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _compare(plan: Plan, options: argparse.Namespace, folder: Folder, scratch: Path) -> int:
    from ...headless.client import ServerError
    from ...headless.process import StartError
    from ..runner import PrivateRunner
    from .timing import measure

    try:
        runner = PrivateRunner(folder.make(), scratch, options.comfyui_flags, {})
    except FileNotFoundError as error:
        return fail(str(error))
    runs = []
    try:
        note("Starting ComfyUI.")
        runner.start()
        classes = runner.object_info()
        jobs = list(plan.jobs(classes, InputFiles(runner.input_digest, "own")))
        variants = variants_of(jobs, classes, options.seed)
        for number, variant in enumerate(variants, 1):
            note(f"[{number}/{len(variants)}] {variant.label}")
            runs.append(measure(runner, variant, classes, Folder(folder.make(), str(number), scratch), scratch))
            for fault in runs[-1].faults:
                fail(f"{variant.label}: {fault}")
    except (ServerError, StartError) as error:
        return fail(str(error))
    finally:
        runner.stop()

    from . import results, sheet  # they need ComfyUI's own packages, which are there if it has run

    comparison = results.compare(runs)
    folder.write_json("compare.json", comparison.as_json())
    if picture := sheet.draw(comparison):
        folder.write("compare.png", picture)
    say(comparison.as_text())
    for path in folder.saved:
        say(f"Wrote {path}")
    return int(any(run.faults for run in runs))
