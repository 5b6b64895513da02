"""The parts of an encoder that read images and sound, from a sidecar or from the encoder's own file."""

import copy
import dataclasses
import itertools
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import comfy.clip_model
import comfy.text_encoders.llama
import torch
from torch import Tensor
from torch.nn import Module

from ....dispatch import Settings
from ....gguf import GGUFFile
from ....gguf.models import identity, sidecars, vision
from ....gguf.models.vision import IMAGE_PARTS, SOUND_PARTS, Sidecar
from ... import compat
from .. import common, opening
from ..shape_check import Absent, ShapeCheck
from .part import as_built
from .sizes import Shapes
from .tower_builder import TowerBuilder

M = TypeVar("M", bound=Module)
_PUT_BESIDE = "put the model's mmproj file in the same folder, or choose it in the mmproj input"
log = logging.getLogger("sear")


def find_sidecar(path: str, family: str, width: int) -> Sidecar | tuple[str, str]:
    """The sidecar in the encoder's folder, or the cause and remedy to give if there is ever an image."""
    search = sidecars.find(path, family, width)
    for fault in search.faults:
        log.info("Sear: passing over a sidecar. %s", fault)
    rivals = " and ".join(f"'{name}'" for name in search.rivals)
    if search.sidecar is not None:
        name = os.path.basename(search.sidecar.file.path)
        others = f", and not {rivals}; set mmproj to choose" if rivals else ""
        if search.borrowed and not rivals:
            others = ", which fits it but has another model's name; set mmproj to choose"
        level = logging.WARNING if others else logging.INFO
        log.log(level, "Sear: '%s' reads images with '%s'%s.", os.path.basename(path), name, others)
        return search.sidecar
    if rivals:
        log.warning("Sear: '%s' has no sidecar until mmproj says which: %s fit.", os.path.basename(path), rivals)
        return f"{rivals} fit it equally", "choose one in the mmproj input, or name it after the encoder"
    if search.mismatches:
        other = search.mismatches[0]
        name = os.path.basename(other.path)
        return f"it is '{other.wanted}', and '{name}' beside it was made for '{other.release}'", _PUT_BESIDE
    if search.faults:
        return f"'{os.path.basename(search.faults[0].path)}' beside it {search.faults[0].cause}", _PUT_BESIDE
    return "it has no vision sidecar", _PUT_BESIDE


def open_sidecar(path: str) -> Sidecar:
    """One that the user has chosen."""
    file = opening.open_model(path)
    common.refuse_rotated(file)
    identity.refuse_other_kind(path, file.tensors, identity.VISION_SIDECAR)
    return vision.read_sidecar(file)


def sidecar_weights(sidecar: Sidecar, settings: Settings) -> dict[str, Tensor]:
    file, names, weights = copy.copy(sidecar.file), dict(sidecar.names), {}
    file.tensors = dict(file.tensors)
    for name in [name for name in names if vision.is_changed(sidecar.kind, name)]:
        weights[names.pop(name)] = vision.original_values(name, common.decoded(file, name, torch.float32))
    if "visual." in next(iter(names.values())):
        halves = ("v.patch_embd.weight", "v.patch_embd.weight.1")  # one for each of a patch's two frames
        common.refuse_missing(file.path, [name for name in halves if name not in names])
        frames = [common.decoded(file, name, torch.float32) for name in halves]
        weights[names.pop(halves[0])] = torch.stack(frames, dim=2)
        del names[halves[1]]
    for name in [name for name, key in names.items() if ".attn.q." in key]:
        three = [name.replace(".attn_q.", f".attn_{part}.") for part in "qkv"]
        common.refuse_missing(file.path, [other for other in three if other not in names])
        key = names[name].replace(".attn.q.", ".attn.qkv.")
        for other in three:
            del names[other]
        if _in_a_row(file, three):
            info = file.tensors[name]
            file.tensors[name], names[name] = dataclasses.replace(info, shape=(3 * info.shape[0], *info.shape[1:])), key
        else:
            weights[key] = torch.cat([common.decoded(file, other) for other in three])
    return weights | common.read_weights(file, names, settings, any_width=True)


def _in_a_row(file: GGUFFile, names: list[str]) -> bool:
    """Whether the tensors can be read as one, without a copy."""
    return all(
        (first.type, first.shape, first.offset + first.nbytes) == (second.type, second.shape, second.offset)
        and file.homes[first.name] is file.homes[second.name]
        for first, second in itertools.pairwise(file.tensors[name] for name in names)
    )


class AbsentTower(Absent):
    patchify = Absent.forward  # what Gemma 4 12B calls first


def take_out(transformer: Any) -> dict[str, Any]:
    """The host's own parts, which have its sizes and no weights."""
    if type(transformer) is comfy.text_encoders.llama.Gemma3_4B:
        # The host's wrapper for the class with a tower can only generate, and this class drops images unseen.
        transformer.__class__ = comfy.text_encoders.llama.Gemma3_4B_Vision
        transformer.image_size = comfy.text_encoders.llama.GEMMA3_VISION_CONFIG["image_size"]
        return {"vision_model": None, "multi_modal_projector": None}
    return {name: transformer._modules.pop(name) for name in IMAGE_PARTS + SOUND_PARTS if name in transformer._modules}


def filled(
    wrapper: Any, host: Mapping[str, Any], shapes: Shapes, weights: dict[str, Any], stated: Sidecar | None
) -> dict[str, Module]:
    """Those of `host`'s parts that `weights` is for, at their sizes."""
    present = {key.partition(".")[0] for key in weights}

    def build() -> torch.nn.ModuleDict:
        builder, parts = _Builder(wrapper, host, shapes, stated), torch.nn.ModuleDict()
        if present & host.keys() & {*IMAGE_PARTS}:
            parts.update(builder.for_images())
        if present & host.keys() & {*SOUND_PARTS}:
            parts.update(builder.for_sound())
        return parts

    return dict(loaded(build, shapes, weights, compat.assigns_weights(wrapper)).items())


def loaded(build: Callable[[], M], shapes: Shapes, weights: dict[str, Any], assign: bool = False) -> M:
    """What `build` makes, with these weights in it. One that is missing or does not fit is an error."""
    with ShapeCheck(shapes.path) as check, common.building_from(shapes.path):
        check.watch(as_built(module := build()))
        module.load_state_dict(weights, strict=False, assign=assign)
    common.refuse_missing(shapes.path, [shapes.stored_name(key) for key in check.missing])
    check.refuse_unapplied()
    return module


class _Builder(TowerBuilder):
    def __init__(self, wrapper: Any, host: Mapping[str, Any], shapes: Shapes, sidecar: Sidecar | None) -> None:
        super().__init__(shapes, sidecar, wrapper.operations)
        self.transformer, self.host, self.config = wrapper.transformer, host, wrapper.transformer.model.config

    def _like(self, name: str, *args: Any, **kwargs: Any) -> Any:
        return type(self.host[name])(*args, **kwargs, **self.placing, ops=self.operations)

    def _projector(self, name: str) -> Any:
        """Gemma 4's: a norm without weights, and one matrix."""
        projector, width = self.host[name], self.shapes.size(f"{name}.embedding_projection.weight", 1)
        projector.embedding_projection = self.operations.Linear(width, self.config.hidden_size, False, **self.placing)
        return projector

    def for_images(self) -> dict[str, Module]:
        if "visual" in self.host:
            host, width = self.host["visual"], self.config.hidden_size
            if not hasattr(host, "pos_embed"):
                return {"visual": self.qwen2(type(host), width)}
            return {"visual": self.qwen3(type(host), width, host.num_heads, host.deepstack_visual_indexes)}
        if self.config.transformer_type == "gemma3":
            return self._gemma3()
        build = self.gemma4 if hasattr(self.host["vision_model"], "encoder") else self.gemma4_unified
        tower = build(type(self.host["vision_model"]), self.config.vision_config)
        return {"vision_model": tower, "multi_modal_projector": self._projector("multi_modal_projector")}

    def _gemma3(self) -> dict[str, Module]:
        self.config.vision_config = config = self.siglip_config()
        self.transformer.image_size, side = config["image_size"], config["image_size"] // config["patch_size"]
        self.config.mm_tokens_per_image = (side // self.stated("vision.projector.scale_factor", 4)) ** 2
        shared = {**self.placing, "operations": self.operations}
        return {
            "vision_model": comfy.clip_model.CLIPVision(config, **shared),
            "multi_modal_projector": comfy.text_encoders.llama.Gemma3MultiModalProjector(self.config, **shared),
        }

    def for_sound(self) -> dict[str, Module]:
        parts = {"audio_projector": self._projector("audio_projector")}
        if "audio_model" in self.host:
            size, blocks = self.shapes.size, "audio_model.layers."
            width = size(f"{blocks}0.norm_out.weight")
            sizes = {
                "hidden_size": width,
                "num_attention_heads": width // size(f"{blocks}0.self_attn.per_dim_scale"),
                "intermediate_size": size(f"{blocks}0.feed_forward1.ffw_layer_1.linear.weight"),
                "num_hidden_layers": self.shapes.count(blocks, self.stated("audio.block_count", 0)),
                "output_proj_dims": size("audio_model.output_proj.weight"),
            }
            parts["audio_model"] = self._like("audio_model", self.config.audio_config | sizes)
        return parts
