"""`comfy-sear run`."""

import argparse
import contextlib
import importlib.util
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from .batch import Batch, interruptible
from .common import Commands, fail, note
from .scratch import scratch_in
from .workflows import BadInput

INTERRUPTED = 130
ORDER = "Name the workflows first, quote a value that has spaces, and put ComfyUI's flags after --"
OURS = ("--listen", "--port", "--tls-keyfile", "--tls-certfile", "--auto-launch")
RAYS = ("--cuda-device", "--default-device")


def add_parser(commands: Commands) -> None:
    run = commands.add_parser(
        "run",
        help="run API workflows and save their outputs; 1 if any fails",
        usage="%(prog)s WORKFLOW.json... [options] [-- COMFYUI_FLAG...]",
        epilog="Flags after -- go to the ComfyUI that is started, as in: -- --lowvram --base-directory DIR",
    )
    run.add_argument("workflows", nargs="+", metavar="WORKFLOW.json", help="from File > Export (API) in ComfyUI")
    where = run.add_mutually_exclusive_group()
    where.add_argument("--server", type=_url, metavar="URL", help="use this ComfyUI instead of starting one")
    where.add_argument("--ray", metavar="ADDRESS", help="spread the workflows over this Ray cluster")
    run.add_argument(
        "--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="change an input; NODE is an id or title"
    )
    run.add_argument(
        "--out", type=Path, default="sear-output", metavar="DIR", help="gets a folder per workflow (%(default)s)"
    )
    run.set_defaults(command=_run)


def _url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0:
            return url
    raise argparse.ArgumentTypeError(f"{text!r} is not an address such as http://127.0.0.1:8188")


def _run(options: argparse.Namespace) -> int:
    out = options.out.expanduser()
    try:
        _check_options(options)
        batch = Batch(options.workflows, options.set, out)
        out.mkdir(parents=True, exist_ok=True)
        # In `out`, so that a finished file need not be copied.
        with interruptible(), scratch_in(out, ".running-") as scratch:
            if options.ray is None:
                return _run_here(batch, options, scratch)
            from . import cluster

            with contextlib.redirect_stdout(sys.stderr):  # Ray prints its warnings there, among the saved paths
                return cluster.run(batch, scratch, options.ray, options.comfyui_flags)
    except BadInput as error:
        return max(map(fail, error.args))
    except OSError as error:
        return fail(f"cannot write to {out} ({error.strerror}): give --out a folder with room to write")
    except KeyboardInterrupt:
        fail("interrupted")
        return INTERRUPTED


def _check_options(options: argparse.Namespace) -> None:
    flags = {flag.partition("=")[0] for flag in options.comfyui_flags}
    if options.server and flags:
        raise BadInput("flags after -- are for a ComfyUI that `run` starts: leave out either them or --server")
    if taken := flags.intersection(OURS):
        raise BadInput(f"leave out {min(taken)}: this ComfyUI is private. To use one that others reach, give --server")
    if options.ray is not None:
        if taken := flags.intersection(RAYS):
            raise BadInput(f"leave out {min(taken)}: Ray gives each ComfyUI its GPU")
        if importlib.util.find_spec("ray") is None:
            raise BadInput('--ray needs Ray, in the version that the cluster has: pip install "ray[client]"')


def _run_here(batch: Batch, options: argparse.Namespace, scratch: Path) -> int:
    from ..headless.client import Client, ServerError
    from ..headless.process import StartError
    from .progress import Progress
    from .runner import PrivateRunner, Runner

    try:
        if options.server:
            runner = Runner(Client(options.server))
        else:
            runner = PrivateRunner(batch.out, scratch, options.comfyui_flags, {})
    except FileNotFoundError as error:
        return fail(f"{error}, or give --server")
    try:
        if not options.server:
            note("Starting ComfyUI.")
        runner.start()
        batch.apply_settings(runner.object_info(batch.classes))
        for number, job in enumerate(batch.jobs, 1):
            note(f"[{number}/{len(batch.jobs)}] {job.path}")
            folder, faults, began = batch.folder(job, scratch), [], time.monotonic()
            try:
                with contextlib.closing(Progress(job.workflow)) as progress:
                    faults = runner.run(job.workflow, folder, progress)
            except ServerError as error:
                faults = [str(error)]
            finally:
                batch.finish(job, folder, faults)
            if not faults:
                note(f"  Done in {time.monotonic() - began:.1f} s.")
    except (ServerError, StartError) as error:
        return fail(str(error))
    finally:
        runner.stop()
    return batch.status()
