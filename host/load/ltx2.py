"""What LTX 2 files leave out: the key `config`, and the text connectors.

The host's defaults for that key are not the released models' settings, so without it they load and compute wrongly.
"""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any

import comfy.model_detection

from ...gguf import ModelFileError
from .stored_shapes import Shape

_MARK = "audio_adaln_single.linear.weight"
_CONNECTORS = ("video_embeddings_connector", "audio_embeddings_connector")
_RELEASED_WIDTHS = {"patchify_proj.bias": (4096,), "audio_patchify_proj.bias": (2048,)}
# No tensor shows these, and every release has the same.
_RELEASED = {
    "av_ca_timestep_scale_multiplier": 1000.0,
    "causal_temporal_positioning": True,
    "frequencies_precision": "float64",
    "rope_type": "split",
    "use_middle_indices_grid": True,
}
_SINCE_2_3 = {
    "apply_gated_attention": True,
    "audio_connector_attention_head_dim": 64,
    "caption_proj_before_connector": True,
    "caption_projection_first_linear": False,
    "connector_apply_gated_attention": True,
    "connector_num_attention_heads": 32,
    "cross_attention_adaln": True,
}
log = logging.getLogger("sear")


def supply_config(path: str, shapes: Mapping[str, Shape], metadata: dict[str, Any]) -> None:
    if _MARK not in shapes or "transformer" in json.loads(metadata.get("config", "{}")):
        return
    if any(shapes.get(key) != shape for key, shape in _RELEASED_WIDTHS.items()):
        cause = "is an LTX 2 model of no released size, and lacks the key 'config' with its transformer's settings"
        raise ModelFileError(path, cause, "use a conversion that keeps that key")
    later = "prompt_adaln_single.linear.weight" in shapes
    layers = comfy.model_detection.count_blocks(shapes, _CONNECTORS[0] + ".transformer_1d_blocks.{}.")
    settings = {**_RELEASED, **(_SINCE_2_3 if later else {}), "connector_num_layers": layers}
    metadata["config"] = json.dumps({"transformer": settings})
    message = "Sear: %s lacks the key 'config', so it runs with the settings of the released LTX %s."
    log.warning(message, os.path.basename(path), "2.3" if later else "2.0")


def absent_connectors(path: str, shapes: Mapping[str, Shape]) -> dict[str, ModelFileError]:
    """Many files come with them in a file of their own, which the text encoder loads and runs."""
    if _MARK not in shapes or any(key.startswith(_CONNECTORS) for key in shapes):
        return {}
    remedy = "load the model's embeddings connector file with the text encoder, or use a conversion that has them"
    return dict.fromkeys(_CONNECTORS, ModelFileError(path, "lacks LTX 2's text connectors", remedy))
