"""The `comfy-sear` command. Each subcommand imports torch and ComfyUI only once it runs, so that --help is quick."""

import argparse
import io
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import benchmark, compare, convert, doctor, inspection, install, quantize, run
from .common import INTERRUPTED, escaped, fail

COMMANDS = (run, compare, convert, quantize, doctor, install, inspection, benchmark)


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(escaped(message))  # it quotes arguments, which a wildcard may have made of any file's name


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a redirected stream on Windows has a narrow encoding
    parser: argparse.ArgumentParser = Parser(prog="comfy-sear", description="Tools for the Sear node pack.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        module.add_parser(commands)
    words = list(sys.argv[1:] if argv is None else argv)
    flags: list[str] = []
    runs_workflows = words[:1] in (["run"], ["compare"])
    if runs_workflows and "--" in words:  # argparse would take ComfyUI's flags for more workflows
        words, flags = words[: words.index("--")], words[words.index("--") + 1 :]
    options, strays = parser.parse_known_args(words, argparse.Namespace(comfyui_flags=flags))
    if strays:
        advice = f". {run.ORDER}" if runs_workflows else ""
        commands.choices.get(words[0], parser).error(f"unrecognized arguments: {' '.join(strays)}{advice}")
    try:
        status: int = options.command(options)
    except KeyboardInterrupt:
        fail("interrupted")
        return INTERRUPTED
    return status
