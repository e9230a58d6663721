"""Gives buffers their places in the arena. One that nothing reads any more makes room."""

from collections.abc import Sequence

from collage.gpu.linker import Bound, Buffer
from collage.kernels.sizes import round_up
from collage.runtime.gpu.schedule import ALIGNMENT


def offsets_of(launches: Sequence[Bound], ports: Sequence[Buffer]) -> dict[Buffer, int]:
    """The `ports`, which are the inputs and outputs, keep their places throughout."""
    used = [[place.buffer for place in launch.operands.values()] for launch in launches]
    last_use = {buffer: time for time, buffers in enumerate(used) for buffer in buffers}
    last_use |= dict.fromkeys(ports, len(launches))
    offsets: dict[Buffer, int] = {}
    live: list[Buffer] = []
    for time, buffers in enumerate([ports, *used], -1):
        live = [buffer for buffer in live if last_use[buffer] >= time]
        for buffer in buffers:
            if buffer.weights is None and buffer not in offsets:
                offsets[buffer] = _first_gap(buffer.bytes, {offsets[b]: b.bytes for b in live})
                live.append(buffer)
    return offsets


def _first_gap(size: int, taken: dict[int, int]) -> int:
    start = 0
    for offset in sorted(taken):
        if start + size <= offset:
            break
        start = round_up(offset + taken[offset], ALIGNMENT)
    return start
