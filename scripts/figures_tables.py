"""The full tables of docs/internals/benchmarks.md: one for each suite, and one for ComfyUI-GGUF."""

import re
from collections.abc import Callable, Iterable, Mapping

from figures_file import SUITES, Row, machines_of, of_kind

Cells = Mapping[str, str]  # by heading
FLAGS = {"default": "", "portable": " --portable", "incumbent": " --incumbent PATH"}
MARKS = {"steps": "ksampler"}  # where a suite's own name is that of a summary
LIBRARIES = {
    "torch": "torch", "cuda": "CUDA", "cudnn": "cuDNN", "triton": "Triton", "kitchen": "comfy-kitchen",
    "comfyui": "ComfyUI",
}  # fmt: skip


def table(lines: Iterable[Cells]) -> str:
    """Leaves out a column that has no figure."""
    lines = list(lines)
    headings = [heading for heading in lines[0] if any(line[heading] for line in lines)]
    head, *body = (f"| {' | '.join(cells)} |" for cells in (headings, *([line[h] for h in headings] for line in lines)))
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def hardware(machine: Row) -> str:
    if not (cpu := machine["cpu"]):
        return str(machine["gpu"])
    name = re.sub(r"Intel\(R\) |\((R|TM)\)| Processor", "", cpu["name"])
    return f"{machine['gpu']} and {name} ({cpu['cores']} cores)"


def source(rows: list[Row]) -> str:
    """The commands that give these rows, and where they ran."""
    sentences = []
    for kind, flag in FLAGS.items():
        if own := of_kind(rows, kind):
            suites = " ".join(dict.fromkeys(row["suite"] for row in own))
            where = ", and on ".join(dict.fromkeys(map(hardware, machines_of(own))))
            sentences.append(f"From `comfy-sear bench {suites}{flag}`, on {where}.")
    return "\n".join(sentences)


def captioned(rows: list[Row], cells: Callable[[Row], Cells]) -> str:
    return f"{table(map(cells, rows))}\n\n{source(rows)}"


def number(row: Row, name: str, style: str) -> str:
    return format(row[name], style) if name in row else ""


def ms(row: Row, name: str) -> str:
    value = row.get(name, 0)
    return number(row, name, ".0f" if value >= 1000 else ".1f" if value >= 10 else "#.3g")


def added_s(row: Row) -> float:
    return round(float(row["ours_ms"] - row["baseline_ms"]) / 1e3, 1) + 0.0  # never -0.0


def _pair(ours: str, baseline: str) -> str:
    return " / ".join(filter(None, (ours, baseline)))


def _errors(row: Row) -> str:
    errors = (number(row, name, ".1e") for name in ("error", "baseline_error"))
    return _pair(*(text.replace("0.0e+00", "0").replace("e-0", "e-") for text in errors))


def _peaks(row: Row) -> str:
    ours, first, baseline = (number(row, f"{name}peak_gib", ".2f") for name in ("", "first_run_", "baseline_"))
    if first and float(first) > float(ours):
        ours += f" ({first})"
    return "" if ours == baseline == "0.00" else _pair(ours, baseline)


def _timed(row: Row) -> Cells:
    return {
        "Work": row["work"],
        "Baseline": row["baseline"],
        "ms": _pair(ms(row, "ours_ms"), ms(row, "baseline_ms")),
        "Ratio": number(row, "ratio", ".3f"),
        "Whole run": number(row, "run_ratio", ".3f"),
        "Ceiling, ms": ms(row, "ceiling_ms"),
        "8-bit attention": number(row, "share_in_8_bits", ".0%"),
        "8-bit layers": number(row, "share_in_int8", ".0%"),
        "Error": _errors(row),
        "Peak, GiB": _peaks(row),
        "With VRAM to spare": number(row, "spare_peak_gib", ".2f"),
    }


def _language(row: Row) -> Cells:
    return {
        "Work": row["work"],
        "Tokens/s": number(row, "tokens_per_s", ".0f"),
        "GB/s": number(row, "gb_per_s", ".0f"),
        "ms": ms(row, "ours_ms"),
        "Ceiling, ms": ms(row, "ceiling_ms"),
        "Error": _errors(row),
        "Peak, GiB": _peaks(row),
    }


def _lookup(row: Row) -> Cells:
    ours, direct = (f"{row[name] * 1e3:.1f}" for name in ("ours_ms", "baseline_ms"))
    return {"Work": row["work"], "Through the dispatcher, µs": ours, "Direct, µs": direct}


def _startup(row: Row) -> Cells:
    return {
        "Work": row["work"],
        "s": f"{row['ours_ms'] / 1e3:.1f}",
        "With every kernel ready, s": f"{row['baseline_ms'] / 1e3:.1f}",
        "Added, s": f"{added_s(row):.1f}",
        "Kernels compiled": number(row, "kernels", "d") if row["work"].endswith("first run") else "",
    }


def _incumbent(row: Row) -> Cells:
    return {
        "Work": row["work"],
        "ComfyUI-GGUF, ms": ms(row, "incumbent_ms"),
        "Dense, ms": ms(row, "baseline_ms"),
        "Ratio": f"{row['incumbent_ms'] / row['baseline_ms']:.2f}" if "baseline_ms" in row else "",
    }


def _machines(rows: list[Row]) -> str:
    def cells(machine: Row) -> Cells:
        runs = dict.fromkeys(f"`{row['suite']}{FLAGS[row['kind']]}`" for row in rows if row["machine"] == machine)
        versions = (
            f"{label} {machine['versions'][key]}" for key, label in LIBRARIES.items() if key in machine["versions"]
        )
        return {"Hardware": hardware(machine), "Software": ", ".join(versions), "Suites": ", ".join(runs)}

    return table(map(cells, machines_of(rows)))


def _suite(rows: list[Row], suite: str) -> str:
    """A portable run's figure follows the one that it compares with."""
    layout, compared = {
        "language": (_language, "Tokens/s"),
        "lookup": (_lookup, "Through the dispatcher, µs"),
        "startup": (_startup, "Added, s"),
    }.get(suite, (_timed, "Ratio"))
    own, portable = of_kind(rows, "default", suite), of_kind(rows, "portable", suite)
    figures = {row["work"]: layout(row)[compared] for row in portable}

    def cells(row: Row) -> Cells:
        line = {}
        for heading, text in layout(row).items():
            line[heading] = text
            if heading == compared:
                line["Portable"] = figures.get(row["work"], "")
        return line

    if not own:
        return f"`comfy-sear bench {suite}` has no published figures."
    return f"{table(map(cells, own))}\n\n{source(own + portable)}"


def tables(rows: list[Row]) -> dict[str, str]:
    return {
        **{MARKS.get(suite, suite): _suite(rows, suite) for suite in SUITES},
        "machines": _machines(rows),
        "incumbent": captioned(of_kind(rows, "incumbent"), _incumbent),
    }
