"""A loss on some of the logits' rows, as on `logits[:, :-1]` or in a loop over samples, gets its own head.

`(x @ W)[rows] = x[rows] @ W`. The gradient is zero outside those rows, so the backward GEMMs need only them.
"""

import math
from collections.abc import Callable
from typing import Any

from torch.fx import Graph, Node

from coda_compile.passes.analysis import axes
from coda_compile.passes.analysis.heads import has_row_maxima, is_row_view
from coda_compile.passes.analysis.restriction import RowRun
from coda_compile.passes.graph import gemms, nodes, tags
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


def _put(emit: Emitter, part: Node, rows: RowRun) -> Node:
    """Among rows of zeros."""
    zeros = emit.full([rows.samples, rows.length, shape(part)[-1]], 0, fake(part).dtype)
    by_sample = emit.reshape(part, [rows.samples, rows.stop - rows.start, shape(part)[-1]])
    return emit(aten.slice_scatter.default, zeros, by_sample, 1, rows.start, rows.stop)


def _step(rows: RowRun, node: Node, source: Node, part: Node) -> Node:
    """A linear step, on one of the parts that its source is the sum of."""
    emit = Emitter.after(node)
    part = emit.reshape(part, rows.sizes(shape(source), rows.axis(source)))
    return emit.matrix(rows.repeat(emit, node, rows.axis(node), {source: part}))


Parts = dict[RowRun, Node]  # a matrix that is the sum of these, each among rows of zeros


def slice_before_heads(graph: Graph, context: Context) -> None:
    pending = [
        gemm for gemm in gemms.eligible(graph, context, gemms.may_be_a_head) if not nodes.is_backward(gemm)
    ]
    while pending:
        gemm = pending.pop()
        if gemm.target is gemms.MM and has_row_maxima(gemm):
            with context.attempt(gemm):
                pending += _Slicing(gemm, context).run()


class _Slicing:
    def __init__(self, head: Node, context: Context) -> None:
        self._head, self._context, self._count = head, context, shape(head)[0]
        self._family = {head}
        self._runs: dict[str, RowRun] = {}
        self._placed: dict[Node, Parts | None] = {}

    def run(self) -> list[Node]:
        """Returns the new heads, whose rows may be sliced again."""
        readers = sorted(nodes.users_through(self._head, self._is_row_step, self._family))
        views = [x for x in readers if is_row_view(x) and not nodes.is_backward(x)]
        if not views:
            return []
        if any(map(nodes.is_data_dependent, views)):
            raise Decline(_FROM_VALUES)
        if not all(holds(nodes.numel(view) > 0) for view in views):
            raise Decline("the loss takes an empty slice of the logits")
        parts = dict.fromkeys(map(self._rows_of, views))
        tokens, width = shape(arg(self._head, 0))
        if not self._context.cost.splits_head(len(parts), tokens, width):
            raise Decline("the loop over the logits has too many steps; take the loss of all rows at once")
        results = {x: Emitter(x).like(self._rows_of(x).of(arg(x, 0)), x) for x in views}
        for use in self._uses_of_gradients():
            if result := self._by_parts(use):
                results[use] = Emitter(use).like(result, use)
        if others := [x for x in readers if x not in results and not self._ends_in(x, results)]:
            reader = "the caller" if others[0].op == "output" else nodes.op_name(others[0])
            raise Decline(f"the loss takes only some rows of the logits, but {reader} reads all of them")
        for old, new in results.items():
            old.replace_all_uses_with(new)
        heads = [rows.of(self._head) for rows in parts]
        self._context.rewrote(self._head, "loss", "rows are sliced before the head instead of after it")
        self._head.graph.eliminate_dead_code()
        return [head for head in heads if not head._erased and gemms.may_be_a_head(head, self._context)]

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
                found.update(
                    nodes.users_through(join, lambda x: self._is_row_step(x) or gemms.is_transpose(x))
                )
        return sorted(use for use in found if is_op(use, aten.sum, aten.mm))

    def _by_parts(self, use: Node) -> Node | None:
        emit = Emitter(use)

        def total(parts: Parts, share: Callable[[RowRun, Node], Node]) -> Node:
            return emit.total([emit.cast(share(*part)) for part in parts.items()])

        if is_op(use, aten.sum) and nodes.reduced_dims(use) == set(range(len(shape(arg(use, 0))) - 1)):
            parts = self._parts(arg(use, 0))
            return total(parts, lambda _, x: emit(aten.sum.dim_IntList, emit.cast(x), [0])) if parts else None
        if use.target is not gemms.MM:
            return None
        left, right = arg(use, 0), arg(use, 1)
        if parts := self._parts(left):
            return total(parts, lambda rows, x: _put(emit, emit(gemms.MM, x, right), rows))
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
            return weight_gradient([(x, rows.of(right)) for rows, x in parts.items()])
        if parts := self._parts(right):
            return weight_gradient([(rows.of(arg(left, 0)), x) for rows, x in parts.items()])
        return None

    def _along(self, sizes: tuple[Size, ...], dim: int, start: Any, count: Size) -> RowRun:
        start = _from_the_front(start.meta["val"] if isinstance(start, Node) else start or 0, sizes[dim])
        inner = math.prod(sizes[dim + 1 : -1])
        bounds = math.prod(sizes[:dim]), sizes[dim] * inner, start * inner, (start + count) * inner
        # Symbolic sizes cannot be hashed.
        return self._runs.setdefault(str(bounds), RowRun(*bounds, self._family))

    def _rows_of(self, node: Node) -> RowRun:
        """That a slice or a selection takes, or that its gradient fills."""
        first = 1 + is_op(node, *nodes.JOINS)
        sizes = shape(arg(node, 0))
        dim = arg(node, first, "dim", 0) % len(sizes)
        part = arg(node, 1) if is_op(node, *nodes.JOINS) else node
        count = shape(part)[dim] if len(shape(part)) == len(sizes) else 1
        return self._along(sizes, dim, arg(node, first + 1, "start"), count)

    def _is_row_step(self, node: Node) -> bool:
        is_statistic = nodes.reduces_last(node, aten.amax, aten.sum, aten.mean) and arg(node, 2, "keepdim")
        if not (is_statistic or nodes.is_elementwise(node)) or not axes.rows(node, self._count):
            return False
        return axes.keeps_rows(node, [x for x in nodes.tensor_inputs(node) if x in self._family], self._count)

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
                return {self._rows_of(node): emit.matrix(arg(node, 1))} if is_alone else None
            parts, start = {}, 0
            for part in arg(node, 0):
                if nodes.constant_of(part) != 0:
                    parts[self._along(sizes, dim, start, shape(part)[dim])] = emit.matrix(part)
                start += shape(part)[dim]
            return parts
        if nodes.is_float_arithmetic(node, aten.add, aten.sub):
            return self._split_sum(node)
        is_linear = nodes.is_transparent(node) or is_op(node, aten.neg, aten.mul, aten.div, aten.sum)
        sources: Any = node.args[: 1 + is_op(node, aten.mul)]
        for source in sources if is_linear and self._is_row_step(node) else ():
            is_aligned = nodes.is_tensor(source) and axes.keeps_rows(node, [source], self._count)
            if is_aligned and node.args.count(source) == 1 and (found := self._parts(source)):
                return {rows: _step(rows, node, source, x) for rows, x in found.items()}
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
