"""Generate Text offers every encoder its media, and the host's tokenizers drop what they cannot place."""

from typing import Any

from ....gguf import ModelFileError

MEDIA = ("image", "video", "audio")


def refuse_dropped(tokenizer: Any, path: str) -> None:
    host_class: type = type(tokenizer)

    def tokenize_with_weights(self: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = super(checking, self).tokenize_with_weights(*args, **kwargs)
        given = [medium for medium in MEDIA if kwargs.get(medium) is not None]
        if given and not _holds_media(tokens):
            cause = f"got {given[0]} input, which ComfyUI does not pass to this model"
            raise ModelFileError(path, cause, f"disconnect the node's {given[0]} input, or use a model that reads it")
        return tokens

    checking: Any = type(host_class.__name__, (host_class,), {"tokenize_with_weights": tokenize_with_weights})
    tokenizer.__class__ = checking


def _holds_media(tokens: Any) -> bool:
    """A row holds (token, weight) pairs, in which a dictionary stands for an image or a sound."""
    if isinstance(tokens, dict):
        return "data" in tokens or any(map(_holds_media, tokens.values()))
    return isinstance(tokens, list | tuple) and any(map(_holds_media, tokens))
