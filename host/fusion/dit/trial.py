"""Runs an adapter beside the host's own forward, on a twin of the block, before it replaces that forward.

A later ComfyUI can change its maths and keep its signatures, and the checks on each kernel would not notice.
"""

import copy
import dataclasses
import inspect
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

import comfy.ldm.modules.attention
import torch
from torch import Tensor
from torch.nn import Module

from ..replacement import Arguments, Refusal, Replacement, Survey, is_linear
from ..signature import signature
from ..source import Source
from .adapter import BlockAdapter
from .steps import Steps
from .twin import Noise, is_setting, twin

# Of the block's update. Rounding alone reaches 1e-7, 6.4e-4 and 5.6e-3.
TOLERANCES = {torch.float32: 5e-6, torch.float16: 1.5e-3, torch.bfloat16: 1.2e-2}
OPTIONS = "transformer_options"
# Keywords of an attention call that its result shows, or that the trial brings.
_VISIBLE = ("heads", "mask", "skip_reshape", "skip_output_reshape", OPTIONS, "_inside_attn_wrapper")
Feature = tuple[str, Hashable]  # of a call: an argument and its kind, a patch point, or the dtype


def _kind(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return value.dim()
    return None if value is None else "sequence" if isinstance(value, (tuple, list)) else "value"


def _features(adapter: BlockAdapter, arguments: Arguments) -> list[Feature]:
    first = next(iter(arguments.values()))
    first = first[0] if isinstance(first, (tuple, list)) else first
    features: list[Feature] = [("dtype", first.dtype if isinstance(first, Tensor) else None)]
    for name, value in arguments.items():
        features.append((name, value is None if name in adapter.passed_on else _kind(value)))
    return features


class _Gate:
    """Admits the calls all of whose features were in an example that passed."""

    def __init__(self, adapter: BlockAdapter, source: Source, verdicts: dict[Feature, str | None]) -> None:
        self._adapter, self._verdicts, self._known = adapter, verdicts, source.known
        self._keys = source.strings - {"patches", *adapter.options}  # that the host's code may look up

    def __call__(self, block: Any, arguments: Arguments) -> Refusal | None:
        features, options = _features(self._adapter, arguments), arguments.get(OPTIONS) or {}
        for key in options:
            if key in self._keys:
                return Refusal(f"is called with the option {key}, which Sear does not know")
        for key in options.get("patches", ()):
            if key in self._adapter.patches:
                features.append(("patches", key))
            elif key in self._keys or not self._known:
                return Refusal(f"is called with a patch at {key}, which Sear does not know in this ComfyUI")
        for feature in features:
            if feature not in self._verdicts:
                return Refusal(f"is called with a kind of {feature[0]} that Sear does not fuse")
            if (reason := self._verdicts[feature]) is not None:
                return Refusal(reason)
        reason = self._adapter.declines(block, arguments)
        return None if reason is None else Refusal(reason)


def _results(run: Callable[[Arguments], Any], example: Arguments) -> tuple[list[Tensor], set[str]]:
    """Also gives what was asked of the attention, such as not to use a lossy one."""
    asked = set[str]()

    def attention(_: Any, *args: Any, **kwargs: Any) -> Any:  # the user's choice may need a GPU
        asked.update(f"{name}={value}" for name, value in kwargs.items() if name not in _VISIBLE)
        return comfy.ldm.modules.attention.attention_basic(*args, **kwargs)

    arguments = copy.deepcopy(example)
    arguments.get(OPTIONS, {})["optimized_attention_override"] = attention
    results = run(arguments)
    return [result.double() for result in (results if isinstance(results, tuple) else (results,))], asked


def _verdict(adapter: BlockAdapter, steps: Steps, block: Module, example: Arguments, tolerance: float) -> str | None:
    bound = signature(type(block).forward, adapter.forward)
    try:
        expected, asked = _results(partial(bound.call_host, block), example)
        results, asked_of_ours = _results(lambda arguments: adapter.forward(steps, block, **arguments), example)
    except Exception as error:
        return f"is built differently in this ComfyUI ({type(error).__name__}: {str(error)[:200]})"
    if [result.shape for result in results] == [each.shape for each in expected] and asked_of_ours == asked:
        given = (example[name] for name in adapter.streams)
        streams = [part for each in given for part in (each if isinstance(each, tuple) else [each])]
        before = streams or [0] * len(results)
        pairs = zip(results, expected, before, strict=True)
        if all((ours - theirs).norm() <= tolerance * (theirs - stream).norm() for ours, theirs, stream in pairs):
            return None
    return "computes something else in this ComfyUI than Sear knows"


def _examples(adapter: BlockAdapter, block: Module, noise: Noise) -> Iterator[Arguments]:
    changes = adapter.examples(block, noise)
    options: Arguments = {OPTIONS: {}} if OPTIONS in inspect.signature(adapter.forward).parameters else {}
    yield (whole := {**next(changes), **options})
    yield from ({**whole, **change} for change in changes)
    yield from ({**whole, OPTIONS: {"patches": {key: [patch]}}} for key, patch in adapter.patches.items())


def _try(adapter: BlockAdapter, steps: Steps, block: Module, source: Source) -> _Gate | Refusal:
    verdicts: dict[Feature, str | None] = {}
    for dtype, tolerance in TOLERANCES.items():
        noise = Noise(dtype)
        try:
            model = twin(block, noise, adapter.weight_centre)
            examples = list(_examples(adapter, model, noise))
        except Exception as error:
            return Refusal(f"is built differently in this ComfyUI ({type(error).__name__}: {str(error)[:200]})")
        # Float32 shows the smallest changes. The other dtypes are for the code that only they take.
        for example in examples if dtype == torch.float32 else examples[:1]:
            reason = _verdict(adapter, steps, model, example, tolerance)
            if adapter.chunking and reason is None:
                reason = _verdict(adapter, dataclasses.replace(steps, chunk_tokens=1), model, example, tolerance)
            # A miss counts against what this example adds to the first, or else against all.
            added = {
                *_features(adapter, example),
                *(("patches", key) for key in example.get(OPTIONS, {}).get("patches", ())),
            }
            added.difference_update(verdicts if example is examples[0] else _features(adapter, examples[0]))
            if reason is not None and not (verdicts and added):
                return Refusal(reason)
            verdicts |= {feature: verdicts.get(feature) or reason for feature in added}
    return _Gate(adapter, source, verdicts)


def _stranger(module: Module, listed: tuple[str, ...], prefix: str = "") -> str | None:
    """A descendant that is not listed, nor within or on the way to one that is."""
    for name, child in module._modules.items():
        path = prefix + name
        if child is not None and path not in listed:
            on_the_way = any(each.startswith(f"{path}.") for each in listed)
            if found := _stranger(child, listed, f"{path}.") if on_the_way else path:
                return found
    return None


def _configuration(survey: Survey) -> tuple[Any, ...]:
    """All about a block that the mirrored code could read, but for the values of its weights."""
    return tuple(
        (
            type(module),
            tuple((name, own[name]) for name in survey.mirrored.names.intersection(own) if is_setting(own[name])),
            tuple((name, None if weight is None else weight.shape) for name, weight in module._parameters.items()),
            tuple((name, is_linear(child) or type(child)) for name, child in module.named_children()),
        )
        for module in survey.modules
        for own in (vars(module),)
    )


_outcomes: dict[Hashable, _Gate | Refusal] = {}


@dataclasses.dataclass(frozen=True)
class BlockTrial:
    """Runs once in a process for each class and configuration of block."""

    adapter: BlockAdapter
    steps: Steps

    def gate(self, block: Any, replacement: Replacement, survey: Survey) -> _Gate | Refusal:
        listed = (*self.adapter.bypassed, *self.adapter.called)
        if not survey.mirrored.known and (child := _stranger(block, listed)):
            return Refusal(f"has a {child} in this ComfyUI, which Sear does not know")
        switches = self.steps.rope, self.steps.elementwise, self.steps.settings.precision
        key = self.adapter, switches, survey.reached, _configuration(survey)
        if key not in _outcomes:
            with torch.no_grad(), torch.random.fork_rng([]):
                steps = dataclasses.replace(self.steps, trial=True)
                _outcomes[key] = _try(self.adapter, steps, block, survey.mirrored)
        return _outcomes[key]
