"""What a file holds and which node takes it, from its tensors' names. Converters borrow labels, so none is read."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ..errors import ModelFileError
from . import signatures
from .encoder_names import bare_names


@dataclass(frozen=True)
class Loader:
    node: str
    title: str
    input: str
    folder: str


@dataclass(frozen=True)
class Kind:
    id: str
    noun: str
    loaders: tuple[Loader, ...]
    takes_gguf: bool = True

    def advice(self) -> str:
        nodes = " or ".join(loader.title for loader in self.loaders)
        where = f"{'it' if self.takes_gguf else 'it, as safetensors,'} in models/{self.loaders[0].folder}"
        return f"put {where} and use {'the mmproj input of ' if self is VISION_SIDECAR else ''}the {nodes} node"


ENCODER_NODE = Loader("SearLoadTextEncoder", "Sear Load Text Encoder", "clip_name1", "text_encoders")
LANGUAGE_NODE = Loader("SearLoadLanguageModel", "Sear Load Language Model", "model_name", "text_encoders")

DIFFUSION_MODEL = Kind(
    "diffusion_model",
    "a diffusion model",
    (Loader("SearLoadDiffusionModel", "Sear Load Diffusion Model", "unet_name", "diffusion_models"),),
)
VAE = Kind("vae", "a VAE", (Loader("SearLoadVAE", "Sear Load VAE", "vae_name", "vae"),))
TEXT_ENCODER = Kind("text_encoder", "a text encoder", (ENCODER_NODE,))
LANGUAGE_MODEL = Kind("language_model", "a language model", (LANGUAGE_NODE, ENCODER_NODE))
VISION_SIDECAR = Kind(
    "vision_sidecar", "a vision sidecar", (Loader(ENCODER_NODE.node, ENCODER_NODE.title, "mmproj", "text_encoders"),)
)
LORA = Kind("lora", "a LoRA", (Loader("LoraLoader", "Load LoRA", "lora_name", "loras"),), takes_gguf=False)
CONTROLNET = Kind(
    "controlnet",
    "a ControlNet",
    (Loader("ControlNetLoader", "Load ControlNet Model", "control_net_name", "controlnet"),),
    takes_gguf=False,
)

_TABLES = (
    (CONTROLNET, signatures.CONTROLNET_PREFIX, signatures.CONTROLNET),
    (DIFFUSION_MODEL, signatures.DIFFUSION_PREFIX, signatures.DIFFUSION),
    (VAE, signatures.VAE_PREFIX, signatures.VAE),
    (TEXT_ENCODER, "", signatures.TEXT_ENCODER),
    (LANGUAGE_MODEL, "", signatures.LANGUAGE_MODEL),
    (VISION_SIDECAR, "", signatures.VISION_SIDECAR),
)
# Names of the second kind that belong to a model of the first.
_PART_OF = ((CONTROLNET, DIFFUSION_MODEL), (TEXT_ENCODER, LANGUAGE_MODEL))


def identify(names: Iterable[str]) -> dict[Kind, str]:
    """The family of each kind of model in the file, the main one first. A checkpoint has several, a stranger none."""
    present, found = set(names), {}
    if adapter := _adapter(present):
        return {LORA: adapter}
    for kind, prefix, rows in _TABLES:
        known = present | {match.string[match.end() :] for match in map(re.compile(prefix).match, present) if match}
        if kind is TEXT_ENCODER:
            known.update(bare_names(present).values())
        for family, *needed in rows:
            if known.issuperset(needed):
                found[kind] = family
                break
    parts = {part for whole, part in _PART_OF if whole in found}
    return {kind: family for kind, family in found.items() if kind not in parts}


def _adapter(names: Collection[str]) -> str | None:
    """Some models have a few low-rank layers of their own, and some LoRAs a few whole tensors."""
    text = "\n".join(names) + "\n"
    counts = {family: sum(map(text.count, marks)) for family, marks in signatures.ADAPTERS.items()}
    return next(family for family in counts if counts[family]) if 3 * sum(counts.values()) > len(names) else None


def phrase(kind: Kind, family: str) -> str:
    return f"{kind.noun} ({family})" if family and not kind.noun.endswith(family) else kind.noun


def refuse_other_kind(path: str, names: Iterable[str], *wanted: Kind) -> None:
    """Name the right node and folder, if the file is known to hold none of `wanted`. One that is not known passes."""
    found = identify(names)
    if found and not found.keys() & wanted:
        kind, family = next(iter(found.items()))
        raise ModelFileError(path, f"is {phrase(kind, family)}, not {wanted[0].noun}", kind.advice())


def refuse_rotated(path: str, keys: Iterable[str]) -> None:
    """For any file but a language model's."""
    if any(key.startswith("prism.hadamard.") for key in keys):
        cause = "holds rotated weights, which Sear runs only in language models"
        raise ModelFileError(path, cause, "use an unrotated file")
