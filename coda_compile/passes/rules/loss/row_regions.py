"""The part of a graph from a head to its gradient's GEMMs, and whether its rows can be finished apart."""

from collections.abc import Sequence
from itertools import filterfalse

from torch.fx import Node

from coda_compile.passes.analysis import axes
from coda_compile.passes.graph import gemms, nodes, saving, tags
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, same_shape, shape
from coda_compile.passes.rules.loss.early_copies import can_copy

_REPEATABLE = (
    *(aten.sum, aten.mean, aten.amax, aten.amin, aten.argmax, aten.topk),
    *(aten.gather, aten.scatter, aten.scatter_add),
)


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
        is_sized = nodes.is_tensor(node) and same(nodes.numel(node), self.rows * self._columns)
        return is_sized and same(shape(node)[-1], self._columns)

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
            if saving.is_binding(node):
                raise Decline("the loss is checkpointed")
            if node.op == "output" or not self._stays_in_rows(node):
                raise Decline(f"{nodes.op_name(node)} joins rows of the logits")

    def _stays_in_rows(self, node: Node) -> bool:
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
        if not (nodes.is_tensor(node) or is_op(node, aten.topk)) or not axes.rows(node, self.rows):
            return False
        if is_op(node, *_REPEATABLE):
            return axes.keeps_rows(node, nodes.tensor_inputs(node), self.rows)
        is_step = axes.reshaped(node) or nodes.is_pointwise(node) or is_op(node, aten.expand, aten.mm)
        return bool(is_step) and axes.keeps_rows(node, filterfalse(is_speculation_flag, inputs), self.rows)
