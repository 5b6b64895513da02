"""A copy of the docs, for scripts/figures.py to rewrite."""

import json
import shutil
import subprocess
import sys

from support import ROOT


class Docs:
    def __init__(self, folder):
        self.folder = folder
        for name in ("docs", "scripts", "bench"):
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.png"))
        shutil.copy(ROOT / "README.md", folder)
        self.gpu = json.loads(self.read("docs/benchmarks.json"))["machines"][0]["gpu"]

    def read(self, name):
        return (self.folder / name).read_text(encoding="utf-8")

    @property
    def tables(self):
        return self.read("docs/internals/benchmarks.md")

    def rows(self, kind, suite):
        rows = json.loads(self.read("docs/benchmarks.json"))["rows"]
        return [row for row in rows if (row["kind"], row["suite"]) == (kind, suite)]

    def drop(self, field, value):
        figures = json.loads(self.read("docs/benchmarks.json"))
        figures["rows"] = [row for row in figures["rows"] if row[field] != value]
        (self.folder / "docs/benchmarks.json").write_text(json.dumps(figures), encoding="utf-8")

    def publish(self, *results):
        """Standard output lists the files that changed."""
        paths = [self.folder / f"{index}.json" for index in range(len(results))]
        for path, each in zip(paths, results, strict=True):
            path.write_text(json.dumps(each), encoding="utf-8")
        return subprocess.run(
            [sys.executable, self.folder / "scripts/figures.py", *paths], capture_output=True, text=True
        )
