"""Running miniature text encoders, whose vocabularies are smaller than the host's tokenizers."""

import contextlib
import functools

import comfy.model_management
import gguf
import pytest
import safetensors.torch
import torch
import transformers

from comfy_sear.dispatch import Settings
from comfy_sear.host.load import text_encoder
from comfy_sear.host.load.encoders import classes
from comfy_sear.host.packed import layers
from support import write_file

IDS = [2, *range(300, 312)]


@contextlib.contextmanager
def small_vocabularies(size):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(classes, "BUNDLED_TOKENS", dict.fromkeys(classes.BUNDLED_TOKENS, size))
        patch.setattr(layers, "MIN_PACKED_TOKENS", size)
        patch.setattr(comfy.model_management, "should_use_bf16", lambda *_, **__: False)  # as the host generates
        # Each of these takes longer to load than a miniature.
        for name in ("Qwen2Tokenizer", "T5TokenizerFast", "CLIPTokenizer", "LlamaTokenizerFast"):
            tokenizer = getattr(transformers, name)
            patch.setattr(tokenizer, "from_pretrained", functools.cache(tokenizer.from_pretrained))
        yield


def load(*paths, type="stable_diffusion", mmproj=None):
    return text_encoder.load([str(path) for path in paths], type, mmproj and str(mmproj), False, Settings())


def transformer(clip):
    return next(module.transformer for module in clip.cond_stage_model.modules() if hasattr(module, "transformer"))


def transformers_t5(values, layers=2, kind="gated-gelu"):
    """The twin of `models.miniature_t5`, in float64."""
    sizes = {"d_model": 512, "d_kv": 64, "num_heads": 4, "d_ff": 256, "vocab_size": len(values["shared.weight"])}
    config = transformers.T5Config(**sizes, num_layers=layers, feed_forward_proj=kind)
    model = transformers.T5EncoderModel(config).double().eval()
    model.load_state_dict({**values, "encoder.embed_tokens.weight": values["shared.weight"]})
    return model


def picture(height, width):
    return torch.rand(1, height, width, 3, generator=torch.Generator().manual_seed(1))


def image_token(image):
    return {"type": "image", "data": image}


def tokens_of(clip, ids):
    return {key: [[(token, 1.0) for token in ids]] for key in clip.tokenize("a")}


def last_hidden(clip, ids=IDS):
    """The model's own output, whichever layers and positions the type then takes."""
    seen = []
    with transformer(clip).model.register_forward_hook(lambda _, inputs, output: seen.append(output[0])):
        clip.encode_from_tokens(tokens_of(clip, ids))
    return seen[0][:1]


def generated(clip, run):
    """What `run` returns, and the logits from which it chose each token."""
    model, seen = transformer(clip), []
    sample = model.sample_token
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model, "sample_token", lambda x, *args, **kwargs: seen.append(x) or sample(x, *args, **kwargs))
        return run(), torch.cat(seen)


def rewritten(source, target, rename=lambda name: name, keys=None, label=None, **extra):
    """A copy of a file. A tensor renamed to None, or a key set to None, is left out."""
    reader = gguf.GGUFReader(source)
    fields = {key: field for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    stated = fields.pop("general.architecture").contents()

    def configure(writer):
        for key, field in fields.items():
            if (value := (keys or {}).get(key, field.contents())) is not None:
                writer.add_key_value(key, value, *field.types)

    tensors = {rename(t.name): (t.data, t.tensor_type.name) for t in reader.tensors if rename(t.name)}
    return write_file(target, tensors | extra, label or stated, configure)


def with_host_names(model, target, label, **extra):
    """The source's tensors as they are, but for 5-D ones, whose first axes ggml merges."""
    tensors = {}
    for key, value in safetensors.torch.load_file(model.source / "model.safetensors").items():
        values = value.flatten(0, 1).numpy() if value.dim() == 5 else value.numpy()
        packs = values.ndim == 2 and values.shape[1] % 32 == 0
        tensors[key] = (gguf.quantize(values, gguf.GGMLQuantizationType.Q8_0), "Q8_0") if packs else values
    return write_file(target, tensors | extra, label)
