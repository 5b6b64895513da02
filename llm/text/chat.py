"""A file's chat template, applied to a prompt and the turns before it."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ...gguf import GGUFFile, ModelFileError
from ...gguf.metadata import Keys
from . import sandbox
from .vocabulary import Vocabulary

_REMEDY = "turn use_default_template off, and write the model's chat format into the prompt"
_CHATML_TOKENS = {"<|im_start|>", "<|im_end|>"}
_CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{{ '' }}"  # Jinja drops a newline that ends the template
)
# A template is first given these, which it cannot hold by chance, to see what it does with a prompt.
_USER, _SYSTEM, _REPLY = "SearUserText", "SearSystemText", "SearReplyText"


class ChatTemplate:
    """A missing or faulty template raises only in `applied`, so that the model stays usable without it."""

    def __init__(self, file: GGUFFile) -> None:
        vocabulary = Vocabulary(file)
        self.path, self._added = file.path, tuple(vocabulary.added)
        self._tokens = {f"{role}_token": vocabulary.text_of(role) for role in ("bos", "eos")}
        self._source = Keys(file, "tokenizer.").get("chat_template", "")
        if not self._source and _CHATML_TOKENS.issubset(vocabulary.tokens):
            self._source = _CHATML

    def applied(
        self,
        prompt: str,
        thinking: bool,
        system_prompt: str | None = None,
        earlier: Sequence[str] = (),
        images: Sequence[str] = (),
    ) -> str | None:
        """`earlier` prompts and replies, this one, and the opening of its reply. None if it is formatted already.

        `images` has a marker for each image that goes before the prompt.
        """
        if not self._source:
            raise ModelFileError(self.path, "has no chat template, nor the tokens of ChatML", _REMEDY)
        if not isinstance(self._source, str):
            raise ModelFileError(self.path, "has a chat template that is not text", _REMEDY)
        with self._explaining():
            template = sandbox.Template(self._source, sum(map(len, (prompt, system_prompt or "", *earlier, *images))))
        render = functools.partial(self._apply, template, thinking)
        placed = bool(images) and self._writes_images(render, images[0])
        apply = functools.partial(render, images=len(images) if placed else None)
        sample, messages = apply([_USER]), [*earlier, prompt if placed else "".join(images) + prompt]
        if _USER not in sample and self._writes_images(render, ""):  # it takes only lists of parts
            apply = functools.partial(render, images=0)
            sample = apply([_USER])
        if prompt.startswith(self._openings(sample)):
            return None
        if _USER not in sample:
            cause = "leaves the prompt out" if sample.strip() else "gives no text"
            raise ModelFileError(self.path, f"has a chat template that {cause}", _REMEDY)
        if earlier and _REPLY not in apply([_USER, _REPLY, _USER]):
            raise ModelFileError(self.path, "has a chat template that leaves earlier turns out", _REMEDY)
        if system_prompt and _SYSTEM not in apply([_USER], _SYSTEM):
            messages[0], system_prompt = f"{system_prompt}\n{messages[0]}", None  # as llama.cpp does
        return apply(messages, system_prompt)

    def _writes_images(self, render: Callable[..., str], marker: str) -> bool:
        """Whether it takes a message as a list of parts, and writes the marker for an image among them."""
        try:
            sample = render([_USER], images=int(bool(marker)))
        except ModelFileError:
            return False
        return _USER in sample and marker in sample and "'type'" not in sample  # as a list that it just prints has

    def as_written(self, prompt: str, system_prompt: str | None) -> str:
        if system_prompt:
            cause = "got a system prompt, which has no place in a prompt that skips the chat template"
            raise ModelFileError(self.path, cause, "write it into the prompt, and leave system_prompt empty")
        return prompt

    def _openings(self, sample: str) -> tuple[str, ...]:
        """The control tokens with which a chat starts, such as Llama 3's BOS and the header token after it."""
        text, found = sample.lstrip(), []
        while token := max(filter(text.startswith, self._added), key=len, default=""):
            found.append(token)
            text = text.removeprefix(token)
            if token != self._tokens["bos_token"] or len(found) == 2:
                break
        return tuple(found)

    def _apply(
        self,
        template: sandbox.Template,
        thinking: bool,
        texts: list[str],
        system_prompt: str | None = None,
        images: int | None = None,
    ) -> str:
        """With a number of `images`, which go into the last message, each message is a list of parts."""
        turns = [
            *[("system", system_prompt)] * bool(system_prompt),
            *zip(itertools.cycle(("user", "assistant")), texts),
        ]
        messages: list[dict[str, Any]] = [
            {"role": role, "content": text if images is None else [{"type": "text", "text": text}]}
            for role, text in turns
        ]
        if images:
            messages[-1]["content"][:0] = [{"type": "image"}] * images
        variables = {
            "messages": messages,
            "add_generation_prompt": True,
            "enable_thinking": thinking,
            "thinking": thinking,  # the same switch, in some templates
            "tools": None,
            "documents": None,
            **self._tokens,
        }
        with self._explaining():
            return template.render(variables)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a template can raise whatever Python's operators do
            cause = f"has a chat template that failed ({str(error)[:200] or type(error).__name__})"
            raise ModelFileError(self.path, cause, _REMEDY) from error
