"""The one error that a faulty or unsuitable model file raises."""

import os

DOWNLOAD_AGAIN = "download it again"


class ModelFileError(ValueError):
    """ComfyUI shows little of a message, so one sentence carries the file, the cause and the remedy."""

    def __init__(self, path: str | os.PathLike[str], cause: str, remedy: str) -> None:
        super().__init__(path, cause, remedy)
        self.path, self.cause, self.remedy = os.fspath(path), cause, remedy

    def __str__(self) -> str:
        return f"'{os.path.basename(self.path)}' {self.cause}: {self.remedy}. Full path: {self.path}"
