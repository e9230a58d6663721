"""All that is said to Ray: the connection, and calls to a station on each node."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from collage.errors import InputError, summary
from collage.workarounds import ray_kept_local
from collage.workers.cluster.station import Station

_CONNECT_SECONDS = 10
_HEAD = "node:__internal_head__"  # a resource of the head alone


class NodeLost(Exception):
    """A node has stopped, cannot be reached, or cannot work."""


@dataclass(eq=False)
class Node:
    name: str
    actor: Any
    files: set[str] = field(default_factory=set)  # of the workspace, that it has been sent
    written: int = 0  # how many of the jobs that write files it has run
    is_released: bool = False

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of its `Station`."""
        import ray

        try:
            return ray.get(getattr(self.actor, method).remote(*arguments))
        except ray.exceptions.RayError as error:
            raise NodeLost(summary(error)) from None

    def release(self) -> None:
        import ray

        self.is_released = True
        ray.kill(self.actor)


@contextmanager
def open_nodes(address: str) -> Iterator[list[Node]]:
    """A station on each node that offers CPUs. The head comes last: it has other work."""
    with _connected(address) as ray, ExitStack() as releases:
        nodes = []
        for entry in sorted(ray.nodes(), key=lambda entry: _HEAD in entry["Resources"]):
            if entry["Alive"] and entry["Resources"].get("CPU"):
                place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(
                    entry["NodeID"], soft=False
                )
                actor = ray.remote(num_cpus=0, scheduling_strategy=place)(Station).remote()
                nodes.append(Node(f"{entry['NodeName']} ({entry['NodeID'][:6]})", actor))
                releases.callback(nodes[-1].release)
        yield nodes


@contextmanager
def _connected(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise InputError("--ray needs Ray: pip install 'ray>=2.61,<3'.") from None
    if ray.is_initialized():
        if address != (current := ray.get_runtime_context().gcs_address):
            raise InputError(
                f"This process is connected to the Ray cluster at {current}: "
                "pass that address, or call ray.shutdown() first."
            )
        yield ray
        return
    _check_reachable(address)
    with ray_kept_local(), ExitStack() as cleanup:
        cleanup.callback(ray.shutdown)
        on_termination = signal.getsignal(signal.SIGTERM)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except ray.exceptions.AuthenticationError:
            raise InputError(
                f"The Ray cluster at {address} and this machine do not share a token: copy "
                "~/.ray/auth_token from the head, and set RAY_AUTH_MODE as it is there."
            ) from None
        except Exception as error:
            raise InputError(
                f"Cannot use the Ray cluster at {address}. This machine needs the same Ray and "
                f"Python, and must have joined: `ray start --address={address} --num-cpus=0`. "
                f"Ray says: {summary(error.__cause__ or error)}"
            ) from None
        finally:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, on_termination)  # Ray has put in its own handler.
        yield ray


def _check_reachable(address: str) -> None:
    """Ray would keep trying for minutes, and takes some words as orders to start a cluster."""
    host, _, port = address.rpartition(":")
    if not (host and "/" not in host and port.isdecimal() and 0 < int(port) < 1 << 16):
        raise InputError(f"--ray is {address!r}, but must be the head's HOST:PORT.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"No Ray cluster answers at {address} ({error}): start one with `ray start --head`."
        ) from None
