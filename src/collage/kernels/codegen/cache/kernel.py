"""One kernel for both workloads, which picks its loops by the number of queries in each call."""

from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.cache.heads import BoundHeads, CachedHeads
from collage.kernels.codegen.cache.prompt import Prompt
from collage.kernels.codegen.cache.step import MOST_QUERIES, Step
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import choose, equal, negated


@dataclass(frozen=True)
class CachedAttention:
    heads: CachedHeads
    tile: Tile
    block: int  # of a prompt's queries

    def emit(self, b: Builder) -> None:
        bound = BoundHeads(self.heads, b)
        is_step = b.let(bound.queries <= MOST_QUERIES)
        step, prompt = Step(b, bound), Prompt(b, bound, self.tile, self.block, negated(is_step))
        parts = b.share(choose(is_step, step.shared_floats, 0))
        b.launch(choose(is_step, step.tasks, prompt.tasks), **bound.shapes)
        with b.when(is_step):
            with b.when(equal(b.task, step.tasks)):
                step.finish(parts)
            with b.otherwise():
                step.emit(parts)
        with b.otherwise():
            prompt.emit()
