"""Gives a program a model's bundle where it asks for the model."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from collage.errors import CollageError, summary
from collage.runtime import ort
from collage.runtime.bundle import Bundle
from collage.runtime.feeds import FeedError
from collage.runtime.manifest import fittest, read_manifest
from collage.runtime.session import attach, serving_bundles
from collage.runtime.settings import Settings
from collage.store.folder import Entry, Store
from collage.store.interception import say_once
from collage.store.model import Model, name_of
from collage.store.request import Request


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


def open_session(store: Store, session: Any, request: Request) -> None:
    with suppress(OSError, TypeError):  # The host has its own words for a model that is not there.
        title, found = repr(name_of(request.source)), request.why_plain()
        if not found:
            model = Model.of(request.source)
            title, entry = str(model), store.entry_of(model)
            del model  # It may be gigabytes.
            if isinstance(bundle := _bundle_or_reason(entry, request.settings), Bundle):
                attach(session, bundle, request.source)
                say_once(f"{title} runs on its bundle.")
                return
            found = bundle
        say_once(f"{title} runs on plain ONNX Runtime, as {found.rstrip('.')}.")
    request.as_usual()


def _bundle_or_reason(entry: Entry, settings: Settings) -> Bundle | str:
    try:
        if not entry.folder.exists():
            return "the store lacks it: it is new or has changed, so record it"
        if not any(entry.bundles.glob("[!.]*")):
            return "it has no bundle yet: run `collage optimize` on the store"
        if read_manifest(fittest(entry.bundles)).is_host_alone:
            return "nothing was faster"
        return _StandIn(entry.bundles, settings, strict=True)
    except (CollageError, OSError) as error:
        return f"its bundle does not load. {summary(error)}"
