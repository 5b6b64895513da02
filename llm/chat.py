"""A file's chat template, applied to one prompt."""

from ..gguf import GGUFFile, ModelFileError
from ..gguf.metadata import Keys
from . import sandbox
from .vocabulary import Vocabulary

_REMEDY = "turn use_default_template off, and write the model's chat format into the prompt"


class ChatTemplate:
    """A faulty template raises only in `render`, so that the model stays usable without it."""

    def __init__(self, file: GGUFFile) -> None:
        self._path = file.path
        self._source = Keys(file, "tokenizer.").get("chat_template", "")
        if self._source:
            vocabulary = Vocabulary(file)
            self._added = tuple(vocabulary.added)
            self._tokens = {f"{role}_token": vocabulary.text_of(role) for role in ("bos", "eos")}

    def render(self, prompt: str, thinking: bool, system_prompt: str | None = None) -> str:
        """One user turn and the opening of the reply. A prompt that is in the chat format already stays as it is."""
        if not self._source or (prompt.startswith(self._added) and prompt.startswith(self._openings(thinking))):
            return prompt
        return self._apply(prompt, thinking, system_prompt)

    def _openings(self, thinking: bool) -> tuple[str, ...]:
        """The control tokens with which a chat starts, such as Llama 3's BOS and the header token after it."""
        text, found = self._apply("Hello", thinking, None).lstrip(), []
        while token := max(filter(text.startswith, self._added), key=len, default=""):
            found.append(token)
            text = text.removeprefix(token)
            if token != self._tokens["bos_token"] or len(found) == 2:
                break
        return tuple(found)

    def _apply(self, prompt: str, thinking: bool, system_prompt: str | None) -> str:
        if not isinstance(self._source, str):
            raise ModelFileError(self._path, "has a chat template that is not text", _REMEDY)
        system = [{"role": "system", "content": system_prompt}] if system_prompt else []
        variables = {
            "messages": [*system, {"role": "user", "content": prompt}],
            "add_generation_prompt": True,
            "enable_thinking": thinking,
            "tools": None,
            "documents": None,
            **self._tokens,
        }
        try:
            text = sandbox.render(self._source, variables, len(prompt) + len(system_prompt or ""))
        except Exception as error:  # a template can raise whatever Python's operators do
            cause = f"has a chat template that failed ({str(error)[:200] or type(error).__name__})"
            raise ModelFileError(self._path, cause, _REMEDY) from error
        if prompt.strip() and not text.strip():
            raise ModelFileError(self._path, "has a chat template that gives no text", _REMEDY)
        return text
