"""A mask's formula as the steps that an attention kernel takes, and the tables that it reads."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from coda_compile.ir.sizes import dtype_name
from coda_compile.ops.mask_formula import AXES, KEY, QUERY, MaskFormula, Step
from coda_compile.passes.analysis.masks.formula import Element, element
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.nodes import aten, fake, is_op

_SUMS = (aten.add, aten.sub, aten.neg, aten.abs)
_OTHERS = (
    *(aten.logical_and, aten.logical_or, aten.logical_xor, aten.logical_not, aten.where),
    *(aten.bitwise_and, aten.bitwise_or, aten.bitwise_xor, aten.bitwise_not),
    *(aten.mul, aten.minimum, aten.maximum),
)
_LARGEST_INDEX = 2**28


@dataclass(frozen=True)
class _Value:
    """With a `bound` on its size, an integer is held in 32 bits, whatever its type in the graph."""

    step: int
    dtype: torch.dtype
    bound: int | None = None


def read(mask: Node) -> tuple[MaskFormula, list[Element]]:
    """A tensor that varies along both queries and keys is a table only if its formula cannot be read."""
    reader = _Reader(follows_steps=True)
    result = reader.value(element(mask, AXES))
    # The kernels stage a tile of each such table in shared memory, which has room for one of booleans.
    if sum(fake(table.node).element_size() for table in reader.tables if is_dense(table)) > 1:
        reader = _Reader(follows_steps=False)
        result = reader.value(element(mask, AXES))
    assert result.step == len(reader.steps) - 1
    return MaskFormula(tuple(reader.steps)), reader.tables


def is_dense(table: Element) -> bool:
    return QUERY in table.at and KEY in table.at


class _Reader:
    def __init__(self, follows_steps: bool) -> None:
        self._follows_steps = follows_steps
        self.steps: list[Step] = []
        self.tables: list[Element] = []
        self._values: dict[Element, _Value] = {}

    def value(self, read: Element) -> _Value:
        if read not in self._values:
            self._values[read] = self._read(read)
        return self._values[read]

    def _add(self, step: Step, dtype: torch.dtype, bound: int | None = None) -> _Value:
        self.steps.append(step)
        return _Value(len(self.steps) - 1, dtype, bound)

    def _read(self, read: Element) -> _Value:
        (node, axes), dtype = read, fake(read.node).dtype
        if _is_number(read.constant):
            return self._add(("constant", read.constant, dtype_name(dtype)), dtype)
        if nodes.is_counting(node) and axes[0] is not None:
            return self._add(("index", axes[0]), torch.int32, _LARGEST_INDEX)
        # What is small and depends on data is computed once, and not in each block.
        if self._follows_steps and _is_step(node) and (is_dense(read) or _is_index_sum(node)):
            return self._step(read)
        self.tables.append(read)
        return self._add(
            ("table", len(self.tables) - 1, tuple(x for x in axes if x is not None) or (0,)), dtype
        )

    def _step(self, read: Element) -> _Value:
        node, dtype = read.node, fake(read.node).dtype
        operands: list[Any] = [self.value(x) if isinstance(x, Element) else x for x in read.operands]
        if node.target is nodes.CAST:
            return self._cast(operands[0], dtype)
        bounds = [x.bound if isinstance(x, _Value) else abs(x) if type(x) is int else None for x in operands]
        total = None if None in bounds else sum(filter(None, bounds))
        if total is not None and total < 2**31 and is_op(node, *nodes.COMPARISONS, *_SUMS):
            dtype, bound = (dtype, None) if is_op(node, *nodes.COMPARISONS) else (torch.int32, total)
        else:
            # Types are promoted here, since in a kernel every operand is a scalar.
            given: list[Any] = [fake(x) if isinstance(x, Node) else x for x in node.args]
            common = torch.result_type(*given) if is_op(node, *nodes.COMPARISONS) else dtype
            first, bound = int(is_op(node, aten.where)), None
            operands[first:] = [
                self._cast(x, common) if isinstance(x, _Value) else x for x in operands[first:]
            ]
        name = str(node.target).removeprefix("aten.")
        return self._add((name, *((x.step,) if isinstance(x, _Value) else x for x in operands)), dtype, bound)

    def _cast(self, value: _Value, dtype: torch.dtype) -> _Value:
        if value.dtype == dtype:
            return value
        return self._add(("cast", value.step, dtype_name(dtype)), dtype)


def _is_number(value: Any) -> bool:
    return isinstance(value, (bool, int, float))


def _is_step(node: Node) -> bool:
    if node.target is nodes.CAST:
        return True
    is_known = is_op(node, *nodes.COMPARISONS, *_SUMS, *_OTHERS) and not node.kwargs
    return is_known and all(_is_number(x) or _is_in_reach(x, node) for x in node.args)


def _is_in_reach(operand: Any, node: Node) -> bool:
    """A scalar on the CPU may meet tensors on a GPU, but a kernel cannot read it."""
    if not nodes.is_tensor(operand):
        return False
    return fake(operand).device == fake(node).device or is_op(operand, *nodes.CONSTANTS)


def _is_index_sum(node: Node) -> bool:
    """Match an index plus constants."""
    while is_op(node, *nodes.VIEWS, *_SUMS) and len(node.all_input_nodes) >= 1:
        if is_op(node, *_SUMS) and len(node.all_input_nodes) > 1:
            return False
        node = node.all_input_nodes[0]
    return nodes.is_counting(node)
