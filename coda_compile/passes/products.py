"""A matrix as a product of factors, seen through casts and views."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx import Node

from coda_compile.passes import nodes
from coda_compile.passes.emit import Emitter
from coda_compile.passes.nodes import arg, aten, is_op, is_tensor, same, same_shape, shape

Kind = Literal["full", "row", "column", "scalar"]
SEALED = "coda_sealed"  # tags a product that stands for a GEMM's result, and is never opened up


@dataclass(frozen=True)
class Factor:
    value: Any  # a node or a number
    kind: Kind
    power: int = 1

    @property
    def identity(self) -> tuple[Any, str, int]:
        """Equal for factors with the same value, however they are cast."""
        value = as_centred(self) or (nodes.origin(self.value) if is_tensor(self.value) else self.value)
        return value, self.kind, self.power


def as_centred(factor: Factor) -> tuple[Node, Node] | None:
    """The matrix and the row values of a factor that is the one less the other."""
    node = nodes.origin(factor.value) if factor.kind == "full" else None
    if node is None or not nodes.is_float_arithmetic(node, aten.sub):
        return None
    matrix, rows = (classify(operand, shape(node)) for operand in node.args)
    if matrix and rows and (matrix.kind, rows.kind) == ("full", "row"):
        return nodes.origin(matrix.value), nodes.origin(rows.value)
    return None


def classify(operand: Any, sizes: Sequence[nodes.Size]) -> Factor | None:
    """How an operand varies over a result of these sizes, read as a matrix."""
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


def factors(node: Node, worth_opening: Callable[[list[Factor]], bool] = lambda parts: True) -> list[Factor]:
    """A product is opened up only if `worth_opening` likes what is inside."""
    product = nodes.origin(node)
    parts: list[Factor] = []
    if nodes.is_float_arithmetic(product, aten.neg):
        parts = [*factors(arg(product, 0), worth_opening), Factor(-1, "scalar")]
    if nodes.is_float_arithmetic(product, aten.mul, aten.div) and SEALED not in product.meta:
        for operand, power in zip(product.args, (1, -1 if is_op(product, aten.div) else 1)):
            factor = classify(operand, shape(product))
            if factor is None:
                return [Factor(nodes.narrowest(node), "full")]
            inner = factors(factor.value, worth_opening) if factor.kind == "full" else [factor]
            parts += [Factor(part.value, part.kind, part.power * power) for part in inner]
    return parts if parts and worth_opening(parts) else [Factor(nodes.narrowest(node), "full")]


def multiply(emit: Emitter, start: Node, parts: Sequence[Factor], power: int = 1) -> Node:
    """A float32 matrix times the product of these factors, to a power of 1 or -1."""
    for part in parts:
        operand = part.value
        if is_tensor(operand):
            operand = emit.cast(emit.matrix(operand) if shape(operand) else operand)
        start = emit(aten.mul.Tensor if part.power == power else aten.div.Tensor, start, operand)
    return start
