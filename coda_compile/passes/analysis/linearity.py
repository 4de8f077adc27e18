"""Whether part of a backward pass is proportional to one number, the gradient of a scalar output."""

from collections.abc import Collection

from torch.fx import Node

from coda_compile.ops.pin import pin
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import arg, aten, is_op

# Operators, and the positions of the arguments in which they are linear together.
_LINEAR_IN = (
    ((*nodes.VIEWS, *nodes.COPIES, aten.neg, aten.sum, aten.mean, aten.div, aten.gather, aten.index), (0,)),
    ((aten.add, aten.sub, aten.slice_scatter, aten.select_scatter), (0, 1)),
    ((aten.where,), (1, 2)),
    ((aten.constant_pad_nd,), (0, 2)),
    ((aten.scatter, aten.scatter_add), (0, 3)),
    ((aten.index_put,), (0, 2)),
)


def proportional_nodes(results: Collection[Node]) -> tuple[Node, set[Node]]:
    """The only tangent behind `results`, and all nodes between them. Each is a multiple of it."""
    behind = sorted(nodes.ancestors_after(results, next(iter(next(iter(results)).graph.nodes))))
    tangents = list(filter(nodes.is_tangent, behind))
    if len(tangents) != 1 or nodes.shape(tangents[0]):
        raise Decline("the gradient does not come from one scalar")
    found = set(tangents)
    for node in behind:
        if not found.isdisjoint(node.all_input_nodes):
            if not _is_linear(node, found):
                raise Decline(f"{nodes.op_name(node)} is not linear in the gradient")
            found.add(node)
    return tangents[0], found


def _is_linear(node: Node, multiples: set[Node]) -> bool:
    """Autograd's formulas all are, but a custom backward may clip or threshold a gradient."""
    if (
        not nodes.is_tensor(node)
        or not nodes.fake(node).is_floating_point()
        or "rounding_mode" in node.kwargs
    ):
        return False
    varying = {index for index, x in enumerate(node.args) if isinstance(x, Node) and x in multiples}
    if is_op(node, aten.mul, aten.mm) or node.target in (nodes.CAST, pin):
        return len(varying) == 1
    for packets, positions in _LINEAR_IN:
        if is_op(node, *packets):
            others = [arg(node, index, "value", 0) for index in positions if index not in varying]
            return (
                bool(varying) and varying <= {*positions} and all(nodes.constant_of(x) == 0 for x in others)
            )
    return False
