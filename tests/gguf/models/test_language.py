import gguf
import numpy as np
import pytest
import torch

from comfy_sear.gguf import GGUFFile, ModelFileError
from comfy_sear.gguf.models.language import read_config
from comfy_sear.gguf.models.layers import Attention, DecoderConfig, DeltaNet, Gated, LayerSpec, Rope, tensor_shapes
from support import write_file

KEYS = {
    "block_count": 2,
    "embedding_length": 24,
    "feed_forward_length": 40,
    "context_length": 32768,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.layer_norm_rms_epsilon": 0.5**20,
}
HYBRID = {
    "full_attention_interval": 2,
    "rope.dimension_count": 4,
    "rope.dimension_sections": [1, 1, 0, 0],
    "ssm.conv_kernel": 4,
    "ssm.state_size": 5,
    "ssm.group_count": 2,
    "ssm.time_step_rank": 6,
    "ssm.inner_size": 42,
}
FFN = {"attn_norm": (24,), "ffn_gate": (40, 24), "ffn_up": (40, 24), "ffn_down": (24, 40)}
LLAMA = {"attn_q": (64, 24), "attn_k": (32, 24), "attn_v": (32, 24), "attn_output": (24, 64)}
QWEN3 = LLAMA | {"attn_q_norm": (16,), "attn_k_norm": (16,)}
DELTA = {"attn_qkv": (62, 24), "attn_gate": (42, 24), "ssm_alpha": (6, 24), "ssm_beta": (6, 24)}
DELTA |= {"ssm_conv1d": (62, 4), "ssm_norm": (7,), "ssm_out": (24, 42)}


def shapes_of(architecture):
    layers = {"qwen3": [QWEN3] * 2, "qwen35": [DELTA, QWEN3 | {"attn_q": (128, 24)}]}.get(architecture, [LLAMA] * 2)
    norm = {"post_attention_norm" if architecture == "qwen35" else "ffn_norm": (24,)}
    shapes = {"token_embd.weight": (50, 24), "output_norm.weight": (24,)}
    for index, layer in enumerate(layers):
        shapes |= {f"blk.{index}.{name}.weight": shape for name, shape in (layer | FFN | norm).items()}
        if architecture == "qwen2":
            shapes |= {f"blk.{index}.attn_{name}.bias": LLAMA[f"attn_{name}"][:1] for name in "qkv"}
    return shapes | ({"blk.0.ssm_a": (6,), "blk.0.ssm_dt.bias": (6,)} if architecture == "qwen35" else {})


@pytest.fixture
def read(tmp_path):
    """The config of a sound miniature with some keys and tensors replaced. None removes one."""

    def read(architecture="llama", keys=(), tensors=()):
        def configure(writer):
            for key, value in (KEYS | (HYBRID if architecture == "qwen35" else {}) | dict(keys)).items():
                if value is not None:
                    name = key if key.startswith("general.") else f"{architecture}.{key}"
                    writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))

        arrays = {
            name: np.ones(value, np.float32) if isinstance(value, tuple) else value
            for name, value in (shapes_of(architecture) | dict(tensors)).items()
            if value is not None
        }
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        return read_config(GGUFFile(write_file(path, arrays, architecture, configure)))

    return read


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "qwen35"])
def test_each_architecture_calls_for_its_own_tensors(read, architecture):
    config = read(architecture)
    assert tensor_shapes(config) == shapes_of(architecture)
    assert config.attention.rope.interleaved == (architecture == "llama")
    untied = read(architecture, tensors={"output.weight": (50, 24)})
    assert config.tied and not untied.tied and tensor_shapes(untied)["output.weight"] == (50, 24)


def test_a_hybrid_is_read_in_full(read):
    attention = Attention(4, 2, 16, Rope((1.0, 0.01), axes=(0, 1)), qk_norm=True, gated=True)
    delta = DeltaNet(key_heads=2, value_heads=6, key_size=5, value_size=7, conv_taps=4)
    layers = tuple(LayerSpec(mixer, Gated(40), "post_attention_norm") for mixer in (delta, attention))
    assert read("qwen35") == DecoderConfig("qwen35", 24, 50, 32768, 0.5**20, layers, tied=True)


def test_head_size_and_kv_heads_have_defaults(read):
    square = {f"blk.{index}.{name}.weight": (24, 24) for index in range(2) for name in LLAMA}
    config = read(keys={"attention.head_count_kv": None, "attention.key_length": None}, tensors=square)
    assert (config.attention.kv_heads, config.attention.head_size, len(config.attention.rope.frequencies)) == (4, 6, 3)


@pytest.mark.parametrize(
    ("architecture", "keys", "tensors"),
    [
        ("qwen35", {"block_count": 3, "nextn_predict_layers": 1}, {"blk.2.nextn.enorm.weight": (24,)}),
        ("qwen35", {"full_attention_interval": 4, "attention.recurrent_layers": [True, False]}, {}),
        ("llama", {}, {"blk.0.attn_q.bias": (64,), "blk.1.attn_output.bias": (24,), "blk.1.ffn_up.bias": (40,)}),
        ("llama", {"attention.sliding_window": 32768, "attention.scale": 0.25, "attention.causal": True}, {}),
        ("llama", {"attention.sliding_window": 0, "expert_count": 0, "rope.scaling.factor": 0.0}, {}),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 4.0}, {}),
    ],
)
def test_additions_that_leave_the_config_alone(read, architecture, keys, tensors):
    assert read(architecture, keys, tensors) == read(architecture)


def transformers_rope(**parameters):
    from transformers import LlamaConfig
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = LlamaConfig(head_dim=16, max_position_embeddings=32768, rope_parameters={"rope_theta": 1e6, **parameters})
    frequencies, gain = ROPE_INIT_FUNCTIONS[parameters["rope_type"]](config)
    return frequencies.double(), gain


YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 8192}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    ("keys", "parameters"),
    [
        ({"rope.scaling.type": "linear", "rope.scaling.factor": 2.0}, {"rope_type": "linear", "factor": 2.0}),
        ({"rope.scale_linear": 8.0}, {"rope_type": "linear", "factor": 8.0}),
        (YARN_KEYS, YARN),
        (YARN_KEYS | {"rope.dimension_count": 8}, YARN | {"partial_rotary_factor": 0.5}),
        (YARN_KEYS | {"rope.scaling.yarn_attn_factor": 1.5}, YARN | {"attention_factor": 1.5}),
        (
            YARN_KEYS | {"rope.scaling.yarn_beta_fast": 400.0, "rope.scaling.yarn_beta_slow": 8.0},
            YARN | {"beta_fast": 400.0, "beta_slow": 8.0},
        ),
    ],
)
def test_scaled_frequencies_equal_transformers(read, keys, parameters):
    config = read("qwen3", keys | {"rope.freq_base": 1e6})
    frequencies, gain = transformers_rope(**parameters)
    assert config.attention.rope.frequencies == pytest.approx(frequencies.tolist(), rel=1e-6)
    assert config.attention.rope.gain == pytest.approx(gain)


def test_llama_3_scaling_comes_from_its_tensor(read):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    frequencies, _ = transformers_rope(rope_type="llama3", factor=8.0, **bands)
    divisors = (1e6 ** -(torch.arange(8) / 8) / frequencies).float().numpy()
    config = read(keys={"rope.freq_base": 1e6}, tensors={"rope_freqs.weight": divisors})
    assert divisors[-1] == pytest.approx(8) and config.attention.rope.gain == 1
    assert config.attention.rope.frequencies == pytest.approx(frequencies.tolist(), rel=1e-6)


@pytest.mark.parametrize(
    ("architecture", "tensor", "message"),
    [
        ("flux", "double_blocks.0.img_attn.qkv.weight", "flux.*Sear Load Diffusion Model"),
        ("qwen3", "model.embed_tokens.weight", "llama.cpp's tensor names"),
        ("t5encoder", "enc.blk.0.attn_k.weight", "T5.*Sear Load Text Encoder"),
        ("phi3", "token_embd.weight", r"architecture.*\(phi3\).*Qwen"),
        ("gemma2", "token_embd.weight", "is a gemma2 model.*load it with the Sear Load Text Encoder node"),
    ],
)
def test_other_models_are_sent_to_their_node(tmp_path, architecture, tensor, message):
    path = write_file(tmp_path / "other.gguf", {tensor: np.ones((2, 2), np.float32)}, architecture)
    with pytest.raises(ModelFileError, match=message):
        read_config(GGUFFile(path))


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("expert_count", 8, "sets 'qwen35.expert_count' to 8"),
        ("general.type", "mmproj", "vision projector"),
        ("general.type", "adapter", "LoRA"),
        ("rope.scaling.type", "longrope", "'longrope' RoPE scaling"),
        ("attention.recurrent_layers", True, "at least one layer with attention"),
        ("block_count", 3, "lacks the tensor 'blk.2."),
        ("block_count", 1, "at least one layer with attention"),
    ],
)
def test_unsuitable_models_are_refused(read, key, value, message):
    with pytest.raises(ModelFileError, match=message):
        read("qwen35", {key: value})


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, None) for key in ["block_count", "context_length", "attention.layer_norm_rms_epsilon"]),
        *(("block_count", value) for value in [0, 2**31 - 1, "2", 2.0, True]),
        *(("attention.layer_norm_rms_epsilon", value) for value in [0.0, float("nan"), "small"]),
        *(("attention.recurrent_layers", value) for value in [[True], ["yes", "no"], 1]),
        *(("rope.dimension_count", value) for value in [3, 18]),
        ("attention.head_count", [4, 4]),
        ("attention.head_count_kv", 3),
        ("attention.key_length", 2**30),
        ("attention.value_length", 8),
        ("attention.sliding_window", 4096),
        ("attention.scale", 1.0),
        ("attention.causal", False),
        ("attention.clamp_kqv", 8.0),
        ("attention.max_alibi_bias", 8.0),
        ("attention.output_scale", 2.0),
        ("attention.value_scale", 2.0),
        ("attention.temperature_scale", 0.1),
        ("attention.shared_kv_layers", 1),
        ("attn_logit_softcapping", 50.0),
        ("final_logit_softcapping", 30.0),
        ("embedding_scale", 12.0),
        ("residual_scale", 0.2),
        ("logit_scale", 8.0),
        ("hidden_activation", "gelu"),
        ("nextn_predict_layers", 2),
        ("full_attention_interval", 0),
        ("rope.dimension_sections", [1, 0, 0, 1]),
        ("rope.freq_base", 1.0),
        ("rope.scaling.type", 2),
        ("rope.scaling.factor", -1.0),
        ("rope.scaling.alpha", 1000.0),
        ("rope.scaling.yarn_log_multiplier", 0.1),
        ("rope.scaling.yarn_ext_factor", 0.5),
        ("ssm.state_size", None),
        ("ssm.group_count", 4),
        ("ssm.inner_size", 43),
    ],
)
def test_a_missing_absurd_or_unsupported_key_is_named(read, key, value):
    with pytest.raises(ModelFileError) as caught:
        read("qwen35", {key: value})
    assert key.removeprefix("rope.scaling.") in caught.value.cause


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("token_embd.weight", None, "lacks"),
        ("token_embd.weight", (24,), "shape"),
        ("blk.1.attn_k.bias", None, "lacks"),
        ("blk.1.ffn_down.weight", (40, 24), r"\[40, 24\].*\[24, 40\]"),
        ("blk.0.ffn_up.bias", (24,), "shape"),
        ("output.weight", (51, 24), "shape"),
        ("output.bias", (50,), "ignore"),
        ("blk.2.attn_norm.weight", (24,), "ignore"),
        ("blk.0.attn_norm.bias", (24,), "ignore"),
        ("blk.0.attn_q_norm.weight", (16,), "ignore"),
        ("blk.0.attn_q.scale", (1,), "ignore"),
        ("rope_freqs.weight", (7,), "8 positive"),
        ("rope_freqs.weight", np.zeros(8, np.float32), "8 positive"),
    ],
)
def test_a_missing_misshapen_or_unused_tensor_is_named(read, name, value, message):
    with pytest.raises(ModelFileError, match=message) as caught:
        read("qwen2", tensors={name: value})
    assert name in caught.value.cause
