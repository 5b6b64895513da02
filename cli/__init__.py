"""The `comfy-sear` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from ..bench import SUITES


def _bench(options: argparse.Namespace) -> int:
    if options.json is not None and (options.json.is_dir() or not options.json.parent.is_dir()):
        return _fail(f"cannot write {options.json}: give --json a file in a folder that exists")
    from ..host.locate import require_comfyui

    try:
        require_comfyui()
    except FileNotFoundError as error:
        return _fail(str(error))

    import torch

    from ..bench import measure, runner

    if not (options.miniature or torch.cuda.is_available()):
        return _fail("the benchmark needs a CUDA GPU, and torch sees none; --miniature runs it on the CPU")
    try:
        runner.run(SUITES if options.suite == "all" else [options.suite], options.json, options.miniature)
    except measure.WrongResult as error:
        return _fail(f"wrong result in {error}")
    return 0


def _fail(message: str) -> int:
    print(f"comfy-sear: {message}", file=sys.stderr)
    return 1


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="comfy-sear", description="Tools for the Sear node pack.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    bench = commands.add_parser("bench", help="check and time Sear against stock ComfyUI, on random weights")
    bench.add_argument("suite", nargs="?", default="all", choices=["all", *SUITES], metavar="SUITE", help="%(choices)s")
    bench.add_argument("--json", type=Path, metavar="FILE", help="also write the results, with every kernel choice")
    bench.add_argument("--miniature", action="store_true", help="tiny models: tests the benchmark, measures nothing")
    bench.set_defaults(command=_bench)
    options = parser.parse_args(argv)
    status: int = options.command(options)
    return status
