"""Makes a run's jobs: one for each workflow, row of `--csv` and combination of `--sweep` values."""

import csv
import functools
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from . import editor, overrides, records, workflows
from .common import note
from .inputs import Found, InputFiles, LocalFile, Upload, Withheld, file_inputs
from .overrides import Override
from .table import Header, Row, Table
from .workflows import BadInput

MOST_FAULTS = 20  # of one workflow's rows


@dataclass(frozen=True)
class Job:
    number: int  # in the whole run
    source: int  # which of the plan's workflows
    label: str
    name: str  # of its folder
    changes: list[tuple[str, str, Any]]
    record: dict[str, Any]
    files: list[LocalFile]
    workflow: dict[str, Any]

    def uploads(self) -> list[Upload]:
        return [file.read() for file in self.files]


@dataclass(frozen=True)
class Variation:
    row: Row | None
    notes: dict[str, str]
    settings: Sequence[Override]
    cells: Sequence[Override]
    swept: Sequence[Override]
    targets: Sequence[Override]  # the inputs to record, with those of empty cells

    @property
    def overrides(self) -> list[Override]:
        return [*self.settings, *self.cells, *self.swept]


class Faults:
    """So that one run names every bad file and row."""

    def __init__(self) -> None:
        self._messages: dict[str, None] = {}

    def __len__(self) -> int:
        return len(self._messages)

    def add(self, path: Path, error: BadInput) -> None:
        self._messages[f"{path} {error}"] = None

    def raise_any(self) -> None:
        if self._messages:
            raise BadInput(*self._messages)


class Plan:
    """As it is made, it checks what can be checked without ComfyUI.

    With `repeats_vary`, an input that is set several times is swept over those values.
    """

    def __init__(
        self,
        names: Sequence[str],
        settings: Sequence[str],
        sweeps: Sequence[str],
        table: Table | None,
        repeats_vary: bool = False,
    ) -> None:
        self._settings, self._sweeps, self._table, self._repeats_vary = settings, sweeps, table, repeats_vary
        self._varies = bool(sweeps or table or repeats_vary)
        self.noun = "job" if self._varies else "workflow"
        self._paths = list(workflows.expand(names))
        self._workflows: dict[int, dict[str, Any]] = {}
        self._said: set[str] = set()
        faults, sizes = Faults(), []
        for source, path in enumerate(self._paths):
            try:
                workflow = self._workflows[source] = workflows.read(path)
                if workflows.is_from_editor(workflow):
                    editor.require_converter()
                    sizes.append(math.inf if self._varies else 1)
                else:
                    rough = functools.partial(_check_roughly, workflow)
                    sizes.append(sum(1 for _ in self._each(source, rough, faults)))
            except BadInput as error:
                faults.add(path, error)
        faults.raise_any()
        self.size = None if math.inf in sizes else int(sum(sizes))  # the number of jobs, if it is known yet

    def jobs(self, object_info: Mapping[str, Any], files: InputFiles) -> Iterator[Job]:
        """Run none of them before the last has come: faults are raised at the end."""
        faults, numbers = Faults(), itertools.count()
        for source, path in enumerate(self._paths):
            try:
                if workflows.is_from_editor(self._workflows[source]):
                    self._workflows[source] = editor.convert(self._workflows[source], object_info)
                make = functools.partial(self._job, source, object_info, files)
                for place, job in enumerate(self._each(source, make, faults), 1):
                    yield replace(job, number=next(numbers), name=job.name + (f"_{place:05}" if self._varies else ""))
            except BadInput as error:
                faults.add(path, error)
        faults.raise_any()

    def pack(self, job: Job) -> str:
        """One line, without the nodes that all jobs of a workflow share."""
        files = [astuple(file) for file in job.files]
        return json.dumps([job.number, job.source, job.label, job.name, job.changes, job.record, files])

    def unpack(self, line: str) -> Job:
        number, source, label, name, changes, record, files = json.loads(line)
        workflow = overrides.changed(self._workflows[source], changes)
        return Job(number, source, label, name, changes, record, [LocalFile(*file) for file in files], workflow)

    def _each(self, source: int, make: Callable[[Variation], Any], faults: Faults) -> Iterator[Any]:
        """Rows change slowest, and the last sweep fastest."""
        workflow, table, most = self._workflows[source], self._table, len(faults) + MOST_FAULTS
        settings = [overrides.locate(workflow, text, f"--set {text}") for text in self._settings]
        sweeps = [overrides.locate(workflow, text, f"--sweep {text}") for text in self._sweeps]
        settings, repeated = _split_repeats(settings) if self._repeats_vary else (settings, [])
        header = table.header(workflow) if table else None
        targets = [*settings, *(header.columns.values() if header else ()), *sweeps, *(each[0] for each in repeated)]
        overrides.refuse_repeats(targets)
        choices = [*map(_choices, sweeps), *repeated]
        notes = self._notes(header)
        for row in table.rows(header) if table and header else [None]:
            noted = {head: row.cells[index] for index, head in notes.items() if row and index < len(row.cells)}
            for swept in itertools.product(*choices):
                try:
                    cells = table.overrides(header, row) if table and header and row else []
                    yield make(Variation(row, noted, settings, cells, swept, targets))
                except BadInput as error:
                    faults.add(self._paths[source], error)
                    if len(faults) >= most:
                        raise BadInput(f"was not checked beyond these {MOST_FAULTS} faults") from None

    def _notes(self, header: Header | None) -> dict[int, str]:
        notes = header.notes() if header else {}
        for head in notes.values():
            if not head.startswith("#"):
                self._say_once(f"Column {head!r} is not NODE.INPUT: it sets nothing, and is a note in job.json.")
        return notes

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            note(message)

    def _job(self, source: int, object_info: Mapping[str, Any], files: InputFiles, variation: Variation) -> Job:
        path, row = self._paths[source], variation.row
        workflow = overrides.apply(self._workflows[source], variation.overrides, object_info, strict=self._varies)
        given = {(each.node, each.input): each for each in variation.overrides}
        used = workflows.leading_to_outputs(workflow, object_info)
        for each in (*variation.cells, *variation.swept):
            if each.node not in used:
                cause = f"node {each.node} leads to no output, so connect it, or name the one that is in use"
                raise BadInput(f"cannot vary {each.name}: {cause}")
        local, described, contents = [], {}, []
        for node, name, value in file_inputs(workflow, object_info):
            if found := self._find(files, path, f"{node}.{name}={value}", value, given.get((node, name))):
                described[f"{node}.{name}"] = {"path": found.path and str(found.path), "sha256": found.sha256}
                contents.append((node, name, [re.split(r"[/\\]", value)[-1], found.sha256]))
                if found.path:
                    local.append(LocalFile(node, name, str(found.path), found.sha256))
        record = {
            "workflow": str(path),
            "csv": self._table and str(self._table.path),
            "row": row and row.number,
            "values": {each.name: workflow[each.node]["inputs"].get(each.input) for each in variation.targets},
            "notes": variation.notes,
            "files": described,
            "fingerprint": records.fingerprint(path.stem, overrides.changed(workflow, contents)),
        }
        parts = [*([f"row {row.number}"] if row else ()), *(f"{each.name}={each.value}" for each in variation.swept)]
        label = f"{path} ({', '.join(parts)})" if parts else str(path)
        changes = [(node, name, workflow[node]["inputs"][name]) for node, name in given]
        return Job(0, source, label, path.stem, changes, record, local, workflow)

    def _find(self, files: InputFiles, path: Path, text: str, name: str, override: Override | None) -> Found | None:
        """Whoever named the file decides where it may be."""
        try:
            if override is None:
                found = files.from_workflow(name, folder := _folder_of(path))
            elif override.is_cell and self._table:
                found = files.from_table(name, folder := _folder_of(self._table.path))
            else:
                found, folder = files.from_command_line(name), Path.cwd()
            # Among plain workflows, an earlier one may yet write it, and one that fails does not stop the rest.
            if found is None and self._varies:
                raise BadInput(f"there is no such file in {folder} or in ComfyUI's input folder, so put it in one")
        except BadInput as error:
            refusal = f"cannot take {override.source if override else f'its own {text}'}: {error}"
            if self._varies or not isinstance(error, Withheld):
                raise BadInput(refusal) from None
            self._say_once(f"{path}: {text}: {error}.")  # some packs' loaders take a path on ComfyUI's machine
            return None
        return found


def _check_roughly(workflow: Mapping[str, Any], variation: Variation) -> None:
    overrides.apply(workflow, variation.overrides, {})


def _split_repeats(settings: Sequence[Override]) -> tuple[list[Override], list[list[Override]]]:
    by_input: dict[tuple[str, str], list[Override]] = {}
    for setting in settings:
        by_input.setdefault((setting.node, setting.input), []).append(setting)
    groups = by_input.values()
    return [each[0] for each in groups if len(each) == 1], [each for each in groups if len(each) > 1]


def _choices(sweep: Override) -> list[Override]:
    try:
        values = next(csv.reader([sweep.value], skipinitialspace=True, strict=True))
    except csv.Error:
        raise sweep.refusal('put a value that holds a comma or a line break in quotes, as in "a, b",c') from None
    if not values:
        raise sweep.refusal(f"it has no values, so list them, as in {sweep.name}=1,2,3")
    return [replace(sweep, source=f"--sweep {sweep.name}={value}", value=value) for value in values]


def _folder_of(path: Path) -> Path:
    return Path(os.path.abspath(path)).parent
