"""A diffusion model that is given the conditioning of another model's text encoder."""

import dataclasses

import comfy.sample
import pytest
import torch

from comfy_sear.bench import models, weights
from comfy_sear.gguf import ModelFileError
from support import encoders
from support.diffusion import FAMILIES, load, sample


@pytest.mark.parametrize("name", ["Wan", "Flux 1", "Z-Image", "SD 1.5"])
def test_of_another_width(name, tmp_path, monkeypatch):
    family = FAMILIES[name]
    family.narrow(monkeypatch)
    model = load(weights.write_gguf(tmp_path / "model.gguf", family.shapes, "Q8_0"))
    cause = f"takes conditioning of width {family.text_width}, and was given another model's, of width 512"
    with pytest.raises(ModelFileError, match=f"^'model.gguf' {cause}: encode the prompt with the text encoder"):
        sample(model, dataclasses.replace(family, text_width=512))
    assert sample(model, family).isfinite().all()


def test_t5_for_wan_which_has_the_width_of_its_umt5(clip_shapes, tmp_path):
    wan = FAMILIES["Wan"]
    t5 = {key: tuple(4096 if size == 512 else size for size in s) for key, s in models.miniature_t5(layers=1).items()}
    files = (weights.write_gguf(tmp_path / name, s, "Q4_0") for name, s in (("t5.gguf", t5), ("l.gguf", clip_shapes)))
    clip = encoders.load(*files, type="flux")
    prompt, latent = clip.encode_from_tokens_scheduled(clip.tokenize("a pan")), torch.zeros(wan.latents[0])
    model = load(weights.write_gguf(tmp_path / "wan.gguf", wan.shapes, "Q8_0"))
    with pytest.raises(
        ModelFileError, match=r"^'wan\.gguf' was given conditioning from T5.*: .* UMT5 with the type wan"
    ):
        comfy.sample.sample(model, latent, 1, 1.0, "euler", "simple", prompt, prompt, latent, disable_pbar=True)
