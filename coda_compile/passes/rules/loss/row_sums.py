"""Sums over a row of the logits that need no pass over them.

A softmax's backward sums its incoming gradient over each row. That gradient is a sum of products, such as
`a * one_hot + b * p + c * p * log(p)` with `a`, `b` and `c` of shape [M, 1]. The first two terms sum to `a`
and `b`. The forward pass has already summed the third, since the loss contains it.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from coda_compile.passes.analysis.heads import PROBABILITIES
from coda_compile.passes.graph import nodes, products, tags
from coda_compile.passes.graph.broadcasts import Factor, classify
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, fake, shape
from coda_compile.passes.rules.loss.top_k import is_sparse


def _split(operand: Any, sizes: Sequence[nodes.Size]) -> tuple[list[Factor], list[Factor]] | None:
    """The factors that vary along a row, and those that do not."""
    if (whole := classify(operand, sizes)) is None:
        return None
    parts = products.factors(whole.value) if whole.kind == "full" else [whole]
    wide = [part for part in parts if part.kind in ("full", "column")]
    return wide, [part for part in parts if part.kind in ("row", "scalar")]


def _key(parts: Sequence[Factor]) -> Counter[tuple[Node, int]]:
    return Counter((nodes.origin(part.value), part.power) for part in parts)


class RowSums:
    def __init__(self, emit: Emitter, total: Node) -> None:
        self._emit, self._total = emit, total

    def of(self, operand: Any, sizes: Sequence[nodes.Size], carried: Sequence[Factor] = ()) -> Node | None:
        """The sum of `operand * carried` over the last dimension, as [M, 1] or [1, 1]."""
        if (split := _split(operand, sizes)) is None:
            return None
        wide, narrow = split
        total = self._of_product([*wide, *carried], sizes)
        return products.multiply(self._emit, total, narrow) if total else None

    def _of_product(self, parts: list[Factor], sizes: Sequence[nodes.Size]) -> Node | None:
        emit = self._emit
        if all(part.kind == "column" for part in parts):
            return emit.row_sum(products.multiply(emit, emit.full([1, sizes[-1]], 1), parts))
        if len(parts) == 1 and parts[0].power == 1 and tags.ONE_HOT in nodes.origin(parts[0].value).meta:
            return emit.cast(emit.matrix(arg(nodes.origin(parts[0].value), 1)))
        if len(parts) == 1 and parts[0].power == 1 and is_sparse(scatter := nodes.origin(parts[0].value)):
            return emit.row_sum(emit.cast(emit.matrix(arg(scatter, 3))))
        if nodes.is_backward(self._total) and (known := self._known(parts)):
            return known
        for index, part in enumerate(parts):
            node, others = nodes.origin(part.value), parts[:index] + parts[index + 1 :]
            if (
                part.kind != "full"
                or part.power != 1
                or not nodes.is_float_arithmetic(node, aten.add, aten.sub)
            ):
                continue
            if others and not nodes.is_backward(node):
                continue  # opening a difference of log-probabilities would make its terms cancel
            totals = [self.of(x, shape(node), others) for x in node.args]
            return None if None in totals else emit(getattr(aten, nodes.op_name(node)).Tensor, *totals)
        return None

    def _known(self, parts: list[Factor]) -> Node | None:
        """A softmax sums to one, and other products may have been summed in the forward pass."""
        if len(parts) == 1 and parts[0].power == 1 and PROBABILITIES.match(parts[0].value):
            return self._emit.full([1, 1], 1)
        for total in filter(_is_forward_sum, nodes.find(self._total.graph, aten.sum.dim_IntList)):
            wide, narrow = _split(arg(total, 0), shape(arg(total, 0))) or ([], [])
            can_divide = all(isinstance(x.value, (int, float)) and x.value for x in narrow)
            if can_divide and _key(wide) == _key(parts):
                column = self._emit.reshape(total, [nodes.numel(total), 1])
                return products.multiply(self._emit, column, narrow, -1)
        return None


def _is_forward_sum(total: Node) -> bool:
    """In float32: a rounded one would not cancel against the elements that it is subtracted from."""
    is_wide = fake(total).dtype == torch.float32
    return is_wide and not nodes.is_backward(total) and nodes.reduces_last(total, aten.sum)
