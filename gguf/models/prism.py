"""PrismML's `prism.hadamard.*` keys: which matrices expect a rotated input, and the rotation's signs.

With H the normalised Hadamard transform of each run of `block` channels and s the signs for the width, a listed matrix
computes `W @ H(s * x)`, and a row of a rotated embedding is `s * H(row)`.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import OTHER_CONVERSION, ModelFileError
from ..metadata import Keys
from ..reader import GGUFFile
from .language import draft_prefixes
from .layers import EMBEDDING, HEAD

_PREFIX = "prism.hadamard."
_ARCHITECTURES = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "qwen3next")
_CHOICES = {
    "transform": ("normalized-sylvester-walsh-hadamard",),
    "axis": ("input-last-dimension",),
    "sign_mode": ("explicit", "identity"),
}
_ROTATABLE = re.compile(
    r"(output|blk\.[0-9]+\.(attn_(q|k|v|qkv|gate|output)|ssm_out|ffn_(gate|up|down)(_exps|_shexp)?|ffn_gate_up_exps))"
    r"\.weight"
)


@dataclass(frozen=True)
class Rotation:
    block: int
    forward: frozenset[str]  # the matrices whose input is rotated; the embedding is one when it is a rotated head too
    inverse: bool  # whether the embedding's rows need the inverse after the look-up
    grouped: tuple[int, int, int]  # (nk, rep, hd) to regroup a listed ssm_out's tiled input; zeros for no permutation
    signs: Mapping[int, Tensor]  # float32 [width] of +1 and -1, for every width in use


def read_rotation(file: GGUFFile) -> Rotation | None:
    """The file's rotation, or None. Anything doubtful is refused: a wrong rotation gives gibberish and no error."""
    if not any(key.startswith(_PREFIX) for key in file.metadata):
        return None
    keys = Keys(file, _PREFIX)
    version = keys.integer("version", least=0, most=1 << 32)
    if version not in (1, 2):
        raise _unknown(file, f"version {version}")
    for key, known in _CHOICES.items():
        if keys.text(key) not in known:
            raise _unknown(file, f"{key} {keys.shown(key)}")
    architecture = Keys(file, "general.").text("architecture")
    if architecture not in _ARCHITECTURES:
        raise _unknown(file, f"architecture '{architecture}'")
    block = keys.integer("block_size")
    if block & (block - 1):
        raise keys.wrong("block_size", "a power of two")

    model = Keys(file, f"{architecture}.")
    forward, inverse = _names(keys, draft_prefixes(model))
    _check_head(keys, version, bool(inverse))
    widths = {name: _width(file, name, block) for name in forward + inverse}
    return Rotation(
        block=block,
        forward=frozenset(forward + inverse if version == 2 else forward),
        inverse=bool(inverse),
        grouped=_grouped(keys, model, {width for name, width in widths.items() if name.endswith(".ssm_out.weight")}),
        signs=_signs(keys, block, set(widths.values())),
    )


def _unknown(file: GGUFFile, what: str) -> ModelFileError:
    cause = f"has a Hadamard rotation that Sear does not know ({what})"
    return ModelFileError(file.path, cause, "update Sear, or use another file of the model")


def _faulty(file: GGUFFile, detail: str) -> ModelFileError:
    return ModelFileError(file.path, f"has a faulty Hadamard rotation ({detail})", OTHER_CONVERSION)


def _names(keys: Keys, drafts: tuple[str, ...]) -> tuple[list[str], list[str]]:
    forward = keys.array("weight_names", str)
    inverse = keys.array("inverse_weight_names", str) if "inverse_weight_names" in keys else []
    if not forward:
        raise _faulty(keys.file, "it lists no matrix")
    [(name, times)] = Counter(forward + inverse).most_common(1)
    if times > 1:
        raise _faulty(keys.file, f"it lists '{name}' twice")
    forward, inverse = ([name for name in names if not name.startswith(drafts)] for names in (forward, inverse))
    for name in forward:
        if not _ROTATABLE.fullmatch(name):
            raise _faulty(keys.file, f"the input of '{name}' cannot be rotated")
    for name in inverse:
        if name != EMBEDDING:
            raise _faulty(keys.file, f"only the embedding can take the inverse, not '{name}'")
    return forward, inverse


def _check_head(keys: Keys, version: int, inverse: bool) -> None:
    has_head = HEAD in keys.file.tensors
    if keys.flag("tied_output", False) != (version == 2):
        raise _faulty(keys.file, f"tied_output contradicts version {version}")
    if version == 2 and has_head:
        raise _faulty(keys.file, f"version 2 ties the head, but there is an '{HEAD}'")
    if version == 2 and not inverse:
        raise _faulty(keys.file, "version 2 needs a rotated embedding")
    if version == 1 and inverse and not has_head:
        raise _faulty(keys.file, f"version 1 with a rotated embedding needs an '{HEAD}'")


def _width(file: GGUFFile, name: str, block: int) -> int:
    if name not in file.tensors:
        raise _faulty(file, f"it lists '{name}', which the file lacks")
    shape = file.tensors[name].shape
    if len(shape) < 2 or 0 in shape or shape[-1] % block:
        raise _faulty(file, f"'{name}' of shape {list(shape)} is no matrix of whole blocks of {block}")
    return shape[-1]


def _signs(keys: Keys, block: int, used: set[int]) -> dict[int, Tensor]:
    if keys.text("sign_mode") == "identity":
        return {width: torch.ones(width, dtype=torch.float32, device="cpu") for width in used}
    widths = keys.array("sign_widths", int)
    if not widths or len(set(widths)) < len(widths) or any(width <= 0 or width % block for width in widths):
        raise keys.wrong("sign_widths", f"distinct positive multiples of {block}")
    values = keys.array("sign_values", int, sum(widths))
    if not set(values) <= {1, -1}:
        raise keys.wrong("sign_values", "only +1 and -1")
    if missing := used - set(widths):
        raise _faulty(keys.file, f"it has no signs for width {min(missing)}")
    vectors = torch.tensor(values, dtype=torch.float32, device="cpu").split(widths)
    return {len(vector): vector.clone() for vector in vectors if len(vector) in used}


def _grouped(keys: Keys, model: Keys, widths: set[int]) -> tuple[int, int, int]:
    """`widths` are those of the listed ssm_out matrices."""
    wanted = keys.flag("gdn_v_grouped", False)
    if not widths:
        return 0, 0, 0
    key_heads, value_heads, width = model.integer("ssm.group_count"), model.integer("ssm.time_step_rank"), min(widths)
    if len(widths) > 1 or value_heads % key_heads or width % value_heads:
        detail = f"{key_heads} key heads and {value_heads} value heads do not divide ssm_out's width {sorted(widths)}"
        raise _faulty(keys.file, detail)
    if not wanted or value_heads == key_heads:
        return 0, 0, 0
    return key_heads, value_heads // key_heads, width // value_heads
