"""Runs suites in this process, with empty caches of choices, and prints their rows."""

import collections
import contextlib
import dataclasses
import gc
import importlib
import json
import os
import platform
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..dispatch import DISPATCHER
from ..fused.runtime import card
from ..headless.locate import import_comfyui
from . import Sweep, chart, incumbent
from .measure import Job, Row, release_models

SCHEMA = 1
_COLUMNS = "{:<60}{:>11}{:>11}{:>11}{:>9}  {:<19}{:<15}{:<24}{}"
_HEADINGS = "work", "ours ms", "base ms", "ceiling", "ratio", "error", "peak GiB", "H100 target", "calls"


def _pair(first: float | None, second: float | None, style: str) -> str:
    return " / ".join("-" if value is None else format(value, style) for value in (first, second))


def _target(row: Row) -> str:
    limits = {
        "{:.3f}": row.max_ratio,
        "{}/s": row.min_tokens_per_s,
        "+{:g} s": row.max_added_s,
        "{:.2f} GiB": row.max_peak_gib,
    }
    return ", ".join(style.format(limit) for style, limit in limits.items() if limit is not None)


def _line(row: Row) -> str:
    calls: collections.Counter[str] = collections.Counter()
    for op in row.ops:
        calls[op["chosen"].partition(".")[0]] += op["calls"]
    target = "-" if row.on_target is None else f"{_target(row)}: {'met' if row.on_target else 'MISS'}"
    theirs = "" if row.incumbent_ms is None else f"; {incumbent.NAME} {row.incumbent_ms:.4g} ms"
    rates = "" if row.tokens_per_s is None else f"; {row.tokens_per_s:.0f} tokens/s, {row.gb_per_s:.0f} GB/s"
    first = "" if row.first_run_peak_gib is None else f"; first run {row.first_run_peak_gib:.2f} GiB"
    first += "" if row.spare_peak_gib is None else f"; {row.spare_peak_gib:.2f} GiB with VRAM to spare"
    lossy = "" if row.share_in_8_bits is None else f"; {row.share_in_8_bits:.0%} of attention layers in 8 bits"
    lossy += "" if row.share_in_int8 is None else f"; {row.share_in_int8:.0%} of linear layers in 8 bits"
    whole = "" if row.run_ratio is None else f"; whole run {row.run_ratio:.3f}, {row.replayed} steps replayed"
    ceiling = "-" if row.ceiling_ms is None else f"{row.ceiling_ms:.4g}"
    shares = ", ".join(f"{name} {count / calls.total():.0%}" for name, count in calls.most_common())
    return _COLUMNS.format(
        row.work, f"{row.ours_ms:.5g}", f"{row.baseline_ms:.5g}", ceiling, f"{row.ratio:.3f}",
        _pair(row.error, row.baseline_error, ".1e"), _pair(row.peak_gib, row.baseline_peak_gib, ".2f"), target,
        shares + lossy + whole + first + rates + theirs,
    )  # fmt: skip


def _processor() -> str:
    with contextlib.suppress(OSError):  # on Linux, `platform` gives only the architecture
        for line in Path("/proc/cpuinfo").read_text(encoding="utf-8").splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def _save(results: dict[str, Any], path: Path | None) -> None:
    if path is not None:
        path.write_text(json.dumps(results, indent=1), encoding="utf-8")


def run(
    suites: Sequence[str],
    json_path: Path | None,
    chart_path: Path | None,
    miniature: bool,
    sweep: Sweep,
    incumbent_path: Path | None,
) -> list[str]:
    """Returns the failures that the suites went on after."""
    with tempfile.TemporaryDirectory(prefix="sear-bench-", ignore_cleanup_errors=True) as folder:
        os.environ["SEAR_CACHE_DIR"] = folder
        import_comfyui(Path(folder))
        import comfy.model_management
        import comfyui_version

        modules = {suite: importlib.import_module(f".{suite}", __package__) for suite in suites}
        gc.freeze()  # each collection would walk all of torch's and ComfyUI's modules
        theirs = incumbent.Incumbent(incumbent_path) if incumbent_path else None
        device = comfy.model_management.get_torch_device()
        report = DISPATCHER.report(device)
        versions = {name: backend["version"] for name, backend in report["backends"].items()}
        versions.update(cudnn=report["backends"]["torch"]["cudnn"], comfyui=comfyui_version.__version__)
        print(report["device"]["name"], *(f"{name} {version}" for name, version in versions.items()), sep=", ")
        source = f"Random weights{' at miniature size' * miniature}" if sweep.file is None else sweep.file.name
        print(f"{source}; strict unless named. Pairs are ours / baseline.")
        print(_COLUMNS.format(*_HEADINGS))

        rows: list[dict[str, Any]] = []
        finished: list[str] = []
        job = Job(Path(folder), device, miniature, sweep, theirs)
        results = {
            "schema": SCHEMA,
            "device": report["device"],
            "cpu": {"name": _processor(), "cores": os.cpu_count()},
            "versions": {**versions, "cuda": report["backends"]["torch"]["cuda"]},
            "miniature": miniature,
            "portable": card.portable(),
            "changed": [name for name, value in vars(sweep).items() if value != getattr(Sweep, name)],
            "finished": finished,
            "failures": job.failures,
            "rows": rows,
        }
        for suite, module in modules.items():
            release_models()
            failed = len(job.failures)
            with torch.inference_mode():  # as ComfyUI runs nodes
                for row in module.run(job):
                    if miniature or card.portable():  # the targets are for neither
                        row.max_ratio = row.max_peak_gib = row.min_tokens_per_s = row.max_added_s = None
                    print(_line(row), flush=True)
                    rows.append(
                        {"suite": suite, "ratio": row.ratio, "on_target": row.on_target, **dataclasses.asdict(row)}
                    )
                    _save(results, json_path)
                    if chart_path is not None:
                        chart_path.write_text(chart.draw(results), encoding="utf-8")
            if len(job.failures) == failed:
                finished.append(suite)
            _save(results, json_path)
        return job.failures
