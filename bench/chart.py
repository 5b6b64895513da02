"""Draws the rows that time a whole model against stock ComfyUI, as an SVG bar chart."""

from collections.abc import Mapping
from typing import Any
from xml.sax.saxutils import escape

SUITES = ("steps", "flux", "streamed", "dit", "vae", "encoder")
LABELS, BARS, NOTES, ROW, TOP = 370, 360, 170, 20, 76  # pixels
INK, MET, MISSED = "#222", "#2a7ab9", "#d9822b"


def _text(x: float, y: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{escape(words)}</text>'


def _rule(x: float, top: float, bottom: float) -> str:
    return f'<path d="M{x:.1f} {top}V{bottom}" stroke="{INK}"/>'


def draw(results: Mapping[str, Any]) -> str:
    """Takes what --json writes, or the docs' figures, which have no targets."""
    rows = [row for row in results["rows"] if row["suite"] in SUITES]
    scale = BARS / max([1.0, *(max(row["ratio"], row.get("max_ratio") or 0) for row in rows)])
    width, height = LABELS + BARS + NOTES, TOP + ROW * len(rows) + 12
    source = "miniature models" if results["miniature"] else "full-size models"
    key = " A tick marks the target, and orange a miss." * any("max_ratio" in row for row in rows)
    parts = [
        f'<rect width="{width}" height="{height}" fill="white"/>',
        _text(12, 22, f"Sear's time over the baseline's, on {results['device']['name']}, with {source}"),
        _text(12, 42, f"Shorter is faster.{key}"),
        _text(LABELS + scale, TOP - 8, "baseline", "middle"),
    ]
    for index, row in enumerate(rows):
        top, colour = TOP + ROW * index, MISSED if row.get("on_target") is False else MET
        parts += [
            _text(LABELS - 8, top + 14, row["work"], "end"),
            f'<rect x="{LABELS}" y="{top + 3}" width="{row["ratio"] * scale:.1f}" height="14" fill="{colour}"/>',
            _text(LABELS + BARS + 8, top + 14, f"{row['ratio']:.2f} of {row['baseline']}"),
        ]
        if row.get("max_ratio") is not None:
            parts.append(_rule(LABELS + row["max_ratio"] * scale, top + 1, top + ROW - 1))
    parts.append(f'<g opacity="0.4">{_rule(LABELS + scale, TOP - 4, height - 8)}</g>')
    style = f'font-family="sans-serif" font-size="12" fill="{INK}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" {style}>'
    return "\n".join([opening, *parts, "</svg>\n"])
