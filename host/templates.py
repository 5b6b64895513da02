"""Keeps a copy of Sear's templates up to date in a folder where the user may add and edit workflows too."""

import hashlib
import json
import os
from pathlib import Path

# What Sear 0.1.0 wrote, which kept no record.
UNRECORDED = {
    "api/bonsai_prompt_writer.json": "f6cd28f367fb0cfdd0a38dc33f83b6ddc52ee59b76965bcb9bfdc297703ad46c",
    "api/flux_gguf_lora.json": "da573dbfe26b04035812a382ef15dc92c1e52678143b3ec29c39be36d115212e",
    "api/minimax_h3_video.json": "0676ee753ee5ccec4fd229b9fbcb40dafc153e9683db28ddafefe90a614b9898",
    "api/wan_fused_vae.json": "a13e83f39b3fff88364204e03c1139007d763650594edeafbae568aef3287ff2",
    "bonsai_prompt_writer.jpg": "ab10fb69964649a5b44e628f577e1a1600ce420f05e5f2f2206cdde51db26fc5",
    "bonsai_prompt_writer.json": "46c25884e2d640ab3489478216233bf301569264c1a96268e5535b46d275ddce",
    "flux_gguf_lora.jpg": "794ab0662e36b0c11bcc8f57ec1b33bc3d7c68fc78f548f54101d3c79d698f7b",
    "flux_gguf_lora.json": "88f207fa895dabe0dac4ad823f8ed5764d3bb3cfe23c4338220c5f931b03324c",
    "minimax_h3_video.jpg": "c5a56f31a2a7c41e46e36ffb06c4ea24a557ac8f5eeec6e922f753f21fde212e",
    "minimax_h3_video.json": "c21b4b657fcefc86a706a885658981acc08647ebdb3177236e366a28ab58884f",
    "wan_fused_vae.jpg": "3db2392f2fb2374604444446fcb13a9f4a345434fe5d935cce740efa572ac09d",
    "wan_fused_vae.json": "8746a3d9e85f9394088df25ac968c6b406a39d27daf2672635cbb2236842e10c",
}


def renew(source: Path, target: Path, record: Path) -> None:
    """`record` has the digest of each file that was written. Only one that still has it is replaced or removed."""
    try:
        written = dict(json.loads(record.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        written = UNRECORDED
    shipped = {path.relative_to(source).as_posix(): path.read_bytes() for path in source.rglob("*") if path.is_file()}
    ours = {}
    for name in sorted({*written, *shipped}):
        path, wanted = target / name, shipped.get(name)
        present = path.read_bytes() if path.is_file() else None
        untouched = _digest(present) == written.get(name) if present is not None else not os.path.lexists(path)
        if wanted is None:
            if untouched:
                path.unlink(missing_ok=True)
        elif untouched or present == wanted:
            if present != wanted:
                _replace(path, wanted)
            ours[name] = _digest(wanted)
        elif name in written:  # the user may yet undo the edit
            ours[name] = written[name]
    if ours != written or not record.exists():
        _replace(record, json.dumps(ours, indent=2).encode())


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _replace(path: Path, content: bytes) -> None:
    """In one step, since half a template would pass for an edited one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
