"""A conversation as plain text, so that it can be saved as JSON, and continued after its model has been unloaded."""

import dataclasses
from typing import Any, NamedTuple

from ...gguf import ModelFileError
from .chat import ChatTemplate

NEW_STATE = "disconnect the model state, or start from an empty one"


class Turn(NamedTuple):
    prompt: str
    templated: bool = False
    thinking: bool = False
    system_prompt: str | None = None
    images: tuple[str, ...] = ()  # a marker for each that the template is to place


@dataclasses.dataclass(frozen=True)
class Conversation:
    transcript: str = ""  # all that the model last read and wrote, with its control tokens
    system_prompt: str = ""
    messages: tuple[str, ...] = ()  # prompts and replies in turn; none once a prompt has skipped the template

    @classmethod
    def from_json(cls, path: str, saved: Any) -> "Conversation":
        match saved:
            case {"transcript": str(transcript), "system_prompt": str(system_prompt), "messages": [*messages]}:
                if len(messages) % 2 == 0 and all(isinstance(message, str) for message in messages):
                    return cls(transcript, system_prompt, tuple(messages))
        raise ModelFileError(path, "got a model state whose conversation is damaged", NEW_STATE)

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self) | {"messages": list(self.messages)}

    def asking(self, chat: ChatTemplate, turn: Turn) -> "Conversation":
        """With this turn, up to the opening of the reply. The template decides what stays of earlier reasoning."""
        if turn.templated and self.messages and turn.system_prompt not in (None, "", self.system_prompt):
            cause = "got a new system prompt in the middle of a conversation"
            raise ModelFileError(chat.path, cause, f"leave system_prompt empty, or {NEW_STATE}")
        system_prompt = turn.system_prompt or self.system_prompt
        text = (
            chat.applied(turn.prompt, turn.thinking, system_prompt, self.messages, turn.images)
            if turn.templated
            else None
        )
        if text is None:
            return Conversation(self.transcript + chat.as_written(turn.prompt, turn.system_prompt))
        if self.transcript and not self.messages:
            cause = "got a prompt for its chat template, in a conversation that has skipped the template"
            raise ModelFileError(chat.path, cause, f"write this prompt in the model's chat format too, or {NEW_STATE}")
        return Conversation(text, system_prompt, (*self.messages, turn.prompt))

    def answered(self, transcript: str, reply: str) -> "Conversation":
        return Conversation(transcript, self.system_prompt, self.messages and (*self.messages, reply))
