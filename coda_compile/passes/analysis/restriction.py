"""Repeating a part of a graph on some positions of an axis. The originals stay as they are."""

import operator
from collections.abc import Collection, Mapping, Sequence

from torch.fx import Node, map_arg

from coda_compile.passes.analysis import axes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, arg, aten, is_op, same, shape


class Restriction:
    """`of(node)` is the node's part, in which the axis is one dimension of `count` positions.

    Each of the `steps` is made again from the parts of its operands. Any other node's part is taken from it.
    """

    def __init__(self, count: Size, steps: Collection[Node] = ()) -> None:
        self.count, self.steps = count, steps
        self.parts: dict[tuple[Node, range], Node] = {}

    def axis(self, node: Node) -> range:
        rank = len(shape(node))
        return range(rank - 1, rank)

    def take(self, emit: Emitter, node: Node, dims: range) -> Node:
        raise NotImplementedError

    def repeats(self, node: Node, dims: range) -> bool:
        return node in self.steps

    def emitter(self, node: Node) -> Emitter:
        return Emitter.after(node)

    def whole(self, node: Node) -> Node:
        """An operand that is the same at all positions."""
        return node

    def order(self, rank: int, dims: range) -> list[int]:
        """For each dimension of a part, the original's. The axis goes by its first."""
        return [*range(dims.start + 1), *range(dims.stop, rank)]

    def sizes(self, original: Sequence[Size], dims: range) -> list[Size]:
        count = 1 if same(axes.extent(original, dims), 1) else self.count
        return [count if dim == dims.start else original[dim] for dim in self.order(len(original), dims)]

    def of(self, node: Node, dims: range | None = None) -> Node:
        dims = dims or self.axis(node)
        if (node, dims) not in self.parts:
            make = self.repeat if self.repeats(node, dims) else self.take
            self.parts[node, dims] = make(self.emitter(node), node, dims)
        return self.parts[node, dims]

    def repeat(self, emit: Emitter, node: Node, dims: range, given: Mapping[Node, Node] = {}) -> Node:
        """`given` stands in for the parts of some operands."""
        sizes = self.sizes(axes.sizes_of(node), dims)

        def part(source: Node) -> Node:
            own = axes.behind(node, dims, source) if nodes.is_tensor(source) else None
            return given.get(source) or (self.of(source, own) if own else self.whole(source))

        if source := axes.reshaped(node):
            is_kept = axes.behind(node, dims, source)
            return emit.reshape(part(source), sizes) if is_kept else self.take(emit, node, dims)
        if nodes.is_getitem(node):
            return emit(operator.getitem, self.of(arg(node, 0), dims), arg(node, 1))
        if is_op(node, aten.full):
            return emit.full(sizes, map_arg(arg(node, 1), self.whole), nodes.fake(node).dtype)
        if is_op(node, aten.expand):
            return emit.expand(self.operand(emit, arg(node, 0), node, dims), sizes)
        if is_op(node, *axes.ALONG):
            return self.along(emit, node, axes.behind(node, dims, arg(node, 0)) or dims, given)
        args, kwargs = map_arg(
            (node.args, node.kwargs),
            lambda x: (
                self.operand(emit, x, node, dims, given.get(x)) if nodes.is_pointwise(node) else part(x)
            ),
        )
        return emit(node.target, *args, **kwargs)

    def along(self, emit: Emitter, node: Node, dims: range, given: Mapping[Node, Node] = {}) -> Node:
        """A reduction, a gather or the like, whose operands all have the axis in these dimensions."""
        order = self.order(len(shape(arg(node, 0))), dims)
        mixed = [order.index(dim) for dim in axes.mixed_dims(node) or ()]
        args = [
            *map_arg(
                node.args,
                lambda x: given.get(x) or (self.of(x, dims) if nodes.is_tensor(x) else self.whole(x)),
            )
        ]
        position, _ = axes.ALONG[node.target.overloadpacket]  # type: ignore[union-attr]
        args[position : position + 1] = [mixed if is_op(node, *nodes.REDUCTIONS) else mixed[0]]
        return emit(node.target, *args, **node.kwargs)

    def operand(self, emit: Emitter, node: Node, user: Node, dims: range, part: Node | None = None) -> Node:
        """Of an elementwise user, over whose dimensions it may broadcast."""
        if not nodes.is_tensor(node) or not shape(node):
            return self.whole(node)
        padded = [1] * (len(shape(user)) - len(shape(node))) + list(shape(node))
        if same(axes.extent(padded, dims), 1):
            part = self.whole(node)
        elif own := axes.behind(user, dims, node):
            part = part or self.of(node, own)
        else:
            padded[dims.start : dims.stop] = shape(user)[dims.start : dims.stop]
            part = self.take(emit, emit.expand(self.whole(node), padded), dims)
        sizes = self.sizes(padded, dims)
        while len(sizes) > len(shape(part)) and same(sizes[0], 1):
            del sizes[0]
        return emit.reshape(part, sizes)


class ColumnRun(Restriction):
    """`x[..., start:stop]`."""

    def __init__(self, start: int, stop: int, steps: Collection[Node] = ()) -> None:
        super().__init__(stop - start, steps)
        self.start, self.stop = start, stop

    def take(self, emit: Emitter, node: Node, dims: range) -> Node:
        return emit.slice(node, dims.start, self.start, self.stop)


class RowRun(Restriction):
    """`x.view(samples, length, -1)[:, start:stop]`."""

    def __init__(self, samples: Size, length: Size, start: Size, stop: Size, steps: Collection[Node]) -> None:
        super().__init__(samples * (stop - start), steps)
        self.samples, self.length, self.start, self.stop = samples, length, start, stop

    def axis(self, node: Node) -> range:
        return axes.rows(node, self.samples * self.length) or range(0)

    def take(self, emit: Emitter, node: Node, dims: range) -> Node:
        by_sample = emit.reshape(node, [self.samples, self.length, *shape(node)[dims.stop :]])
        return emit.reshape(emit.slice(by_sample, 1, self.start, self.stop), self.sizes(shape(node), dims))
