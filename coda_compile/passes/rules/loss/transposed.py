"""A softmax over a middle dimension, as of `logits.transpose(1, 2)`, becomes one over the last dimension."""

from __future__ import annotations

import math
from typing import Any

from torch.fx import Graph, Node

from coda_compile.passes.analysis.heads import readers_of_rows
from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, shape

_INDEXED = (aten.gather, aten.scatter, aten.scatter_add)


def move_classes_last(graph: Graph, context: Context) -> None:
    for gemm in gemms.eligible(graph, context):
        for reader in () if nodes.is_backward(gemm) else readers_of_rows(gemm):
            if is_op(reader, aten.permute) and not nodes.is_backward(reader):
                with context.attempt(gemm):
                    if _Turning(reader).run():
                        context.rewrote(gemm, "loss", "the softmax runs over the last dimension again")


def _order(node: Node) -> list[int]:
    return [dim % len(shape(node)) for dim in arg(node, 1)]


def _moved_last(rank: int, axis: int) -> list[int]:
    return [*range(axis), *range(axis + 1, rank), axis]


def _same_axis(source: Node, axis: int, reshaped: Node) -> int | None:
    """The dimension of a reshaped tensor that is a given one of its source."""
    outer, size, sizes = math.prod(shape(source)[:axis]), shape(source)[axis], shape(reshaped)
    found = (dim for dim, own in enumerate(sizes) if same(own, size) and same(math.prod(sizes[:dim]), outer))
    return next(found, None)


def _runs_along(node: Node, axis: int) -> bool:
    if is_op(node, aten.amax, aten.sum, aten.mean):
        return nodes.reduced_dims(node) == {axis}
    return is_op(node, *_INDEXED) and arg(node, 1) % len(shape(node)) == axis


def _permuted(emit: Emitter, node: Node, order: list[int]) -> Node:
    """A reshape where only dimensions of size 1 move, since other rules see through those."""
    moved = [dim for dim in order if not same(shape(node)[dim], 1)]
    if moved == sorted(moved):
        return emit.reshape(node, [shape(node)[dim] for dim in order])
    return emit.permute(node, order)


class _Turning:
    """Makes copies of nodes in which the axis of the classes is the last."""

    def __init__(self, transpose: Node) -> None:
        self._start = transpose
        self._copies: dict[tuple[Node, int], Node] = {}

    def run(self) -> bool:
        ends, obstacles = self._ends()
        if not any(is_op(end, aten.amax) for end in ends):
            return False
        if obstacles:
            raise Decline(f"{nodes.op_name(obstacles[0])} reads the transposed logits, so they stay so")
        results = {end: self._turned_back(end, axis) for end, axis in ends.items()}
        for end, result in results.items():
            end.replace_all_uses_with(result)
        return True

    def _ends(self) -> tuple[dict[Node, int], list[Node]]:
        """The nodes that reduce the transposed logits or turn them back, with the axis of their input."""
        order = _order(self._start)
        axes, ends, obstacles = {self._start: order.index(len(order) - 1)}, {}, []
        if order[-1] == len(order) - 1:
            return {}, []
        for node in self._start.graph.nodes:
            source = next((x for x in node.all_input_nodes if x in axes), None)
            if source is None or is_op(node, aten.sym_size):
                continue
            axis = axes[source]
            if nodes.is_pointwise(node):
                axes[node] = axis + len(shape(node)) - len(shape(source))
            elif is_op(node, *nodes.RESHAPES) and (own := _same_axis(source, axis, node)) is not None:
                axes[node] = own
            elif source is arg(node, 0) and (is_op(node, aten.permute) or _runs_along(node, axis)):
                ends[node] = axis
            else:
                obstacles.append(node)
        return ends, obstacles

    def _turned_back(self, end: Node, axis: int) -> Node:
        rank = len(shape(arg(end, 0)))
        if is_op(end, aten.permute):
            order = [_moved_last(rank, axis).index(dim) for dim in _order(end)]
            return Emitter(end).permute(self._turned(arg(end, 0), axis), order)
        if len(shape(end)) < rank:
            return self._along_last(end, axis)
        copy = self._turned(end, axis)
        order = [_moved_last(rank, axis).index(dim) for dim in range(rank)]
        return _permuted(Emitter.after(copy), copy, order)

    def _turned(self, node: Node, axis: int) -> Node:
        if (node, axis) not in self._copies:
            self._copies[node, axis] = self._copy(node, axis)
        return self._copies[node, axis]

    def _copy(self, node: Node, axis: int) -> Node:
        emit, order = Emitter.after(node), _moved_last(len(shape(node)), axis)
        sizes: list[Size] = [shape(node)[dim] for dim in order]
        if is_op(node, *nodes.COPIES):
            return self._turned(arg(node, 0), axis)
        if is_op(node, aten.permute):
            return emit.permute(arg(node, 0), [_order(node)[dim] for dim in order])
        if is_op(node, aten.full):
            return emit.full(sizes, arg(node, 1), fake(node).dtype)
        if is_op(node, *nodes.RESHAPES) and not same(sizes[-1], 1):
            if (own := _same_axis(node, axis, arg(node, 0))) is not None:
                return emit.reshape(self._turned(arg(node, 0), own), sizes)
        elif nodes.is_pointwise(node):
            return emit(node.target, *(self._operand(x, node, axis) for x in node.args), **node.kwargs)
        elif _runs_along(node, axis) and len(shape(node)) == len(shape(arg(node, 0))):
            return self._along_last(node, axis)
        return _permuted(emit, node, order)

    def _along_last(self, node: Node, axis: int) -> Node:
        source, _, *rest = node.args
        others = [self._operand(x, node, axis) for x in rest]
        last = -1 if is_op(node, *_INDEXED) else [-1]
        return Emitter.after(node)(node.target, self._turned(source, axis), last, *others, **node.kwargs)  # type: ignore[arg-type]

    def _operand(self, operand: Any, user: Node, axis: int) -> Any:
        if not nodes.is_tensor(operand) or not shape(operand):
            return operand
        if missing := len(shape(user)) - len(shape(operand)):
            emit = Emitter(user)
            padded = emit.reshape(operand, [1] * missing + list(shape(operand)))
            return emit.permute(padded, _moved_last(len(shape(user)), axis))
        return self._turned(operand, axis)
