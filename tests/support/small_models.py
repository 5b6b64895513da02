"""A node that shrinks, until the server ends, the models that ComfyUI builds at one size only."""

import contextlib
import importlib
from unittest import mock

import comfy.ops
import comfy.supported_models
import nodes
from comfy.text_encoders import llama, qwen_vl, t5

VOCABULARY = 640
QWEN_IMAGE = {"num_attention_heads": 2, "joint_attention_dim": 256}
GEMMA_WIDTH, GEMMA_LAYERS, LTX_CAPTION = 64, 2, 128
_KEPT = contextlib.ExitStack()


def _built_with(cls, change):
    """`change` takes the arguments of the class, and gives those to use instead."""
    init = cls.__init__

    def changed(self, *args, **kwargs):
        args, kwargs = change(args, kwargs)
        init(self, *args, **kwargs)

    return mock.patch.object(cls, "__init__", changed)


def _sized(cls, **sizes):
    return _built_with(cls, lambda args, kwargs: (args, kwargs | sizes))


def _t5(args, kwargs):
    config, *others = args
    own = {"vocab_size": VOCABULARY} if config["model_type"] == "umt5" else {"d_model": 512}
    return (config | {"num_layers": 2, "d_ff": 64, "num_heads": 2} | own, *others), kwargs


def _ltx_projection(args, kwargs):
    return ((GEMMA_WIDTH * (GEMMA_LAYERS + 1), LTX_CAPTION) if args[:1] == (3840 * 49,) else args), kwargs


@contextlib.contextmanager
def shrunk(vaes, with_t5=True):
    """`vaes` is the module bench.vaes, which a server knows by another name. A GGUF T5 has its own size anyway."""
    text = {"intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 4}
    gemma = {"hidden_size": GEMMA_WIDTH, "num_hidden_layers": GEMMA_LAYERS, "vocab_size": VOCABULARY}
    tower = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_hidden_layers": 1}
    patches = [
        *(vaes.sized(vaes.FAMILIES[family], miniature=True) for family in ("sd", "wan2.1", "ltx")),
        *([_built_with(t5.T5, _t5)] if with_t5 else []),
        _sized(llama.Qwen25_7BVLI_Config, **text, hidden_size=QWEN_IMAGE["joint_attention_dim"], num_hidden_layers=1),
        _sized(qwen_vl.Qwen2VLVisionTransformer, hidden_size=64, intermediate_size=64, num_heads=2, num_layers=1),
        mock.patch.object(comfy.supported_models.QwenImage, "unet_extra_config", QWEN_IMAGE),
        _sized(llama.Gemma3_12B_Config, **text, **gemma),
        mock.patch.dict(llama.GEMMA3_VISION_CONFIG, tower),
        _built_with(comfy.ops.disable_weight_init.Linear, _ltx_projection),
    ]
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


class ShrinkModels:
    RETURN_TYPES = ()
    FUNCTION = "shrink"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"with_t5": ("BOOLEAN", {})}}

    def shrink(self, with_t5):
        pack = nodes.NODE_CLASS_MAPPINGS["SearFuseVAE"].__module__.rsplit(".", 2)[0]
        _KEPT.enter_context(shrunk(importlib.import_module(f"{pack}.bench.vaes"), with_t5))
        return ()


NODE_CLASS_MAPPINGS = {"ShrinkModels": ShrinkModels}
