"""How one family of VAEs is fused."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ....dispatch import Settings
from ..replacement import Replacement


@dataclass(frozen=True)
class Fusion:
    settings: Settings
    norm: bool = True
    conv: bool = True
    rope: bool = True

    def settings_if(self, switch: bool) -> Settings:
        return self.settings if switch else self.settings._replace(backend="torch")


@dataclass(frozen=True)
class VaeAdapter:
    """Both take a `first_stage_model`."""

    family: Callable[[Any], str | None]  # its name in the report, or None if it is of another family
    replacements: Callable[[Any, Fusion], Iterator[Replacement]]
