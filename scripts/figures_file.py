"""docs/benchmarks.json: the newest figures of each benchmark row, and the machine that gave them.

A row's `kind` is "default", or the flag that it needs: "portable" or "incumbent". Each kind keeps the baseline of its
own run, so no ratio spans two runs.
"""

import json
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]
SCHEMA = 1
SUITES: tuple[str, ...] = runpy.run_path(str(Path(__file__).parent.parent / "bench/__init__.py"))["SUITES"]
KINDS = ("default", "portable", "incumbent")
FIELDS = (
    "suite", "work", "baseline", "ours_ms", "baseline_ms", "ratio", "ceiling_ms", "error", "baseline_error",
    "peak_gib", "first_run_peak_gib", "baseline_peak_gib", "tokens_per_s", "gb_per_s", "share_in_8_bits",
    "share_in_int8", "run_ratio", "spare_peak_gib",
)  # fmt: skip
SELECTIONS = {"families": {"vae"}, "models": {"steps", "defaults"}}  # options that run part of a suite, at its sizes
INCUMBENT_FIELDS = ("suite", "work", "baseline", "incumbent_ms", "baseline_ms")


class Unusable(ValueError):
    """These figures cannot go into the docs."""


def of_kind(rows: list[Row], kind: str, suite: str | None = None) -> list[Row]:
    return [row for row in rows if row["kind"] == kind and suite in (None, row["suite"])]


def loads(text: str) -> list[Row]:
    figures = json.loads(text)
    return [{**row, "machine": figures["machines"][row["machine"]]} for row in figures["rows"]]


def machines_of(rows: list[Row]) -> list[dict[str, Any]]:
    return list({json.dumps(row["machine"], sort_keys=True): row["machine"] for row in rows}.values())


def dumps(rows: list[Row]) -> str:
    """With a line for each row, so that a diff shows what was measured again."""
    machines = machines_of(rows)
    lists = machines, [{**row, "machine": machines.index(row["machine"])} for row in rows]
    first, second = (",\n  ".join(map(json.dumps, items)) for items in lists)
    return f'{{"schema": {SCHEMA},\n "machines": [\n  {first}\n ],\n "rows": [\n  {second}\n ]}}\n'


def merged(rows: list[Row], results: Any) -> list[Row]:
    """A suite that ran in full replaces all its rows. Part of one replaces those of the same name."""
    if not isinstance(results, dict) or results.get("schema") != SCHEMA or not {"device", "rows"} <= results.keys():
        raise Unusable("it is not what `comfy-sear bench --json` writes")
    if results["miniature"]:
        raise Unusable("--miniature measures nothing")
    changed = set(results.get("changed", ()))
    if other := sorted(changed - SELECTIONS.keys()):
        raise Unusable(f"the docs give the default sizes and models, and it was run with --{other[0]}")
    new = list(_rows(results))
    whole = set(results.get("finished", ())) - {suite for option in changed for suite in SELECTIONS[option]}
    replaced = {(row["kind"], row["suite"]) for row in new if row["suite"] in whole}
    kept = [row for row in rows if (row["kind"], row["suite"]) not in replaced]
    by_name = {(row["kind"], row["suite"], row["work"]): row for row in (*kept, *new)}
    return sorted(by_name.values(), key=lambda row: (KINDS.index(row["kind"]), SUITES.index(row["suite"])))


def require_one_gpu(rows: list[Row]) -> None:
    """The chart and the summaries put suites side by side."""
    gpus = {row["machine"]["gpu"]: row["suite"] for row in of_kind(rows, "default")}
    if len(gpus) > 1:
        where = " and ".join(f"{suite} on {gpu}" for gpu, suite in gpus.items())
        raise Unusable(f"the docs would have {where}; run every suite on one kind of GPU")


def _rows(results: dict[str, Any]) -> Iterator[Row]:
    gpu = results["device"]["name"].removesuffix(" (portable kernels)")
    portable = results.get("portable") or gpu != results["device"]["name"]
    versions = {name: version for name, version in results["versions"].items() if version}
    if cudnn := versions.get("cudnn"):
        versions["cudnn"] = f"{cudnn // 10000}.{cudnn // 100 % 100}"
    machine = {"gpu": gpu, "cpu": results.get("cpu"), "versions": versions}

    def row(kind: str, measured: Row, fields: tuple[str, ...]) -> Row:
        values = {name: _rounded(measured[name]) for name in fields if measured.get(name) is not None}
        return {"kind": kind, **values, "machine": machine}

    for measured in results["rows"]:
        compiled = {"kernels": measured["cases"][0]["kernels"]} if measured["suite"] == "startup" else {}
        yield row("portable" if portable else "default", measured | compiled, (*FIELDS, *compiled))
        # ComfyUI-GGUF has no `precision`, so both of Sear's rows hold the same time for it.
        if measured["incumbent_ms"] is not None and not portable and not measured["work"].endswith(", fast"):
            work = measured["work"].removesuffix(", strict")
            dense = measured["baseline"].startswith("dense")  # the other baselines are Sear's own
            own = {"work": work} | ({} if dense else {"baseline": None, "baseline_ms": None})
            yield row("incumbent", measured | own, INCUMBENT_FIELDS)


def _rounded(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
