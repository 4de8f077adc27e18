"""The part of a graph from a head to its gradient's GEMMs, and whether its rows can be finished apart.

As in `zero_rows`, a tensor's rows are equal runs of its elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch.fx import Node

from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, same_shape, shape
from coda_compile.passes.rules.loss.early_copies import can_copy

_ROW_REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin)
ALONG_ROWS = (aten.gather, aten.scatter, aten.scatter_add)


def row_width(node: Node, rows: Size) -> Size | None:
    """Of a tensor that has one number for each row, or whose last dimension is the row."""
    sizes = shape(node)
    if same(nodes.numel(node), rows):
        return 1
    return sizes[-1] if sizes and same(nodes.numel(node), rows * sizes[-1]) else None


def is_reshape(node: Node) -> bool:
    if is_op(node, aten.select_scatter):
        return same(nodes.numel(arg(node, 1)), nodes.numel(node))
    is_view = is_op(node, *nodes.RESHAPES, aten.alias, aten.detach, aten.select, aten.expand)
    return is_view and same(nodes.numel(arg(node, 0)), nodes.numel(node))


def is_speculation_flag(node: Node) -> bool:
    """The exponent rule's choice of offsets, which each chunk can make for itself."""
    return is_op(node, aten.any) and all(tags.LIKELY_FALSE in user.meta for user in node.users)


class RowRegion:
    """The heads, all that is made from them and is as large, what lies between, and the readers of those."""

    def __init__(self, heads: Sequence[Node]) -> None:
        self.heads, (self.rows, self._columns) = list(heads), shape(heads[0])
        later = set(heads)
        products = [
            x for head in heads for x in nodes.users_through(head, lambda x: x.target is not gemms.MM, later)
        ]
        # What follows from a dgrad or meets it is no part of the loss, even if it is as wide as the logits.
        beyond = nodes.descendants_before(products, heads[0].graph.output_node())
        for node in sorted(filter(self.is_wide, later), reverse=True):
            if nodes.is_backward(node) and not beyond.isdisjoint(node.users):
                beyond.add(node)
        later -= beyond - {*heads}
        wide = list(filter(self.is_wide, later))
        readers = {user for x in wide for user in nodes.consumers(x)}
        ends = {*wide, *readers, *(x for reader in readers for x in self._taken_along(reader))}
        self.nodes = nodes.ancestors_after(ends, min(heads)) & (later | ends)

    def is_wide(self, node: Node) -> bool:
        width = row_width(node, self.rows) if nodes.is_tensor(node) else None
        return width is not None and same(width, self._columns)

    def _taken_along(self, reader: Node) -> list[Node]:
        """The results of `topk`, or a dgrad's row scale, which tells the rows that it may skip."""
        if is_op(reader, aten.topk):
            return list(reader.users)
        steps = [reader]
        while reader.target is gemms.MM and not self.sums_rows(reader) and len(steps[-1].users) == 1:
            steps += steps[-1].users
            is_scaling = is_op(steps[-1], aten.mul) and nodes.is_tensor(factor := arg(steps[-1], 1))
            if not (
                nodes.is_float_cast(steps[-1]) or (is_scaling and same_shape(shape(factor), (self.rows, 1)))
            ):
                break
            if fake(steps[-1]).dtype == fake(reader).dtype:
                return steps
        return []

    @property
    def results(self) -> list[Node]:
        """What the rest of the graph reads."""
        return sorted(x for x in self.nodes if not self.nodes.issuperset(x.users))

    def sums_rows(self, node: Node) -> bool:
        """Whether a node is a sum over all rows: a wgrad, or the gradient of a bias or a temperature."""
        if node.target is gemms.MM:
            return node not in self.heads and gemms.is_transpose(arg(node, 0))
        if not is_op(node, aten.sum) or not self.is_wide(arg(node, 0)):
            return False
        return nodes.reduced_dims(node) >= set(range(len(shape(arg(node, 0))) - 1))

    def _needed(self) -> set[Node]:
        """What the region reads, and what that is made from after the first head."""
        operands = {x for node in self.nodes for x in node.all_input_nodes} - self.nodes
        return nodes.ancestors_after(operands, min(self.heads))

    def earliest_place(self) -> Node:
        """The node before which all that the region reads is there, or can be copied."""
        return max(
            [*self.heads, *(x for x in self._needed() if not can_copy(x) and not nodes.is_tangent(x))]
        ).next

    def check(self) -> None:
        """Raises `Decline` unless each row can be finished without the others."""
        if any(x in self.nodes or (nodes.is_backward(x) and not can_copy(x)) for x in self._needed()):
            raise Decline("the loss needs a product of the logits")
        for node in sorted(self.nodes):
            if "recompute" in node.meta and tags.ADVISED not in node.meta:
                raise Decline("the loss is checkpointed")
            if node.op == "output" or not self.stays_in_rows(node):
                raise Decline(f"{nodes.op_name(node)} joins rows of the logits")

    def stays_in_rows(self, node: Node) -> bool:
        inputs = [x for x in node.all_input_nodes if x in self.nodes]
        if node in self.heads:
            return not inputs and same_shape(shape(node), (self.rows, self._columns))
        if self.sums_rows(node):
            is_over_rows = node.target is not gemms.MM or same(shape(arg(node, 1))[0], self.rows)
            return is_over_rows and self.nodes.isdisjoint(node.users)
        if gemms.is_transpose(node):
            is_left = all(user in self.nodes and self.sums_rows(user) for user in node.users)
            return is_left and all(arg(user, 0) is node for user in node.users)
        if is_speculation_flag(node) or tags.IN_PLACE in node.meta or nodes.is_getitem(node):
            return True
        source: Any = arg(node, 0)
        if is_op(node, aten.topk):
            return self.is_wide(source) and arg(node, 2, "dim", -1) in (-1, len(shape(source)) - 1)
        if not nodes.is_tensor(node) or (width := row_width(node, self.rows)) is None:
            return False
        if is_reshape(node):
            return same(width, row_width(inputs[0], self.rows))
        if nodes.is_pointwise(node) or is_op(node, aten.expand):
            leading = shape(node) if same(width, 1) else (*shape(node)[:-1], 1)
            fits = [same_shape(shape(x), shape(node)) or same_shape(shape(x), leading) for x in inputs]
            return all(is_fit or is_speculation_flag(x) for is_fit, x in zip(fits, inputs))
        if node.target is gemms.MM:
            return inputs == [source] and same(shape(node)[0], self.rows)
        if not nodes.is_tensor(source) or not same(row_width(source, self.rows), (shape(source) or [0])[-1]):
            return False
        if is_op(node, *ALONG_ROWS):
            is_last = arg(node, 1) in (-1, len(shape(source)) - 1) and not node.kwargs
            return is_last and all(
                same_shape(shape(x)[:-1], shape(source)[:-1]) for x in nodes.tensor_inputs(node)
            )
        return nodes.reduces_last(node, *_ROW_REDUCTIONS) or nodes.is_row_argmax(node)
