"""Labels and masks that a graph computes after its head, copied to a point before that."""

from torch.fx import Node, map_arg

from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter


def can_copy(node: Node) -> bool:
    return node.op == "call_function" and not nodes.is_impure(node) and not nodes.is_op(node, *nodes.GEMMS)


class EarlyCopies:
    """Copies nodes that need no gradient and no GEMM, from either pass, to where `emit` inserts."""

    def __init__(self, emit: Emitter, stand_ins: dict[Node, Node] | None = None) -> None:
        self._emit, self.before = emit, emit.before
        self._copies = dict(stand_ins or {})

    def of(self, node: Node) -> Node:
        if node in self._copies:
            return self._copies[node]
        if nodes.is_tangent(node):
            raise Decline("the labels depend on a gradient")
        if node < self.before:
            return node
        if not can_copy(node):
            raise Decline("the labels are computed after the logits")
        args, kwargs = map_arg((node.args, node.kwargs), self.of)
        self._copies[node] = self._emit(node.target, *args, **kwargs)
        self._copies[node].meta |= {tags.GLUE: True} if tags.GLUE in node.meta else {}
        return self._copies[node]
