"""LSTM and GRU. A task runs one direction of a few sequences from their start to their end.

It multiplies the inputs of many steps at once, and then each step's state by the recurrent
weights, which stay in the core's cache. Both weights are packed as [direction][panel][depth], and
the gates lie side by side in a row, each padded to whole vectors. Beyond its length, a sequence
keeps its state and gives zeros.
"""

from dataclasses import dataclass

from collage.kernels.codegen.builder import Builder
from collage.kernels.codegen.gemm.macro_kernel import MacroKernel
from collage.kernels.codegen.gemm.micro_kernel import MicroKernel
from collage.kernels.codegen.gemm.operands import Panels, Rows, Schedule, Sums
from collage.kernels.codegen.gemm.units import Tile
from collage.kernels.codegen.indices import Expr, choose, divide, divide_up, equal, least, most
from collage.kernels.codegen.pointer import Pointer
from collage.kernels.codegen.product.packed import schedule_for
from collage.kernels.codegen.transcendental import sigmoid, tanh
from collage.kernels.codegen.vector import converted, fma, splat
from collage.kernels.sizes import ceil_div, padded_stride, round_up

GATES = {"LSTM": 4, "GRU": 3}
_MOST_SEQUENCES = 24  # in a task
_PROJECTED_ROWS = 96


@dataclass(frozen=True)
class Recurrent:
    """It reads `input`, `weights`, `recurrence` and `bias`, and may read `lengths`, `hidden` and
    `cell`. `bias` is [direction][of the input, of the state][a row of gates]."""

    op: str
    reversals: tuple[bool, ...]  # for each direction
    features: int
    hidden: int
    outputs: tuple[tuple[str, str], ...]  # each one's name, and `steps`, `hidden` or `cell`
    micro_kernel: MicroKernel
    tile: Tile

    def gate_row(self, lanes: int) -> int:
        return round_up(GATES[self.op] * round_up(self.hidden, lanes), self.tile.vectors * lanes)

    def emit(self, b: Builder) -> None:
        _Emitter(self, b).emit()


class _Emitter:
    def __init__(self, kernel: Recurrent, b: Builder) -> None:
        self.kernel, self.b, self.directions = kernel, b, len(kernel.reversals)
        self.steps, self.batch, features = b.shape("input", 3)
        b.require(equal(features, kernel.features), self.steps > 0, self.batch > 0)
        self.state_shape = [self.directions, self.batch, kernel.hidden]
        self.states = ["hidden", "cell"] if kernel.op == "LSTM" else ["hidden"]
        for name in filter(b.has, self.states):
            b.require(*map(equal, b.shape(name, 3), self.state_shape))
        if b.has("lengths"):
            b.require(equal(b.shape("lengths", 1)[0], self.batch))
        self.pitch, self.gate_row = round_up(kernel.hidden, b.lanes), kernel.gate_row(b.lanes)
        self.stride, self.input_row = (
            padded_stride(self.gate_row),
            round_up(kernel.features, b.lanes),
        )
        sequences = _MOST_SEQUENCES + kernel.tile.rows  # A few rows are filled up to a tile.
        self.inputs = b.allocate("float32", _PROJECTED_ROWS * self.input_row)
        self.projected = b.allocate("float32", _PROJECTED_ROWS * self.stride)
        self.recurred = b.allocate("float32", sequences * self.stride)
        self.state = {name: b.allocate("float32", sequences * self.pitch) for name in self.states}

    def emit(self) -> None:
        b, kernel = self.b, self.kernel
        shares = least(self.batch, ceil_div(b.threads, self.directions))
        blocks = b.let(most(shares, divide_up(self.batch, _MOST_SEQUENCES)))
        shapes = {
            name: [self.steps] * (kind == "steps") + self.state_shape
            for name, kind in kernel.outputs
        }
        b.launch(self.directions * blocks, **shapes)

        self.macro_kernel = MacroKernel(b, kernel.micro_kernel, kernel.tile)
        self.direction, block = b.split(b.task, [0, blocks])
        self.first, end = (b.let(divide(self.batch * (block + i), blocks)) for i in (0, 1))
        self.count = b.let(end - self.first)
        self._start()
        at_once = b.let(divide(_PROJECTED_ROWS, self.count))
        with b.loop(divide_up(self.steps, at_once)) as chunk:
            done = b.let(chunk * at_once)
            steps = b.let(least(at_once, self.steps - done))
            self._project(done, steps)
            with b.loop(steps) as step:
                self._step(
                    self._time(done + step), self.projected.at(step * self.count * self.stride)
                )
        for name, kind in kernel.outputs:
            if kind != "steps":
                self._store(kind, self._rows_of(name, 0))

    def _rows_of(self, name: str, time: Expr) -> Pointer:
        row = (time * self.directions + self.direction) * self.batch + self.first
        return self.b.tensor(name).at(row * self.kernel.hidden)

    def _time(self, step: Expr) -> Expr:
        first, last = (int(self.kernel.reversals[i]) for i in (0, -1))
        is_reversed = equal(choose(equal(self.direction, 0), first, last), 1)
        return self.b.let(choose(is_reversed, self.steps - 1 - step, step))

    def _start(self) -> None:
        """Declines an empty sequence, whose state the host treats apart."""
        b, hidden = self.b, self.kernel.hidden
        for name, state in self.state.items():
            with b.loop((_MOST_SEQUENCES + self.kernel.tile.rows) * self.pitch // b.lanes) as i:
                (state + i * b.lanes).store(splat(b, 0.0))
            if b.has(name):
                self._copy(self._rows_of(name, 0), hidden, state, self.pitch, hidden)
        if b.has("lengths"):
            with b.loop(self.count) as row:
                b.require(self._length(row) > 0, self._length(row) <= self.steps)

    def _length(self, row: Expr) -> Expr:
        if not self.b.has("lengths"):
            return self.steps
        return converted(self.b.tensor("lengths")[self.first + row], "int64")

    def _store(self, kind: str, target: Pointer) -> None:
        self._copy(self.state[kind], self.pitch, target, self.kernel.hidden, self.kernel.hidden)

    def _copy(self, source: Pointer, pitch: int, target: Pointer, stride: int, width: int) -> None:
        with self.b.loop(self.count) as row:
            for column, mask in self.b.vectors(width):
                value = (source + row * pitch + column).load(mask)
                (target + row * stride + column).store(value, mask)

    def _multiply(self, rows: Rows, name: str, sums: Pointer) -> None:
        tile, lanes = self.kernel.tile, self.b.lanes
        start = self.b.tensor(name).at(self.direction * (self.gate_row * rows.depth))
        count = self.gate_row // (tile.vectors * lanes)
        schedule = schedule_for(tile, lanes)
        if rows.may_be_few:  # The step before has left these weights in the cache.
            schedule = Schedule(schedule.piece)
        panels = Panels(start, count, tile.vectors, rows.depth, schedule)
        self.macro_kernel.multiply(rows, panels, Sums(lambda _: sums, self.stride))

    def _project(self, done: Expr, steps: Expr) -> None:
        b, features = self.b, self.kernel.features
        with b.loop(steps) as step:
            source = b.tensor("input").at(
                (self._time(done + step) * self.batch + self.first) * features
            )
            target = self.inputs.at(step * self.count * self.input_row)
            self._copy(source, features, target, self.input_row, features)
        count = b.let(steps * self.count)
        rows = Rows(lambda _: self.inputs, count, _PROJECTED_ROWS, features, self.input_row)
        self._multiply(rows, "weights", self.projected)

    def _step(self, time: Expr, projected: Pointer) -> None:
        b, kernel, state = self.b, self.kernel, self.state
        sizes = self.count, _MOST_SEQUENCES, kernel.hidden, self.pitch
        self._multiply(
            Rows(lambda _: state["hidden"], *sizes, may_be_few=True), "recurrence", self.recurred
        )
        bias = b.tensor("bias").at(self.direction * (2 * self.gate_row))
        with (
            b.loop(self.count) as row,
            b.when(time < self._length(row)),
            b.loop(self.pitch // b.lanes) as vector,
        ):
            columns = [gate * self.pitch + vector * b.lanes for gate in range(GATES[kernel.op])]
            of_input, of_state = (
                [b.let((sums + row * self.stride + c).load() + (own + c).load()) for c in columns]
                for sums, own in ((projected, bias), (self.recurred, bias + self.gate_row))
            )
            places = [own + row * self.pitch + vector * b.lanes for own in state.values()]
            (_lstm if kernel.op == "LSTM" else _gru)(b, of_input, of_state, *places)
        for name in (name for name, kind in kernel.outputs if kind == "steps"):
            self._store("hidden", target := self._rows_of(name, time))
            with b.loop(self.count) as row, b.when(time >= self._length(row)):
                for column, mask in b.vectors(kernel.hidden):
                    (target + row * kernel.hidden + column).store(splat(b, 0.0), mask)


def _lstm(
    b: Builder, of_input: list[Expr], of_state: list[Expr], hidden: Pointer, cell: Pointer
) -> None:
    *gates, candidate = (b.let(x + h) for x, h in zip(of_input, of_state, strict=True))
    admitted, shown, kept = (b.let(sigmoid(b, gate)) for gate in gates)
    cell.store(memory := fma(b, kept, cell.load(), admitted * tanh(b, candidate)))
    hidden.store(shown * tanh(b, memory))


def _gru(b: Builder, of_input: list[Expr], of_state: list[Expr], hidden: Pointer) -> None:
    """With the reset gate behind the recurrent product."""
    update, reset = (b.let(sigmoid(b, b.let(of_input[i] + of_state[i]))) for i in (0, 1))
    candidate = b.let(tanh(b, fma(b, reset, of_state[2], of_input[2])))
    hidden.store(fma(b, update, hidden.load() - candidate, candidate))
