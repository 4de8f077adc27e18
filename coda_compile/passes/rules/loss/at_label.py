"""`x[m, labels[m]]` for labels [M, k], without `x`: its steps are repeated on those elements alone.

A head's element is a dot product, and may be rounded otherwise than the GEMM's own result.
"""

from collections.abc import Mapping

from torch.fx import Node

from coda_compile.ops.pin import pin
from coda_compile.passes.analysis.restriction import Restriction
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape


class AtLabel(Restriction):
    """Each part is a matrix [M, k]."""

    def __init__(
        self, emit: Emitter, columns: Node, head: Node | None = None, known: Mapping[Node, Node] = {}
    ) -> None:
        """With a `head`, there is one label in each row."""
        super().__init__(shape(columns)[-1])
        self._emit = emit.as_glue()
        self._head, self._columns = head, self._emit.reshape(columns, [nodes.numel(columns)])
        self.parts |= {(node, self.axis(node)): part for node, part in known.items()}

    def emitter(self, node: Node) -> Emitter:
        return self._emit

    def repeats(self, node: Node, dims: range) -> bool:
        return nodes.is_elementwise(node) or is_op(node, aten.expand)

    def take(self, emit: Emitter, node: Node, dims: range) -> Node:
        if node is not self._head:
            raise Decline(f"the label's logit cannot be had without {nodes.op_name(node)}")
        weights = emit(aten.embedding.default, emit.permute(arg(node, 1), [1, 0]), self._columns)
        product = emit.row_sum(emit(aten.mul.Tensor, emit.cast(arg(node, 0)), emit.cast(weights)))
        # Triton 3.6 fails on a kernel in which this sum meets the norm's.
        return emit(pin, product)

    def repeat(self, emit: Emitter, node: Node, dims: range, given: Mapping[Node, Node] = {}) -> Node:
        if nodes.is_transparent(node) or node.target is pin:
            return self.of(arg(node, 0))
        return (
            self.of_operand(arg(node, 0), node)
            if is_op(node, aten.expand)
            else super().repeat(emit, node, dims)
        )

    def operand(self, emit: Emitter, node: Node, user: Node, dims: range, part: Node | None = None) -> Node:
        return self.of_operand(node, user) if nodes.is_tensor(node) else node

    def of_operand(self, operand: Node, user: Node) -> Node:
        """An operand may broadcast over any of its user's dimensions."""
        if nodes.same_shape(shape(operand), shape(user)):
            return self.of(operand)
        emit, (*leading, width) = self._emit, shape(user)
        if not shape(operand) or same(shape(operand)[-1], 1):
            return self._widened(emit.matrix(emit.expand(operand, [*leading, 1])))
        columns = emit.reshape(self._columns, [*leading, self.count])
        picked = emit(aten.gather.default, emit.expand(operand, [*leading, width]), len(leading), columns)
        return self._widened(emit.matrix(picked))

    def _widened(self, node: Node) -> Node:
        return self._emit.cast(node) if fake(node).is_floating_point() else node
