"""Writes TVM's tensor IR as plain Python: loops, branches and explicit vectors.

A kernel is one C function, which `node.c` calls once to learn the outputs' shapes and the
number of tasks, and then once for each task, on the host's threads.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, zip_longest
from typing import Any

from collage.kernels.abi import MAX_RANK, Signature
from collage.kernels.codegen.indices import (
    Expr,
    all_of,
    choose,
    divide,
    divide_up,
    equal,
    index,
    least,
    most,
    remainder,
)
from collage.kernels.codegen.pointer import Pointer, word_bytes, word_parts
from collage.kernels.codegen.tir import object_file, tirx, tvm
from collage.kernels.sizes import LINE, LINE_BYTES
from collage.plan.machine import Isa


class Variable:
    """A value that loops and branches may change. LLVM keeps it in a register."""

    def __init__(self, builder: Builder, initial: Expr) -> None:
        self._builder = builder
        self._buffer = tirx.decl_buffer((1,), index(initial).ty.dtype, scope="local", layout=None)
        builder.emit(tirx.AllocBuffer(self._buffer))
        self.load = tirx.BufferLoad(self._buffer, [0])
        self.set(initial)

    def get(self) -> Expr:
        return self._builder.let(self.load)

    def set(self, value: Expr) -> None:
        self._builder.emit(tirx.BufferStore(self._buffer, index(value), [0]))


class Builder:
    def __init__(self, isa: Isa, threads: int, signature: Signature) -> None:
        self.isa, self.lanes, self.threads = isa, isa.lanes, threads
        self.is_coarse = False  # Functions may then be off by 1e-4, as a rung's products are too.
        # Sums of products take denormal numbers for zero, unless their epilogue names one.
        self.sums_products = self.needs_denormals = False
        self._signature = signature
        self._dtypes = dict(signature.inputs + signature.outputs)
        self._blocks: list[list[Any]] = [[]]
        self._interleaving = False
        self.helpers: dict[str, str] = {}
        self._parameters: list[Any] = []
        self._tensors = self._parameter("int64")  # addresses: the inputs', then the outputs'
        self._shapes = self._parameter("int64")  # of each input: its rank, then MAX_RANK sizes
        self._launch = self._parameter("int64")
        self._state = self._parameter("int64")  # whether it declines, and the scratch's tag
        self._scratch = tirx.Var("scratch", "int64")  # an address, on a cache line
        self._scratch_bytes: Expr = 0
        self._shared_bytes: Expr = 0
        self._launch_ends = 0  # the position of the statement that states the scratch's size
        self.task = tirx.Var("task", "int64")

    def emit(self, statement: Any) -> None:
        self._blocks[-1].append(statement)

    def let(self, value: Expr) -> Expr:
        """Compute a value here and once, as expressions are trees."""
        if isinstance(value, int | tirx.Var | tirx.IntImm):
            return value
        # In a cell, not bound to a name: TVM would inline and simplify bound values at every
        # step, which takes minutes. LLVM turns the cells into registers.
        if not str(value.ty.dtype).startswith("bool"):
            return Variable(self, value).load
        flags = Variable(self, tirx.Cast(str(value.ty.dtype).replace("bool", "int32"), value)).load
        return flags > tirx.const(0, "int32")

    def variable(self, initial: Expr) -> Variable:
        return Variable(self, initial)

    def stack_array(self, dtype: str, size: int) -> Pointer:
        buffer = tirx.decl_buffer((size,), dtype, scope="local", layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return Pointer(self, buffer, dtype)

    def allocate(self, word: str, count: Expr) -> Pointer:
        """Scratch memory, which is the thread's own and starts on a cache line.

        A `count` that is not a Python number must have been worked out before `launch`.
        """
        start = self._scratch + self._scratch_bytes
        self._scratch_bytes += divide_up(count * word_bytes(word), LINE_BYTES) * LINE_BYTES
        return self.pointer_at(start, *word_parts(word))

    def either(self, condition: Expr, yes: Pointer, no: Pointer) -> Pointer:
        address = self.let(choose(condition, yes.integer(), no.integer()))
        return self.pointer_at(address, yes.dtype, yes.per_word)

    def share(self, floats: Expr) -> Pointer:
        """Memory that all tasks see. Call it once, before `launch`.

        Unless it is empty, one more task runs when all the others have ended.
        """
        self._shared_bytes = self.let(divide_up(floats, LINE) * LINE_BYTES)
        return self.pointer_at(self._tensors[len(self._dtypes)], "float32", 1)

    def end_streams(self) -> None:
        if self.isa.architecture == "x86_64":  # Elsewhere they are ordered as other stores are.
            self.intrinsic("x86.sse.sfence", None)

    def any_lane(self, condition: Expr) -> Expr:
        return self.intrinsic("vector.reduce.or", "bool", condition)

    def intrinsic(self, name: str, result: Any, *arguments: Expr) -> Expr:
        call = tirx.call_llvm_intrin(result or "void", f"llvm.{name}", *arguments)
        if result is not None:
            return self.let(call)
        self.emit(tirx.Evaluate(call))
        return None

    def in_place(self, instruction: str, x: Expr, y: Expr, z: Expr) -> Expr:
        """This very x86 instruction on three vectors of floats, which overwrites the last."""
        call = f'asm "{instruction} $2, $1, $0", "=v,v,v,0"'
        return self._assembly(instruction, call, "memory(none)", x, y, z)

    def kept_in_order(self, x: Expr) -> Expr:
        """The same vector, which LLVM may not compute past others so marked.

        On x86 it would undo `interleaved`.
        """
        fits_a_register = self.lanes < 16 or "avx512f" in self.isa.features  # not so if emulated
        if not (self._interleaving and fits_a_register and self.isa.architecture == "x86_64"):
            return x
        call = 'asm sideeffect "", "=v,0"'
        return self._assembly("kept_in_order", call, "memory(inaccessiblemem: readwrite)", x)

    def _assembly(self, name: str, call: str, effects: str, *vectors: Expr) -> Expr:
        vector = f"<{self.lanes} x float>"
        operands = ", ".join(f"{vector} %x{i}" for i in range(len(vectors)))
        self.helpers[name] = f"""define {vector} @{name}({operands}) {{
            %result = call {vector} {call}({operands}) #0
            ret {vector} %result
        }}
        attributes #0 = {{ nounwind {effects} }}"""
        return self.let(tirx.call_pure_extern(f"float32x{self.lanes}", name, *vectors))

    @contextmanager
    def loop(self, start: Expr, end: Expr = None) -> Iterator[Expr]:
        """Counts as `range` does."""
        start, end = (0, start) if end is None else (start, end)
        if isinstance(start, int) and isinstance(end, int) and end == start + 1:
            yield start
            return
        start = self.let(start)
        counter, extent = tirx.Var("i", "int64"), index(self.let(end - start))
        self._blocks.append([])
        yield self.let(counter + start)
        self._close(lambda body: tirx.For(counter, index(0), extent, tirx.ForKind.SERIAL, body))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        self._blocks.append([])
        yield
        self._close(lambda body: tirx.IfThenElse(condition, body, None))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """Follows a `when`."""
        branch = self._blocks[-1].pop()
        self._blocks.append([])
        yield
        self._close(lambda body: tirx.IfThenElse(branch.condition, branch.then_case, body))

    @contextmanager
    def outlined(self) -> Iterator[None]:
        """Code in a function of its own, where no outer value competes for the registers."""
        self._blocks.append([])
        yield
        name = tvm.ir.StringImm("outlined")
        self._close(lambda body: tirx.AttrStmt(0, "compute_scope", name, body))
        self.variable(0)  # Only a next statement moves TVM's debug position back out of there.

    def interleaved(self, items: Iterable[Expr]) -> Iterator[Expr]:
        """Yields each, and emits their code in turns. None may change what another one reads.

        A processor looks too little ahead to overlap long chains of dependent instructions.
        """
        bodies, outer, items = [], self._interleaving, list(items)
        self._interleaving |= len(items) > 1
        for item in items:
            self._blocks.append([])
            yield item
            bodies.append(self._blocks.pop())
        self._interleaving = outer
        self._blocks[-1] += (own for own in chain(*zip_longest(*bodies)) if own is not None)

    def in_groups(self, items: Sequence[Expr], ways: int) -> Iterator[Expr]:
        """Likewise in even groups of about `ways`. Half a group more makes no further one."""
        groups = max(1, (2 * len(items) + ways - 1) // (2 * ways))
        for group in range(groups):
            yield from self.interleaved(items[group::groups])

    def unrolled(self, count: Expr, ways: int) -> Iterator[Expr]:
        """Counts as `loop` does, with so many iterations `interleaved`, and the rest one by one."""
        count = self.let(count)
        groups = count // ways if isinstance(count, int) else self.let(divide(count, ways))
        with self.loop(groups) as group:
            yield from self.interleaved(self.let(group * ways + way) for way in range(ways))
        if count % ways if isinstance(count, int) else ways > 1:
            with self.loop(groups * ways, count) as rest:
                yield rest

    def vectors(self, count: Expr, ways: int = 1) -> Iterator[tuple[Expr, Expr]]:
        """Yields (position, mask) for a loop over the whole vectors, then for what is left."""
        count = self.let(count)
        whole = count // self.lanes if isinstance(count, int) else divide(count, self.lanes)
        for step in self.unrolled(whole, ways):
            yield self.let(step * self.lanes), None
        if not isinstance(count, int) or count % self.lanes:
            with self.when(index(whole * self.lanes) < count):
                yield self.let(whole * self.lanes), self.mask(0, count - whole * self.lanes)

    @contextmanager
    def runs(
        self, first: Expr, end: Expr, grid: Sequence[Expr]
    ) -> Iterator[tuple[list[Expr], Expr, Expr]]:
        """A range of a grid's cells, a line at a time: their place, the cells before, and count."""
        length = grid[-1]
        with self.loop(divide(first, length), divide_up(end, length)) as line:
            start = self.let(most(first, line * length))
            place = [*self.split(line, grid[:-1]), self.let(start - line * length)]
            yield place, self.let(start - first), self.let(least(end, (line + 1) * length) - start)

    @contextmanager
    def pieces(self, count: Expr, length: int) -> Iterator[tuple[Expr, Expr]]:
        """A loop over a range in pieces of up to `length`: each one's start and count."""
        with self.loop(divide_up(count, length)) as piece:
            yield self.let(piece * length), self.let(least(length, count - piece * length))

    def mask(self, start: Expr, end: Expr, narrow_lanes: int = 0) -> Expr:
        """True in the lanes from `start` up to `end`. Give their number if they are bytes."""
        count, dtype = (narrow_lanes, "int8") if narrow_lanes else (self.lanes, "int32")
        lanes = tirx.Ramp(tirx.const(0, dtype), tirx.const(1, dtype), count)
        low, high = (
            tirx.Broadcast(tirx.Cast(dtype, most(0, least(bound, count))), count)
            for bound in (start, end)
        )
        return self.let(tirx.And(lanes >= low, lanes < high))

    def split(self, flat: Expr, sizes: Sequence[Expr]) -> list[Expr]:
        """The row-major coordinates of a flat index."""
        coordinates = []
        for size in reversed(sizes[1:]):
            coordinates.append(self.let(remainder(flat, size)))
            flat = self.let(divide(flat, size))
        return [flat, *reversed(coordinates)] if sizes else []

    @property
    def outputs(self) -> list[str]:
        return [name for name, _ in self._signature.outputs]

    def has(self, name: str) -> bool:
        return name in self._dtypes

    def tensor(self, name: str, per_word: int = 1) -> Pointer:
        """An input or an output, with the element type that the call gives it."""
        dtype = self._dtypes[name].replace("bool", "uint8")
        return self.pointer_at(self._tensors[self._position(name)], dtype, per_word)

    def shape(self, name: str, rank: int) -> list[Expr]:
        """An input's sizes in this call. Another rank is declined."""
        shape = self._shapes + self._position(name) * (1 + MAX_RANK)
        self.require(equal(shape[0], rank))
        return [shape[1 + axis] for axis in range(rank)]

    def number(self, name: str) -> Expr:
        """An input that must hold one number, on one axis at most."""
        with self.when(self._shapes[self._position(name) * (1 + MAX_RANK)] > 0):
            self.require(equal(self.shape(name, 1)[0], 1))
        return self.tensor(name)[0]

    def require(self, *conditions: Expr) -> None:
        """Decline the call unless these hold. The runtime then asks the host."""
        with self.when(tirx.Not(all_of(*conditions))):
            self._state[0] = 1
            self._return()

    def launch(self, tasks: Expr, **shapes: Sequence[Expr]) -> None:
        """States each output's shape, by its name. What follows runs for each task."""
        with self.when(self.task < 0):
            self._launch[0] = tasks
            for number, name in enumerate(self.outputs):
                for position, value in enumerate([len(shapes[name]), *shapes[name]]):
                    self._launch[4 + number * (1 + MAX_RANK) + position] = value
        self._launch_ends = len(self._blocks[0])

    def claim_scratch(self, block: Expr) -> Expr:
        """False if an earlier task of this call has left this block in the scratch."""
        is_new = self.let(tirx.Not(equal(self._state[1], block)))
        self._state[1] = block
        return is_new

    def compile(self, symbol: str) -> bytes:
        """The finished function as an object file."""
        self._return()
        with self.when(self.task < 0):  # Only now is all scratch memory allocated.
            self._launch[1] = self._scratch_bytes
            self._launch[2] = int(self.sums_products and not self.needs_denormals)
            self._launch[3] = self._shared_bytes
            self._return()
        body = self._blocks[0]
        body.insert(self._launch_ends, body.pop())
        parameters = [*self._parameters, self._scratch, self.task]
        return object_file(symbol, parameters, tirx.SeqStmt(body), self.isa, self.helpers.values())

    def _position(self, name: str) -> int:
        return list(self._dtypes).index(name)

    def _return(self) -> None:
        self.emit(tirx.Return(tirx.const(0, "int32")))  # TVM allows no other value.

    def _close(self, wrap: Any) -> None:
        statements = self._blocks.pop() or [tirx.Evaluate(index(0))]
        self.emit(wrap(tirx.SeqStmt(statements) if statements[1:] else statements[0]))

    def _parameter(self, dtype: str) -> Pointer:
        self._parameters.append(tirx.Var("parameter", _pointer_type(dtype)))
        return self._pointer(self._parameters[-1], dtype)

    def pointer_at(self, address: Expr, dtype: str, per_word: int) -> Pointer:
        pointer = self._pointer(tirx.reinterpret(_pointer_type(dtype), address), dtype)
        return replace(pointer, per_word=per_word)

    def _pointer(self, address: Expr, dtype: str) -> Pointer:
        buffer = tirx.decl_buffer((index(1 << 48),), dtype, data_alignment=1, layout=None)
        self.emit(tirx.DeclBuffer(buffer, data=address))
        return Pointer(self, buffer, dtype)


def _pointer_type(dtype: str) -> Any:
    return tvm.ir.PointerType(tvm.ir.PrimType(dtype))
