"""Shows a workflow's events on standard error: bars on a terminal, and a few plain lines anywhere else."""

import sys
from typing import Any

from tqdm import tqdm

from ..headless.client import Workflow, label
from .common import escaped, note

LINES_PER_NODE = 10


def _one_line(text: str) -> str:
    return escaped(text).replace("\n", " ")


class Progress:
    def __init__(self, workflow: Workflow) -> None:
        self._workflow, self._terminal = workflow, sys.stderr.isatty()
        self._bar: Any = None
        self._node = ""
        self._part = 0  # of LINES_PER_NODE, the last one printed
        self._tuning = self._mid_line = False

    def __call__(self, event: str, data: dict[str, Any]) -> None:
        if event == "executing":
            self.close()
            self._node = _one_line(label(self._workflow, data.get("display_node") or data["node"]))
            self._part, self._tuning = 0, False
            self._new_bar(None)
        elif event == "progress" and data["max"] > 0 and not self._mid_line:  # text shows its own progress
            self._step(data["value"], data["max"])
        elif event == "sear.tuning":
            self._tune(data)
        elif event == "sear.text":
            if data["first"]:
                self.close()
                note(f"  {self._node}:")
            self._mid_line = True
            note(data["text"], end="")

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        if self._mid_line:
            note("")
        self._bar, self._mid_line = None, False

    def _new_bar(self, total: int | None) -> None:
        self.close()
        if self._terminal:
            layout = None if total else "{desc}{postfix}"
            self._bar = tqdm(desc=f"  {self._node}", total=total, bar_format=layout, leave=False, dynamic_ncols=True)

    def _step(self, value: int, total: int) -> None:
        if self._terminal:
            if self._bar is None or self._bar.total != total or value < self._bar.n:
                self._new_bar(total)
            self._bar.update(value - self._bar.n)
        elif (part := int(value * LINES_PER_NODE // total)) != self._part:
            self._part = part
            note(f"  {self._node}: {value}/{total}")

    def _tune(self, data: dict[str, Any]) -> None:
        if self._bar is not None:
            state = _one_line(f"choosing a kernel for {data['op']}: {data['step']}")
            self._bar.set_postfix_str(state if data["done"] < data["total"] else "")
        elif not (self._tuning or self._mid_line):  # one step can hold dozens of selections
            self._tuning = True
            note(f"  {self._node}: choosing kernels")
