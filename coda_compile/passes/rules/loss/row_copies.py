"""Copies of a `RowRegion` for some of its rows."""

from collections.abc import Mapping

from torch.fx import Node

from coda_compile.ops.pin import pin
from coda_compile.ops.sequencing import after
from coda_compile.passes.analysis import axes
from coda_compile.passes.analysis.restriction import RowRun
from coda_compile.passes.graph import gemms, nodes, saving, tags
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, arg, aten, is_op, same, shape
from coda_compile.passes.rules.loss.early_copies import EarlyCopies
from coda_compile.passes.rules.loss.row_regions import RowRegion, is_speculation_flag


class RowChunk(RowRun):
    """Its head waits for the `earlier` nodes."""

    def __init__(
        self, region: RowRegion, early: EarlyCopies, start: Size, stop: Size, earlier: list[Node]
    ) -> None:
        super().__init__(1, region.rows, start, stop, region.nodes)
        self._region, self._early, self._earlier = region, early, earlier

    def emitter(self, node: Node) -> Emitter:
        own = {key: value for key, value in node.meta.items() if key.startswith(tags.PREFIX)}
        emit = Emitter(self._early.before, node if nodes.is_tensor(node) else arg(node, 0), **own)
        emit.tags.pop("partitioner_tag", None)
        saving.forget(emit.tags)
        return emit

    def whole(self, node: Node) -> Node:
        return self.of(node) if node in self.steps else self._early.of(node)

    def take(self, emit: Emitter, node: Node, dims: range) -> Node:
        return super().take(emit.as_glue(), self._early.of(node), dims)

    def repeats(self, node: Node, dims: range) -> bool:
        """A one-hot must not be made whole, and a row's mask must show for the row to be skipped."""
        if node in self.steps:
            return True
        if node.target is pin or not (same(nodes.numel(node), self.length) or self._region.is_wide(node)):
            return False
        if is_op(node, aten.scatter, aten.scatter_add):
            return axes.keeps_rows(node, nodes.tensor_inputs(node), self.length)
        return bool(axes.reshaped(node)) or nodes.is_pointwise(node) or is_op(node, aten.expand, aten.full)

    def repeat(self, emit: Emitter, node: Node, dims: range, given: Mapping[Node, Node] = {}) -> Node:
        source = arg(node, 0)
        if node.target is gemms.MM:
            return self._gemm(emit, node)
        if self._region.sums_rows(node):
            summed = [0, 1] if same(nodes.numel(node), 1) else [0]
            return emit(aten.sum.dim_IntList, emit.cast(emit.matrix(self.of(source))), summed, True)
        if is_speculation_flag(node):
            return emit(node.target, self.of(source))
        if tags.IN_PLACE in node.meta:
            columns = self.of(arg(node, 1)[1])
            rows = emit.reshape(emit.arange(self.count), [self.count, 1][: len(shape(columns))])
            return emit(node.target, self.of(source), [rows, columns], self.of(arg(node, 2)))
        return super().repeat(emit, node, dims)

    def _gemm(self, emit: Emitter, gemm: Node) -> Node:
        left, right = arg(gemm, 0), arg(gemm, 1)
        emit.tags[tags.KEEP_APART] = True
        if self._region.sums_rows(gemm):
            emit.tags |= {tags.EARLY_WEIGHT_GRADIENT: True, tags.NEEDS_OUR_KERNEL: True}
            return emit(gemms.MM, emit.permute(self.of(arg(left, 0)), [1, 0]), self.of(right))
        rows = self.of(left)
        if gemm in self._region.heads and self._earlier:
            rows = self.emitter(gemm).as_glue()(after, rows, self._earlier)
        return emit(gemms.MM, rows, self.whole(right))
