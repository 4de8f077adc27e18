"""Finding a place in the graph's order for one launch that replaces many nodes."""

from collections.abc import Iterable, Sequence

from torch.fx import Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import is_op

# GEMMs and attentions that may move ahead of a launch; more would keep its operands alive for too long.
_MOST_OVERTAKERS = 3
NEEDS_WHOLE_RESULT = "it needs a value that is computed from the whole of the GEMM's result"


class Schedule:
    """The launch takes the place of its first root. What it reads from further on moves ahead of it."""

    def __init__(self, roots: Sequence[Node], mutations: Sequence[Node]) -> None:
        self.roots = set(roots)
        self.point = min(roots)
        self._fence = next((node for node in mutations if self.point < node), None)
        self._ready: set[Node] = set()

    def check_reach(self, node: Node) -> None:
        if self._fence and not node < self._fence:
            raise Decline(f"{nodes.op_name(self._fence)} changes a tensor in between")

    def check_ready(self, operands: Iterable[Node]) -> None:
        """Raises `Decline` unless these can all be computed before the launch."""
        found: set[Node] = set()
        pending, overtakers = list(operands), 0
        while pending:
            node = pending.pop()
            if node < self.point or node in self._ready or node in found:
                continue
            if node in self.roots:
                raise Decline(NEEDS_WHOLE_RESULT)
            self.check_reach(node)
            overtakers += _is_heavy(node)
            if overtakers > _MOST_OVERTAKERS or nodes.is_impure(node):
                raise Decline("its other operand is computed much later than the GEMM")
            found.add(node)
            pending += node.all_input_nodes
        self._ready |= found

    def is_ready(self, operands: Iterable[Node]) -> bool:
        try:
            self.check_ready(operands)
        except Decline:
            return False
        return True

    def is_read_soon(self, node: Node) -> bool:
        """Whether no attention lies before its first reader, or it would wait through a layer's peak."""
        step, reader = self.point, min(nodes.consumers(node), default=self.point)
        while step < reader and not nodes.is_attention(step):
            step = step.next
        return not step < reader

    def hoist(self, operands: Iterable[Node]) -> None:
        for node in sorted(nodes.ancestors_after(operands, self.point)):
            self.point.prepend(node)


def _is_heavy(node: Node) -> bool:
    return is_op(node, *nodes.GEMMS) or nodes.is_attention(node)
