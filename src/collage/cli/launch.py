"""`collage record` and `collage exec`. The user's program takes over this process."""

import os
import signal
from argparse import Namespace
from typing import NoReturn

from collage.errors import InputError
from collage.store.folder import Store
from collage.store.interception import RECORDING, SERVING, variables


def run_command(arguments: Namespace) -> NoReturn:
    name, words = arguments.command, arguments.program
    if not (words := words[1:] if words[:1] == ["--"] else words):
        raise InputError(f"No program is named. Try `collage {name} STORE -- python app.py`.")
    if name == "record":
        added = variables(RECORDING, Store.open_or_create(arguments.store))
    else:
        added = variables(SERVING, Store.open(arguments.store))
    # Python ignores these, and the program would inherit that.
    ignored = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGPIPE, signal.SIGXFSZ)}
    try:
        os.execvpe(words[0], words, os.environ | added)
    except (OSError, ValueError) as error:
        for number, handler in ignored.items():
            signal.signal(number, handler)
        cause = getattr(error, "strerror", "It has no name")
        raise InputError(f"Cannot run {words[0]!r}: {cause}. Name a program after `--`.") from None
