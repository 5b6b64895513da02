"""Finds the cause and the remedy in ComfyUI's account of an error, if it is one of Sear's.

The host gives a pack no hook for errors, and Sear's are raised in other packs' nodes too, such as a sampler.
"""

import os
from collections.abc import Sequence

from ... import PACK

LONGEST = 2000
_PATH = ". Full path: "


def explain(node_type: str, kind: str, message: str, traceback: Sequence[str]) -> dict[str, str | None] | None:
    """Sear words its own errors as "cause: remedy"."""
    raised_here = bool(traceback) and traceback[-1].lstrip().startswith(f'File "{PACK}{os.sep}')
    if not (raised_here or node_type.startswith("Sear")):
        return None
    text = message.strip().partition("\n")[0]
    of_a_file, ours = _PATH in text, raised_here and "\n    raise " in traceback[-1]
    cause, _, remedy = (text.rpartition(_PATH)[0] if of_a_file else text).rpartition(": ")
    if cause and (of_a_file or ours):
        return {"cause": cause[:LONGEST], "remedy": remedy[:LONGEST]}
    return {"cause": (text if ours else f"{kind.rpartition('.')[2]}: {text}")[:LONGEST], "remedy": None}
