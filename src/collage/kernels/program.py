"""Element-wise nodes as a small program: a whole kernel, or another's epilogue.

It needs no compiler, so the generators for the CPU and for the GPU both start from it.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass

# A value is the position of the instruction that makes it.
Slot = int

# Over the last axis, which stays with size 1.
REDUCTIONS = frozenset({"row_sum", "row_mean", "row_max"})
# Each of these is a long chain of dependent instructions.
_SLOW = frozenset({"div", "sqrt", "exp", "log", "log1p", "sigmoid", "tanh", "erf", "sin", "cos"})
WAYS = 4  # vectors that such a chain works on in turns. More would not fit the registers.


@dataclass(frozen=True)
class Instruction:
    """`op` is a function, one of `REDUCTIONS`, or `number`, `operand` or `accumulator`."""

    op: str
    arguments: tuple[Slot, ...] = ()
    detail: float = 0  # the number, or the operand's position


@dataclass(frozen=True)
class Program:
    """Its result is its last instruction's. The accumulator is the enclosing kernel's value."""

    instructions: tuple[Instruction, ...] = (Instruction("accumulator"),)

    @property
    def reductions(self) -> list[Slot]:
        return [slot for slot, step in enumerate(self.instructions) if step.op in REDUCTIONS]

    @property
    def ways(self) -> int:
        """How many vectors are worth evaluating interleaved."""
        return WAYS if any(step.op in _SLOW for step in self.instructions) else 1

    def readers(self, slot: Slot) -> set[str]:
        """The ops that take a slot."""
        return {step.op for step in self.instructions if slot in step.arguments}

    def operands_of(self, slot: Slot) -> list[int]:
        """The positions of those that a slot depends on."""
        steps = (self.instructions[needed] for needed in self.needs(slot, ()))
        return [int(step.detail) for step in steps if step.op == "operand"]

    def needs(self, slot: Slot, known: Container[Slot]) -> Sequence[Slot]:
        """The slots to compute for this one, in order."""
        needed = {slot}
        for earlier in range(slot, -1, -1):
            if earlier in needed and earlier not in known:
                needed.update(self.instructions[earlier].arguments)
        return sorted(own for own in needed if own not in known)
