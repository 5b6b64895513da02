"""The official release that a file's metadata says it is, or was made from."""

import re
from dataclasses import dataclass

from ..reader import GGUFFile

# What follows the size in the names of a series' releases. The pretrained one is first, or None if it is unpublished.
_TUNINGS: dict[str, tuple[str | None, ...]] = {
    "qwen2.5": ("", "instruct"),
    "qwen2.5vl": (None, "instruct"),
    "qwen3": ("base", "", "instruct", "thinking"),
    "qwen3vl": (None, "instruct", "thinking"),
    **dict.fromkeys(("qwen3.5", "qwen3.6", "qwen3.8"), ("base", "")),
    **dict.fromkeys(("gemma3", "medgemma"), ("pt", "it")),
    "gemma4": ("", "it"),
}
# Put together from its parts, a sidecar's name has two sizes: its own, and the model's.
_RELEASE = re.compile(r"\b((?:qwen|gemma) ?\d(?:\.\d)?(?: ?vl)?|medgemma)(?: e?[\d.]+[bm])+\b ?([a-z]*)")
_PACKAGING = re.compile(r"^.*/|^(?:qwen|google|unsloth) (?=qwen|gemma|medgemma)|(?: (?:gguf|hf|b?f16|fp16|fp8))+$")
_MAX_NAME, _MAX_BASES = 200, 16


@dataclass(frozen=True)
class Release:
    name: str  # as the file states it
    series: str
    tuning: str | None  # None where the name leaves it open


def releases_of(file: GGUFFile) -> list[Release]:
    """The one that the file is, or else those that it may be made from. Empty if its names are generic.

    The converter takes a name and its parts from the model's folder, and the base models from its card.
    """

    def stated(*keys: str) -> str:
        values = (file.metadata.get(f"general.{key}") for key in keys)
        return " ".join(value[:_MAX_NAME] for value in values if isinstance(value, str))

    own, found = [stated("name"), stated("basename", "size_label", "finetune")], []
    for name in own + [stated(f"base_model.{at}.name") for at in range(_MAX_BASES)]:
        plain = _PACKAGING.sub("", re.sub(r"[\s_-]+", " ", name.lower()))
        if (match := _RELEASE.search(plain)) and (series := match[1].replace(" ", "")) in _TUNINGS:
            tuning, whole = match[2], match[0] == plain
            if name in own and whole and tuning in _TUNINGS[series]:
                return [Release(name, series, tuning)]
            # The pretrained release is the base of the official tuned ones too, so it tells only the series.
            certain = tuning in _TUNINGS[series][1:] and (whole or tuning)
            found.append(Release(name, series, tuning if certain else None))
    return [release for release in found if release.tuning is not None] or found


def differ(ones: list[Release], others: list[Release]) -> bool:
    """Whether both lists name releases, and none that could be the same. Sizes are told apart by their widths."""
    return bool(ones and others) and not any(
        one.series == other.series and (one.tuning == other.tuning or None in (one.tuning, other.tuning))
        for one in ones
        for other in others
    )
