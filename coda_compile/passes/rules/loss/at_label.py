"""`x[m, labels[m]]` for labels [M, k], without `x`: its steps are repeated on those elements alone.

A head's element is a dot product, and may be rounded otherwise than the GEMM's own result.
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from coda_compile.ops.pin import pin
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape


class AtLabel:
    def __init__(
        self, emit: Emitter, columns: Node, head: Node | None = None, known: dict[Node, Node] | None = None
    ) -> None:
        """With a `head`, there is one label in each row."""
        self._emit, self._count = emit.as_glue(), shape(columns)[-1]
        self._head, self._columns = head, self._emit.reshape(columns, [nodes.numel(columns)])
        self._picked = dict(known or {})

    def of(self, node: Any) -> Any:
        if not nodes.is_tensor(node):
            return node
        if node not in self._picked:
            self._picked[node] = self._pick(node)
        return self._picked[node]

    def _pick(self, node: Node) -> Node:
        emit, head = self._emit, self._head
        if head and node is head:
            weights = emit(aten.embedding.default, emit.permute(arg(head, 1), [1, 0]), self._columns)
            product = emit.row_sum(emit(aten.mul.Tensor, emit.cast(arg(head, 0)), emit.cast(weights)))
            # Triton 3.6 fails on a kernel in which this sum meets the norm's.
            return emit(pin, product)
        if nodes.is_transparent(node) or node.target is pin:
            return self.of(arg(node, 0))
        if is_op(node, aten.expand):
            return self.of_operand(arg(node, 0), node)
        if not nodes.is_pointwise(node):
            raise Decline(f"the label's logit cannot be had without {nodes.op_name(node)}")
        return emit(node.target, *(self.of_operand(x, node) for x in node.args), **node.kwargs)

    def of_operand(self, operand: Any, user: Node) -> Any:
        """An operand may broadcast over any of its user's dimensions."""
        if not nodes.is_tensor(operand) or nodes.same_shape(shape(operand), shape(user)):
            return self.of(operand)
        emit, (*leading, width) = self._emit, shape(user)
        if not shape(operand) or same(shape(operand)[-1], 1):
            return self._widened(emit.matrix(emit.expand(operand, [*leading, 1])))
        columns = emit.reshape(self._columns, [*leading, self._count])
        picked = emit(aten.gather.default, emit.expand(operand, [*leading, width]), len(leading), columns)
        return self._widened(emit.matrix(picked))

    def _widened(self, node: Node) -> Node:
        return self._emit.cast(node) if fake(node).is_floating_point() else node
