"""Llama, Mistral, Qwen and Gemma models as text encoders."""

import copy
import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import comfy.text_encoders.llama
import torch
from torch import Tensor

from ....dispatch import Settings
from ....gguf import GGUFFile, ModelFileError
from ....gguf.leftovers import ATTENTION_CHOICE
from ....gguf.models import language_names
from ....gguf.models.architectures import ARCHITECTURES
from ....gguf.models.encoder_names import LTX_PROJECTION
from ....gguf.models.layers import EMBEDDING
from ....gguf.models.prism import read_rotation
from ....gguf.models.text_encoder import Layout
from ....gguf.models.vision import IMAGE_PARTS, SIDECAR_PREFIXES, Sidecar, read_sidecar
from ... import compat, generation
from ...packed.rotation import Basis, Hadamard
from ...packed.tensor import is_packed, repack
from .. import common
from . import classes, tokenizers, towers
from .part import Part, as_built, guard_rows, markers
from .plain import drop_shared_projections
from .sizes import Shapes, text_sizes

_TABLE, _HEAD = "model.embed_tokens.weight", "model.lm_head.weight"
_GENERATE_ELSEWHERE = "generate text with it through the Sear Load Language Model node, or use a safetensors encoder"


class LanguagePart(Part):
    def __init__(self, file: GGUFFile, type_name: str, settings: Settings, layout: Layout) -> None:
        super().__init__(file, type_name, settings)
        self.layout, self.config = layout, layout.config
        if self.config is None:
            common.refuse_rotated(file)
        self.rotation = read_rotation(file)
        known = {key: file.tensors[name].shape for name, key in layout.names.items()}
        self.shapes = Shapes(file.path, known, layout.stored_name)
        self.width = self.shapes.size(_TABLE, 1)
        self.layers = self.shapes.count("model.layers.", layout.stated.get("num_hidden_layers", 0))
        seeing = layout.family == "qwen3" and classes.needs_qwen3vl(type_name, self.width)
        self.family = "qwen3vl" if seeing else layout.family
        self.noun = f"a {self.family} model"
        self.sidecar: Sidecar | None = None
        if "clip.projector_type" in file.metadata and any(name.startswith(SIDECAR_PREFIXES) for name in file.tensors):
            self.take(read_sidecar(file))

    def take(self, sidecar: Sidecar) -> bool:
        """Use this sidecar, if it fits."""
        if sidecar.width != self.width or sidecar.family not in (self.family, f"{self.family}vl"):
            return False
        self.sidecar, self.family = sidecar, sidecar.family
        return True

    def _refuse(self, oddity: str) -> NoReturn:
        cause = f"is a {self.family} model with {oddity}, which fits none of ComfyUI's text encoders"
        runs = self.file.metadata.get("general.architecture") in ARCHITECTURES and self.layout.converted
        remedy = _GENERATE_ELSEWHERE if runs else "use the text encoder that your diffusion model was made for"
        raise ModelFileError(self.file.path, cause, remedy)

    def shown(self) -> dict[str, Tensor]:
        if (self.family, self.width) not in classes.CLASSES:
            self._refuse(f"a width of {self.width}")
        self.host = host = classes.CLASSES[self.family, self.width]
        if self.config is not None and self.family != "qwen35":
            size, rotated = self.config.attention.head_size, 2 * len(self.config.attention.rope.frequencies)
            if size != rotated:
                self._refuse(f"heads of {size} and RoPE on {rotated}")
        rows = self.shapes.size(_TABLE)
        tokens = classes.BUNDLED_TOKENS.get(host.tokenizer, 0)
        if host.tokenizer == "llama":
            tokens = classes.BUNDLED_TOKENS.get(self.type_name, tokens)
        if rows < tokens:
            self._refuse(f"{rows} tokens instead of at least {tokens}")
        heights = {**classes.COMMON_MARKERS, **host.markers}
        if self.layers >= classes.WHOLE_MISTRAL[0]:
            heights[classes.WHOLE_MISTRAL[1]] = 1
        # LTX 2.5's is in the encoder's file. The host picks its class by that, and loads it apart from the rest.
        projection = {name: name for name in self.file.tensors if name.startswith(LTX_PROJECTION)}
        return (
            markers({key: [height] for key, height in heights.items()})
            | tokenizers.needed(self.file, host.tokenizer)
            | common.read_weights(self.file, projection, self.settings)
        )

    def refit(self, wrapper: Any, weights: dict[str, Any]) -> None:
        transformer = wrapper.transformer
        default: Any = getattr(getattr(transformer, "model", None), "config", None)
        if not classes.computes(default, self.family, self.width):
            self.refuse_type()
        layers, config = self._depth(wrapper), copy.copy(default)
        vars(config).update(text_sizes(self.shapes, self.family, layers, self.layout.stated, default))
        # A class that cannot generate has no use for a head.
        config.lm_head = _HEAD in self.shapes and hasattr(transformer, "logits") and config.final_norm
        compat.supply_stop_tokens(config, self.family)
        placing = {"device": torch.device("cpu"), "dtype": torch.float32, "ops": wrapper.operations}
        transformer.model, transformer.num_layers = as_built(type(transformer.model)(config, **placing)), layers
        self._host_towers = towers.take_out(transformer)

        unused = [f"model.layers.{at}." for at in range(layers, self.layers)]
        unused += [key for key, kept in ((_HEAD, config.lm_head), ("model.norm.", config.final_norm)) if not kept]
        unused += drop_shared_projections(transformer)
        names = {name: key for name, key in self.layout.names.items() if not key.startswith(tuple(unused))}
        if self.layout.converted:
            read = self._restored(names)
        else:
            read = common.read_weights(self.file, names, self.settings, any_width=True)
        self._tower_weights = {key: read.pop(key) for key in list(read) if not key.startswith("model.")}
        weights.clear()
        weights.update(read)

    def _depth(self, wrapper: Any) -> int:
        taps = wrapper.layer if isinstance(wrapper.layer, list) else [abs(wrapper.layer_idx or 0)]
        if (needed := max(self.host.depth or 0, *taps)) > self.layers:
            cause = f"has {self.layers} layers, and type {self.type_name} reads layer {needed}"
            raise ModelFileError(self.file.path, cause, "use the text encoder that your diffusion model was made for")
        return self.host.depth or self.layers

    def _restored(self, names: dict[str, str]) -> dict[str, Tensor]:
        """The state dict of the model that the converter was given."""
        config, rotation, hadamards = self.config, self.rotation, {}
        if rotation is not None:
            by_width = {width: Hadamard(rotation.block, signs) for width, signs in rotation.signs.items()}
            listed = rotation.forward | ({EMBEDDING} if rotation.inverse else set())
            hadamards = {name: by_width[self.file.tensors[name].shape[1]] for name in names if name in listed}

        weights: dict[str, Any] = common.read_weights(self.file, names, self.settings)
        for name, key in names.items():
            value, basis = weights[key], Basis(None, None)
            if config is not None:
                tiled = language_names.tiled_columns(config, rotation, name)
                basis = Basis(tiled, hadamards.get(name), language_names.moved_rows(config, name))
            changed = basis != Basis(None, None)
            if is_packed(value) and "conv1d" not in name:
                weights[key] = repack(value, value._qdata, basis=basis) if changed else value
            elif changed or value.dim() == 1 or "conv1d" in name:
                value = basis.leave(self.settings, basis.plain_rows(common.decoded(self.file, name, torch.float32)))
                weights[key] = language_names.original_values(self.layout.family, name, value)
        return weights

    def finish(self, wrapper: Any, missing: Sequence[str], unused: Sequence[str]) -> None:
        """Give the host's model what its config cannot express."""
        common.refuse_missing(self.file.path, [self.layout.stored_name(key) for key in missing])
        # Checkpoints may hold parts beside the layers, and old ones RoPE's frequencies.
        own = "model." if self.layout.converted else "model.layers."
        if extra := [key for key in unused if key.startswith(own) and not key.endswith(("inv_freq", ATTENTION_CHOICE))]:
            self._refuse(f"the tensor '{self.layout.stored_name(extra[0])}'")
        transformer, model = wrapper.transformer, wrapper.transformer.model
        self._scale_rope(model)
        head = model.lm_head if model.config.lm_head else model.embed_tokens
        if hasattr(transformer, "logits") and is_packed(head.weight):
            transformer.logits = functools.partial(
                _logits, head if model.config.lm_head else head.project, model.config
            )
        if self.family == "gemma3":  # llama.cpp leaves out the row of <image_soft_token>
            remedy = "connect an image for each <image_soft_token> in the prompt, or remove it"
            guard_rows(model.embed_tokens, self.file.path, remedy)
        self._add_towers(wrapper)
        generation.install(transformer, self.file, self.layout.names, self.settings)

    def _scale_rope(self, model: Any) -> None:
        if self.config is None:
            return
        rope = self.config.attention.rope
        pairs = len(rope.frequencies)
        plain = (model.config.rope_theta ** (-pair / pairs) for pair in range(pairs))
        if rope.gain != 1 or not all(map(math.isclose, rope.frequencies, plain)):
            if not hasattr(model, "compute_freqs_cis"):
                self._refuse("RoPE scaling")
            periods = torch.tensor([1 / frequency for frequency in rope.frequencies], device="cpu")
            model.compute_freqs_cis = functools.partial(_scaled_rope, periods, rope.gain, model.config)

    def _add_towers(self, wrapper: Any) -> None:
        host, path, sidecar = self._host_towers, self.file.path, self.sidecar
        shapes, weights, lack = self.shapes, self._tower_weights, ("", "")
        if not host:
            if sidecar is not None and sidecar.file is not self.file:
                cause = (
                    f"is set as mmproj, but ComfyUI's encoder for this model and type {self.type_name} reads no images"
                )
                raise ModelFileError(sidecar.file.path, cause, "set mmproj to none")
            return
        if sidecar is None and not weights:
            found = towers.find_sidecar(path, self.family, self.width)
            sidecar, lack = (found, lack) if isinstance(found, Sidecar) else (None, found)
        if sidecar is not None:
            self.files.append(sidecar.file)
            with common.building_from(sidecar.file.path):
                weights = towers.sidecar_weights(sidecar, self.settings)
            shapes = Shapes(
                sidecar.file.path, {key: value.shape for key, value in weights.items()}, sidecar.stored_name
            )
        parts = towers.filled(wrapper, host, shapes, weights, sidecar)
        for name in host:
            medium = "images" if name in IMAGE_PARTS else "sound"
            reason, remedy = lack if lack[0] else ("its files have no weights for that", "use its safetensors version")
            absent = towers.AbsentTower(path, f"cannot read {medium}, because {reason}", remedy)
            setattr(wrapper.transformer, name, parts.get(name, absent))


def _scaled_rope(periods: Tensor, gain: float, config: Any, position_ids: Tensor, device: Any) -> tuple[Tensor, ...]:
    """The host's tables for any frequencies: with a base of 1, its scale alone sets them."""
    sections = config.rope_dims or getattr(config, "mrope_section", None)
    interleaved = getattr(config, "interleaved_mrope", False)
    tables = comfy.text_encoders.llama.precompute_freqs_cis(
        2 * len(periods), position_ids, 1.0, periods.to(device), sections, device, interleaved_mrope=interleaved
    )
    return tuple(table * gain for table in tables)


def _logits(head: Any, config: Any, x: Tensor) -> Tensor:
    """The host's version takes the bare weight, so it loses a LoRA, and decodes the whole head for each token."""
    logits: Tensor = head(x[:, -1:])
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    if banned := [token for token in getattr(config, "suppress_tokens", ()) if token < logits.shape[-1]]:
        logits[..., banned] = torch.finfo(logits.dtype).min
    return logits
