"""GGUF headers written byte by byte, and sets of shards from gguf-py."""

import struct

import gguf
import numpy as np


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors=0, keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, tensors, keys)


def entry(name=b"t", dims=(32,), type_id=0, offset=0):
    return text(name) + struct.pack(f"<I{len(dims)}QIQ", len(dims), *dims, type_id, offset)


def write_shards(path, tensors, per_shard, configure=None, **options):
    """The files in order. A value is an array, or (packed bytes, type name)."""
    writer = gguf.GGUFWriter(path, "test", split_max_tensors=per_shard, **options)
    if configure:
        configure(writer)
    for name, value in tensors.items():
        data, kind = (value[0], gguf.GGMLQuantizationType[value[1]]) if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, np.asarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(path.parent.glob(f"{path.stem}-0*-of-0*.gguf"))
