"""What to put in `general.architecture`. Sear ignores it, and ComfyUI-GGUF takes only the labels that it lists."""

import re
from collections.abc import Collection

from ..models import identity

UNKNOWN = "unknown"
# By the start of a family's name; the first that fits. ComfyUI-GGUF takes "llama" and "gemma3" to mean that llama.cpp's
# converter has moved rows and changed norms, and would undo that. Under "qwen3" it leaves any decoder as it is.
_LABELS = {
    "flux": ("Flux", "Chroma"),
    "sd3": ("SD3",),
    "sdxl": ("SDXL",),
    "sd1": ("SD 1",),
    "aura": ("AuraFlow",),
    "hidream": ("HiDream",),
    "cosmos": ("Cosmos", "Anima"),
    "ltxv": ("LTX-Video", "LTX 2"),
    "hyvid": ("Hunyuan Video",),
    "wan": ("Wan",),
    "lumina2": ("Lumina 2", "Z-Image"),
    "qwen_image": ("Qwen-Image",),
    "t5encoder": ("T5", "UMT5"),
    "qwen2vl": ("Qwen2",),
    "qwen3vl": ("Qwen3-VL",),
    "qwen3": ("Qwen3", "Llama", "Gemma"),
}


def label_for(names: Collection[str]) -> str:
    family = next(iter(identity.identify(names).values()), "")
    own = re.sub(r"\W+", "_", family.lower()) or UNKNOWN
    return next((label for label, families in _LABELS.items() if family.startswith(families)), own)
