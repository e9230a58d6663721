"""What a program asks for when it opens a session."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from collage.files import StrPath
from collage.runtime.settings import Settings


@dataclass(frozen=True)
class Request:
    source: StrPath | bytes
    options: Any
    providers: Any
    provider_options: Any
    has_own_weights: bool
    as_usual: Callable[[], None]  # opens the session as ONNX Runtime would

    @cached_property
    def settings(self) -> Settings:
        return Settings.of(self.options, self.providers, self.provider_options)

    def why_plain(self) -> str | None:
        """What it asks for that no bundle can give."""
        if self.settings.providers or getattr(self.options, "has_providers", bool)():
            return "the program asks for another provider than the CPU's"
        if self.has_own_weights:
            return "the program supplies weights of its own"
        if getattr(self.options, "optimized_model_filepath", ""):
            return "the program saves the optimised model"
        return None
