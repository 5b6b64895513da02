"""The figures of a comparison, as a table and as JSON."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .outputs import Difference, Output, counterparts, difference, outputs_in
from .timing import Run

SCHEMA = 1


@dataclass(frozen=True)
class Row:
    """One output of the reference. Its other lists have an item for each run."""

    output: Output
    counterparts: list[Output | None]
    differences: list[Difference | None]  # None for the reference, and for a run that failed

    @property
    def name(self) -> str:
        output = self.output
        return f"node {output.node}, {output.kind}" + (f" {output.number}" if output.number > 1 else "")


@dataclass(frozen=True)
class Comparison:
    runs: Sequence[Run]
    reference: int | None  # the first run that finished
    rows: list[Row]

    def as_json(self) -> dict[str, Any]:
        def of_run(at: int, run: Run) -> dict[str, Any]:
            outputs = [
                {"node": row.output.node, "kind": row.output.kind, "number": row.output.number, **asdict(found)}
                for row in self.rows
                if (found := row.differences[at])
            ]
            figures = {name: getattr(run, name) for name in ("seconds", "seconds_per_step", "peak_vram", "lines")}
            place = {"label": run.variant.label, "folder": run.folder.name}
            return {**place, "errors": run.faults, **figures, "outputs": outputs}

        runs = [of_run(at, run) for at, run in enumerate(self.runs)]
        return {"schema": SCHEMA, "reference": self.reference, "runs": runs}

    def figure(self, run: Run, field: str) -> str:
        """With its ratio to the reference's."""
        if (value := getattr(run, field)) is None or self.reference is None:
            return "failed" if run.faults else "-"
        text = _FORMS[field](value)
        first = self.runs[self.reference]
        return f"{text} ({value / base:.2f}x)" if run is not first and (base := getattr(first, field)) else text

    def as_text(self) -> str:
        times = [
            [str(number), *(self.figure(run, field) for field in _FORMS), one_line(run.variant.label)]
            for number, run in enumerate(self.runs, 1)
        ]
        parts = [_table([["", "A step", "Total", "Peak VRAM", ""], *times])]
        others = [at for at, run in enumerate(self.runs) if at != self.reference and not run.faults]
        if self.reference is not None and self.rows and others:
            heads = [f"PSNR against {self.reference + 1}", *(str(at + 1) for at in others)]
            parts.append(
                _table([heads, *([row.name, *(str(row.differences[at]) for at in others)] for row in self.rows)])
            )
        if lines := [[str(number), line] for number, run in enumerate(self.runs, 1) for line in run.lines]:
            parts.append(_table(lines))
        return "\n\n".join(parts) + "\n"


def _seconds(value: float) -> str:
    return f"{value:.0f} s" if value >= 100 else f"{value:.3g} s"


_FORMS: dict[str, Callable[[float], str]] = {
    "seconds_per_step": _seconds,
    "seconds": _seconds,
    "peak_vram": lambda value: f"{value / 2**30:.1f} GiB",
}


def one_line(text: str) -> str:
    return " ".join(text.split())


def _table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def compare(runs: Sequence[Run]) -> Comparison:
    reference = next((at for at, run in enumerate(runs) if not run.faults), None)
    if reference is None:
        return Comparison(runs, None, [])
    made = [[] if run.faults else outputs_in(run.folder, run.variant.workflow) for run in runs]
    paired = [counterparts(made[reference], each) for each in made]
    rows = []
    for output, *others in zip(made[reference], *paired, strict=True):
        assert output is not None
        skipped = (at == reference or run.faults for at, run in enumerate(runs))
        found = [None if skip else difference(output, other) for skip, other in zip(skipped, others, strict=True)]
        rows.append(Row(output, others, found))
    return Comparison(runs, reference, rows)
