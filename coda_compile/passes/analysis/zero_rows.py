"""Which rows of a tensor are zero, as told by masks with one entry for each row.

A tensor's rows are equal runs of its elements in row-major order, so reshapes keep them. A row counts as zero
if it is a product with zero, even where the other factor is not finite.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from coda_compile.ops.pin import pin
from coda_compile.passes.analysis import axes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, same_shape, shape

_KEEP_ZEROS = (*nodes.VIEWS, *nodes.JOINS, aten.sum, aten.mean, aten.amax, aten.mm)


class Mask(NamedTuple):
    """A row is live if `node` is not all zero there, or with `is_inverted`, if it is."""

    node: Node
    is_inverted: bool = False

    def emit_live_rows(self, emit: Emitter, rows: Size) -> Node:
        """As booleans, [M]."""
        values = self.node
        if not same(nodes.numel(values), rows):
            matrix = emit.reshape(values, [rows, nodes.numel(values) // rows])
            values = emit.row_sum(emit(aten.abs.default, emit.cast(matrix)))
        if self.is_inverted or fake(values).dtype != torch.bool:
            values = emit(aten.eq.Scalar if self.is_inverted else aten.ne.Scalar, values, 0)
        return emit.reshape(values, [rows])


Masks = frozenset[Mask]


class ZeroRows:
    """For each tensor, masks such that a row is zero unless it is live in one of them.

    Call `visit` on the nodes in the graph's order.
    """

    def __init__(self, rows: Size) -> None:
        self.rows = rows
        self._masks: dict[Node, Masks] = {}
        self._gradients: set[Node] = set()

    def of(self, node: Node) -> Masks | None:
        return self._masks.get(node)

    def visit(self, node: Node) -> None:
        if nodes.is_tangent(node) or not self._gradients.isdisjoint(node.all_input_nodes):
            self._gradients.add(node)
        if nodes.is_tensor(node) and (masks := self._derive(node)) is not None:
            self._masks[node] = masks

    def scan(self, node: Node) -> None:
        """Make a tensor its own mask, at the price of reading it."""
        self._masks[node] = frozenset([Mask(node)])

    def is_gradient(self, node: Node) -> bool:
        return node in self._gradients

    def is_aligned(self, operand: Node, user: Node) -> bool:
        return axes.keeps_rows(user, [operand], self.rows)

    def keeps_zero_rows(self, node: Node) -> bool:
        """Whether a view, join, reduction or GEMM gives a row of zeros for one in its first operand."""
        is_pick = is_op(node, aten.gather) and nodes.picks_one_column(node)
        return (is_pick or is_op(node, *_KEEP_ZEROS)) and self.is_aligned(node.all_input_nodes[0], node)

    def _derive(self, node: Node) -> Masks | None:
        if nodes.constant_of(node) == 0:
            return frozenset()
        if not (fake(node).is_floating_point() or is_op(node, *nodes.RESHAPES, aten.expand)):
            return frozenset([Mask(node)]) if same(nodes.numel(node), self.rows) else None
        if is_op(node, *nodes.COPIES, aten.neg) or node.target in (nodes.CAST, pin):
            return self.of(arg(node, 0))
        if is_op(node, aten.mul, aten.div):
            factors = node.args[: 1 + is_op(node, aten.mul)]
            # A norm's statistic is cheap to look at, whatever it was made from.
            return _fewest(self._of_operand(x, node) for x in factors) or _fewest(
                self._as_own_mask(x, node) for x in factors
            )
        if is_op(node, aten.add, aten.sub):
            return _union(self._of_term(x, node) for x in node.args[:2])
        if node.target is aten.where.self:
            return self._of_choice(node)
        if not self.keeps_zero_rows(node):
            return None
        if is_op(node, *nodes.JOINS):
            return _union(map(self.of, nodes.tensor_inputs(node)))
        return self.of(arg(node, 0))

    def _of_operand(self, operand: Any, user: Node) -> Masks | None:
        if nodes.constant_of(operand) == 0:
            return frozenset()
        return self.of(operand) if nodes.is_tensor(operand) and self.is_aligned(operand, user) else None

    def _of_term(self, operand: Any, user: Node) -> Masks | None:
        masks = self._of_operand(operand, user)
        return self._as_own_mask(operand, user) if masks is None else masks

    def _as_own_mask(self, operand: Any, user: Node) -> Masks | None:
        """A gradient with one number for each row, where it meets a whole matrix."""
        while is_op(operand, aten.expand) and self.is_aligned(operand, user):
            operand, user = arg(operand, 0), operand
        if (
            not nodes.is_tensor(operand)
            or not self.is_gradient(operand)
            or not self.is_aligned(operand, user)
        ):
            return None
        is_spread = same(nodes.numel(operand), self.rows) and not same(nodes.numel(user), self.rows)
        return frozenset([Mask(operand)]) if is_spread and self._is_statistic(operand) else None

    def _is_statistic(self, node: Node) -> bool:
        """Whether it follows from a row sum, unlike the gradient of a mean, which is never zero."""
        return any(is_op(x, *nodes.REDUCTIONS) and self.is_gradient(x) for x in nodes.light_ancestors(node))

    def _of_choice(self, node: Node) -> Masks | None:
        condition = arg(node, 0)
        when_set, when_clear = (self._of_operand(x, node) for x in node.args[1:])
        found = [_union([when_set, when_clear])]
        if same(nodes.numel(condition), self.rows) and self.is_aligned(condition, node):
            for other, is_inverted in ((when_clear, False), (when_set, True)):
                found.append(frozenset([Mask(condition, is_inverted)]) if other == frozenset() else None)
        return _fewest(found)


def _union(terms: Iterable[Masks | None]) -> Masks | None:
    found: Masks = frozenset()
    for masks in terms:
        if masks is None:
            return None
        found |= masks
    return found


def _fewest(choices: Iterable[Masks | None]) -> Masks | None:
    return min((masks for masks in choices if masks is not None), key=len, default=None)


def row_scalings(gemm: Node) -> list[tuple[Node, Node]]:
    """Each product that all of a GEMM's result goes into, with its other factor, of shape [M, 1].

    Only sums and products come before it. So where that factor is zero, any finite result will do.
    """
    found, node = [], gemm
    while len(node.users) == 1:
        (user,) = node.users
        is_affine = (
            nodes.is_float_arithmetic(user, aten.add, aten.sub, aten.mul) and user.args.count(node) == 1
        )
        if not (nodes.is_transparent(user) or (is_affine and same_shape(shape(user), shape(node)))):
            break
        for factor in nodes.tensor_inputs(user) if is_op(user, aten.mul) else ():
            if factor is not node and same_shape(shape(factor), (*shape(user)[:-1], 1)):
                found.append((user, factor))
        node = user
    return found
