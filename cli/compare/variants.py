"""The workflows to compare: all with one seed, and a lone one with Sear off, at strict and at fast."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...convert import api_form, loaders, matching, rules
from ..overrides import changed, declarations, details, options_of
from ..plan import Job
from ..workflows import BadInput, is_link, leading_to_outputs

Json = Mapping[str, Any]
SEEDS = ("seed", "noise_seed")
FUSE_INPUTS = dict(loaders.FUSE_NODES.values())
KERNEL_NODES = {*loaders.TITLES, "SearLoadLanguageModel"}
# By ComfyUI's folder: a stock loader, and its input that lists the files there.
STOCK = {
    "diffusion_models": ("UNETLoader", "unet_name"),
    "text_encoders": ("CLIPLoader", "clip_name"),
    "vae": ("VAELoader", "vae_name"),
    "checkpoints": ("CheckpointLoaderSimple", "ckpt_name"),
}


@dataclass(frozen=True)
class Variant:
    label: str
    workflow: Json
    job: Job  # which has its input files


def variants_of(jobs: Sequence[Job], classes: Json, seed: int | None) -> list[Variant]:
    if loaders.MODEL not in classes:
        raise BadInput("Sear did not load in ComfyUI, so nothing can be timed: run `comfy-sear doctor`")
    workflows = _with_one_seed(jobs, classes, seed)
    if len(jobs) > 1:
        return [Variant(job.label, workflow, job) for job, workflow in zip(jobs, workflows, strict=True)]
    try:
        return [Variant(label, workflow, jobs[0]) for label, workflow in modes(workflows[0], classes).items()]
    except BadInput as error:
        raise BadInput(f"{jobs[0].label} {error}") from None


def _seed_inputs(job: Job, classes: Json) -> dict[tuple[str, str], Any]:
    """Their values, or for a link the node that it comes from. Those that `--set` reaches are the user's."""
    workflow, given = job.workflow, {(node, name) for node, name, _ in job.changes}
    found = {}
    for node_id in leading_to_outputs(workflow, classes):
        for name, value in workflow[node_id]["inputs"].items():
            if name.rpartition(".")[2] in SEEDS and (node_id, name) not in given:
                if type(value) is int:
                    found[node_id, name] = value
                elif is_link(value) and value[0] in workflow and all(node != value[0] for node, _ in given):
                    found[node_id, name] = workflow[value[0]]["inputs"]
    return found


def _with_one_seed(jobs: Sequence[Job], classes: Json, seed: int | None) -> list[Json]:
    """Seeds that agree already stay, so that the pictures are those that the user knows."""
    seeds = [_seed_inputs(job, classes) for job in jobs]
    if seed is None:
        values = [each.values() if isinstance(each, dict) else [each] for each in seeds[0].values()]
        numbers = [number for each in values for number in each if type(number) is int]
        # Some packs' seed nodes draw a new one when they are given -1.
        if all(each == seeds[0] for each in seeds) and min(numbers, default=0) >= 0:
            return [job.workflow for job in jobs]
        seed = next((number for number in numbers if number > 0), 0)

    def within_range(node: Json, name: str) -> int:
        most = details(declarations(node, classes).get(name, ())).get("max", 2**64 - 1)
        return seed % (int(most) + 1)

    return [
        changed(job.workflow, [(node, name, within_range(job.workflow[node], name)) for node, name in inputs])
        for job, inputs in zip(jobs, seeds, strict=True)
    ]


def modes(workflow: Json, classes: Json) -> dict[str, Json]:
    files = {
        folder: options_of(declarations({"class_type": loader, "inputs": {}}, classes)[name]) or []
        for folder, (loader, name) in STOCK.items()
    }
    converted = api_form.apply(dict(workflow), rules.plan(api_form.describe(dict(workflow)), files))
    used = leading_to_outputs(converted, classes)
    ours = [key for key in used if converted[key]["class_type"] in KERNEL_NODES]
    if not ours:
        raise BadInput("has no model that Sear could load or fuse: name a second workflow, or --set an input twice")
    off = dict(workflow)
    for key in filter(workflow.__contains__, used):
        if _is_sears_alias(workflow[key]["class_type"], classes):
            if key not in ours:
                cause = f"node {key} runs Sear, and cannot be switched off"
                raise BadInput(f"cannot be compared by itself, since {cause}: put Sear's own loader in its place")
            off[key] = converted[key]
    on = {name: changed(converted, [(key, "precision", name) for key in ours]) for name in ("strict", "fast")}
    return {"Sear off": _switched_off(off, files), **on}


def _is_sears_alias(kind: str, classes: Json) -> bool:
    """Where ComfyUI-GGUF is installed, its ids run its own code, which is then what Sear is compared with."""
    module = classes.get(kind, {}).get("python_module")
    return kind in loaders.SWAPS and module == classes[loaders.MODEL]["python_module"]


def _switched_off(workflow: Json, files: rules.Files) -> Json:
    def past_fuse_nodes(value: Any) -> Any:
        for _ in workflow:  # bounded, since nothing has ruled out a loop yet
            if is_link(value) and (node := workflow.get(value[0], {})).get("class_type") in FUSE_INPUTS:
                value = node["inputs"].get(FUSE_INPUTS[node["class_type"]])
        return value

    return {
        key: _without_kernels(node | {"inputs": {n: past_fuse_nodes(v) for n, v in node["inputs"].items()}}, files)
        for key, node in workflow.items()
        if node["class_type"] not in FUSE_INPUTS
    }


def _without_kernels(node: dict[str, Any], files: rules.Files) -> dict[str, Any]:
    """A stock loader where one reads the file in the same way, and plain PyTorch otherwise."""
    kind, inputs = node["class_type"], node["inputs"]
    if kind in (loaders.MODEL, loaders.VAE):
        folder = loaders.FOLDERS[kind]
        stock, name = STOCK[folder]
        plain = inputs.get("dtype", "default") == inputs.get("part", "default") == "default"
        if plain and inputs.get(name) in files[folder] and not matching.is_gguf(inputs[name]):
            further = {"weight_dtype": inputs.get("weight_dtype", "default")} if kind == loaders.MODEL else {}
            return node | {"class_type": stock, "inputs": {name: inputs[name], **further}}
    return node | {"inputs": inputs | {"backend": "torch"}} if kind in KERNEL_NODES else node
