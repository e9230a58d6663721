"""What a convolution's source and sink share: runs of tiles, and transforms on their stage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.conv.axis import Axis
from collage.kernels.codegen.conv.layout import Layout
from collage.kernels.codegen.gemm.tasks import Share
from collage.kernels.codegen.indices import Expr, divide, dot, remainder
from collage.kernels.codegen.pointer import Pointer


@dataclass(frozen=True)
class Run:
    """Neighbouring units along the last axis."""

    image: Expr
    group: Expr
    starts: list[Expr]  # on each axis, the first output before phases are interleaved
    units: Expr
    tile: Expr  # the first one's number within the block
    skipped: Expr = 0  # lines of the input, on top of what the starts come to


@contextmanager
def runs(b: Builder, layout: Layout, grid: Sequence[Expr], share: Share) -> Iterator[Run]:
    """A loop over a block. The grid has the batch, the outer axes' tiles and the last's units."""
    with b.runs(share.first, share.end, grid) as ((image, *tiles, unit), done, units):
        starts = [first_output(b, axis, t) for axis, t in zip(layout.outer, tiles, strict=True)]
        starts.append(b.let(unit * layout.last.unit))
        yield Run(image, share.batch, starts, units, b.let(done * layout.last.interleaved))


def first_output(b: Builder, axis: Axis, tile: Expr) -> Expr:
    return b.let(divide(tile, axis.interleaved) * axis.unit + remainder(tile, axis.interleaved))


def along_outer_axes(
    b: Builder, layout: Layout, stage: Pointer, columns: Expr, *, forward: bool
) -> None:
    """Transform the stage in place."""
    counts = [axis.transform.size for axis in layout.outer]
    strides = [prod(counts[n + 1 :]) * layout.stage_row for n in range(len(counts))]
    for number, axis in enumerate(layout.outer):
        transform = axis.transform
        if transform.size == 1:
            continue
        others = [1 if n == number else count for n, count in enumerate(counts)]
        with b.loop(prod(others)) as line:
            row = (stage + dot(b.split(line, others), strides)).hoisted()
            with b.loop(columns) as column:
                places = [
                    row + column * b.lanes + i * strides[number] for i in range(transform.size)
                ]
                apply = transform.inputs if forward else transform.results
                values = apply(b, [place.load() for place in places])
                for place, value in zip(places, values, strict=False):
                    place.store(value)
        if not forward:
            counts[number] = transform.outputs
