"""Outputs that are smaller than the tile. Each sees the tile box by box, and sums in a fixed order."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

from cutlass import Boolean, Float32, Int32

from coda_compile.ir.kinds import LOWEST_FLOAT, ROW_BLOCK
from coda_compile.ir.sections import Output
from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.epilogue.maps import across_row, eight_in_a_row, scalar_exp, scalar_maximum
from coda_compile.kernels.sm90.epilogue.values import Value
from coda_compile.kernels.sm90.place import Place, address


class Reduction:
    is_cheap_in_pieces = False  # whether 16 columns at a time cost no more than a box at a time

    def __init__(self, output: Output, value: Value, tensor: Any, place: Place) -> None:
        self.output, self.value, self.tensor, self.place = output, value, tensor, place
        self.state: dict[int, Any] = {}

    def visit(self, block: int, columns: list[int]) -> None:
        raise NotImplementedError

    def store(self, indices: tuple[Any, Any], result: Float32, enabled: Any) -> None:
        ptx.store_global(
            self.output.dtype, address(self.tensor, self.output.dtype, *indices), result, enabled
        )


class GroupStore(Reduction):
    def visit(self, block: int, columns: list[int]) -> None:
        place, period = self.place, self.output.period
        for column in columns:
            if column % period == 0:
                group = place.column_tile * (place.width // period) + column // period
                for row in (2 * block, 2 * block + 1):
                    enabled = place.leads_row(row) & (group < self.tensor.shape[1])
                    self.store((place.row(row), group), self.value.at(row, column), enabled)


class EvenColumns(Reduction):
    """Of every 32 columns, the four threads of a row store 8 adjacent bytes each."""

    is_cheap_in_pieces = True

    def visit(self, block: int, columns: list[int]) -> None:
        for row in (2 * block, 2 * block + 1):
            for column in columns[::4]:
                word = ptx.pack(self.output.dtype, self.value.at(row, column), self.value.at(row, column + 8))
                if column % 32:
                    self._store_words(row, column - 16, [self.state.pop(row), word])
                else:
                    self.state[row] = word

    def _store_words(self, row: int, column: int, words: list[Int32]) -> None:
        place = self.place
        first = place.first_column + (place.lane & 3) * 8
        is_inside = place.in_range & (place.row(row) < place.rows)
        remaining = ptx.select(is_inside, place.columns - first, Int32(0))
        target = address(self.tensor, self.output.dtype, place.row(row), first >> 1) + column
        ptx.store_bytes(target, eight_in_a_row(words, place.lane), remaining - column)


class RowReduction(Reduction):
    is_cheap_in_pieces = True
    identity = 0.0

    @property
    def span(self) -> int:
        """The columns of one result."""
        return self.output.period or self.place.width

    def visit(self, block: int, columns: list[int]) -> None:
        for part, own in itertools.groupby(columns, lambda column: column // self.span):
            self._visit_part(block, part, list(own))

    def _visit_part(self, block: int, part: int, columns: list[int]) -> None:
        place = self.place
        for row in (2 * block, 2 * block + 1):
            elements = [self.value.at(row, column) for column in columns]
            state = self.state.get(row) or self.start()
            if place.ragged:
                remaining = place.columns - place.thread_column
                masked = [
                    ptx.select(remaining > c, x, Float32(self.identity)) for c, x in zip(columns, elements)
                ]
                self.state[row] = self.update(state, masked, columns)
            else:
                inside = place.columns - place.first_column > columns[0]
                self.state[row] = [
                    ptx.select(inside, *pair) for pair in zip(self.update(state, elements, columns), state)
                ]
            if columns[-1] % self.span >= self.span - 8:
                index, enabled = place.column_tile, place.leads_row(row)
                if self.output.period:
                    index = index * (place.width // self.span) + part
                    enabled &= index * self.span < place.columns
                self.store((index, place.row(row)), self.finish(self.state.pop(row)), enabled)

    def combine(self, x: Float32, y: Float32) -> Float32:
        return x + y

    def start(self) -> list[Float32]:
        return [Float32(self.identity)]

    def update(self, state: list[Float32], elements: list[Float32], columns: list[int]) -> list[Float32]:
        return [functools.reduce(self.combine, elements, state[0])]

    def finish(self, state: list[Float32]) -> Float32:
        return across_row(self.combine, state[0])


class RowMax(RowReduction):
    identity = -math.inf

    def combine(self, x: Float32, y: Float32) -> Float32:
        return scalar_maximum(x, y)


class RowArgmax(RowMax):
    """As in torch, the first of equal elements wins, and a NaN beats every number."""

    def start(self) -> list[Float32]:
        return [*super().start(), Float32(0)]

    def update(self, state: list[Float32], elements: list[Float32], columns: list[int]) -> list[Float32]:
        peak, position = state
        for element, column in zip(elements, columns):
            wins = (peak == peak) & ((element <= peak) ^ Boolean(True))
            position = ptx.select(wins, Float32(column % self.span), position)
            peak = scalar_maximum(peak, element)
        return [peak, position]

    def finish(self, state: list[Float32]) -> Float32:
        position = state[1] + Float32((self.place.lane & 3) * 2)
        return across_row(_earlier, _unless_beaten(state[0], position, super().finish(state)))


def _unless_beaten(own: Float32, position: Float32, peak: Float32) -> Float32:
    return ptx.select((own == own) ^ (own == peak), Float32(math.inf), position)


def _earlier(first: Float32, second: Float32) -> Float32:
    return ptx.float_op("min", first, second)


class RowSumExp(RowMax):
    """Online log-sum-exp: the running sum is rescaled whenever the running maximum grows."""

    is_cheap_in_pieces = False

    def start(self) -> list[Float32]:
        return [*super().start(), Float32(0)]

    def update(self, state: list[Float32], elements: list[Float32], columns: list[int]) -> list[Float32]:
        (peak,) = super().update(state, elements, columns)
        shift = _finite(peak)
        carried = state[1] * scalar_exp(state[0] - shift)
        return [peak, functools.reduce(operator.add, [scalar_exp(x - shift) for x in elements], carried)]

    def finish(self, state: list[Float32]) -> Float32:
        return across_row(operator.add, state[1] * scalar_exp(state[0] - _finite(super().finish(state))))


class RowWeightedSum(RowSumExp):
    """Online too: when the maximum grows, every earlier term is that much further below it."""

    def start(self) -> list[Float32]:
        return [*super().start(), Float32(0)]

    def update(self, state: list[Float32], elements: list[Float32], columns: list[int]) -> list[Float32]:
        peak, total = super().update(state, elements, columns)
        shift, remaining = _finite(peak), self.place.columns - self.place.thread_column
        terms = [scalar_exp(x - shift) * (x - shift) for x in elements]
        if self.place.ragged:
            terms = [ptx.select(remaining > column, x, Float32(0)) for column, x in zip(columns, terms)]
        return [peak, total, functools.reduce(operator.add, terms, self._moved(state, shift))]

    def finish(self, state: list[Float32]) -> Float32:
        return across_row(operator.add, self._moved(state, _finite(across_row(scalar_maximum, state[0]))))

    @staticmethod
    def _moved(state: list[Float32], shift: Float32) -> Float32:
        factor, gap = scalar_exp(state[0] - shift), _finite(state[0]) - shift
        return factor * state[2] + factor * gap * state[1]


def _finite(peak: Float32) -> Float32:
    """A run of -inf must not make NaN when its maximum is subtracted."""
    return scalar_maximum(peak, Float32(LOWEST_FLOAT))


class BlockSum(Reduction):
    """Down each column of a block. A column's state is a list of numbers, of which the last is stored."""

    identity = 0.0

    def visit(self, block: int, columns: list[int]) -> None:
        self._take(block, columns, starts=True)
        first = self.place.block_row(block)
        self._store_columns(columns, first // ROW_BLOCK, self.place.in_range & (first < self.place.rows))

    def start(self, element: Float32, row: int) -> list[Float32]:
        return [element]

    def combine(self, first: list[Float32], second: list[Float32]) -> list[Float32]:
        return [first[0] + second[0]]

    def _take(self, block: int, columns: list[int], starts: bool) -> None:
        for row in (2 * block, 2 * block + 1):
            valid = self.place.row(row) < self.place.rows
            for column in columns:
                own = self.start(ptx.select(valid, self.value.at(row, column), Float32(self.identity)), row)
                is_first = starts and row == 2 * block
                self.state[column] = own if is_first else self.combine(self.state[column], own)

    def _store_columns(self, columns: list[int], row: Any, enabled: Any) -> None:
        # Eight lanes hold each column. Each exchange halves the columns that a lane still has.
        place = self.place
        states, first = [self.state[column] for column in columns], 0
        for distance in (16, 8, 4):
            upper, half = (place.lane & distance) != 0, len(states) // 2
            states = [
                self.combine(
                    [ptx.select(upper, y, x) for x, y in zip(low, high)],
                    [ptx.shuffle("bfly", ptx.select(upper, x, y), distance) for x, y in zip(low, high)],
                )
                for low, high in zip(states[:half], states[half:])
            ]
            first += (place.lane & distance) // distance * half
        for offset, state in enumerate(states):
            index = first + offset
            column = place.thread_column + columns[0] + (index >> 1) * 8 + (index & 1)
            self.store((row, column), state[-1], enabled & (column < place.columns))


class BlockMax(BlockSum):
    identity = -math.inf

    def combine(self, first: list[Float32], second: list[Float32]) -> list[Float32]:
        return [scalar_maximum(first[0], second[0])]


class BlockArgmax(BlockMax):
    def start(self, element: Float32, row: int) -> list[Float32]:
        return [element, Float32((self.place.lane >> 2) + 8 * (row % 2))]

    def combine(self, first: list[Float32], second: list[Float32]) -> list[Float32]:
        (peak,) = super().combine(first, second)
        return [peak, _earlier(*(_unless_beaten(own, position, peak) for own, position in (first, second)))]


class ColumnSum(BlockSum):
    """Its tensor is a float32 workspace, which `column_sums` adds up and rounds."""

    def __init__(self, output: Output, value: Value, tensor: Any, place: Place) -> None:
        super().__init__(Output(output.kind, output.value), value, tensor, place)

    def visit(self, block: int, columns: list[int]) -> None:
        self._take(block, columns, starts=block == 0)
        if block == self.place.blocks - 1:
            self._store_columns(columns, self.place.partial_row, self.place.in_range)


REDUCTIONS: dict[str, type[Reduction]] = {
    "group": GroupStore,
    "even_columns": EvenColumns,
    "row_sum": RowReduction,
    "row_max": RowMax,
    "row_argmax": RowArgmax,
    "row_sumexp": RowSumExp,
    "row_weighted_sum": RowWeightedSum,
    "column_sum": ColumnSum,
    "block_sum": BlockSum,
    "block_max": BlockMax,
    "block_argmax": BlockArgmax,
    "group_max": RowMax,
    "group_argmax": RowArgmax,
}
