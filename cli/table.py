"""`--csv FILE`: finds the header in a file as a spreadsheet saves it, and reads the rows below."""

import contextlib
import csv
import itertools
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

from .common import note
from .overrides import Override, locate, node_names
from .workflows import BadInput

SEPARATORS = ",;\t"
NO_SEPARATOR = "\x1f"  # in a file of one column, a comma is part of the prompt
HINT = re.compile(rf"sep=[{SEPARATORS}]\n?")  # a line for Excel, which shows no row for it
DOS_END = "\x1a"  # which `copy a.csv+b.csv` appends
HEADER_WITHIN = 50  # rows
DOTTED = re.compile(r"[^#].*\.[^\W\d][\w.]*")
TOTAL = re.compile(r"((grand |sub-?)?totals?|sum):?", re.IGNORECASE)
AS_A_NOTE = "To keep the column as a note, begin its head with #"
SHOWN = 40  # characters of a cell, in a message


@contextlib.contextmanager
def open_table(path: Path) -> Iterator["Table"]:
    """A copy, since the file is read several times, and may be a pipe or be saved again meanwhile."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as copy:
        try:
            with path.open(encoding="utf-8") as file:
                # Where files were joined, each has brought its own BOM.
                lines = (line.removeprefix("\ufeff").removesuffix(DOS_END) for line in file)
                copy.writelines(line for line in lines if not HINT.fullmatch(line))
        except OSError as error:
            raise BadInput(f"{path} cannot be read ({error.strerror}): give --csv a .csv file") from None
        except UnicodeDecodeError:
            raise BadInput(f'{path} is not UTF-8 text: in the spreadsheet, save it as "CSV UTF-8"') from None
        yield Table(path, copy)


@dataclass(frozen=True)
class Header:
    row: int
    separator: str
    heads: list[str]
    columns: dict[int, Override]  # by position; the others are notes

    def notes(self) -> dict[int, str]:
        """By position. A head that is there twice gets a number."""
        notes, seen = {}, Counter[str]()
        for index, head in enumerate(self.heads):
            if head and index not in self.columns:
                seen[head] += 1
                notes[index] = head if seen[head] == 1 else f"{head}-{seen[head]}"
        return notes

    @property
    def width(self) -> int:
        return max(index for index, head in enumerate(self.heads) if head) + 1

    def fits(self, cells: list[str]) -> bool:
        """Notes at the end of a row may be left off."""
        return len(cells) > max(self.columns) and not any(cells[self.width :])


@dataclass(frozen=True)
class Row:
    number: int  # as a spreadsheet shows it
    cells: list[str]


class Table:
    def __init__(self, path: Path, text: IO[str]) -> None:
        self.path, self._text, self._has_skipped = path, text, False

    def header(self, workflow: Mapping[str, Any]) -> Header:
        """The first row that names an input of this workflow, split by the separator that makes it name most."""
        names = node_names(workflow)
        targets = {f"{name}.{each}": None for name in names for each in workflow[names[name][0]]["inputs"]}
        by_words = {_words(target): target for target in targets}
        prefixes = tuple(f"{name}." for name in names)

        def likeness(cell: str) -> int:
            return 3 if _words(cell) in by_words else bool(DOTTED.fullmatch(cell)) * (1 + cell.startswith(prefixes))

        best, found = (0, 0, 0), None
        for separator in SEPARATORS:
            with contextlib.suppress(BadInput):  # as the wrong separator makes of quotes
                for row in itertools.islice(self._records(separator, strict=False), HEADER_WITHIN):
                    marks = [*map(likeness, row.cells), 0]
                    if max(marks) and (score := (max(marks), -row.number, sum(marks))) > best:
                        best, found = score, (row, separator)
        if found is None:
            raise BadInput(f"cannot take {self.path}: it has no row of NODE.INPUT heads, such as 3.seed,6.text")
        row, separator = found
        columns = {}
        for index, head in enumerate(row.cells):
            source = f"column {head!r} of {self.path}"
            if likeness(head):
                target = head if head in targets else by_words.get(_words(head), head)
                try:
                    columns[index] = replace(locate(workflow, f"{target}=", source), is_cell=True)
                except BadInput as error:
                    raise BadInput(f"{error} {AS_A_NOTE}." if str(error)[-1] in ".?" else str(error)) from None
                if columns[index].value:
                    raise BadInput(f"cannot take {source}: a head is NODE.INPUT, and its values go below it")
            elif head.startswith(prefixes) or _seems_an_input(head, workflow):
                raise BadInput(f"cannot take {source}: write it as NODE.INPUT, such as 3.seed. {AS_A_NOTE}.")
        return Header(row.number, separator if len(row.cells) > 1 else NO_SEPARATOR, row.cells, columns)

    def rows(self, header: Header) -> Iterator[Row]:
        """But for those that set no input."""
        count = 0
        for row in self._records(header.separator, strict=True, after=header.row):
            if not any(row.cells) or self._repeats(header, row):
                continue
            is_whole = len(row.cells) == len(header.heads) or header.fits(row.cells)
            if not is_whole or any(row.cells[index] for index in header.columns):
                count += 1
                yield row
            elif not self._has_skipped:  # a footer, or rows that were numbered in advance
                self._has_skipped = True
                note(f"Rows of {self.path} that set no input, such as row {row.number}, are left out.")
        if not count:
            raise BadInput(f"cannot take {self.path}: it has no rows below its header, so add one for each job")

    def _repeats(self, header: Header, row: Row) -> bool:
        """A file that was made by joining others has their headers too, which must agree."""
        heads, cells = ([_words(cell) for cell in each] for each in (header.heads, row.cells))
        values = {cell for index, cell in enumerate(cells) if index in header.columns}  # a note may name an input
        if not any(heads[index] in values for index in header.columns) and {*cells, ""} != {*heads, ""}:
            return False
        if any(head != cell for head, cell in itertools.zip_longest(heads, cells, fillvalue="")):
            remedy = f"give its rows the columns of row {header.row}, or a file of their own"
            raise BadInput(f"cannot take row {row.number} of {self.path}: it is another header, so {remedy}")
        return True

    def overrides(self, header: Header, row: Row) -> list[Override]:
        """An empty cell has none."""
        place = f"row {row.number} of {self.path}"
        if not header.fits(row.cells):
            remedy = (
                f"give each column a cell, and put a text that holds {header.separator!r} or a line break in quotes"
            )
            count = f"{len(row.cells)} {'cell' if len(row.cells) == 1 else 'cells'}"
            raise BadInput(f"cannot take {place}: it has {count} under {header.width} heads, so {remedy}")
        if 0 not in header.columns and TOTAL.fullmatch(row.cells[0]):
            raise BadInput(f"cannot take {place}: {row.cells[0]!r} seems to sum up the others, so delete or rename it")
        return [
            replace(column, source=f"{column.name}={_shortened(cell)!r} in {place}", value=cell)
            for index, column in header.columns.items()
            if (cell := row.cells[index])
        ]

    def _records(self, separator: str, strict: bool, after: int = 0) -> Iterator[Row]:
        self._text.seek(0)
        number = 0
        try:
            for _ in itertools.islice(csv.reader(self._text, delimiter=separator, skipinitialspace=True), after):
                number += 1  # a title may have stray quotes
            for cells in csv.reader(self._text, delimiter=separator, skipinitialspace=True, strict=strict):
                number += 1
                yield Row(number, [cell.strip() for cell in cells])
        except csv.Error as error:
            remedy = 'end a quoted text with a quote, and write one inside it twice, as in "say ""hi"""'
            raise BadInput(f"cannot take row {number + 1} of {self.path} ({error}): {remedy}") from None


def _seems_an_input(head: str, workflow: Mapping[str, Any]) -> bool:
    """To take "seed" or "3_seed" for a note would run every row with the same one."""
    inputs = {name.casefold() for node in workflow.values() for name in node["inputs"]}
    words = {_words(head), *re.split(r"\W+", head.casefold()), *re.split(r"[\W_]+", head.casefold())}
    titles = map(str.casefold, node_names(workflow))
    return not head.startswith("#") and (bool(words & {"prompt", *inputs}) or head.casefold() in titles)


def _words(head: str) -> str:
    """So that "KSampler.Sampler Name" is "KSampler.sampler_name"."""
    return re.sub(r"[\s_-]+", "_", head.casefold())


def _shortened(cell: str) -> str:
    return cell if len(cell) <= SHOWN else f"{cell[:SHOWN]}..."
