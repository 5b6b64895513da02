"""A conversation in the MODEL_STATE that Generate Text passes from turn to turn.

The node hands over a copy, whose JSON `metadata` it copies and saves. ComfyUI's own models add their cache.
"""

from typing import Any

from ...gguf import ModelFileError
from ...llm.text.conversation import NEW_STATE, Conversation
from .. import compat

_KEY = "sear_conversation"


def read(path: str, state: Any) -> Conversation:
    metadata, tensors = compat.state_contents(state)
    if not isinstance(metadata, dict):
        raise ModelFileError(path, "got a model state of a kind that Sear does not know", "update Sear")
    if metadata.keys() - {_KEY} or tensors:
        raise ModelFileError(path, "got a model state that another loader's model has written", NEW_STATE)
    return Conversation.from_json(path, metadata[_KEY]) if metadata else Conversation()


def write(state: Any, conversation: Conversation) -> None:
    state.metadata[_KEY] = conversation.to_json()


def refuse_ours(path: str, state: Any) -> None:
    """For a model of ComfyUI's, which would find no cache in it."""
    if _KEY in (compat.state_contents(state)[0] or ()):
        raise ModelFileError(path, "got a model state that Sear Load Language Model has written", NEW_STATE)
