"""Merges benchmark results into docs/benchmarks.json, and writes the docs' tables and chart from that file.

    python scripts/figures.py [RESULTS.json ...]

Each argument is a file from `comfy-sear bench --json`, and later ones win. Needs only the standard library.
"""

import json
import re
import runpy
import sys
from pathlib import Path

import figures_file
import figures_tables
from figures_file import Row, Unusable
from figures_summaries import SUMMARIES

ROOT = Path(__file__).absolute().parent.parent
FIGURES, CHART = ROOT / "docs/benchmarks.json", ROOT / "docs/internals/benchmarks.svg"
PART = re.compile(r"(<!-- figures: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def chart(rows: list[Row]) -> str:
    own = figures_file.of_kind(rows, "default")
    draw = runpy.run_path(str(ROOT / "bench/chart.py"))["draw"]
    return str(draw({"device": {"name": own[0]["machine"]["gpu"]}, "miniature": False, "rows": own}))


def pages(rows: list[Row]) -> dict[Path, str]:
    parts = figures_tables.tables(rows) | {name: write(rows) for name, write in SUMMARIES.items()}
    texts = {page: page.read_text(encoding="utf-8") for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md"))}
    places = [match[2] for text in texts.values() for match in PART.finditer(text)]
    for name in sorted({*parts, *places}):
        if name not in parts:
            raise Unusable(f"a page asks for the figures of {name}, and there are none")
        if places.count(name) != 1:
            raise Unusable(f"one page must have `<!-- figures: {name} -->`, followed by `<!-- end -->`")
    return {page: PART.sub(lambda m: f"{m[1]}\n{parts[m[2]]}\n\n{m[3]}", text) for page, text in texts.items()}


def update(results: list[Path]) -> None:
    rows = figures_file.loads(FIGURES.read_text(encoding="utf-8"))
    for path in results:
        try:
            rows = figures_file.merged(rows, json.loads(path.read_text(encoding="utf-8")))
        except (OSError, ValueError) as error:
            raise Unusable(f"{path}: {error}") from error
    figures_file.require_one_gpu(rows)
    for path, text in {FIGURES: figures_file.dumps(rows), CHART: chart(rows), **pages(rows)}.items():
        if not path.exists() or path.read_text(encoding="utf-8") != text:
            path.write_text(text, encoding="utf-8", newline="\n")
            print(path.relative_to(ROOT).as_posix())


if __name__ == "__main__":
    if any(argument.startswith("-") for argument in sys.argv[1:]):
        sys.exit(__doc__)
    try:
        update([Path(argument) for argument in sys.argv[1:]])
    except Unusable as error:
        sys.exit(f"Nothing was written: {error}.")
