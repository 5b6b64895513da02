"""Gives a model with diffusers' names ComfyUI's own, which are the only ones that ComfyUI-GGUF loads."""

import dataclasses
import functools

import comfy.model_detection
import torch
from torch import Tensor

from ...gguf.making.labels import label_for
from ...gguf.making.model import Model, Weight
from ..load import diffusers_names


def with_host_names(model: Model) -> Model:
    """As it is, if the host knows it by its present names, or has no others for it."""
    blanks = {weight.name: torch.zeros(()).expand(weight.shape) for weight in model.weights}
    if comfy.model_detection.detect_unet_config(blanks, "") is not None:
        return model
    starts, layout = diffusers_names.layout_of(model.path, blanks)
    weights = [_joined(name, numbers.long(), model.weights, torch.tensor(starts)) for name, numbers in layout.items()]
    return dataclasses.replace(model, weights=weights, label=label_for(layout)) if layout else model


def _joined(name: str, numbers: Tensor, sources: list[Weight], starts: Tensor) -> Weight:
    """`numbers` count through the rows of all `sources`, each of which begins at its entry of `starts`."""
    owners = torch.bucketize(numbers, starts, right=True) - 1
    own_rows, first = numbers - starts[owners], sources[owners[0]]
    if (owners == owners[0]).all() and torch.equal(own_rows, torch.arange(first.rows)):
        return dataclasses.replace(first, name=name)
    read = functools.partial(_read, sources, owners, own_rows)
    return Weight(name, (len(numbers), *first.shape[1:]), first.stored if first.kind.plain_dtype else "BF16", read)


def _read(sources: list[Weight], owners: Tensor, own_rows: Tensor, rows: Tensor) -> Tensor:
    owners, own_rows = owners[rows], own_rows[rows]
    values = torch.empty(len(rows), sources[owners[0]].width)
    for owner in owners.unique():
        values[owners == owner] = sources[owner].read(own_rows[owners == owner]).float()
    return values
