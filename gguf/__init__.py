"""The GGUF file format. Nothing here knows ComfyUI or a GPU."""

from .blocks import BLOCK_TYPES, BlockType, dequantize
from .errors import ModelFileError
from .reader import GGUFFile
from .table import TensorInfo

__all__ = ["BLOCK_TYPES", "BlockType", "GGUFFile", "ModelFileError", "TensorInfo", "dequantize"]
