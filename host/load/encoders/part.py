"""One GGUF file among those of a text encoder."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import comfy.model_management
import torch
from torch import Tensor
from torch.nn import Module

from ....dispatch import Settings
from ....gguf import GGUFFile, ModelFileError
from ....gguf.models.encoder_names import TOKENIZERS, bare_names
from .. import common
from . import tokenizers

RIGHT_TYPE = "choose the type that matches your diffusion model"
_CLIP_G_LAYERS = 32


class Part:
    """By itself, a file with the host's names that the host's class takes as it is, such as CLIP."""

    noun = "a text encoder"

    def __init__(self, file: GGUFFile, type_name: str, settings: Settings) -> None:
        self.file, self.type_name, self.settings = file, type_name, settings
        self.files = [file]

    def shown(self) -> dict[str, Tensor]:
        """The state dict for the host to choose a class and a tokenizer by."""
        names = {name: key for name, key in bare_names(self.file.tensors).items() if key not in TOKENIZERS}
        return common.read_weights(self.file, names, self.settings) | tokenizers.stored(self.file)

    def refit(self, wrapper: Any, weights: dict[str, Any]) -> None:
        """The host is about to load `weights`, from `shown`, into `wrapper.transformer`. Both may be changed."""
        if not belongs(weights, wrapper.transformer):
            self.refuse_type()

    def finish(self, wrapper: Any, missing: Sequence[str], unused: Sequence[str]) -> None:
        common.refuse_missing(self.file.path, [key for key in missing if not is_optional(key, wrapper.transformer)])

    def refuse_type(self) -> NoReturn:
        cause = f"is {self.noun}, which type {self.type_name} does not use with this set of files"
        raise ModelFileError(self.file.path, cause, RIGHT_TYPE)


def is_optional(key: str, transformer: Any) -> bool:
    """CLIP-L and H are published without a projection, and most types do not use theirs."""
    return bool(key == "text_projection.weight" and transformer.num_layers < _CLIP_G_LAYERS)


def belongs(weights: Collection[str], transformer: Module) -> bool:
    """The host gives a file that it does not expect to whichever encoder is left."""
    return any(name in weights for name, _ in transformer.named_parameters())


def guard_rows(table: Module, path: str, remedy: str) -> None:
    """For an embedding that the tokenizer may exceed. On a GPU, a row past the end would stop later prompts too."""
    table.register_forward_pre_hook(functools.partial(_refuse_other_tokens, path, remedy))


def _refuse_other_tokens(path: str, remedy: str, table: Any, inputs: tuple[Tensor, ...]) -> None:
    if inputs[0].numel() and (token := int(inputs[0].max())) >= table.num_embeddings:
        raise ModelFileError(path, f"has no embedding for token {token}", remedy)


def markers(shapes: Mapping[str, Sequence[int]]) -> dict[str, Tensor]:
    """Tensors that only have a shape. They are float32, which the host takes as the dtype of the norms."""
    return {key: torch.empty(tuple(shape), dtype=torch.float32, device="meta") for key, shape in shapes.items()}


def as_built(module: Module) -> Module:
    """What the host does to a model between building and filling it."""
    comfy.model_management.archive_model_dtypes(module)
    return module.eval().requires_grad_(False)
