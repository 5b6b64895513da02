"""`comfy-sear run`."""

import argparse
import contextlib
import importlib.util
import math
import sys
import time
from pathlib import Path
from urllib.parse import urlsplit

from .batch import Batch
from .common import INTERRUPTED, Commands, fail, interruptible, note, user_path
from .inputs import InputFiles
from .plan import Plan
from .scratch import scratch_in
from .table import open_table
from .workflows import BadInput

ORDER = "Name the workflows first, quote a value that has spaces, and put ComfyUI's flags after --"
OURS = ("--listen", "--port", "--tls-keyfile", "--tls-certfile", "--auto-launch")
RAYS = ("--cuda-device", "--default-device")


def add_parser(commands: Commands) -> None:
    run = commands.add_parser(
        "run",
        help="run workflows and save their outputs; 1 if any fails",
        usage="%(prog)s WORKFLOW... [options] [-- COMFYUI_FLAG...]",
        epilog="Flags after -- go to the ComfyUI that is started, as in: -- --lowvram --base-directory DIR",
    )
    run.add_argument("workflows", nargs="+", metavar="WORKFLOW", help="a .json from ComfyUI, or a PNG that it saved")
    where = run.add_mutually_exclusive_group()
    where.add_argument("--server", type=_url, metavar="URL", help="use this ComfyUI instead of starting one")
    where.add_argument("--ray", metavar="ADDRESS", help="spread the workflows over this Ray cluster")
    run.add_argument(
        "--set", action="append", default=[], metavar="NODE.INPUT=VALUE", help="change an input; NODE is an id or title"
    )
    run.add_argument(
        "--csv",
        type=user_path,
        action="append",
        default=[],
        metavar="FILE",
        help="run a job for each row, under NODE.INPUT heads",
    )
    run.add_argument(
        "--sweep", action="append", default=[], metavar="NODE.INPUT=A,B,...", help="run a job for each value"
    )
    run.add_argument("--resume", action="store_true", help="skip the jobs that have finished in --out")
    run.add_argument(
        "--out", type=user_path, default="sear-output", metavar="DIR", help="gets a folder per job (%(default)s)"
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
    out = options.out
    try:
        _check_options(options)
        with contextlib.ExitStack() as stack:
            stack.enter_context(interruptible())
            table = stack.enter_context(open_table(options.csv[0])) if options.csv else None
            plan = Plan(options.workflows, options.set, options.sweep, table)
            out.mkdir(parents=True, exist_ok=True)
            # In `out`, so that a finished file need not be copied.
            scratch = stack.enter_context(scratch_in(out, ".running-"))
            batch = stack.enter_context(contextlib.closing(Batch(plan, out, scratch, options.resume)))
            if options.ray is None:
                return _run_here(batch, options, scratch)
            from . import cluster

            with contextlib.redirect_stdout(sys.stderr):  # Ray prints its warnings there, among the saved paths
                return cluster.run(batch, options.ray, options.comfyui_flags)
    except BadInput as error:
        return max(map(fail, error.args))
    except OSError as error:
        return fail(f"cannot write to {out} ({error.strerror}): give --out a folder with room to write")
    except KeyboardInterrupt:
        fail("interrupted: to run only what has not finished, add --resume")
        return INTERRUPTED


def _check_options(options: argparse.Namespace) -> None:
    flags = {flag.partition("=")[0] for flag in options.comfyui_flags}
    if len(options.csv) > 1:
        raise BadInput("--csv is given twice: put the rows in one file, or run each by itself")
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
        limit = runner.upload_limit() if options.server else math.inf
        batch.check(runner.object_info(), InputFiles(runner.input_digest, "server" if options.server else "own", limit))
        while (job := batch.next_job()) is not None:
            batch.announce(job)
            folder, began = batch.begin(job), time.monotonic()
            try:
                with contextlib.closing(Progress(job.workflow)) as progress:
                    faults, in_doubt = runner.run(job.workflow, job.uploads(), folder, progress), False
            except (ServerError, BadInput) as error:
                faults, in_doubt = [str(error)], isinstance(error, ServerError)
            except BaseException:
                batch.print_paths(folder)
                raise
            batch.finish(job, folder, faults)
            if not faults:
                note(f"  Done in {time.monotonic() - began:.1f} s.")
            elif in_doubt and batch.waiting:
                runner.start()  # a server that is gone would fail every job that is left
    except (ServerError, StartError) as error:
        fail(str(error))
        return fail(batch.remainder()) if batch.total else 1
    finally:
        runner.stop()
    return batch.status()
