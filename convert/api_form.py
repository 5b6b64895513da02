"""Describes a workflow in the API's form to the rules, and applies their plan to it."""

import copy
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from .graph import Graph, Input, Node, Output
from .loaders import OUTPUT_TYPES
from .rules import Offer, Plan

Workflow = dict[str, Any]
# The form states no types, and other packs call inputs of their own types `model` and `vae`. These stock nodes do not.
_STOCK_READERS = {
    "model": re.compile(
        r"KSampler(Advanced)?|SamplerCustom|(Basic|CFG|DualCFG|PerpNeg)Guider|BasicScheduler|LoraLoader(ModelOnly)?"
        r"|ModelSampling(AuraFlow|ContinuousEDM|Discrete|Flux|LTXV|SD3)|CFG(Norm|ZeroStar)|DifferentialDiffusion"
        r"|TorchCompileModel|EasyCache|FreeU(_V2)?|SkipLayerGuidance(DiT|SD3)|VideoLinearCFGGuidance"
    ),
    "vae": re.compile(r"VAE(De|En)code(Tiled|Audio|ForInpaint)?"),
}
_LINK_TYPES = {"model": "MODEL", "vae": "VAE"}


def _source(value: Any) -> tuple[str, int] | None:
    is_link = isinstance(value, list) and len(value) == 2 and isinstance(value[0], str) and isinstance(value[1], int)
    return (value[0], value[1]) if is_link else None


def _input(name: str, value: Any) -> Input:
    if _source(value):
        return Input([None], next((kind for word, kind in _LINK_TYPES.items() if word in name.lower()), None), True)
    return Input(["" if value is None else value])


def describe(workflow: Workflow) -> Graph:
    readers: dict[str, dict[int, list[tuple[str, str]]]] = defaultdict(lambda: defaultdict(list))
    for key, node in workflow.items():
        for name, value in node["inputs"].items():
            if source := _source(value):
                readers[source[0]][source[1]].append((key, name))

    def type_read(key: str, slot: int) -> str | None:
        for reader, name in readers[key][slot]:
            if name in _STOCK_READERS and _STOCK_READERS[name].fullmatch(workflow[reader]["class_type"]):
                return _LINK_TYPES[name]
        return None

    def output(key: str, slot: int) -> Output:
        known = OUTPUT_TYPES.get(workflow[key]["class_type"], {}).get(slot)
        return Output(known or type_read(key, slot), [reader for reader, _ in readers[key][slot]])

    return {
        key: Node(
            node["class_type"],
            str(node.get("_meta", {}).get("title") or node["class_type"]),
            {name: _input(name, value) for name, value in node["inputs"].items()},
            {slot: output(key, slot) for slot in list(readers[key])},
        )
        for key, node in workflow.items()
    }


def apply(workflow: Workflow, plan: Plan, taken: Iterable[Offer] = ()) -> Workflow:
    """Ids and titles stay, since scripts and `run --set` find nodes by them. An offer's first choice is taken."""
    result = copy.deepcopy(workflow)
    for offer in taken:
        result[offer.node]["inputs"][offer.input] = offer.choices[0]
    numbers = (int(part) for key in workflow for part in key.split(":") if re.fullmatch("[0-9]{1,15}", part))
    free_ids = (key for key in map(str, itertools.count(max(numbers, default=0) + 1)) if key not in workflow)
    for step in plan.changes:
        node = result[step.node]
        if new := step.replacement:
            carried = {new.inputs[name]: value for name, value in node["inputs"].items() if name in new.inputs}
            node.update(class_type=new.type, inputs=carried | new.values)
        for fuse in step.fuses:
            key = next(free_ids)
            for inputs in (reader["inputs"] for reader in result.values()):
                inputs.update({name: [key, 0] for name in inputs if _source(inputs[name]) == (step.node, fuse.output)})
            link = {fuse.input: [step.node, fuse.output]}
            result[key] = {"inputs": link, "class_type": fuse.type, "_meta": {"title": fuse.title}}
    return result
