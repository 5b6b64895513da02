"""From a model to a GGUF file."""

import dataclasses
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from ..errors import ModelFileError, printable
from ..mapped import size_text
from ..types.blocks import STORED_TYPES
from ..types.quantizers import QUANTIZERS
from . import fit, output, patched
from .encoder import Encoder, Loss, Quantize, effort, sample
from .imatrix import Importance
from .meter import Meter, Status
from .mixes import MIXES, type_in
from .model import Key, Model, Weight
from .overlap import in_order
from .places import Grade, Place, places

WORST_SHOWN = 5
Types = dict[str, str]  # by the weight's name
_VALUE = gguf.GGUFValueType


class Made(NamedTuple):
    path: Path
    weights: list[Weight]
    types: Types
    errors: dict[str, float]  # relative, of the weights that were quantised
    weighted: int | None  # how many of those had importance, if any was given
    widened: int  # so as to keep their patches

    def lines(self) -> Iterator[str]:
        size, count = self.path.stat().st_size, sum(weight.count for weight in self.weights)
        yield f"{self.path.name}: {size_text(size)}, {8 * size / count:.2f} bits a weight"
        tensors, sizes = Counter(self.types.values()), Counter[str]()
        for weight in self.weights:
            sizes[self.types[weight.name]] += weight.nbytes(self.types[weight.name])
        yield from (
            f"  {name:<7}{tensors[name]:>6,} tensors{size_text(part):>11}" for name, part in sizes.most_common()
        )
        if self.widened:
            yield f"{self.widened} tensors got a larger type, because their own would round their LoRAs away."
        if self.weighted is not None:
            yield f"{self.weighted} of the {len(self.errors)} quantised tensors had importance."
        if self.errors:
            yield "The largest errors:"
        for name in sorted(self.errors, key=lambda name: -self.errors[name])[:WORST_SHOWN]:
            yield f"  {self.errors[name]:>6.2%}  {self.types[name]:<7}{printable(name)}"


def make(
    model: Model,
    path: Path,
    goal: str | int,
    importance: Importance | None,
    device: torch.device,
    quantize: Quantize,
    show: Callable[[Status], None],
    workers: int = 0,
) -> Made:
    """`goal` is one of `MIXES`, or the most bytes that the file may take. `workers` is for a model in a file."""
    model = dataclasses.replace(model, weights=sorted(model.weights, key=_order))
    placed = places(model.weights)
    if all(place.grade is not Grade.FREE for place in placed.values()):
        cause = "has no numbered blocks of layers, so nothing in it is safe to quantise"
        raise ModelFileError(model.path, cause, "choose a diffusion model or a text encoder")
    layers = [weight for weight in model.weights if placed[weight.name].grade is not Grade.WIDE]
    columns, meter = importance.of(layers) if importance else {}, Meter(show)
    encoder = Encoder(model.path, columns, device, quantize, meter.advance)
    errors: dict[str, float] = {}

    def slabs(weight: Weight) -> Iterator[Tensor]:
        total = Loss()
        for raw, loss, spent in itertools.islice(results, len(jobs[weight.name])):
            meter.advance(spent)
            total = Loss(total.error + loss.error, total.size + loss.size)
            yield raw
        if types[weight.name] in QUANTIZERS and not weight.is_copied(types[weight.name]):
            errors[weight.name] = total.share**0.5
        model.check()

    with output.draft_for(path) as draft:
        if isinstance(goal, int):
            types = asked = _fitted(model, path, goal, placed, encoder, meter)
        else:
            asked = {weight.name: type_in(MIXES[goal], weight, placed[weight.name]) for weight in model.weights}
            output.require_room(path, _size(model, goal, asked))
            meter.start("Measuring", _effort(model, asked))
            types = {each.name: patched.type_that_keeps(encoder, each, asked[each.name]) for each in model.weights}
        output.require_room(path, _size(model, goal, types))
        meter.start("Quantising", _effort(model, types))
        pinned = workers > 0 and device.type == "cuda"
        jobs = {weight.name: encoder.slabs(weight, types[weight.name], pinned) for weight in model.weights}
        with in_order(itertools.chain(*jobs.values()), workers) as results:
            output.write(draft, model.label, *_contents(model, goal, types, slabs))
        path = output.publish(draft, path)
    weighted = len(errors.keys() & columns) if importance else None
    return Made(path, model.weights, types, errors, weighted, sum(types[name] != asked[name] for name in types))


def _order(weight: Weight) -> list[str]:
    """By block, and the same however the model was split into shards."""
    return [part.zfill(9) if part.isdigit() else part for part in re.split(r"(\d+)", weight.name)]


def _effort(model: Model, types: Types) -> int:
    return sum(weight.count * effort(weight, types[weight.name]) for weight in model.weights)


def _fitted(model: Model, path: Path, most: int, placed: Mapping[str, Place], encoder: Encoder, meter: Meter) -> Types:
    weights = {weight.name: weight for weight in model.weights}
    options = {name: fit.options(weight, placed[name]) for name, weight in weights.items()}
    # The smallest types have the longest blocks, so no other choice needs more keys in the header.
    least = _size(model, most, {name: types[0] for name, types in options.items()})
    if least > most:
        cause = f"cannot be made smaller than {size_text(least)} ({least:,} bytes)"
        raise ModelFileError(model.path, cause, "allow at least that")
    output.require_room(path, min(most, _size(model, most, {name: types[-1] for name, types in options.items()})))
    trials = [(weights[name], each) for name, types in options.items() for each in types[:-1]]
    measuring = sum(len(sample(weight)) * weight.width * effort(weight, each) for weight, each in trials)
    meter.start(
        "Measuring", measuring + _effort(model, {name: types[len(types) // 2] for name, types in options.items()})
    )
    return fit.spend(
        most - least,
        weights,
        {name: fit.costs(encoder, weights[name], placed[name], options[name]) for name in weights},
    )


def _size(model: Model, goal: str | int, types: Types) -> int:
    return output.size(model.label, *_contents(model, goal, types, lambda weight: iter(())))


def _contents(
    model: Model, goal: str | int, types: Types, slabs: Callable[[Weight], Iterator[Tensor]]
) -> tuple[dict[str, Key], list[output.Entry]]:
    keys = model.metadata | {"general.quantization_version": (gguf.GGML_QUANT_VERSION, _VALUE.UINT32, None)}
    if (known := getattr(gguf.LlamaFileType, f"MOSTLY_{goal}", None)) is not None:
        keys["general.file_type"] = known, _VALUE.UINT32, None
    entries = []
    for weight in model.weights:
        name, shape, span = types[weight.name], weight.shape or (1,), weight.span(types[weight.name])
        if STORED_TYPES[name].plain_dtype is None and (len(shape) != 2 or span > 1):
            keys[f"comfy.gguf.orig_shape.{weight.name}"] = list(shape), _VALUE.ARRAY, _VALUE.INT32
            shape = (weight.rows // span, weight.width * span)
        entries.append(output.Entry(weight.name, shape, name, weight.nbytes(name), functools.partial(slabs, weight)))
    return keys, entries
