"""Miniature language models: a GGUF file as llama.cpp's converter writes it, and its twin in transformers.

The stored tensors are drawn first, so that they can be random blocks of any type, and the twin is derived from them.
Nothing here shares code with the pack's rotation or name maps.
"""

import dataclasses
import functools
import itertools
import math
import string
from pathlib import Path

import gguf
import numpy as np
import scipy.linalg
import torch
import transformers
from transformers.initialization import no_init_weights

from comfy_sear.bench.weights import random_dense, random_packed
from comfy_sear.gguf import BLOCK_TYPES, dequantize

EMBEDDING = "token_embd.weight"
EPSILON = 1e-6

CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
EOS = "<|im_end|>"
THINKING_TOKENS = ["<think>", "</think>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}"
    "{% if enable_thinking is defined and enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
    "{% endif %}"
)


@dataclasses.dataclass(frozen=True)
class Sizes:
    """With these defaults, every matrix suits rotation blocks up to 512."""

    layers: int = 2
    width: int = 512
    ffn: int = 1024
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 64
    vocabulary: int = 512
    context: int = 4096
    rope_base: float = 1e4
    yarn: float | None = None  # the factor by which `context` exceeds the original one
    # qwen35 only
    interval: int = 4  # every layer but each `interval`th is a delta net
    key_heads: int = 4
    value_heads: int = 12
    state_size: int = 128


SIZES = {
    "llama": Sizes(),
    "qwen2": Sizes(rope_base=1e6),
    "qwen3": Sizes(head_size=128, rope_base=1e6, yarn=4.0),
    "qwen35": Sizes(layers=4, heads=4, head_size=128, rope_base=1e7),
}

_TWIN_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
# As in Bonsai 2, these stay in float32 and unrotated.
_PLAIN_MATRICES = ("ssm_alpha", "ssm_beta", "ssm_conv1d")


def miniature(
    folder,
    architecture,
    *,
    rotated=None,
    type_name="F32",
    tied=False,
    grouped=True,
    unlisted=(),
    metadata=None,
    seed=0,
    name=None,
    **sizes,
):
    """(path of a GGUF file, the same model in transformers: float32, on the CPU).

    `rotated` is the rotation's block size, `grouped` its gdn_v_grouped, and `unlisted` names further kinds of
    matrix that it leaves alone, such as "ssm_out". `sizes` are fields of `Sizes`. `metadata` adds or replaces keys
    in the file only, and None as a value removes one.
    """
    size = dataclasses.replace(SIZES[architecture], **sizes)
    shapes = _shapes(architecture, size, tied)
    matrices = [key for key, shape in shapes.items() if len(shape) == 2 and _kind(key) not in _PLAIN_MATRICES]
    listed = [key for key in matrices if rotated and _kind(key) not in unlisted]

    stored, twin = {}, {}
    for key, shape in shapes.items():
        label = f"{seed}.{architecture}.{key}"
        if key in matrices:
            raw = random_packed(label, shape, type_name)
            stored[key], value = (raw, type_name, shape), dequantize(raw, type_name, shape, torch.float32)
        else:
            value = _random_plain(label, _kind(key), shape)
            stored[key] = (value, "F32", shape)
        if key in listed:
            value = (_hadamard(value, rotated) * signs(shape[1])).float()
        if not (key in listed and grouped and _kind(key) == "ssm_out"):
            value = _unconverted(architecture, size, _kind(key), value)
        twin[_twin_name(key)] = value

    keys = _model_keys(architecture, size) | _tokenizer_keys(size.vocabulary)
    if rotated:
        keys |= _rotation_keys({key: shapes[key] for key in listed}, rotated, tied)
        if architecture == "qwen35":
            keys["prism.hadamard.gdn_v_grouped"] = grouped
    name = name or f"{architecture}-{type_name}{f'-rotated{rotated}' if rotated else ''}{'-tied' * tied}.gguf"
    writer = gguf.GGUFWriter(Path(folder, name), architecture)
    _add_keys(writer, keys | (metadata or {}))
    return _write(writer, Path(folder, name), stored), _twin(architecture, size, tied, twin)


def rotate_file(source, target, block, type_name="F32"):
    """Rewrite an unrotated F16 or F32 llama file as a rotated one with the same function, in F32 or F16."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    stored, listed = {}, {}
    for tensor in reader.tensors:
        value = torch.from_numpy(np.array(tensor.data))
        assert value.is_floating_point(), f"{tensor.name} is quantised"
        if value.dim() == 2:
            value = _hadamard(value * signs(value.shape[1]), block).to(BLOCK_TYPES[type_name].plain_dtype)
            listed[tensor.name] = value.shape
        stored[tensor.name] = (value, type_name if value.dim() == 2 else tensor.tensor_type.name, value.shape)
    _add_keys(writer, _rotation_keys(listed, block, "output.weight" not in stored))
    return _write(writer, Path(target), stored)


def signs(width):
    """The rotation's signs for inputs of this width, in float64."""
    return torch.randint(2, (width,), generator=torch.Generator().manual_seed(width)).double() * 2 - 1


def tokenizer(vocabulary=Sizes.vocabulary):
    """The miniatures' tokenizer and chat template, in transformers."""
    tokens, merges = _vocabulary(vocabulary)
    made = transformers.Qwen2Tokenizer(
        vocab={token: index for index, token in enumerate(tokens + CONTROL_TOKENS + THINKING_TOKENS)},
        merges=merges,
        eos_token=EOS,
        chat_template=CHAT_TEMPLATE,
    )
    made.add_tokens(CONTROL_TOKENS, special_tokens=True)
    made.add_tokens(THINKING_TOKENS)
    return made


def write_vocabulary(writer, controls=()):
    """The miniatures' tokenizer with further control tokens, for a file that someone else writes."""
    keys = _tokenizer_keys(Sizes.vocabulary)
    keys["tokenizer.ggml.tokens"] += controls
    keys["tokenizer.ggml.token_type"] += [int(gguf.TokenType.CONTROL)] * len(controls)
    _add_keys(writer, keys)


def _hadamard(rows, block):
    matrix = torch.from_numpy(scipy.linalg.hadamard(block, dtype=np.float64)) / math.sqrt(block)
    return (rows.double().reshape(-1, block) @ matrix).view(rows.shape)


def _kind(key):
    return key.split(".")[2 if key.startswith("blk.") else 0]


def _twin_name(key):
    prefix = f"model.layers.{key.split('.')[1]}." if key.startswith("blk.") else ""
    suffix = "" if _kind(key) in ("ssm_a", "ssm_dt") else key[key.rindex(".") :]
    return prefix + _TWIN_NAMES[_kind(key)] + suffix


def _recurrent(architecture, size):
    return [architecture == "qwen35" and (layer + 1) % size.interval != 0 for layer in range(size.layers)]


def _shapes(architecture, size, tied):
    width, queries, keys = size.width, size.heads * size.head_size, size.kv_heads * size.head_size
    values = size.value_heads * size.state_size
    channels = 2 * size.key_heads * size.state_size + values
    attention = {
        "attn_q.weight": (queries * (2 if architecture == "qwen35" else 1), width),
        "attn_k.weight": (keys, width),
        "attn_v.weight": (keys, width),
        "attn_output.weight": (width, queries),
    }
    if architecture == "qwen2":
        attention |= {"attn_q.bias": (queries,), "attn_k.bias": (keys,), "attn_v.bias": (keys,)}
    elif architecture != "llama":
        attention |= {"attn_q_norm.weight": (size.head_size,), "attn_k_norm.weight": (size.head_size,)}
    delta_net = {
        "attn_qkv.weight": (channels, width),
        "attn_gate.weight": (values, width),
        "ssm_alpha.weight": (size.value_heads, width),
        "ssm_beta.weight": (size.value_heads, width),
        "ssm_conv1d.weight": (channels, 4),
        "ssm_a": (size.value_heads,),
        "ssm_dt.bias": (size.value_heads,),
        "ssm_norm.weight": (size.state_size,),
        "ssm_out.weight": (width, values),
    }
    rest = {
        "attn_norm.weight": (width,),
        "post_attention_norm.weight" if architecture == "qwen35" else "ffn_norm.weight": (width,),
        "ffn_gate.weight": (size.ffn, width),
        "ffn_up.weight": (size.ffn, width),
        "ffn_down.weight": (width, size.ffn),
    }
    shapes = {EMBEDDING: (size.vocabulary, width), "output_norm.weight": (width,)}
    for layer, recurrent in enumerate(_recurrent(architecture, size)):
        shapes |= {
            f"blk.{layer}.{key}": shape for key, shape in ((delta_net if recurrent else attention) | rest).items()
        }
    return shapes if tied else shapes | {"output.weight": shapes[EMBEDDING]}


def _random_plain(label, kind, shape):
    value = random_dense(label, shape)
    if kind == "ssm_a":  # heads that forget within a few tokens, and heads that remember dozens
        return -(5 * value - 2).exp()
    return value * 3 if kind == "output_norm" else value  # the logits' deviation


def _unconverted(architecture, size, kind, value):
    """What the converter was given, for it to write `value`."""
    if architecture == "llama" and kind in ("attn_q", "attn_k"):  # it interleaves the two halves of each head
        return value.unflatten(0, (-1, size.head_size // 2, 2)).transpose(1, 2).flatten(0, 2)
    if architecture != "qwen35":
        return value

    def regrouped(tiled):
        heads = tiled.unflatten(0, (size.value_heads // size.key_heads, size.key_heads, -1))
        return heads.transpose(0, 1).flatten(0, 2)

    if kind in ("attn_qkv", "ssm_conv1d"):
        first = 2 * size.key_heads * size.state_size
        value = torch.cat([value[:first], regrouped(value[first:])])
        return value[:, None] if kind == "ssm_conv1d" else value
    if kind in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_dt"):
        return regrouped(value)
    if kind == "ssm_a":
        return regrouped(-value).log()
    if kind == "ssm_out":
        return regrouped(value.T).T.contiguous()
    return value - 1 if kind.endswith("norm") and kind != "ssm_norm" else value


def _rope_sections(size):
    """qwen35 turns a quarter of each head, whose pairs it deals to time, height and width."""
    pairs = size.head_size // 8
    return [len(range(axis, pairs, 3)) for axis in range(3)]


def _model_keys(architecture, size):
    keys = {
        "block_count": size.layers,
        "context_length": size.context,
        "embedding_length": size.width,
        "feed_forward_length": size.ffn,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.kv_heads,
        "attention.layer_norm_rms_epsilon": EPSILON,
        "rope.freq_base": float(size.rope_base),
    }
    if architecture != "qwen2" or size.heads * size.head_size != size.width:
        keys |= {"attention.key_length": size.head_size, "attention.value_length": size.head_size}
    if size.yarn:
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": float(size.yarn),
            "rope.scaling.original_context_length": int(size.context / size.yarn),
        }
    if architecture == "llama":
        keys |= {"vocab_size": size.vocabulary, "rope.dimension_count": size.head_size}
    if architecture == "qwen35":
        keys |= {
            "rope.dimension_count": size.head_size // 4,
            "rope.dimension_sections": [*_rope_sections(size), 0],
            "full_attention_interval": size.interval,
            "attention.recurrent_layers": _recurrent(architecture, size),
            "ssm.conv_kernel": 4,
            "ssm.state_size": size.state_size,
            "ssm.group_count": size.key_heads,
            "ssm.time_step_rank": size.value_heads,
            "ssm.inner_size": size.value_heads * size.state_size,
        }
    return {f"{architecture}.{key}": value for key, value in keys.items()}


@functools.cache
def _vocabulary(size):
    """(ordinary tokens, merges): every byte, then short runs of letters, with and without a space before them."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in [*printable, *range(256, 512 - len(printable))]]
    letters, space = string.ascii_lowercase, chr(256 + 32)
    pairs = [*itertools.product([space, *"aeiou"], letters)]
    merges = [*pairs, *((first + second, third) for first, second in pairs for third in "aeiou")]
    merges = merges[: size - len(tokens) - len(CONTROL_TOKENS + THINKING_TOKENS)]
    return tokens + ["".join(merge) for merge in merges], merges


def _tokenizer_keys(size):
    ordinary, merges = _vocabulary(size)
    tokens = ordinary + CONTROL_TOKENS + THINKING_TOKENS
    padding = [f"[PAD{index}]" for index in range(len(tokens), size)]
    groups = {"NORMAL": ordinary, "CONTROL": CONTROL_TOKENS, "USER_DEFINED": THINKING_TOKENS, "UNUSED": padding}
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "qwen2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": [int(gguf.TokenType[kind]) for kind, group in groups.items() for _ in group],
        "tokenizer.ggml.merges": [" ".join(merge) for merge in merges],
        "tokenizer.ggml.eos_token_id": tokens.index(EOS),
        "tokenizer.ggml.bos_token_id": tokens.index(CONTROL_TOKENS[0]),
        "tokenizer.ggml.padding_token_id": tokens.index(CONTROL_TOKENS[0]),
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def _rotation_keys(listed, block, tied):
    widths = sorted({shape[1] for shape in listed.values()})
    keys = {
        "version": 2 if tied else 1,
        "block_size": block,
        "transform": "normalized-sylvester-walsh-hadamard",
        "axis": "input-last-dimension",
        "sign_mode": "explicit",
        "sign_widths": widths,
        "sign_values": [int(sign) for width in widths for sign in signs(width).tolist()],
        "weight_names": [key for key in listed if key != EMBEDDING],
        "inverse_weight_names": [EMBEDDING] if EMBEDDING in listed else None,
        "tied_output": True if tied else None,
    }
    return {f"prism.hadamard.{key}": value for key, value in keys.items()}


def _add_keys(writer, keys):
    """Integers become uint32, or int32 within a list."""
    for key, value in keys.items():
        if value is not None:
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(key, value, kind)


def _write(writer, path, stored):
    """`stored` maps names to (data, type name, shape). gguf-py has no names for the Bonsai types' ids."""
    for key, (data, type_name, shape) in stored.items():
        writer.add_tensor_info(key, tuple(shape), None, data.nbytes, BLOCK_TYPES[type_name].ggml_id)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for data, _, _ in stored.values():
        writer.write_tensor_data(data.numpy())
    writer.close()
    return path


def _twin(architecture, size, tied, weights):
    rope = {"rope_type": "default", "rope_theta": float(size.rope_base)}
    if size.yarn:
        original = int(size.context / size.yarn)
        rope |= {"rope_type": "yarn", "factor": float(size.yarn), "original_max_position_embeddings": original}
    options = {
        "vocab_size": size.vocabulary,
        "hidden_size": size.width,
        "intermediate_size": size.ffn,
        "num_hidden_layers": size.layers,
        "num_attention_heads": size.heads,
        "num_key_value_heads": size.kv_heads,
        "head_dim": size.head_size,
        "max_position_embeddings": size.context,
        "rms_norm_eps": EPSILON,
        "tie_word_embeddings": tied,
        "bos_token_id": None,
        "eos_token_id": len(_vocabulary(size.vocabulary)[0]) + CONTROL_TOKENS.index(EOS),
    }
    if architecture == "qwen35":
        rope |= {"partial_rotary_factor": 0.25, "mrope_section": _rope_sections(size), "mrope_interleaved": True}
        options |= {
            "full_attention_interval": size.interval,
            "linear_num_key_heads": size.key_heads,
            "linear_num_value_heads": size.value_heads,
            "linear_key_head_dim": size.state_size,
            "linear_value_head_dim": size.state_size,
        }
    family = {"llama": "Llama", "qwen2": "Qwen2", "qwen3": "Qwen3", "qwen35": "Qwen3_5"}[architecture]
    model_class = getattr(transformers, f"{family}ForCausalLM")
    with no_init_weights():
        model = model_class(model_class.config_class(rope_parameters=rope, **options))
    model.load_state_dict({"lm_head.weight": weights["model.embed_tokens.weight"]} | weights, assign=True)
    model.tie_weights()
    return model.eval().requires_grad_(False)
