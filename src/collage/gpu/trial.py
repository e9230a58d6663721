"""What a timing needs of a candidate: its launches, and the sizes of their buffers."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from collage.gpu.linker import Buffer
from collage.kernels.sizes import round_up
from collage.runtime.gpu.schedule import ALIGNMENT

_MOST_REPEATS = 12
_REPEATED_BYTES = 256 << 20  # Large launches need fewer repeats.


@dataclass(frozen=True)
class Timed:
    """A launch without its weights' values."""

    launcher: str
    config: Mapping[str, Any]
    binary: str
    operands: Mapping[str, tuple[Buffer, int]]  # with the offset


@dataclass(frozen=True)
class Trial:
    launches: Sequence[Timed]
    weights: frozenset[Buffer]
    written: frozenset[Buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return list({buffer: None for own in self.launches for buffer, _ in own.operands.values()})

    @property
    def repeats(self) -> int:
        size = sum(buffer.bytes for buffer in self.buffers)
        return min(max(_REPEATED_BYTES // max(size, 1), 3), _MOST_REPEATS)

    def placed(self) -> Iterator[tuple[int, Buffer, str, int]]:
        """For each repeat and buffer: the pool that it lies in, and its offset there."""
        ends: dict[str, int] = defaultdict(int)
        for buffer in self.buffers:
            pool = "uint8" if buffer in self.written else buffer.dtype
            for repeat in range(self.repeats):
                if repeat == 0 or buffer in self.weights:
                    offset = ends[pool]
                    ends[pool] += round_up(buffer.bytes, ALIGNMENT)
                yield repeat, buffer, pool, offset
