"""`comfy-sear doctor`: says what works on this machine, and how to mend what doesn't.

This process imports no torch. The checks that do run in a child, so a crash or a hang costs only one of them.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from . import gguf_pack
from .checks import CHECKS, Finding, run_checks
from .common import Commands, fail, say
from .install import wrong_python

SCHEMA = 1
REINSTALL = "Update the GPU's driver, and reinstall torch, Triton or comfy-kitchen, whichever fails first"


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("doctor", help="try each back end and fused family, and say how to mend what fails")
    parser.add_argument("comfyui", nargs="?", type=Path, metavar="COMFYUI_DIR", help="the folder with custom_nodes")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="when to give up (%(default)s)")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    from .. import __version__
    from ..headless import locate

    try:
        base = locate.base_in(options.comfyui) if options.comfyui else locate.find_base()
    except FileNotFoundError as error:
        return fail(str(error))
    if options.comfyui and base and locate.is_comfyui(base):
        os.environ["COMFYUI_PATH"] = str(base)
    if options.child:
        run_checks(options.child[1:], base, Path(options.child[0]))
        return 0

    if not options.json:
        say(f"Sear {__version__} in {locate.PACK}\nPython {sys.version.split()[0]}, {sys.executable}\n")
    findings = []
    for finding in _findings(base, options.timeout):
        findings.append(finding)
        if not options.json:
            say(f"{finding.name:<9}{finding.status:<9}{finding.detail}")
            for family, outcome in finding.families.items():
                say(f"{'':<18}{family}: {outcome}")
            if finding.remedy:
                say(f"{'':<18}{finding.remedy}")
    if options.json:
        about = {"schema": SCHEMA, "version": __version__, "python": sys.executable}
        print(json.dumps({**about, "checks": list(map(asdict, findings))}, indent=2))
    return int(any(finding.status == "fails" for finding in findings))


def _findings(base: Path | None, timeout: float) -> Iterator[Finding]:
    yield _visibility(base)
    if base and (packs := gguf_pack.check(base / "custom_nodes")):
        yield packs
    yield from in_children(list(CHECKS), base, timeout)


def _visibility(base: Path | None) -> Finding:
    from ..host import stub

    if base is None:
        return Finding("comfyui", "not run", "ComfyUI was not found", "Name its folder: comfy-sear doctor COMFYUI_DIR")
    custom_nodes = base / "custom_nodes"
    copies = [*stub.drop_ins(custom_nodes), *stub.stubs(custom_nodes)]
    if not copies:
        return Finding("comfyui", "fails", f"{custom_nodes} holds no Sear", f'Run: comfy-sear install "{base}"')
    if len(copies) > 1:
        return Finding("comfyui", "fails", f"Sear is in {' and in '.join(map(str, copies))}", "Keep only one of them")
    if doubt := wrong_python(base):
        remedy = "What follows holds for this Python only. Run the doctor with the one that starts ComfyUI"
        return Finding("comfyui", "found", f"Sear is in {copies[0]}. {doubt}", remedy)
    return Finding("comfyui", "found", f"Sear is in {copies[0]}")


def in_children(names: Sequence[str], base: Path | None, timeout: float) -> Iterator[Finding]:
    """One child makes as many checks as it can. The first that it leaves unanswered is what stopped it."""
    from ..headless.locate import PACK

    pending = list(names)
    while pending:
        with tempfile.TemporaryDirectory(prefix="sear-doctor-", ignore_cleanup_errors=True) as temporary:
            folder = Path(temporary)
            command = [sys.executable, str(PACK), "doctor", *([str(base)] if base else []), "--child", temporary]
            ending, remedy = _supervise([*command, *pending], folder / "log", timeout)
            gave_up = False
            while pending and (answer := folder / f"{pending[0]}.json").exists():
                finding = Finding(**json.loads(answer.read_bytes()))
                pending, gave_up = pending[1:], finding.status == "fails"
                yield finding
            if pending and not gave_up:
                yield Finding(pending.pop(0), "fails", ending, remedy)


def _supervise(command: list[str], log: Path, timeout: float) -> tuple[str, str]:
    """How the child ended, and the remedy, for a check that it left unanswered."""
    # Into a file: a compiler that outlives the child would hold a pipe open.
    with log.open("wb") as output:
        try:
            status = subprocess.call(command, stdout=output, stderr=subprocess.STDOUT, timeout=timeout)
        except subprocess.TimeoutExpired:
            return f"gave no answer in {timeout:g} seconds", f"{REINSTALL}. On a slow machine, first raise --timeout"
    last_words = log.read_text(encoding="utf-8", errors="replace").strip().splitlines()[-1:]
    return ": ".join((f"crashed Python, with status {status}", *last_words)), REINSTALL
