"""Where a text ends, short of the model's own end: before a stop string, or once its JSON is complete."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...gguf import ModelFileError
from .schema import SchemaGuide


class Ending(NamedTuple):
    decode: Callable[[list[int]], str]
    stops: Sequence[str] = ()
    guide: SchemaGuide | None = None

    def is_reached(self, reply: list[int]) -> bool:
        if self.guide:
            return self.guide.finished
        reach = 4 * max(map(len, self.stops), default=0) + 1  # tokens, each of which may be a single byte
        return any(stop in self.decode(reply[-reach:]) for stop in self.stops)

    def text(self, reply: list[int], path: str) -> str:
        if self.guide and not self.guide.finished:
            cause = f"reached max_length, {len(reply)} tokens, before the JSON was complete"
            raise ModelFileError(path, cause, "raise max_length, or limit the schema's strings and lists")
        text = self.decode(reply)
        return text[: min((text.index(stop) for stop in self.stops if stop in text), default=None)]
