"""The doctor's check for packs that look for ComfyUI-GGUF's folder, which Sear's copies of its nodes do not bring."""

import contextlib
import re
from pathlib import Path

from .checks import Finding

FOLDER = "ComfyUI-GGUF"
# The folder's name as a whole string, or as the end of a path. A link to its repository is neither.
_NAMED = re.compile(rb"""["'](?!http)(?:[\w./\\-]*[/\\])?comfyui-gguf["']""", re.IGNORECASE)


def check(custom_nodes: Path) -> Finding | None:
    """Sources are read, never imported."""
    packs = [path for path in sorted(custom_nodes.glob("*/__init__.py")) if not path.parent.name.endswith(".disabled")]
    if any(path.name.lower() == FOLDER.lower() for path in custom_nodes.glob("*")):
        return None
    if not (names := [path.parent.name for path in packs if _looks_for_it(path.parent)]):
        return None
    detail = (
        f"there is no {FOLDER} folder, and GGUF nodes may be missing from packs that look for it: {', '.join(names)}"
    )
    remedy = (
        f"Install {FOLDER} again, which works beside Sear. MultiGPU needs only the folder: make {custom_nodes / FOLDER}"
        ", with a file __init__.py that holds NODE_CLASS_MAPPINGS = {}"
    )
    return Finding("packs", "found", detail, remedy)


def _looks_for_it(pack: Path) -> bool:
    if (pack / "cli" / Path(__file__).name).exists():  # Sear itself
        return False
    for source in (*pack.glob("*.py"), *pack.glob("*/*.py")):
        with contextlib.suppress(OSError):
            if _NAMED.search(source.read_bytes()):
                return True
    return False
