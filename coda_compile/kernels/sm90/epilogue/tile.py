"""The `tile` that generated epilogues talk to, and the order in which their work is emitted."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import cutlass
from cutlass import Float32, Int32

from coda_compile.ir.kinds import SAMPLE_ALIGNMENT
from coda_compile.ir.sections import Section
from coda_compile.ir.sizes import ceil_div
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.epilogue.quantizer import Quantizer
from coda_compile.kernels.sm90.epilogue.reductions import REDUCTIONS, Reduction
from coda_compile.kernels.sm90.epilogue.staging import Box, Staging
from coda_compile.kernels.sm90.epilogue.values import Value, as_value, thread_columns
from coda_compile.kernels.sm90.place import Place, address

Epilogue = Callable[["Tile"], None]


class Tile:
    """Making one starts the epilogue's loads, which then overlap the mainloop. `finish` does the rest.

    `inputs` and `outputs` are TMA descriptors where the operand is staged, and tensors elsewhere.
    """

    def __init__(
        self,
        section: Section,
        epilogue: Epilogue,
        tensors: tuple[Any, Any],
        place: Place,
        staging: Staging,
        box: int,
    ) -> None:
        self._section, self.place, self._staging, self._box = section, place, staging, box
        self._inputs, self._outputs = tensors
        self._accumulator: Any = None
        self._results: dict[int, Value] = {}
        self._staged: dict[Value, int] = {}
        self._registers: dict[tuple[int, int, int], dict[tuple[int, int], Int32]] = {}
        epilogue(self)
        # A period is finished before the next begins, which keeps few registers live.
        span = math.lcm(box, section.period)
        self._steps = [
            (block, column)
            for start in range(0, place.width, span)
            for block in range(place.blocks)
            for column in range(start, start + span, box)
        ]
        self._reads = self._plan_reads()
        staging.begin_tile([self._input_box(*read) for reads in self._reads for read in reads])

    def accumulator(self, index: int) -> Value:
        width = self.place.width

        def element(row: int, column: int) -> Float32:
            eights = (row // 2 * self._section.accumulators * width + index * width + column) // 8
            return self._accumulator[4 * eights + 2 * (row % 2) + column % 2]

        return Value(element)

    def load(self, slot: int) -> Value:
        operand = self._section.inputs[slot]
        if operand.traits.is_matrix:
            return self._load_staged(slot)
        if operand.kind == "sample":
            return self._load_sample(slot)
        if operand.kind == "aligned_sample":
            return self._load_column(slot, self._aligned_sample(slot))
        if operand.kind == "expert":
            return self._load_column(slot, self.place.expert)
        return self._load_column(slot) if operand.kind == "column" else self._load_per_row(slot)

    def is_column(self, index: Value) -> Value:
        return Value(
            lambda row, column, wanted: wanted - self.place.thread_column == column,
            lambda column: [(index, column)],
        )

    def output(self, slot: int, value: Value | float) -> None:
        self._results[slot] = as_value(value)

    def finish(self, accumulator: Any) -> None:
        self._accumulator = accumulator
        self.place.lane = self._staging.lane = ptx.lane()
        outputs = [
            (output, self._results[slot], self._outputs[slot])
            for slot, output in enumerate(self._section.outputs)
        ]
        reductions: list[Reduction | Quantizer] = [
            REDUCTIONS[output.kind](output, value, tensor, self.place)
            for output, value, tensor in outputs
            if not (output.traits.is_matrix or output.traits.fp8_height)
        ]
        for number in dict.fromkeys(output.value for output in self._section.fp8_outputs):
            own = [x for x in outputs if x[0].value == number and x[0].traits.fp8_height]
            reductions.append(
                Quantizer(own[0][1], [(output, tensor) for output, _, tensor in own], self.place)
            )
        # What is reduced along with the stores need not stay in registers for a whole box.
        has_stores = self._section.matrix_outputs or self._section.fp8_outputs
        early = [x for x in reductions if x.is_cheap_in_pieces and has_stores]
        late = [x for x in reductions if x not in early]
        for (block, column), reads in zip(self._steps, self._reads):
            done = len(self._registers)
            self._registers.update(zip(reads, self._staging.read(range(done, done + len(reads)))))
            origin = self._origin(block, column)
            stores = [
                (Box(out.dtype, tensor, origin, self.place.rows), value)
                for out, value, tensor in outputs
                if out.traits.is_matrix
            ]
            if stores:
                self._staging.write(stores, block, column, functools.partial(self._reduce, early, block, 16))
            elif early:
                for piece in range(column, column + self._box, 16):
                    self._reduce(early, block, 16, piece)
            self._reduce(late, block, self._box, column)

    def _reduce(self, reductions: list[Reduction | Quantizer], block: int, width: int, column: int) -> None:
        for reduction in reductions:
            reduction.visit(block, thread_columns(column, width))
        if reductions or width == self._box:
            ptx.end_block(self.place.rows)

    def _origin(self, block: int, column: int) -> tuple[Int32, Int32]:
        return self.place.block_row(block), self.place.first_column + column

    def _input_box(self, slot: int, block: int, column: int) -> Box:
        operand = self._section.inputs[slot]
        row, start = self._origin(block, column)
        if operand.period:
            start = (
                Int32(column % operand.period)
                if self.place.width % operand.period == 0
                else start % operand.period
            )
        return Box(operand.dtype, self._inputs[slot], (row, start))

    def _plan_reads(self) -> list[list[tuple[int, int, int]]]:
        """For each step, the (input, block, column) boxes that it is the first to need."""
        seen: set[tuple[Value, int, int]] = set()
        planned: set[tuple[int, int, int]] = set()
        reads = []
        for block, start in self._steps:
            pending = [
                (value, c) for value in self._results.values() for c in thread_columns(start, self._box)
            ]
            needed = set()
            while pending:
                value, column = pending.pop()
                column = value.first_of_span(column)
                if (value, block, column) not in seen:
                    seen.add((value, block, column))
                    pending += value.needs(column)
                    if value in self._staged:
                        needed.add((self._staged[value], block, column - column % self._box))
            reads.append(sorted(needed - planned))
            planned |= needed
        return reads

    def _load_staged(self, slot: int) -> Value:
        def element(row: int, column: int) -> Any:
            registers = self._registers[slot, row // 2, column - column % self._box]
            return ptx.decode(
                self._section.inputs[slot].dtype, registers[row % 2, column % self._box], column % 2
            )

        value = Value(element)
        self._staged[value] = slot
        return value

    def _load_clamped(self, slot: int, *indices: Any) -> Any:
        """Elements past the edge repeat the last one; no result keeps them."""
        tensor, dtype = self._inputs[slot], self._section.inputs[slot].dtype
        inside = [cutlass.min(Int32(index), Int32(size) - 1) for index, size in zip(indices, tensor.shape)]
        return ptx.load_global(dtype, address(tensor, dtype, *inside))

    def _load_per_row(self, slot: int) -> Value:
        operand, place = self._section.inputs[slot], self.place
        if operand.kind == "scalar":
            scalar = self._load_clamped(slot, 0)
            return Value(lambda row, column: ptx.decode(operand.dtype, scalar), span=0)
        span = operand.period or place.width
        bits = {
            (row, column): self._load_clamped(
                slot, place.row(row), place.column_tile * (place.width // span) + column // span
            )
            for row in range(2 * place.blocks)
            for column in range(0, place.width, span)
        }
        return Value(lambda row, column: ptx.decode(operand.dtype, bits[row, column]), span=operand.period)

    def _aligned_sample(self, slot: int) -> Int32:
        """The one sample that holds all of this warp's rows."""
        length = ceil_div(self.place.rows, Int32(self._inputs[slot].shape[0]) * SAMPLE_ALIGNMENT)
        return self.place.first_row // (length * SAMPLE_ALIGNMENT)

    def _load_column(self, slot: int, *stack: Int32 | None) -> Value:
        """The warp keeps the vector spread over its lanes, and shuffles out each element when it is due.

        `stack` picks it from a table.
        """
        operand, place = self._section.inputs[slot], self.place
        indices = [place.first_column + place.lane + start for start in range(0, place.width, 32)]
        bits = [
            self._load_clamped(slot, *stack, i % operand.period if operand.period else i) for i in indices
        ]

        @functools.cache
        def held(index: int) -> Float32:
            return _as_number(operand.dtype, bits[index])

        @functools.cache
        def element(block: int, column: int) -> Any:
            return _from_lane(operand.dtype, held(column // 32), (place.lane & 3) * 2 + column % 32)

        return Value(lambda row, column: element(row // 2, column))

    def _load_sample(self, slot: int) -> Value:
        """A block of rows meets at most two samples. Each half of the warp holds 16 columns of one."""
        dtype, place = self._section.inputs[slot].dtype, self.place

        @functools.cache
        def first_sample(block: int) -> tuple[Int32, Int32]:
            """Its number, and the row after its last."""
            length = place.rows // Int32(self._inputs[slot].shape[0])
            number = place.block_row(block) // length
            return number, (number + 1) * length

        @functools.cache
        def bits(block: int, start: int) -> Any:
            sample = first_sample(block)[0] + (place.lane >> 4)
            return self._load_clamped(slot, sample, place.first_column + (place.lane & 15) + start)

        @functools.cache
        def held(block: int, start: int) -> Float32:
            own = bits(block, start)
            if start + 16 < place.width:
                bits(block, start + 16)  # under way while these columns are worked on
            return _as_number(dtype, own)

        @functools.cache
        def first_lane(row: int) -> Int32:
            is_second = place.row(row) >= first_sample(row // 2)[1]
            return ptx.select(is_second, Int32(16), Int32(0)) + (place.lane & 3) * 2

        return Value(
            lambda row, column: _from_lane(dtype, held(row // 2, column & -16), first_lane(row) + column % 16)
        )


def _as_number(dtype: str, bits: Any) -> Float32:
    decoded = ptx.decode(dtype, bits)
    return ptx.select(decoded, Float32(1), Float32(0)) if dtype == "bool" else decoded


def _from_lane(dtype: str, held: Float32, lane: Int32) -> Any:
    fetched = ptx.shuffle("idx", held, lane)
    return fetched > 0.0 if dtype == "bool" else fetched
