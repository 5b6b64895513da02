"""Holds a text to a JSON schema, through llguidance."""

import importlib.metadata
import json
from typing import Any

import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from .tokenizer import Tokenizer

OLDEST = "1.9"  # of llguidance. Other packages bring earlier ones, which take only one end token
# A model that may write any white space can go on doing so until max_length.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _llguidance() -> Any:
    remedy = "install it with ComfyUI's Python (python -m pip install -U llguidance), or leave json_schema empty"
    try:
        import llguidance
    except ImportError as error:
        raise ValueError(f"json_schema needs the llguidance package: {remedy}.") from error
    if TorchVersion(found := importlib.metadata.version("llguidance")) < OLDEST:
        raise ValueError(f"json_schema needs llguidance {OLDEST} or later, and this is {found}: {remedy}.")
    return llguidance


class Schemas:
    """For one vocabulary, whose index takes a second to build."""

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        endings = sorted(tokenizer.stop_tokens) or None
        self._tokens = _llguidance().LLTokenizer(tokenizer.described(), n_vocab=size, eos_token=endings)

    def guide(self, schema: str) -> "SchemaGuide":
        kind = _llguidance().LLMatcher
        try:
            if not isinstance(parsed := json.loads(schema), dict):
                raise ValueError("it is not an object")
            grammar = kind.grammar_from_json_schema(parsed, overrides=_ONE_LINE)
        except ValueError as error:
            remedy = "correct it, or leave it empty"
            raise ValueError(f"json_schema is not a schema in JSON ({error}): {remedy}.") from error
        return SchemaGuide(kind(self._tokens, grammar, log_level=0))


class SchemaGuide:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._check()

    @property
    def finished(self) -> bool:
        return bool(self._matcher.is_stopped())

    def allowed(self) -> Tensor:
        bits = bytearray(self._matcher.compute_bitmask())
        self._check()
        return torch.frombuffer(bits, dtype=torch.int32)

    def take(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0][:300]
            raise ValueError(f"json_schema cannot be enforced ({cause}): correct or simplify it.")
