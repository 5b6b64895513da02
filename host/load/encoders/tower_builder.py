"""Builds ComfyUI's vision towers at the sizes that a file's tensors have."""

from collections.abc import Sequence
from typing import Any

import comfy.ops
import comfy.text_encoders.llama
import torch
from torch import Tensor
from torch.nn import Module

from ....gguf.metadata import Keys
from ....gguf.models.language import MAX_LAYERS
from ....gguf.models.vision import Sidecar
from .sizes import Shapes


class TowerBuilder:
    """`kind` is the host's class, `config` its usual sizes, and `width` the text model's."""

    def __init__(self, shapes: Shapes, sidecar: Sidecar | None, operations: Any) -> None:
        self.shapes, self.sidecar, self.operations = shapes, sidecar, operations
        self.placing: dict[str, Any] = {"dtype": torch.float32, "device": torch.device("cpu")}

    def stated(self, key: str, default: int, most: int = MAX_LAYERS) -> int:
        if self.sidecar is None or key not in (keys := Keys(self.sidecar.file, "clip.")):
            return default
        return keys.integer(key, most=most)

    def qwen2(self, kind: Any, width: int) -> Module:
        size, depth = self.shapes.size, self.shapes.count("visual.blocks.", self.stated("vision.block_count", 0))
        tower: Any = kind(
            hidden_size=size("visual.merger.ln_q.weight"),
            output_hidden_size=width,
            intermediate_size=size("visual.blocks.0.mlp.gate_proj.weight"),
            num_heads=self.stated("vision.attention.head_count", 16),
            num_layers=depth,
            ops=self.operations,
            **self.placing,
        )
        period = self.stated("vision.n_wa_pattern", 8)
        tower.fullatt_block_indexes = list(range(period - 1, depth, period))
        return tower

    def qwen3(self, kind: Any, width: int, heads: int = 16, deepstack: Sequence[int] = ()) -> Module:
        """`heads` and `deepstack` serve where no sidecar states them."""
        size = self.shapes.size
        config = {
            "hidden_size": size("visual.merger.norm.weight"),
            "intermediate_size": size("visual.blocks.0.mlp.linear_fc1.weight"),
            "out_hidden_size": width,
            "depth": self.shapes.count("visual.blocks.", self.stated("vision.block_count", 0)),
            "num_heads": self.stated("vision.attention.head_count", heads),
            "num_position_embeddings": size("visual.pos_embed.weight"),
            "deepstack_visual_indexes": list(self.sidecar.deepstack if self.sidecar else deepstack),
            "patch_size": 16,
            "spatial_merge_size": 2,
            "temporal_patch_size": 2,
            "in_channels": 3,
        }
        return kind(config, ops=self.operations, **self.placing)

    def siglip_config(self) -> dict[str, Any]:
        size, blocks = self.shapes.size, "vision_model.encoder.layers."
        patch = size("vision_model.embeddings.patch_embedding.weight", -1)
        side = round(size("vision_model.embeddings.position_embedding.weight") ** 0.5)
        return dict(comfy.text_encoders.llama.GEMMA3_VISION_CONFIG) | {
            "hidden_size": size("vision_model.embeddings.patch_embedding.weight"),
            "intermediate_size": size(f"{blocks}0.mlp.fc1.weight"),
            "num_hidden_layers": self.shapes.count(blocks, self.stated("vision.block_count", 0)),
            "num_attention_heads": self.stated("vision.attention.head_count", 16),
            "image_size": side * patch,
            "patch_size": patch,
        }

    def gemma4(self, kind: Any, config: dict[str, Any]) -> Module:
        size, blocks = self.shapes.size, "vision_model.encoder.layers."
        width, head = size(f"{blocks}0.input_layernorm.weight"), size(f"{blocks}0.self_attn.q_norm.weight")
        sizes = {
            "hidden_size": width,
            "head_dim": head,
            "num_attention_heads": size(f"{blocks}0.self_attn.q_proj.linear.weight") // head,
            "intermediate_size": size(f"{blocks}0.mlp.gate_proj.linear.weight"),
            "num_hidden_layers": self.shapes.count(blocks, self.stated("vision.block_count", 0)),
            "position_embedding_size": size("vision_model.patch_embedder.position_embedding_table", 1),
        }
        tower: Module = kind(config | sizes, ops=self.operations, **self.placing)
        if "vision_model.std_bias" in self.shapes or "vision_model.std_scale" in self.shapes:
            for name in ("std_bias", "std_scale"):
                tower.register_parameter(name, torch.nn.Parameter(torch.empty(width, **self.placing)))
            tower.register_forward_hook(_standardised)
        return tower

    def gemma4_unified(self, kind: Any, config: dict[str, Any]) -> Module:
        size = self.shapes.size
        sizes = {
            "mm_embed_dim": size("vision_model.pos_norm.weight"),
            "mm_posemb_size": size("vision_model.pos_embedding"),
        }
        return kind(config | sizes, ops=self.operations, **self.placing)


def _standardised(tower: Any, _: Any, output: Tensor) -> Tensor:
    """The last step of the larger Gemma 4 towers, which the host's class lacks."""
    bias, scale = (comfy.ops.cast_to_input(value, output) for value in (tower.std_bias, tower.std_scale))
    result: Tensor = (output - bias) * scale
    return result
