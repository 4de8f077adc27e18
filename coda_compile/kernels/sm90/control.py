"""Run-time control flow for kernels that are traced as ordinary Python."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import cutlass
from cutlass import Boolean, Int32, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import scf


@contextmanager
def when(condition: Boolean | bool) -> Iterator[None]:
    """Run the block only if the condition holds. Values made inside do not outlive it."""
    if condition is True:
        yield
        return
    branch = scf.IfOp(Boolean(condition).ir_value())
    with ir.InsertionPoint(branch.then_block):
        yield
        scf.YieldOp([])


@contextmanager
def loop(start: Any, stop: Any, step: Any = 1) -> Iterator[Int32]:
    """Run the block for each index of a range, without unrolling."""
    for index in cutlass.for_generate(
        Int32(start), Int32(stop), Int32(step), unroll=cutlass.LoopUnroll(count=1)
    ):
        yield Int32(index)
        cutlass.yield_out()


@contextmanager
def repeat_while(condition: Callable[[], Boolean]) -> Iterator[None]:
    """Run the block as long as the condition holds. They share values through `Variable`s."""
    repeat = scf.WhileOp([], [])
    with ir.InsertionPoint(repeat.before.blocks.append()):
        scf.ConditionOp(Boolean(condition()).ir_value(), [])
    with ir.InsertionPoint(repeat.after.blocks.append()):
        yield
        scf.YieldOp([])


class Variable:
    """An integer register that keeps its value across branches and loop iterations."""

    def __init__(self, value: Any) -> None:
        self._cell = cute.make_rmem_tensor(1, Int32)
        self.set(value)

    def get(self) -> Int32:
        return self._cell[0]

    def set(self, value: Any) -> None:
        self._cell[0] = Int32(value)
