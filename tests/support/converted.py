"""Miniature encoders made in transformers and written by llama.cpp's own converter, so no name map here is ours.

Their matrices are exact in Q8_0 and F16, so the transformers model is the file's dequantised twin.
"""

import contextlib
import copy
import dataclasses
import functools
import importlib
import io
import json
import math
import os
import runpy
import sys
import unittest.mock
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import sentencepiece
import tokenizers
import torch
import transformers
from transformers.initialization import no_init_weights

from support import ROOT

LLAMA_CPP = ROOT / ".dev" / "llama.cpp"
needs_converter = pytest.mark.skipif(not LLAMA_CPP.exists(), reason="`scripts/dev.py test` fetches llama.cpp")
VOCABULARY = 640
CORPUS = (ROOT / "LICENSE").read_text(encoding="utf-8").splitlines()[:300]
TEXTS = [
    "",
    "Hello, world! I'LL say it's 1234567.89 , isn't it ? McDonald's",
    "一只狐狸在雪地里。キツネと雪、눈 속의 여우",
    "🦊 👩‍👩‍👧 🇯🇵❤️",
    *(f"{' ' * count}the{' ' * count}work{' ' * count}" for count in (1, 2, 3, 17, 40)),
    "tabs\t\tand\r\n\r\n  lines \n\n\n    x = 1\xa0\u3000",
    "cafe\u0301 café ﬁne \uff21 ½ नमस्ते مَرْحَبًا",
    "<start_of_turn>user\n<table> Hi <end_of_turn>\n<unused7><bos><eos><unk></s> <extra_id_1>[INST] a[/INST]<|turn>",
]
_THEIR_MODULES = {}


@contextlib.contextmanager
def _converter():
    """It needs its own, newer copy of gguf-py."""

    def take():
        return {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "gguf"}

    installed, path = take(), [str(LLAMA_CPP), str(LLAMA_CPP / "gguf-py"), *sys.path]
    sys.modules.update(_THEIR_MODULES)
    try:
        with unittest.mock.patch.object(sys, "path", path), unittest.mock.patch.dict(os.environ):
            yield importlib.import_module("conversion"), importlib.import_module("gguf")
    finally:
        _THEIR_MODULES.update(take())
        sys.modules.update(installed)


def convert(source, target, *, sidecar=False, vocabulary=None, vocabulary_only=False, type_name="Q8_0", **options):
    """`vocabulary(writer)` stands in where the converter takes only tokenizers that it knows by their hash."""
    with _converter() as (conversion, gguf):
        kind = conversion.ModelType.MMPROJ if sidecar else conversion.ModelType.TEXT
        architecture = conversion.get_model_architecture(conversion.ModelBase.load_hparams(source, False), kind)
        file_type = gguf.LlamaFileType[f"MOSTLY_{type_name}"]
        model_class = conversion.get_model_class(architecture.replace("UMT5Encoder", "T5Encoder"), mmproj=sidecar)
        with unittest.mock.patch.object(model_class, "no_mtp", True):
            made = model_class(source, file_type, target, eager=True, **options)
        if vocabulary is not None:
            inner = getattr(made, "impl", made)
            inner.set_vocab = lambda: vocabulary(inner.gguf_writer)
        made.write_vocab() if vocabulary_only else made.write()
    return target


def convert_llava_tower(twin, folder):
    """By llama.cpp's older script, which was written for a transformers that kept the tower one level down."""
    tower = copy.deepcopy(twin.model.vision_tower)
    (folder / "config.json").write_text(tower.config.to_json_string(use_diff=False))
    projector = {f"multi_modal_projector.{key}": t for key, t in twin.model.multi_modal_projector.state_dict().items()}
    torch.save(projector, folder / "llava.projector")
    script = str(LLAMA_CPP / "tools/mtmd/legacy-models/convert_image_encoder_to_gguf.py")
    arguments = [script, "-m", str(folder), "--llava-projector", str(folder / "llava.projector")]
    arguments += [
        "--clip-model-is-vision",
        "--clip-model-is-siglip",
        "--image-mean",
        *["0.5"] * 3,
        "--image-std",
        *["0.5"] * 3,
    ]
    loaded = torch.nn.ModuleDict({"vision_model": tower})
    with (
        _converter(),
        unittest.mock.patch.object(sys, "argv", arguments),
        unittest.mock.patch.object(transformers.SiglipVisionModel, "from_pretrained", lambda folder: loaded),
    ):
        runpy.run_path(script)
    return folder / "mmproj-model-f16.gguf"


def _trained(**options):
    model = io.BytesIO()
    shared = {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, num_threads=1, **shared, **options
    )
    return model.getvalue()


@functools.cache
def umt5_pieces():
    options = {"user_defined_symbols": ["▁<extra_id_1>"], "normalization_rule_name": "identity"}
    return _trained(model_type="unigram", vocab_size=VOCABULARY - 8, **options)


GEMMA_SYMBOLS = [
    "<mask>",
    *(f"<unused{index}>" for index in range(100)),
    *("<start_of_turn>", "<end_of_turn>", "\n", "\n\n", "▁▁", "▁▁▁", "▁▁▁▁", "<table>", "\t"),
]


@functools.cache
def gemma_pieces():
    """Laid out as Gemma 3's, in which the host knows <end_of_turn> as 106."""
    roles = {f"{role}_piece": f"<{role}>" for role in ("pad", "eos", "bos", "unk")}
    plain = {"normalization_rule_name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False}
    return _trained(model_type="bpe", vocab_size=VOCABULARY, user_defined_symbols=GEMMA_SYMBOLS, **roles, **plain)


def write_gemma_tokenizer(folder, lists_added=True):
    (folder / "tokenizer.model").write_bytes(gemma_pieces())
    added = {
        index: {"content": token, "special": index < 4 or "turn" in token}
        for index, token in enumerate(["<pad>", "<eos>", "<bos>", "<unk>", *GEMMA_SYMBOLS])
    }
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added if lists_added else {}}))


@functools.cache
def gemma4_tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    made.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|image|>"]
    every_byte = [f"<0x{byte:02X}>" for byte in range(256)]
    options = {"vocab_size": VOCABULARY, "special_tokens": special + every_byte, "show_progress": False}
    made.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(**options))
    described = json.loads(made.to_str())
    described["added_tokens"] = described["added_tokens"][: len(special)]
    described["decoder"] = {"type": "Sequence", "decoders": [{"type": "ByteFallback"}]}
    return tokenizers.Tokenizer.from_str(json.dumps(described))


def write_gemma4_tokenizer(folder):
    transformers.PreTrainedTokenizerFast(tokenizer_object=gemma4_tokenizer()).save_pretrained(folder)


TEKKEN_CONTROLS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "<pad>"]


@functools.cache
def tekken_tokenizer():
    made = tokenizers.Tokenizer(tokenizers.models.BPE())
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    options = {"vocab_size": VOCABULARY, "special_tokens": TEKKEN_CONTROLS, "show_progress": False}
    made.train_from_iterator(CORPUS, tokenizers.trainers.BpeTrainer(initial_alphabet=alphabet, **options))
    return made


def tekken_vocabulary(writer):
    ids = tekken_tokenizer().get_vocab()
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("tekken")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([3 if index < len(TEKKEN_CONTROLS) else 1 for index in range(len(ids))])


def _bundled(writer):
    """The host has Qwen's and Llama's tokenizers."""


def _values(name, shape):
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    if name.endswith(("_min", "_max")):  # tight enough to bite
        return (1.5 + torch.rand(shape, generator=generator)) * (1 if name.endswith("_max") else -1)
    if len(shape) < 2:
        noise = 0.2 * torch.randn(shape, generator=generator)
        return noise if name.endswith("bias") else 0.75 + noise
    codes = torch.randint(-127, 128, shape, generator=generator, dtype=torch.int8)
    codes[..., ::32] = codes[..., ::32].sign().bitwise_or(1) * 127
    inputs = shape[-1] if "pos" in name.rpartition(".")[2] else math.prod(shape[1:])
    return codes * 2.0 ** -round(math.log2(73 * math.sqrt(inputs)))


def randomised(model_class, config):
    with no_init_weights():
        model = model_class(config)
    model.load_state_dict({key: _values(key, value.shape) for key, value in model.state_dict().items()}, assign=True)
    model.tie_weights()
    return model.eval().requires_grad_(False)


def _text(width, layers=2, **others):
    sizes = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    ids = {"vocab_size": VOCABULARY, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
    return {"hidden_size": width, "num_hidden_layers": layers, "rms_norm_eps": 1e-6} | sizes | ids | others


IMAGE, IMAGE_START = VOCABULARY - 1, VOCABULARY - 2
_QWEN_IDS = {"image_token_id": IMAGE, "vision_start_token_id": IMAGE_START}
_GEMMA4_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}


def _qwen25vl():
    text = _text(3584, 1, num_attention_heads=28, num_key_value_heads=1)
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}
    del text["head_dim"]
    tower = {"depth": 4, "hidden_size": 160, "intermediate_size": 172, "num_heads": 2, "out_hidden_size": 3584}
    config = {"text_config": text, "vision_config": tower | {"fullatt_block_indexes": [1, 3]}, **_QWEN_IDS}
    return "Qwen2_5_VLForConditionalGeneration", config


def _qwen3vl(width):
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
    tower = {"depth": 4, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": width}
    tower |= {"num_position_embeddings": 36, "deepstack_visual_indexes": [1, 3]}
    config = {"text_config": _text(width, 3, rope_parameters=rope), "vision_config": tower, **_QWEN_IDS}
    return "Qwen3VLForConditionalGeneration", config


def _qwen35():
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
    delta = {"linear_num_key_heads": 2, "linear_num_value_heads": 6}
    text = _text(1024, 3, rope_parameters=rope, layer_types=["linear_attention", "full_attention", "linear_attention"])
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 1024}
    config = {"text_config": text | delta, "vision_config": tower | {"num_position_embeddings": 36}, **_QWEN_IDS}
    return "Qwen3_5ForConditionalGeneration", config


_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def _qwen3_moe():
    return "Qwen3MoeForCausalLM", _text(128, norm_topk_prob=True, **_EXPERTS)


def _qwen35_moe():
    text = _qwen35()[1]["text_config"] | {"hidden_size": 128, "shared_expert_intermediate_size": 64}
    return "Qwen3_5MoeForCausalLM", text | _EXPERTS


def _gemma3(width):
    rope = {
        "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    }
    text = _text(width, 6, query_pre_attn_scalar=32, sliding_window=8, rope_parameters=rope, pad_token_id=0)
    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    tower |= {"image_size": 112, "patch_size": 14, "vision_use_head": False}
    config = {"text_config": text, "vision_config": tower, "mm_tokens_per_image": 4, "image_token_index": IMAGE}
    return "Gemma3ForConditionalGeneration", config


def _gemma4_text(width, **others):
    kinds = ["sliding_attention", "full_attention"] * 2
    shared = {"layer_types": kinds, "global_head_dim": 64, "sliding_window": 8, "final_logit_softcapping": 3.0}
    return _text(width, 4, pad_token_id=0, **shared, **others)


def _gemma4_small():
    text = _gemma4_text(1536, num_kv_shared_layers=2, use_double_wide_mlp=True)
    text |= {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY}
    tower = _GEMMA4_TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
    sound = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "output_proj_dims": 96}
    config = {"text_config": text, "vision_config": tower | {"use_clipped_linears": True}, "audio_config": sound}
    return "Gemma4ForConditionalGeneration", config


def _gemma4_large():
    text = _gemma4_text(5376, attention_k_eq_v=True, num_global_key_value_heads=1, hidden_size_per_layer_input=0)
    tower = _GEMMA4_TOWER | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
    return "Gemma4ForConditionalGeneration", {"text_config": text, "vision_config": tower | {"standardize": True}}


def _gemma4_unified():
    text = _gemma4_text(3840, moe_intermediate_size=None, attention_k_eq_v=True, num_global_key_value_heads=1)
    tower = {"mm_embed_dim": 64, "mm_posemb_size": 8, "output_proj_dims": 64}
    return "Gemma4UnifiedForConditionalGeneration", {"text_config": text, "vision_config": tower, "audio_config": {}}


def _ministral():
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "original_max_position_embeddings": 16384}
    rope |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1, "beta_fast": 32.0, "beta_slow": 1.0}
    return "Ministral3ForCausalLM", _text(3072, 3, rope_parameters=rope, tie_word_embeddings=True)


def _mistral():
    sizes = {"intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "sliding_window": None}
    return "MistralForCausalLM", _text(5120, 31, rope_parameters={"rope_type": "default", "rope_theta": 1e9}, **sizes)


_UMT5 = {"vocab_size": VOCABULARY, "d_model": 128, "d_kv": 32, "num_heads": 4, "d_ff": 256, "num_layers": 3}
_GEMMA2 = _text(2304, 3, query_pre_attn_scalar=32, attn_logit_softcapping=1e4, final_logit_softcapping=1e4)
# transformers' class and its config, and what puts the tokenizer into the source folder or the file.
RECIPES = {
    "umt5": (("UMT5EncoderModel", _UMT5), lambda folder: (folder / "spiece.model").write_bytes(umt5_pieces()), None),
    "qwen2.5-vl": (_qwen25vl(), None, _bundled),
    "qwen3-vl-4b": (_qwen3vl(2560), None, _bundled),
    "qwen3-vl-32b": (_qwen3vl(5120), None, _bundled),
    "qwen3.5": (_qwen35(), None, _bundled),
    "qwen3-moe": (_qwen3_moe(), None, _bundled),
    "qwen3.5-moe": (_qwen35_moe(), None, _bundled),
    "gemma2": (("Gemma2ForCausalLM", _GEMMA2), write_gemma_tokenizer, None),
    "gemma3-4b": (_gemma3(2560), write_gemma_tokenizer, None),
    "gemma3-12b": (_gemma3(3840), write_gemma_tokenizer, None),
    "gemma4-e2b": (_gemma4_small(), write_gemma4_tokenizer, None),
    "gemma4-12b": (_gemma4_unified(), write_gemma4_tokenizer, None),
    "gemma4-31b": (_gemma4_large(), write_gemma4_tokenizer, None),
    "ministral": (_ministral(), None, tekken_vocabulary),
    "mistral": (_mistral(), None, tekken_vocabulary),
}


@dataclasses.dataclass
class Converted:
    twin: torch.nn.Module
    source: Path
    path: Path
    sidecar: Path | None


def miniature(folder, name, **options):
    """The sidecar is beside the file, under the name that most publishers give it."""
    (class_name, config), write_tokenizer, vocabulary = RECIPES[name]
    model_class, source = getattr(transformers, class_name), folder / "source"
    twin = randomised(model_class, model_class.config_class(**config))
    twin.save_pretrained(source)
    if name.startswith("gemma3"):  # as published; transformers has since dropped that level
        saved = safetensors.torch.load_file(source / "model.safetensors")
        saved = {key.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for key, t in saved.items()}
        safetensors.torch.save_file(saved, source / "model.safetensors")
    if write_tokenizer:
        write_tokenizer(source)
    path, sidecar = convert(source, folder / f"{name}-Q8_0.gguf", vocabulary=vocabulary, **options), None
    if "vision_config" in config:
        normalisation = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "image_seq_length": 4}
        (source / "preprocessor_config.json").write_text(json.dumps(normalisation))
        sidecar = convert(source, folder / "mmproj-F16.gguf", sidecar=True, type_name="F16")
    return Converted(twin, source, path, sidecar)
