"""The one error that a faulty or unsuitable model file raises."""

import os
import sys
import unicodedata

_IN_USE = " (close ComfyUI first, since Windows cannot replace a file that is open)" if sys.platform == "win32" else ""
DOWNLOAD_AGAIN = f"download it again{_IN_USE}"  # only for a damaged file: a sound one would come the same again
OTHER_CONVERSION = "use another conversion of the model"
OTHER_QUANTISATION = "use another quantisation of the model, such as Q4_K or Q8_0"


def printable(text: str, most: int = 1000) -> str:
    """Text from a file, made safe to log and to show: bounded, with control characters and surrogates escaped."""
    if len(text) > most:
        text = text[:most] + "..."
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or unicodedata.category(c) == "Zs" else ascii(c)[1:-1] for c in text)


def sentence(path: str, cause: str, remedy: str) -> str:
    return f"'{printable(os.path.basename(path))}' {printable(cause)}: {printable(remedy)}."


class ModelFileError(ValueError):
    """ComfyUI shows little of a message, so one sentence carries the file, the cause and the remedy."""

    def __init__(self, path: str | os.PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause, self.remedy = os.fspath(path), cause, remedy

    def __str__(self) -> str:
        return f"{sentence(self.path, self.cause, self.remedy)} Full path: {printable(self.path)}"
