"""No loader returns a result from a file with a hole. tests/gguf/test_holes.py has what counts as one."""

import pytest
import safetensors.torch
from comfy_extras.nodes_model_merging import ModelMergeSimple

from comfy_sear.bench import models, vaes, weights
from comfy_sear.dispatch import Settings
from comfy_sear.gguf import ModelFileError
from comfy_sear.gguf.mapped import MappedFile
from comfy_sear.host.load import vae as vae_loading
from comfy_sear.host.load.language import LanguageClip
from support import encoders, language, write_file, zero
from support.diffusion import FAMILIES, load, sample

FLUX = FAMILIES["Flux 1"]


def written(path, shapes):
    tensors = {key: weights.random_dense(key, shape) for key, shape in shapes.items()}
    write_file(path, tensors) if path.suffix == ".gguf" else safetensors.torch.save_file(tensors, path)
    return path


def load_vae(path):
    with vaes.sized(vaes.FAMILIES["sd"], True):
        return vae_loading.load(str(path))


def merged(path):
    first = load(written(path.with_name("first.gguf"), FLUX.shapes))
    return ModelMergeSimple().merge(first, load(path), 0.5)[0]


VAE_SHAPES = {key: tuple(value.shape) for key, value in vaes.weights(vaes.FAMILIES["sd"], True).items()}
# The file's shapes, its loader, and what makes a result.
USES = {
    "sampling": (FLUX.shapes, load, lambda model: sample(model, FLUX)),
    "merging": (FLUX.shapes, merged, lambda model: sample(model, FLUX)),
    "saving": (FLUX.shapes, load, lambda model: model.state_dict_for_saving()),
    "vae": (VAE_SHAPES, load_vae, lambda vae: None),
}


def assert_refused(path, damage, loader, use):
    size = path.stat().st_size
    zero(path, size // 3, 1 << 20) if damage == "hole" else zero(path, size - size // 3, size // 3)
    with pytest.raises(ModelFileError, match=f"^'{path.name}' .* as an unfinished download does: let the download"):
        model = loader(path)
        assert damage == "hole"
        use(model)


@pytest.mark.parametrize("damage", ["hole", "tail"])
@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
@pytest.mark.parametrize("name", USES)
def test_diffusion_models_and_vaes(name, suffix, damage, tmp_path):
    shapes, loader, use = USES[name]
    assert_refused(written(tmp_path / f"model.{suffix}", shapes), damage, loader, use)


@pytest.mark.parametrize("suffix", ["gguf", "safetensors"])
def test_a_text_encoder(suffix, clip_shapes, tmp_path):
    path = written(tmp_path / f"clip.{suffix}", clip_shapes)
    assert_refused(path, "hole", encoders.load, lambda clip: clip.encode("a pan"))


@pytest.mark.parametrize("damage", ["hole", "tail"])
def test_a_language_model(damage, tmp_path):
    path, _ = language.miniature(tmp_path, "llama")
    loader = lambda path: LanguageClip(str(path), "auto", Settings(backend="torch"))  # noqa: E731
    assert_refused(path, damage, loader, lambda clip: clip.generate([5, 9], False, 1))


def test_loading_reads_only_the_last_page_and_the_first_use_looks_once(tmp_path, monkeypatch):
    path, read, reads = written(tmp_path / "t5.gguf", models.miniature_t5()), MappedFile.read, []
    monkeypatch.setattr(MappedFile, "read", lambda file, *place: reads.append(place) or read(file, *place))
    clip = encoders.load(path, type="chroma")
    assert len(reads) == 1
    for text in ("a pan", "a pot"):
        clip.encode(text)
        assert len(reads) - 1 == pytest.approx(path.stat().st_size >> 20, abs=2)
