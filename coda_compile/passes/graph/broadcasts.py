"""How an operand broadcasts over its user, read as a matrix [M, N]."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_compile.ir.kinds import ROW_BLOCK
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.guards import holds
from coda_compile.passes.graph.nodes import aten, is_op, is_tensor, same, same_shape, shape, static
from coda_compile.torch_internals import has_declared_range

# [M, N]; [M, 1]; [N]; one number; or [B, 1, N] where the user is [B, S, N]
Kind = Literal["full", "row", "column", "scalar", "sample"]


@dataclass(frozen=True)
class Factor:
    value: Any  # a node or a number
    kind: Kind
    power: int = 1


def classify(operand: Any, sizes: Sequence[nodes.Size], by_sample: bool = False) -> Factor | None:
    """None if it varies in another way. Only callers that ask are told of the kind "sample"."""
    operand = nodes.strip(operand, lambda x: is_op(x, aten.expand))
    if not is_tensor(operand):
        return Factor(operand, "scalar")
    own = (1,) * (len(sizes) - len(shape(operand))) + shape(operand)
    if same(nodes.numel(operand), 1):
        return Factor(operand, "scalar")
    if same_shape(own, sizes):
        return Factor(operand, "full")
    if same_shape(own, (*sizes[:-1], 1)):
        return Factor(operand, "row")
    if all(same(size, 1) for size in own[:-1]):
        return Factor(operand, "column")
    return Factor(operand, "sample") if by_sample and _is_by_sample(own, sizes) else None


def _is_by_sample(own: Sequence[nodes.Size], sizes: Sequence[nodes.Size]) -> bool:
    """A length that changes gets a guard, on which the backward pass can then count too."""
    outer = next(count for count in range(len(own)) if all(same(size, 1) for size in own[count:-1]))
    if not same_shape((*own[:outer], own[-1]), (*sizes[:outer], sizes[-1])):
        return False
    length = math.prod(sizes[outer:-1])
    is_declared = static(length) is None and has_declared_range(length)
    return (is_declared or holds(length >= ROW_BLOCK)) and statically_known_true(length >= ROW_BLOCK)
