"""Gives a program a model's bundle where it asks for the model."""

from collections.abc import Callable, Sequence
from typing import Any

from collage.errors import CollageError, summary
from collage.runtime import ort
from collage.runtime.bundle import Bundle
from collage.runtime.feeds import FeedError
from collage.runtime.manifest import fittest, read_manifest
from collage.runtime.session import attach, serving_bundles
from collage.runtime.settings import Settings
from collage.store.folder import Entry, Store
from collage.store.interception import WITH_OWN_WEIGHTS, Request, say_once
from collage.store.model import Model


class _StandIn(Bundle):
    """The program knows only the host's errors, and nothing of frozen sizes."""

    def run(
        self, output_names: Sequence[str] | None, input_feed: ort.Feeds, run_options: Any = None
    ) -> list[Any]:
        try:
            return super().run(output_names, input_feed, run_options)
        except FeedError:
            pass
        return list(self._plain_host().run(output_names, input_feed, run_options))


def change_host() -> None:
    serving_bundles(ort.HostSession)


def open_session(
    store: Store, session: Any, request: Request, as_usual: Callable[[], None]
) -> None:
    source, options, *providers = request
    try:
        model = Model.of(source)
    except (OSError, TypeError):  # The host has its own words for that.
        pass
    else:
        title, entry = str(model), store.entry_of(model)
        del model  # It may be gigabytes.
        settings = Settings.of(options, *providers)
        found = why_plain(options, settings) or _bundle_or_reason(entry, settings)
        if isinstance(found, Bundle):
            attach(session, found, source)
            say_once(f"{title} runs on its bundle.")
            return
        say_once(f"{title} runs on plain ONNX Runtime, as {found.rstrip('.')}.")
    as_usual()


def why_plain(options: Any, settings: Settings) -> str | None:
    """What the program asks for that no bundle can give."""
    if settings.providers or getattr(options, "has_providers", bool)():
        return "the program asks for another provider than the CPU's"
    if options in WITH_OWN_WEIGHTS:
        return "the program supplies weights of its own"
    if getattr(options, "optimized_model_filepath", ""):
        return "the program saves the optimised model"
    return None


def _bundle_or_reason(entry: Entry, settings: Settings) -> Bundle | str:
    try:
        if not entry.folder.exists():
            return "the store lacks it: it is new or has changed, so record it"
        if not any(entry.bundles.glob("[!.]*")):
            return "it has no bundle yet: run `collage optimize` on the store"
        manifest = read_manifest(fittest(entry.bundles))
        if manifest.steps[0].file == manifest.source:
            return "nothing was faster"
        return _StandIn(entry.bundles, settings, strict=True)
    except (CollageError, OSError) as error:
        return f"its bundle does not load. {summary(error)}"
