"""Finds the GGUF versions of a model by its file's name. Publishers differ in case, separators and the size's place."""

import re
from collections.abc import Iterable

_GGUF_TYPE = r"(?:i|t|pt?)?q(\d)(?:[_-](?:[01]|k|xxs|xs|xl|nl|cr|s|m|l))*"
_OTHER_TYPE = r"(?:fp|bf|f|int|nf|nvfp|mxfp)(4|8|16|32)(?:mixed)?"
_NOT_THE_MODEL = r"e4m3fn|e5m2|scaled|mixed|convrot|awq|ud|gguf|encoder|v1_1(?=-xxl)|\d{5}-of-\d{5}"
_SIZE = r"(?<![a-z\d.])a?(\d+(?:\.\d+)?b)(?![a-z\d])"


def _word(*patterns: str) -> str:
    return rf"(?<![a-z\d])(?:{'|'.join(patterns)})(?![a-z\d])"


def _stem(name: str) -> str:
    return re.split(r"[/\\]", name.lower())[-1].rpartition(".")[0]


def _model(name: str) -> tuple[str, list[str]]:
    """The name without its type, and apart from that the model's size."""
    stem = re.sub(_word(_GGUF_TYPE, _OTHER_TYPE, _NOT_THE_MODEL), "", _stem(name))
    if re.search(r"qwen.*vl", stem):  # ComfyUI's files are of the instruct models, and do not say so
        stem = stem.replace("instruct", "")
    return re.sub(r"[\W_]", "", re.sub(_SIZE, "", stem)), re.findall(_SIZE, stem)


def _rank(name: str) -> tuple[bool, int, str]:
    """The most exact of the quantised files comes first, and those that save nothing last."""
    found = re.search(_word(_GGUF_TYPE, _OTHER_TYPE), _stem(name))
    bits = int(found[1] or found[2]) if found else 0
    return bits > 8, -bits, name


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def gguf_versions(name: str, present: Iterable[str]) -> list[str]:
    wanted = _model(name)
    if is_gguf(name) or not wanted[0]:
        return []
    later_shard = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.")
    found = (each for each in present if is_gguf(each) and _model(each) == wanted and not later_shard.search(each))
    return sorted(found, key=_rank)
