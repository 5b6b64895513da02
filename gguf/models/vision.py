"""Vision sidecars ("mmproj" files): the model that each fits, and its tensors under ComfyUI's names."""

import math
from dataclasses import dataclass

from torch import Tensor

from ..errors import OTHER_CONVERSION, ModelFileError
from ..metadata import Keys
from ..reader import GGUFFile
from .language_names import Table, blocks, rename, stored_name

SIDECAR_PREFIXES = ("v.", "mm.", "a.")
# The modules that those tensors go into.
IMAGE_PARTS, SOUND_PARTS = ("visual", "vision_model", "multi_modal_projector"), ("audio_model", "audio_projector")

_QWEN_BLOCK = {"ln1": "norm1", "ln2": "norm2", "attn_out": "attn.proj", "attn_qkv": "attn.qkv"}
_QWEN2 = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.patch_embd.weight.1": "visual.patch_embed.proj.weight.1",
    "v.post_ln": "visual.merger.ln_q",
    "mm.0": "visual.merger.mlp.0",
    "mm.2": "visual.merger.mlp.2",
    **blocks("v.blk", "visual.blocks", _QWEN_BLOCK | {f"attn_{part}": f"attn.{part}" for part in "qkv"}),
    **blocks("v.blk", "visual.blocks", {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}),
}
_QWEN3 = {
    "v.patch_embd": "visual.patch_embed.proj",
    "v.patch_embd.weight.1": "visual.patch_embed.proj.weight.1",
    "v.position_embd": "visual.pos_embed",
    "v.post_ln": "visual.merger.norm",
    "mm.0": "visual.merger.linear_fc1",
    "mm.2": "visual.merger.linear_fc2",
    **blocks("v.blk", "visual.blocks", _QWEN_BLOCK | {"ffn_up": "mlp.linear_fc1", "ffn_down": "mlp.linear_fc2"}),
    **blocks("v.deepstack", "visual.deepstack_merger_list", {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}),
}
_SIGLIP = {
    "v.patch_embd": "vision_model.embeddings.patch_embedding",
    "v.position_embd": "vision_model.embeddings.position_embedding",
    "v.post_ln": "vision_model.post_layernorm",
    **blocks(
        "v.blk",
        "vision_model.encoder.layers",
        {
            **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "out")},
            **{"ln1": "layer_norm1", "ln2": "layer_norm2", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"},
        },
    ),
}
_GEMMA3 = {
    **_SIGLIP,
    "mm.input_projection.weight": "multi_modal_projector.mm_input_projection_weight",
    "mm.soft_emb_norm": "multi_modal_projector.mm_soft_emb_norm",
}


def _clipped(names: Table) -> dict[str, str]:
    """Gemma 4's linear layers sit one module down, beside the bounds on their input and output."""
    return {**names, **{f"{name}.weight": f"{key}.linear.weight" for name, key in names.items()}}


_GEMMA4_PROJECTORS = {
    "mm.input_projection": "multi_modal_projector.embedding_projection",
    "mm.a.input_projection": "audio_projector.embedding_projection",
}
_GEMMA4_BLOCK = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **_clipped({f"attn_{part}": f"self_attn.{part[0]}_proj" for part in ("q", "k", "v", "out")}),
    **_clipped({f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}),
}
_CONFORMER_BLOCK = {
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "ln2": "norm_out",
    "conv_norm": "lconv1d.pre_layer_norm",
    "norm_conv": "lconv1d.conv_norm",
    "conv_dw": "lconv1d.depthwise_conv1d",
    **_clipped({"attn_out": "self_attn.post", "conv_pw1": "lconv1d.linear_start", "conv_pw2": "lconv1d.linear_end"}),
    **_clipped({f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}),
}
for _end, _half in (("", "feed_forward1"), ("_1", "feed_forward2")):
    _CONFORMER_BLOCK |= {
        f"ffn_norm{_end}": f"{_half}.pre_layer_norm",
        f"ffn_post_norm{_end}": f"{_half}.post_layer_norm",
        **_clipped({f"ffn_up{_end}": f"{_half}.ffw_layer_1", f"ffn_down{_end}": f"{_half}.ffw_layer_2"}),
    }
_GEMMA4 = {
    **_GEMMA4_PROJECTORS,
    "v.patch_embd": "vision_model.patch_embedder.input_proj",
    "v.position_embd.weight": "vision_model.patch_embedder.position_embedding_table",
    "v.std_bias": "vision_model.std_bias",
    "v.std_scale": "vision_model.std_scale",
    **blocks("v.blk", "vision_model.encoder.layers", _GEMMA4_BLOCK),
    **{f"a.conv1d.{at}": f"audio_model.subsample_conv_projection.layer{at}.conv" for at in (0, 1)},
    **{f"a.conv1d.{at}.norm": f"audio_model.subsample_conv_projection.layer{at}.norm" for at in (0, 1)},
    "a.input_projection": "audio_model.subsample_conv_projection.input_proj_linear",
    "a.pre_encode.out": "audio_model.output_proj",
    **blocks("a.blk", "audio_model.layers", _CONFORMER_BLOCK),
}
_GEMMA4_UNIFIED = {
    **_GEMMA4_PROJECTORS,
    "v.patch_embd": "vision_model.patch_dense",
    "v.position_embd.weight": "vision_model.pos_embedding",
    "v.patch_norm.1": "vision_model.patch_ln1",
    "v.patch_norm.2": "vision_model.patch_ln2",
    "v.patch_norm.3": "vision_model.pos_norm",
}


@dataclass(frozen=True)
class Projector:
    family: str  # of the text model
    table: Table
    last: str  # the matrix that gives the text model's width
    axis: int = 0


PROJECTORS = {
    "qwen2.5vl_merger": Projector("qwen2", _QWEN2, "mm.2.weight"),
    "qwen3vl_merger": Projector("qwen3vl", _QWEN3, "mm.2.weight"),
    "gemma3": Projector("gemma3", _GEMMA3, "mm.input_projection.weight", 1),
    "idefics3": Projector("llama", _SIGLIP | {"mm.model.fc": "connector"}, "mm.model.fc.weight"),
    "mlp": Projector("llama", _SIGLIP | {"mm.0": "projector.0", "mm.2": "projector.2"}, "mm.2.weight"),  # LLaVA's
    "gemma4v": Projector("gemma4", _GEMMA4, "mm.input_projection.weight"),
    "gemma4uv": Projector("gemma4", _GEMMA4_UNIFIED, "mm.input_projection.weight"),
}


@dataclass(frozen=True)
class Sidecar:
    file: GGUFFile
    kind: str  # a key of PROJECTORS
    family: str
    width: int
    names: dict[str, str]  # stored name to key
    deepstack: tuple[int, ...]  # the blocks whose output also goes to the text model

    def stored_name(self, key: str) -> str:
        name = stored_name(PROJECTORS[self.kind].table, key).split(".")
        if name[1:2] == ["deepstack"] and int(name[2]) < len(self.deepstack):
            name[2] = str(self.deepstack[int(name[2])])
        return ".".join(name)


def read_sidecar(file: GGUFFile) -> Sidecar:
    keys = Keys(file, "clip.")
    kind = keys.text("vision.projector_type", keys.text("projector_type", "not stated"))
    if kind not in PROJECTORS:
        cause = f"is not a vision sidecar of Qwen, Gemma 3 or 4, SmolVLM or LLaVA (its projector is {kind})"
        raise ModelFileError(file.path, cause, "use the mmproj file that was published with the model")
    projector = PROJECTORS[kind]
    if projector.last not in file.tensors or len(file.tensors[projector.last].shape) != 2:
        raise ModelFileError(file.path, f"lacks the tensor '{projector.last}'", OTHER_CONVERSION)

    if kind == "mlp" and ("v.class_embd" in file.tensors or "model.image_newline" in file.tensors):
        cause = "is a LLaVA sidecar with a CLIP tower or with tiles, which Sear does not run"
        raise ModelFileError(file.path, cause, "use a LLaVA model with a plain SigLIP tower")

    # SigLIP's head only serves to compare a picture with a text.
    own = [name for name in file.tensors if name.startswith(SIDECAR_PREFIXES) and not name.startswith("v.head.")]
    tapped = {name.split(".")[2] for name in own if name.startswith("v.deepstack.")}
    deepstack = sorted(int(block) for block in tapped if block.isdecimal() and len(block) < 10)
    up = file.tensors.get("v.blk.0.ffn_up.weight")
    exchanged = up is not None and len(up.shape) == 2 and up.shape[0] < up.shape[1]  # by early converters
    names = {}
    for name in own:
        parts = name.split(".")
        if parts[1] == "deepstack" and parts[2] in map(str, deepstack):
            parts[2] = str(deepstack.index(int(parts[2])))
        elif exchanged and parts[0] == "v":
            parts = [{"ffn_up": "ffn_down", "ffn_down": "ffn_up"}.get(part, part) for part in parts]
        if (key := rename(projector.table, ".".join(parts))) is None:
            cause = f"has the tensor '{name}', which Sear would have to ignore"
            raise ModelFileError(file.path, cause, "update Sear, or use another conversion of the sidecar")
        names[name] = key
    family = "qwen35" if projector.family == "qwen3vl" and not deepstack else projector.family
    return Sidecar(file, kind, family, file.tensors[projector.last].shape[projector.axis], names, tuple(deepstack))


def is_changed(kind: str, name: str) -> bool:
    """Whether the converter changed the tensor's values or their order."""
    if kind == "gemma4uv":
        return name.startswith(("v.patch_embd.weight", "v.patch_norm.1.", "v.position_embd."))
    return name == "mm.soft_emb_norm.weight" or (
        kind == "gemma4v" and name.endswith(("v.patch_embd.weight", ".per_dim_scale.weight"))
    )


def original_values(name: str, values: Tensor) -> Tensor:
    """For the float32 values of a tensor that `is_changed`."""
    if name == "mm.soft_emb_norm.weight":
        return values - 1
    if name.endswith(".per_dim_scale.weight"):  # stored after its softplus
        return values + (-(-values).expm1()).log()
    if name == "v.position_embd.weight":
        return values.transpose(0, 1).contiguous()
    # ggml reads a patch colour by colour, and the model pixel by pixel.
    rows = values.shape[:1] if values.dim() > 1 else ()
    return values.reshape(*rows, 3, math.prod(values.shape[len(rows) :]) // 3).transpose(-1, -2).flatten(-2)
