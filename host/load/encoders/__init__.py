"""GGUF text encoders on ComfyUI's own classes.

The host chooses a class by a few tensors, and builds it at a fixed size. So each file is a `Part`: it shows the host
what leads to the right class, and then refits the model to the file, just before the weights go in.
"""

from .assembly import Assembly
from .language import LanguagePart
from .part import Part
from .t5 import T5Part

__all__ = ["Assembly", "LanguagePart", "Part", "T5Part"]
