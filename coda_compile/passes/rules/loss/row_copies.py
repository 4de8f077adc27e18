"""Copies of a `RowRegion` for some of its rows. Each is a matrix, whatever shape the original has."""

from __future__ import annotations

import operator

from torch.fx import Node, map_arg

from coda_compile.ops.pin import pin
from coda_compile.ops.sequencing import after
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, shape
from coda_compile.passes.rules.loss.early_copies import EarlyCopies
from coda_compile.passes.rules.loss.row_regions import (
    ALONG_ROWS,
    RowRegion,
    is_reshape,
    is_speculation_flag,
    row_width,
)


class RowChunk:
    """Copies of a region's nodes for the rows from `start` to `stop`. They wait for `earlier`."""

    def __init__(
        self,
        region: RowRegion,
        early: EarlyCopies,
        before: Node,
        start: Size,
        stop: Size,
        earlier: list[Node],
    ) -> None:
        self._region, self._early, self._before = region, early, before
        self._start, self._stop, self._earlier = start, stop, earlier
        self._copies: dict[Node, Node] = {}

    def of(self, node: Node) -> Node:
        if node not in self._copies:
            is_copied = node in self._region.nodes or self._is_made_on_the_fly(node)
            self._copies[node] = self._copy(node) if is_copied else self._slice(self._early.of(node))
        return self._copies[node]

    def emitter(self, like: Node) -> Emitter:
        own = {key: value for key, value in like.meta.items() if key.startswith(tags.PREFIX)}
        emit = Emitter(self._before, like if nodes.is_tensor(like) else arg(like, 0), **own)
        for key in ("partitioner_tag", "recompute", "ac_graph_id", tags.ADVISED):
            emit.tags.pop(key, None)
        return emit

    def _is_made_on_the_fly(self, node: Node) -> bool:
        """A one-hot must not be made whole, and a row's mask must show for the row to be skipped."""
        width = row_width(node, self._region.rows)
        if width is None or node.target is pin or not (same(width, 1) or self._region.is_wide(node)):
            return False
        if is_reshape(node):
            return same(width, row_width(arg(node, int(is_op(node, aten.select_scatter))), self._region.rows))
        is_scatter = is_op(node, *ALONG_ROWS[1:]) and self._region.stays_in_rows(node)
        return nodes.is_pointwise(node) or is_op(node, aten.expand, aten.full) or is_scatter

    def _slice(self, whole: Node) -> Node:
        emit, rows = self.emitter(whole).as_glue(), self._region.rows
        matrix = emit.reshape(whole, [rows, row_width(whole, rows)])
        return emit(aten.slice.Tensor, matrix, 0, self._start, self._stop)

    def _operand(self, operand: Node, user: Node) -> Node:
        """Of an elementwise user, over whose dimensions it may broadcast."""
        if operand in self._region.nodes:
            return self.of(operand)
        if not nodes.is_tensor(operand) or not shape(operand):
            return self._early.of(operand)
        emit, is_row = self.emitter(user).as_glue(), same(row_width(user, self._region.rows), 1)
        columns = 1 if is_row else shape(operand)[-1]
        if same(nodes.numel(operand), columns):
            return emit.reshape(self._early.of(operand), [columns])
        sizes = shape(user) if is_row else (*shape(user)[:-1], columns)
        if same(nodes.numel(operand), self._region.rows * columns):
            return self.of(operand)
        return self._slice(emit.expand(self._early.of(operand), sizes))

    def _copy(self, node: Node) -> Node:
        region, emit, source = self._region, self.emitter(node), arg(node, 0)
        count = self._stop - self._start
        if node.target is gemms.MM:
            return self._gemm(emit, node)
        if region.sums_rows(node):
            is_all = same(nodes.numel(node), 1)
            return emit(aten.sum.dim_IntList, emit.cast(self.of(source)), [0, 1] if is_all else [0], True)
        if is_speculation_flag(node):
            return emit(node.target, self.of(source))
        if tags.IN_PLACE in node.meta:
            rows = emit.reshape(emit.arange(count), [count, 1])
            return emit(node.target, self.of(source), [rows, self.of(arg(node, 1)[1])], self.of(arg(node, 2)))
        if nodes.is_getitem(node):
            return emit(operator.getitem, self.of(source), arg(node, 1))
        if is_op(node, aten.topk):
            return emit(node.target, self.of(source), arg(node, 1), 1, *node.args[3:], **node.kwargs)
        if is_reshape(node):
            return self.of(arg(node, int(is_op(node, aten.select_scatter))))
        sizes = count, row_width(node, region.rows)
        if is_op(node, aten.full):
            return emit.full(sizes, map_arg(arg(node, 1), self._early.of), fake(node).dtype)
        if is_op(node, aten.expand):
            return emit.expand(self._operand(source, node), sizes)
        if nodes.is_pointwise(node):
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: self._operand(x, node))
            return emit.expand(emit(node.target, *args, **kwargs), sizes)
        if is_op(node, *ALONG_ROWS):
            return emit(node.target, self.of(source), 1, *map_arg(node.args[2:], self.of))
        return emit(
            node.target, self.of(source), 1 if nodes.is_row_argmax(node) else [1], True, **node.kwargs
        )

    def _gemm(self, emit: Emitter, gemm: Node) -> Node:
        left, right = arg(gemm, 0), arg(gemm, 1)
        emit.tags[tags.KEEP_APART] = True
        if self._region.sums_rows(gemm):
            emit.tags |= {tags.EARLY_WEIGHT_GRADIENT: True, tags.NEEDS_OUR_KERNEL: True}
            return emit(gemms.MM, emit.permute(self.of(arg(left, 0)), [1, 0]), self.of(right))
        rows = self.of(left)
        if gemm in self._region.heads and self._earlier:
            rows = self.emitter(gemm).as_glue()(after, rows, self._earlier)
        return emit(gemms.MM, rows, self._early.of(right))
