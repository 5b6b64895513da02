"""What the commands share."""

import argparse
import contextlib
import errno
import os
import re
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO, TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
INTERRUPTED = 130
# What a terminal obeys, but for tabs and newlines. The last two ranges turn the direction of writing.
CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")


def user_path(argument: str) -> Path:
    """Windows shells leave ~ to the program, as all do in --out=~/a. Path.expanduser raises for a name like ~a.csv."""
    return Path(os.path.expanduser(argument))


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Treats as Ctrl-C the signals of job schedulers, containers and a closed terminal, unless `nohup` ignores them."""
    stops = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP", "SIGBREAK")]
    heeded = [number for number in stops if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def escaped(text: str) -> str:
    """Workflows, file names, models, servers and logs are other people's text, and must not drive the terminal."""
    return CONTROLS.sub(lambda found: ascii(found[0])[1:-1], text)


def emit(text: str, stream: TextIO) -> None:
    try:
        print(text, end="", file=stream, flush=True)
    except OSError as error:
        # A reader that has left, as after `| head -1`, or a closed terminal, is no reason to drop the rest of the work.
        if not isinstance(error, BrokenPipeError) and error.errno not in (errno.EIO, errno.EINVAL):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def say(message: str) -> None:
    emit(escaped(message) + "\n", sys.stdout)


def note(message: str, end: str = "\n") -> None:
    emit(escaped(message) + end, sys.stderr)


def fail(message: str) -> int:
    note(f"comfy-sear: {message}")
    return 1
