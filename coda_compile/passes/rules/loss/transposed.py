"""A softmax over a middle dimension, as of `logits.transpose(1, 2)`, becomes one over the last dimension."""

from collections.abc import Mapping, Sequence

from torch.fx import Graph, Node

from coda_compile.passes.analysis import axes
from coda_compile.passes.analysis.heads import readers_of_rows
from coda_compile.passes.analysis.restriction import Restriction
from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.graph.nodes import Size, arg, aten, is_op, same, shape

_ALONG_CLASSES = (aten.amax, aten.sum, aten.mean, aten.gather, aten.scatter, aten.scatter_add)


def move_classes_last(graph: Graph, context: Context) -> None:
    for gemm in gemms.eligible(graph, context, gemms.may_be_a_head):
        for reader in () if nodes.is_backward(gemm) else readers_of_rows(gemm):
            if is_op(reader, aten.permute) and not nodes.is_backward(reader):
                with context.attempt(gemm):
                    if _Turning(reader).run():
                        context.rewrote(gemm, "loss", "the softmax runs over the last dimension again")


def _runs_along(node: Node, axis: int) -> bool:
    return is_op(node, *_ALONG_CLASSES) and axes.mixed_dims(node) == [axis]


def _permuted(emit: Emitter, node: Node, order: list[int]) -> Node:
    """A reshape where only dimensions of size 1 move, since other rules see through those."""
    moved = [dim for dim in order if not same(shape(node)[dim], 1)]
    if moved == sorted(moved):
        return emit.reshape(node, [shape(node)[dim] for dim in order])
    return emit.permute(node, order)


class _Turning(Restriction):
    """It keeps all the classes, and makes them the last dimension."""

    def __init__(self, transpose: Node) -> None:
        super().__init__(shape(arg(transpose, 0))[-1])
        self._start = transpose

    def run(self) -> bool:
        ends, obstacles = self._ends()
        if not any(is_op(end, aten.amax) for end in ends):
            return False
        if obstacles:
            raise Decline(f"{nodes.op_name(obstacles[0])} reads the transposed logits, so they stay so")
        results = {end: self._turned_back(end, dims) for end, dims in ends.items()}
        for end, result in results.items():
            end.replace_all_uses_with(result)
        return True

    def _ends(self) -> tuple[dict[Node, range], list[Node]]:
        """The nodes that reduce the transposed logits or turn them back, with the axis of their input."""
        logits, ends, obstacles = arg(self._start, 0), {}, []
        first = axes.ahead(self._start, logits, self.axis(logits))
        if not first or first == self.axis(logits):
            return {}, []
        classes = {self._start: first}
        for node in self._start.graph.nodes:
            source = next((x for x in node.all_input_nodes if x in classes), None)
            if source is None or is_op(node, aten.sym_size):
                continue
            is_step = nodes.is_pointwise(node) or is_op(node, *nodes.RESHAPES)
            if is_step and (dims := axes.ahead(node, source, classes[source])):
                classes[node] = dims
            elif source is arg(node, 0) and (
                is_op(node, aten.permute) or _runs_along(node, classes[source].start)
            ):
                ends[node] = classes[source]
            else:
                obstacles.append(node)
        return ends, obstacles

    def _turned_back(self, end: Node, dims: range) -> Node:
        order = self.order(len(shape(arg(end, 0))), dims)
        if is_op(end, aten.permute):
            back = [order.index(dim % len(order)) for dim in arg(end, 1)]
            return Emitter(end).permute(self.of(arg(end, 0), dims), back)
        if len(shape(end)) < len(order):
            return self.along(self.emitter(end), end, dims)
        copy = self.of(end, dims)
        return _permuted(Emitter.after(copy), copy, inverse(order))

    def order(self, rank: int, dims: range) -> list[int]:
        return [*range(dims.start), *range(dims.stop, rank), dims.start]

    def sizes(self, original: Sequence[Size], dims: range) -> list[Size]:
        return [original[dim] for dim in self.order(len(original), dims)]

    def repeats(self, node: Node, dims: range) -> bool:
        if is_op(node, *nodes.RESHAPES):
            return len(axes.behind(node, dims, arg(node, 0)) or ()) == 1
        is_along = _runs_along(node, dims.start) and len(shape(node)) == len(shape(arg(node, 0)))
        return is_along or nodes.is_pointwise(node) or is_op(node, aten.full, *nodes.COPIES)

    def take(self, emit: Emitter, node: Node, dims: range) -> Node:
        order = self.order(len(shape(node)), dims)
        if is_op(node, aten.permute):
            return emit.permute(arg(node, 0), [arg(node, 1)[dim] % len(order) for dim in order])
        return _permuted(emit, node, order)

    def repeat(self, emit: Emitter, node: Node, dims: range, given: Mapping[Node, Node] = {}) -> Node:
        return self.of(arg(node, 0), dims) if is_op(node, *nodes.COPIES) else super().repeat(emit, node, dims)

    def operand(self, emit: Emitter, node: Node, user: Node, dims: range, part: Node | None = None) -> Node:
        """A statistic over the classes is made again too."""
        is_alike = nodes.is_tensor(node) and len(shape(node)) == len(shape(user))
        return self.of(node, dims) if is_alike else super().operand(emit, node, user, dims)
