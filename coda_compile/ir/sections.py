"""An epilogue: its inputs, its steps and its outputs."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from coda_compile.ir import fp8
from coda_compile.ir.kinds import INPUT_KINDS, OUTPUT_KINDS, InputKind, OutputKind
from coda_compile.ir.primitives import PRIMITIVES, Primitive


@dataclass(frozen=True)
class Input:
    kind: str  # a key of `INPUT_KINDS`
    dtype: str
    period: int = 0  # in columns

    @property
    def traits(self) -> InputKind:
        return INPUT_KINDS[self.kind]


@dataclass(frozen=True)
class Output:
    kind: str  # a key of `OUTPUT_KINDS`
    value: int  # the number of the op that it is made from
    dtype: str = "float32"
    period: int = 0

    @property
    def traits(self) -> OutputKind:
        return OUTPUT_KINDS[self.kind]

    @staticmethod
    def in_fp8(form: fp8.Form, value: int) -> list[Output]:
        """The bytes, and the scales."""
        return [
            Output(form.data, value, fp8.BYTES, fp8.BLOCK),
            Output(form.scales, value, "float32", fp8.BLOCK),
        ]


@dataclass(frozen=True)
class Op:
    name: str  # a key of `PRIMITIVES`
    args: tuple[int, ...] = ()  # the numbers of earlier ops
    attrs: tuple[Any, ...] = ()  # compile-time constants

    @property
    def traits(self) -> Primitive:
        return PRIMITIVES[self.name]

    @property
    def period(self) -> int:
        return self.attrs[-1] if self.traits.has_period else 0


@dataclass(frozen=True)
class Section:
    """Output columns that share one epilogue. Each of its accumulators has weights of its own."""

    accumulators: int
    inputs: tuple[Input, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Output, ...]

    @property
    def period(self) -> int:
        """The number of columns that a tile must not split."""
        parts: list[Input | Output] = [*self.inputs, *self.outputs]
        periods = [op.period for op in self.ops] + [part.period for part in parts if part.traits.is_grouped]
        return math.lcm(*filter(None, periods))

    def adding_to_result(self) -> Section:
        """Its one output, plus a last input of the same kind and type."""
        (output,), count = self.outputs, len(self.ops)
        ops = *self.ops, Op("load", (), (len(self.inputs),)), Op("add", (output.value, count))
        inputs = *self.inputs, Input(output.kind, output.dtype)
        return Section(self.accumulators, inputs, ops, (Output(output.kind, count + 1, output.dtype),))

    @property
    def matrix_inputs(self) -> list[Input]:
        return [operand for operand in self.inputs if operand.traits.is_matrix]

    @property
    def matrix_outputs(self) -> list[Output]:
        return [output for output in self.outputs if output.traits.is_matrix]

    @property
    def fp8_outputs(self) -> list[Output]:
        return [output for output in self.outputs if output.traits.fp8_height]
