"""How an operand broadcasts over its user, read as a matrix [M, N]."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.nodes import arg, aten, is_op, is_tensor, same, same_shape, shape

Kind = Literal["full", "row", "column", "scalar"]  # [M, N], [M, 1], [N], or one number


@dataclass(frozen=True)
class Factor:
    value: Any  # a node or a number
    kind: Kind
    power: int = 1


def classify(operand: Any, sizes: Sequence[nodes.Size]) -> Factor | None:
    """None if it varies in another way, such as by sample."""
    while is_op(operand, aten.expand):
        operand = arg(operand, 0)
    if not is_tensor(operand):
        return Factor(operand, "scalar")
    own = (1,) * (len(sizes) - len(shape(operand))) + shape(operand)
    if same(nodes.numel(operand), 1):
        return Factor(operand, "scalar")
    if same_shape(own, sizes):
        return Factor(operand, "full")
    if same_shape(own, (*sizes[:-1], 1)):
        return Factor(operand, "row")
    return Factor(operand, "column") if all(same(size, 1) for size in own[:-1]) else None
