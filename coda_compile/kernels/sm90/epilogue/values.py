"""Lazy values over the registers in which one thread holds its share of a tile.

A thread owns rows `g` and `g + 8` of each of its warp's 16-row blocks, and columns `2q` and `2q + 1`
of every eight, where `g, q = divmod(lane, 4)`. Here `row` counts the thread's own rows, and `column`
is the tile column less `2q`, so both are known while tracing.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Float32, Int32

from coda_compile.kernels.sm90 import ptx

Needs = Callable[[int], Sequence[tuple["Value", int]]]


def thread_columns(start: int, count: int) -> list[int]:
    return [eight + odd for eight in range(start, start + count, 8) for odd in (0, 1)]


class Value:
    """One epilogue value. An element's instructions are emitted when something first asks for it.

    `needs(column)` lists the elements of the same row that `compute(row, column, *elements)` takes.
    `span` adjacent columns share one element; 0 means all of them.
    """

    def __init__(self, compute: Callable[..., Any], needs: Needs = lambda column: (), span: int = 1) -> None:
        self._compute = compute
        self.needs = needs
        self.span = span
        self.factors: tuple[Value | float, ...] = ()  # if it is a product
        self._elements: dict[tuple[int, int], Any] = {}
        self._packed: dict[tuple[str, int, int], Int32] = {}

    def first_of_span(self, column: int) -> int:
        return column - column % self.span if self.span else 0

    def at(self, row: int, column: int) -> Any:
        column = self.first_of_span(column)
        if (row, column) not in self._elements:
            needed = [value.at(row, source) for value, source in self.needs(column)]
            self._elements[row, column] = self._compute(row, column, *needed)
        return self._elements[row, column]

    def packed(self, dtype: str, row: int, column: int) -> Int32:
        """The pair that starts at an even column, rounded to a 16-bit type."""
        key = (dtype, row, column)
        if key not in self._packed:
            self._packed[key] = ptx.pack(dtype, self.at(row, column), self.at(row, column + 1))
        return self._packed[key]

    def __add__(self, other: Value | float) -> Value:
        # The compiler fuses only a product that has no other reader, so its bits would follow what is saved.
        products = [x for x in (self, other) if isinstance(x, Value) and x.factors and x.span == 1]
        if len(products) != 1:
            return elementwise(operator.add)(self, other)
        fused = elementwise(functools.partial(ptx.float_op, "fma.rn"))
        return fused(*products[0].factors, other if products[0] is self else self)

    def __sub__(self, other: Value | float) -> Value:
        return elementwise(operator.sub)(self, other)

    def __rsub__(self, other: float) -> Value:
        return elementwise(operator.sub)(other, self)

    def __mul__(self, other: Value | float) -> Value:
        product = elementwise(operator.mul)(self, other)
        product.factors = self, other
        return product

    def __neg__(self) -> Value:
        return elementwise(operator.neg)(self)

    __radd__ = __add__
    __rmul__ = __mul__


def as_value(operand: Value | float) -> Value:
    return operand if isinstance(operand, Value) else Value(lambda row, column: Float32(operand), span=0)


def elementwise(function: Callable[..., Any]) -> Callable[..., Value]:
    """Lift a function of registers to values."""

    def lifted(*operands: Value | float) -> Value:
        values = [as_value(operand) for operand in operands]
        return Value(
            lambda row, column, *elements: function(*elements),
            lambda column: [(value, column) for value in values],
            math.gcd(*(value.span for value in values)),
        )

    return lifted
