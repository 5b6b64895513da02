"""Generate Text offers every encoder all its inputs, and the host's tokenizers drop what they cannot place."""

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ....gguf import ModelFileError
from ... import guard
from .. import keywords, model_state

# Nodes that encode pass lists of reference images whatever the model is, and use them elsewhere too.
_ALWAYS_CHECKED = ("image", "video", "audio")
_GENERATING = "skip_template"  # which only Generate Text passes
_HARMLESS = (_GENERATING, "thinking", "min_length", "tokenizer_options")


def refuse_dropped(clip: Any, path: str) -> None:
    tokenizer, encoder = type(clip.tokenizer), type(clip.cond_stage_model)

    def tokenize_with_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        tokenize = functools.partial(tokenizer.tokenize_with_weights, self, *args)
        tokens = tokenize(**kwargs)
        for name in keywords.given(kwargs, _HARMLESS):
            checked = _GENERATING in kwargs or name in _ALWAYS_CHECKED
            if checked and (keywords.is_medium(name) or not keywords.is_parameter(tokenizer, name)):
                without = tokenize(**{key: value for key, value in kwargs.items() if key != name})
                _check(path, name, kwargs[name], list(_outline(tokens)), list(_outline(without)))
        return tokens

    def set_clip_options(self: Any, options: dict[str, Any]) -> Any:
        model_state.refuse_ours(path, options.get("model_state"))
        return encoder.set_clip_options(self, options)

    guard.extend(path, clip.tokenizer, tokenize_with_weights)
    guard.extend(path, clip.cond_stage_model, set_clip_options)


def _check(path: str, name: str, value: Any, held: list[Any], without: list[Any]) -> None:
    """An input was dropped if the tokens are the same without it."""
    if not keywords.is_medium(name):
        if held == without:
            keywords.refuse(path, name)
    elif (placed := held.count(...) - without.count(...)) < (len(value) if isinstance(value, list | tuple) else 1):
        cause = f"got {name} input, which ComfyUI does not pass to this model{' in full' if placed > 0 else ''}"
        raise ModelFileError(path, cause, f"disconnect the node's {name} input, or use a model that reads it")


def _outline(tokens: Any) -> Iterator[Any]:
    """A row holds (token, weight) pairs, in which a dictionary stands for an image or a sound. That gives `...`."""
    if isinstance(tokens, dict) and "data" in tokens:
        yield ...
    elif isinstance(tokens, dict | list | tuple):
        for part in tokens.values() if isinstance(tokens, dict) else tokens:
            yield from _outline(part)
    else:
        yield tokens.shape if isinstance(tokens, Tensor) else tokens
