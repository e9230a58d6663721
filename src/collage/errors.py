"""The errors that Collage raises on purpose. Each message names the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches


class CollageError(Exception):
    """Something went wrong that Collage can explain."""


class InputError(CollageError, ValueError):
    """The model, a file or the call is at fault."""


class DeviceError(CollageError):
    """A device is missing, or does not take a region."""


class DeviceLost(DeviceError):
    """A fault has left the device unusable for the rest of the process."""


def suggestion(word: str, choices: Iterable[str], fallback: str | None = None) -> str:
    """A sentence that names the choice nearest to a misspelt word, or else the `fallback`."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = [by_folded[near] for near in get_close_matches(word.casefold(), by_folded, n=1)]
    if likeliest := next(iter(nearest), fallback):
        return f"Did you mean {likeliest!r}?"
    listed = sorted(by_folded.values())
    return f"Choose from: {', '.join(listed[:12])}{', ...' if len(listed) > 12 else '.'}"


def summary(error: BaseException) -> str:
    """An engine's error as one bounded line."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 400 else f"{text[:120]} ... {text[-270:]}"
