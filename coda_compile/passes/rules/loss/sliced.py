"""A loss on some of the logits' rows, as on `logits[:, :-1]` or in a loop over samples, gets its own head.

`(x @ W)[rows] = x[rows] @ W`. The gradient is zero outside those rows, so the backward GEMMs need only them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, Node

from coda_compile.passes.analysis.heads import is_row_view, readers_of_rows
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.broadcasts import classify
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.guards import holds
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, shape
from coda_compile.passes.rules.loss.shares import add_share

_FROM_VALUES = "which rows of the logits the loss takes depends on tensor values, so all are computed"
_JOINS = (aten.slice_scatter.default, aten.select_scatter.default, aten.cat.default)


def _from_the_front(start: Size, size: Size) -> Size:
    """Where a slice begins, as one formula for every call."""
    if holds(start >= 0):
        return start
    if holds(start < 0) and holds(size + start >= 0):
        return size + start
    if holds(size + start < 0):
        return 0
    raise Decline(_FROM_VALUES)


@dataclass(frozen=True)
class _Rows:
    """`x.view(samples, length, -1)[:, start:stop]`, as a matrix."""

    name: str  # symbolic sizes cannot be hashed
    samples: Size = field(compare=False)
    length: Size = field(compare=False)
    start: Size = field(compare=False)
    stop: Size = field(compare=False)

    @staticmethod
    def along(sizes: tuple[Size, ...], dim: int, start: Any, count: Size) -> _Rows:
        start = _from_the_front(start.meta["val"] if isinstance(start, Node) else start or 0, sizes[dim])
        inner = math.prod(sizes[dim + 1 : -1])
        bounds = math.prod(sizes[:dim]), sizes[dim] * inner, start * inner, (start + count) * inner
        return _Rows(str(bounds), *bounds)

    def take(self, emit: Emitter, whole: Node) -> Node:
        by_sample = emit.reshape(whole, [self.samples, self.length, shape(whole)[-1]])
        return emit.matrix(emit.slice(by_sample, 1, self.start, self.stop))

    def put(self, emit: Emitter, part: Node) -> Node:
        """Among rows of zeros."""
        zeros = emit.full([self.samples, self.length, shape(part)[-1]], 0, fake(part).dtype)
        by_sample = emit.reshape(part, [self.samples, self.stop - self.start, shape(part)[-1]])
        return emit(aten.slice_scatter.default, zeros, by_sample, 1, self.start, self.stop)


Parts = dict[_Rows, Node]  # a matrix that is the sum of these, each among rows of zeros


def slice_before_heads(graph: Graph, context: Context) -> None:
    pending = [gemm for gemm in gemms.eligible(graph, context) if not nodes.is_backward(gemm)]
    while pending:
        gemm = pending.pop()
        if gemm.target is gemms.MM and any(nodes.reduces_last(x, aten.amax) for x in readers_of_rows(gemm)):
            with context.attempt(gemm):
                pending += _Slicing(gemm, context).run()


def _rows_of(node: Node) -> _Rows:
    """That a slice or a selection takes, or that its gradient fills."""
    first = 1 + is_op(node, *nodes.JOINS)
    sizes = shape(arg(node, 0))
    dim = arg(node, first, "dim", 0) % len(sizes)
    part = arg(node, 1) if is_op(node, *nodes.JOINS) else node
    count = shape(part)[dim] if len(shape(part)) == len(sizes) else 1
    return _Rows.along(sizes, dim, arg(node, first + 1, "start"), count)


def _is_row_step(node: Node) -> bool:
    """Whether each row of a node follows from the same row of its operands."""
    if nodes.is_elementwise(node):
        return True
    return nodes.reduces_last(node, aten.amax, aten.sum, aten.mean) and bool(arg(node, 2, "keepdim"))


class _Slicing:
    def __init__(self, head: Node, context: Context) -> None:
        self._head, self._context = head, context
        self._family = {head}
        self._taken: dict[tuple[Node, _Rows], Node] = {}
        self._placed: dict[Node, Parts | None] = {}

    def run(self) -> list[Node]:
        """Returns the new heads, whose rows may be sliced again."""
        readers = sorted(nodes.users_through(self._head, _is_row_step, self._family))
        views = [x for x in readers if is_row_view(x) and not nodes.is_backward(x)]
        if not views:
            return []
        if any(map(nodes.is_data_dependent, views)):
            raise Decline(_FROM_VALUES)
        if not all(holds(nodes.numel(view) > 0) for view in views):
            raise Decline("the loss takes an empty slice of the logits")
        parts = dict.fromkeys(map(_rows_of, views))
        tokens, width = shape(arg(self._head, 0))
        if not self._context.cost.splits_head(len(parts), tokens, width):
            raise Decline("the loop over the logits has too many steps; take the loss of all rows at once")
        results = {x: Emitter(x).like(self._take(arg(x, 0), _rows_of(x)), x) for x in views}
        for use in self._uses_of_gradients():
            if result := self._by_parts(use):
                results[use] = Emitter(use).like(result, use)
        if others := [x for x in readers if x not in results and not self._ends_in(x, results)]:
            reader = "the caller" if others[0].op == "output" else nodes.op_name(others[0])
            raise Decline(f"the loss takes only some rows of the logits, but {reader} reads all of them")
        for old, new in results.items():
            old.replace_all_uses_with(new)
        heads = [self._taken[self._head, rows] for rows in parts]
        self._context.rewrote(self._head, "loss", "rows are sliced before the head instead of after it")
        self._head.graph.eliminate_dead_code()
        return [head for head in heads if not head._erased and gemms.is_eligible(head, self._context)]

    @staticmethod
    def _ends_in(reader: Node, results: dict[Node, Node]) -> bool:
        return gemms.is_transpose(reader) and all(user in results for user in reader.users)

    def _uses_of_gradients(self) -> list[Node]:
        """The GEMMs and sums that read a gradient which was put together from parts."""
        rows, columns = shape(self._head)
        found: set[Node] = set()
        for join in nodes.find(self._head.graph, *_JOINS):
            is_logit_sized = same(nodes.numel(join), rows * columns) and same(shape(join)[-1], columns)
            if nodes.is_backward(join) and is_logit_sized:
                found.update(nodes.users_through(join, lambda x: _is_row_step(x) or gemms.is_transpose(x)))
        return sorted(use for use in found if is_op(use, aten.sum, aten.mm))

    def _by_parts(self, use: Node) -> Node | None:
        emit = Emitter(use)

        def total(parts: Parts, share: Callable[[_Rows, Node], Node]) -> Node:
            return emit.total([emit.cast(share(*part)) for part in parts.items()])

        if is_op(use, aten.sum) and nodes.reduced_dims(use) == set(range(len(shape(arg(use, 0))) - 1)):
            parts = self._parts(arg(use, 0))
            return total(parts, lambda _, x: emit(aten.sum.dim_IntList, emit.cast(x), [0])) if parts else None
        if use.target is not gemms.MM:
            return None
        left, right = arg(use, 0), arg(use, 1)
        if parts := self._parts(left):
            return total(parts, lambda rows, x: rows.put(emit, emit(gemms.MM, x, right)))
        if not gemms.is_transpose(left):
            return None

        def weight_gradient(pairs: list[tuple[Node, Node]]) -> Node:
            own = Emitter(use)
            own.tags |= {tags.SHARE: True} if len(pairs) > 1 else {}
            result = None
            for transposed, other in pairs:
                result = add_share(emit, result, own(gemms.MM, emit.permute(transposed, [1, 0]), other))
            assert result
            return result

        if parts := self._parts(arg(left, 0)):
            return weight_gradient([(x, self._take(right, rows)) for rows, x in parts.items()])
        if parts := self._parts(right):
            return weight_gradient([(self._take(arg(left, 0), rows), x) for rows, x in parts.items()])
        return None

    def _take(self, node: Node, rows: _Rows) -> Node:
        if (node, rows) not in self._taken:
            emit = Emitter.after(node)
            if node is self._head:
                part = emit(gemms.MM, self._take(arg(node, 0), rows), arg(node, 1))
            elif node not in self._family:
                part = rows.take(emit, node)
            else:
                part = self._repeat(node, rows, {})
            self._taken[node, rows] = part
        return self._taken[node, rows]

    def _repeat(self, node: Node, rows: _Rows, known: dict[Node, Node]) -> Node:
        """The same step on some rows. `known` has those of some operands."""

        def operand(x: Any) -> Any:
            if not nodes.is_tensor(x) or not shape(x):
                return x
            if x in known:
                return known[x]
            factor = classify(x, shape(node))
            if factor and factor.kind in ("column", "scalar"):
                return Emitter(node).matrix(factor.value)
            if nodes.same_shape(shape(x)[:-1], shape(node)[:-1]):
                return self._take(x, rows)
            return rows.take(Emitter(node), Emitter(node).expand(x, [*shape(node)[:-1], shape(x)[-1]]))

        if nodes.is_pointwise(node) and not is_op(node, *nodes.COPIES):
            operands = list(map(operand, node.args))
            return Emitter.after(node)(node.target, *operands, **node.kwargs)
        source = known.get(arg(node, 0)) or self._take(arg(node, 0), rows)
        if nodes.is_transparent(node):
            return source
        return Emitter.after(node)(node.target, source, [1], True, **node.kwargs)

    def _parts(self, node: Any) -> Parts | None:
        if not nodes.is_tensor(node) or not nodes.is_backward(node) or len(shape(node)) < 2:
            return None
        if node not in self._placed:
            self._placed[node] = self._split(node)
        return self._placed[node]

    def _split(self, node: Node) -> Parts | None:
        emit, sizes = Emitter.after(node), shape(node)
        if node.target in _JOINS:
            dim = arg(node, 1 if is_op(node, aten.cat) else 2, "dim", 0) % len(sizes)
            if dim == len(sizes) - 1 or arg(node, 5, "step", 1) != 1:
                return None
            if not is_op(node, aten.cat):
                is_alone = nodes.constant_of(arg(node, 0)) == 0
                return {_rows_of(node): emit.matrix(arg(node, 1))} if is_alone else None
            parts, start = {}, 0
            for part in arg(node, 0):
                if nodes.constant_of(part) != 0:
                    parts[_Rows.along(sizes, dim, start, shape(part)[dim])] = emit.matrix(part)
                start += shape(part)[dim]
            return parts
        if nodes.is_float_arithmetic(node, aten.add, aten.sub):
            return self._split_sum(node)
        is_linear = nodes.is_transparent(node) or is_op(node, aten.neg, aten.mul, aten.div, aten.sum)
        for source in node.args[: 1 + is_op(node, aten.mul)] if is_linear and _is_row_step(node) else ():
            is_aligned = nodes.is_transparent(node) or (
                nodes.is_tensor(source) and nodes.same_shape(shape(source)[:-1], sizes[:-1])  # type: ignore[arg-type]
            )
            if is_aligned and node.args.count(source) == 1 and (found := self._parts(source)):
                return {rows: self._repeat(node, rows, {source: x}) for rows, x in found.items()}  # type: ignore[dict-item]
        return None

    def _split_sum(self, node: Node) -> Parts | None:
        first, second = (self._parts(x) for x in node.args)
        if not (
            first and second and all(nodes.same_shape(shape(x), shape(node)) for x in node.all_input_nodes)
        ):
            return None
        emit, parts = Emitter.after(node), dict(first)
        for rows, part in second.items():
            if rows in parts:
                parts[rows] = emit(node.target, parts[rows], part)
            else:
                parts[rows] = emit(aten.neg.default, part) if is_op(node, aten.sub) else part
        return {rows: emit.cast(part, fake(node).dtype) for rows, part in parts.items()}
