"""The GGUF file format. Nothing here imports ComfyUI or needs a GPU."""

from .errors import ModelFileError
from .reader import GGUFFile
from .table import TensorInfo
from .types.blocks import BLOCK_TYPES, BlockType, dequantize
from .types.quantizers import quantize

__all__ = ["BLOCK_TYPES", "BlockType", "GGUFFile", "ModelFileError", "TensorInfo", "dequantize", "quantize"]
