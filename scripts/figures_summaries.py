"""The few figures that the README and docs/speed.md give, in a user's words."""

import re

from figures_file import Row, Unusable, of_kind
from figures_tables import Cells, added_s, captioned, ms, number, source, table

FLUX = "Flux.1 step, 1024x1024, "
BF16 = "stock, bf16"
INT8_FILE = {
    "Flux.1, 1024x1024, ComfyUI's int8 file": "Flux.1 at 1024² from ComfyUI's own int8 file, without Sear",
    "Flux.1, 1024x1024, ComfyUI's int8 file, fused": "That file with Sear Fuse Model",
}
# What to call a row and its baseline, then its suite and its name.
STEPS = (
    ("Flux.1 at 1024², Q8_0, with `fuse` off", BF16, "flux", FLUX + "Q8_0, strict"),
    ("Flux.1 at 1024², Q4_K, with `fuse` off", BF16, "flux", FLUX + "Q4_K, strict"),
    ("The same with four LoRAs", "Sear, no LoRA", "flux", "Flux.1 step, 4 .*LoRAs, Q4_K, strict"),
    ("Flux.1 at 1024², bf16 with Sear Fuse Model", BF16, "dit", FLUX + "dense, fused"),
    ("Flux.1 at 1024², Q4_K, with VRAM for half of it", "stock, fp8, same VRAM", "streamed", ".*, fp8"),
    ("Flux.1 at 512², Q4_K, with `fuse` off", BF16, "flux", "Flux.1 step, 512x512, Q4_K, strict"),
    ("Encoding a prompt with Qwen3-8B, Q4_K", BF16, "encoder", ".*, strict"),
    ("The same with `fast`", BF16, "encoder", ".*, fast"),
)


def _all(rows: list[Row], suite: str, work: str, kind: str = "default") -> list[Row]:
    found = [row for row in of_kind(rows, kind, suite) if re.fullmatch(work, row["work"])]
    if not found:
        raise Unusable(f"figures_summaries.py looks for {work!r} in the {suite} suite, which has no such row")
    return found


def _from_the_loader(rows: list[Row]) -> list[Row]:
    return _all(rows, "steps", r"(?!.*outliers).*, (1024x1024|\d+x\d+x\d+), Q4_K, (strict|fast)")


def _full_size_vaes(rows: list[Row]) -> list[Row]:
    return _all(rows, "vae", r".*code, (?!1x256x256)\d+x\d+x\d+")


def _families(steps: list[Row], theirs: list[Row]) -> str:
    lines: dict[str, dict[str, str]] = {}
    ratios = {row["work"]: f"{row['incumbent_ms'] / row['baseline_ms']:.2f}x" for row in theirs}
    for row in steps:
        name, precision = row["work"].split(", Q4_K, ")
        blank = {"A step in Q4_K, in multiples of the 16-bit model's time": name, "`strict`": "", "`fast`": ""}
        line = lines.setdefault(name, blank | {"ComfyUI-GGUF": ratios.get(f"{name}, Q4_K", "")})
        line[f"`{precision}`"] = f"{row['ratio']:.2f}x"
    return table(lines.values())


def _headline(rows: list[Row]) -> str:
    flux, steps = _all(rows, "flux", FLUX + "Q4_K, strict")[0], _from_the_loader(rows)
    theirs = of_kind(rows, "incumbent", "steps")
    int8 = [row for row in of_kind(rows, "default", "steps") if row["work"] in INT8_FILE]
    vaes, texts = _full_size_vaes(rows), _all(rows, "language", ".*, decode")
    first = _all(rows, "startup", "Flux.*first run")[0]
    speed_ups = [1 / row["ratio"] for row in vaes]
    peak, stock_peak = (number(flux, name, ".1f") for name in ("peak_gib", "baseline_peak_gib"))
    lines = {
        **{INT8_FILE[row["work"]]: f"{row['ratio']:.2f}x the time" for row in int8},
        "VRAM for Flux.1 at 1024² in Q4_K": f"{peak} GiB instead of {stock_peak}",
        "Image and video VAEs": f"{min(speed_ups):.1f} to {max(speed_ups):.1f} times as fast as stock",
        **{f"Text from {row['work'].removesuffix(', decode')}": f"{row['tokens_per_s']:.0f} tokens/s" for row in texts},
        "The first Flux image": f"{added_s(first):.0f} s longer, once, to compile and time kernels",
    }
    others = table({"Also": work, "Result": words} for work, words in lines.items())
    return f"{_families(steps, theirs)}\n\n{others}\n\n{source([*steps, flux, *vaes, *texts, first, *theirs])}"


def _steps(rows: list[Row]) -> str:
    def cells(row: Row) -> Cells:
        return {
            "Work": row["work"],
            "Sear, ms": ms(row, "ours_ms"),
            "Compared with": row["baseline"],
            "Its time, ms": ms(row, "baseline_ms"),
            "Sear takes": f"{row['ratio']:.2f}x",
            "Over 20 steps": f"{row['run_ratio']:.2f}x" if row["suite"] == "steps" and "run_ratio" in row else "",
        }

    named = [_all(rows, suite, work)[0] | {"work": ours, "baseline": theirs} for ours, theirs, suite, work in STEPS]
    return captioned([*(row | {"baseline": "stock, 16 bits"} for row in _from_the_loader(rows)), *named], cells)


def _vaes(rows: list[Row]) -> str:
    def cells(decode: Row) -> Cells:
        name, size = decode["work"].split(" decode, ")
        frames, height, width = size.split("x")
        encode = _all(rows, "vae", re.escape(f"{name} encode, {size}"))[0]
        return {
            "VAE": name,
            "Size": f"{width}x{height}" + f", {frames} frames" * (frames != "1"),
            "Encodes": f"{1 / encode['ratio']:.1f}x as fast",
            "Decodes": f"{1 / decode['ratio']:.1f}x as fast",
            "VRAM to decode, GiB": number(decode, "peak_gib", ".1f"),
            "Stock's, GiB": number(decode, "baseline_peak_gib", ".1f"),
        }

    return captioned([row for row in _full_size_vaes(rows) if " decode, " in row["work"]], cells)


def _texts(rows: list[Row]) -> str:
    def cells(prefill: Row) -> Cells:
        name = prefill["work"].removesuffix(", prefill")
        decode = _all(rows, "language", re.escape(f"{name}, decode"))[0]
        return {
            "Model": name,
            "Reads the prompt, tokens/s": number(prefill, "tokens_per_s", ".0f"),
            "Writes, tokens/s": number(decode, "tokens_per_s", ".0f"),
            "VRAM, GiB": number(decode, "peak_gib", ".1f"),
        }

    return captioned(_all(rows, "language", ".*, prefill"), cells)


def _waits(rows: list[Row]) -> str:
    return captioned(
        _all(rows, "startup", ".*"), lambda row: {"Work": row["work"], "Extra wait, s": f"{added_s(row):.1f}"}
    )


SUMMARIES = {"headline": _headline, "steps": _steps, "vaes": _vaes, "texts": _texts, "waits": _waits}
