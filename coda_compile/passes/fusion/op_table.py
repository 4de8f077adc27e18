"""An epilogue in the making: a table of ops in which equal ones are stored once."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from coda_compile.ir.primitives import PRIMITIVES
from coda_compile.ir.sections import Op, Output, Section
from coda_compile.ir.sizes import dtype_name
from coda_compile.passes.fusion.algebra.search import simplified
from coda_compile.passes.fusion.operands import Operand


class Ops:
    """`ops("mul", x, y)` gives the number of the op that multiplies the ops numbered x and y."""

    def __init__(self, keeps_roundings: bool = False) -> None:
        self.table: list[Op] = []
        self.operands: list[Operand] = []
        self._keeps_roundings = keeps_roundings
        self._pinned: set[int] = set()
        self._numbers: dict[str, int] = {}
        self._slots: dict[Any, int] = {}
        self._reads: list[frozenset[int]] = []

    def __call__(self, name: str, *args: int, attrs: tuple[Any, ...] = ()) -> int:
        op = Op(name, tuple(sorted(args)) if PRIMITIVES[name].commutes else args, attrs)
        if (simpler := self._simplify(op)) is not None:
            return simpler
        number = self._numbers.setdefault(repr(op), len(self.table))
        if number == len(self.table):
            self.table.append(op)
            self._reads.append(frozenset(attrs if name == "load" else ()).union(*map(self.reads, args)))
        return number

    def constant(self, number: float) -> int:
        return self("constant", attrs=(float(number),))

    def load(self, operand: Operand) -> int:
        slot = self._slots.setdefault(operand.key, len(self.operands))
        if slot == len(self.operands):
            self.operands.append(operand)
        return self("load", attrs=(slot,))

    def pinned(self, value: int, dtype: torch.dtype) -> int:
        """The value with a rounding that its readers will see."""
        rounded = self("round", value, attrs=(dtype_name(dtype),)) if dtype.itemsize == 2 else value
        self._pinned.add(rounded)
        return rounded

    def reads(self, *values: int) -> frozenset[int]:
        """The slots of the operands that these values depend on."""
        return frozenset().union(*(self._reads[value] for value in values))

    def tiles(self, *values: int) -> set[int]:
        return {slot for slot in self.reads(*values) if self.operands[slot].spec.kind == "tile"}

    def section(
        self, accumulators: int, outputs: Sequence[Output], is_forward: bool = True
    ) -> tuple[Section, list[Operand]]:
        """What the outputs need, simplified. As in Inductor, values are not rounded between ops.

        But a pinned value is used as it would read back, and so is all that a memory pass stores.
        """
        rounded = self._pinned | {x.value for x in outputs if x.traits.is_matrix and not accumulators}
        plain = Ops()
        renamed: dict[int, int] = {}
        for number in self._live([output.value for output in outputs]):
            op = self.table[number]
            args = [renamed[arg] for arg in op.args]
            is_skipped = op.name == "round" and number not in rounded and not self._keeps_roundings
            renamed[number] = args[0] if is_skipped else plain._copy(op, args, self)
        # Rounding makes ties, which the search for a maximum's place must see.
        ranked = {out.value for out in outputs if out.kind.endswith("argmax")}
        finished = [
            dataclasses.replace(out, value=renamed[out.value])
            if out.value in ranked and not out.traits.is_matrix
            else dataclasses.replace(out, value=plain._before_store(renamed[out.value], out))
            for out in outputs
        ]
        exact = {renamed[x] for x in self._pinned if x in renamed}
        exact |= {new.value for old, new in zip(outputs, finished) if new.value != renamed[old.value]}
        final = Ops()
        numbers: dict[int, int] = {}
        for number in plain._live([output.value for output in finished]):
            op = plain.table[number]
            numbers[number] = final._copy(op, [numbers[arg] for arg in op.args], plain)
        finished = [dataclasses.replace(output, value=numbers[output.value]) for output in finished]
        inputs = tuple(operand.spec for operand in final.operands)
        section = Section(accumulators, inputs, tuple(final.table), tuple(finished))
        return simplified(section, [numbers[x] for x in exact if x in numbers], is_forward), final.operands

    def _copy(self, op: Op, args: list[int], source: Ops) -> int:
        return (
            self.load(source.operands[op.attrs[0]])
            if op.name == "load"
            else self(op.name, *args, attrs=op.attrs)
        )

    def _before_store(self, value: int, output: Output) -> int:
        """A store does its own rounding."""
        op = self.table[value]
        return op.args[0] if op.name == "round" and op.attrs == (output.dtype,) else value

    def _live(self, values: list[int]) -> list[int]:
        live = set(values)
        for number in reversed(range(len(self.table))):
            if number in live:
                live.update(self.table[number].args)
        return sorted(live)

    def _simplify(self, op: Op) -> int | None:
        args = [self.table[arg] for arg in op.args]
        if op.name == "mul":
            for one, other in zip(args, reversed(op.args)):
                if one == Op("constant", (), (1.0,)):
                    return other
        if op.name == "round":
            source = args[0]
            is_loaded_so = source.name == "load" and (self.operands[source.attrs[0]].spec.dtype,) == op.attrs
            if is_loaded_so or (source.name, source.attrs) == ("round", op.attrs):
                return op.args[0]
        return None
