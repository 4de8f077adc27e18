"""What our kernel needs of a grouped GEMM, and what its epilogue can do."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from torch.fx import Node

from coda_compile.ir.sections import Input, Output
from coda_compile.passes.fusion.operands import Operand
from coda_compile.passes.graph import frames, gemms, grouped, nodes
from coda_compile.passes.graph.context import Context, Decline, accepts
from coda_compile.passes.graph.nodes import arg, aten, is_op, prims, shape
from coda_compile.report import reasons

_ACROSS_ROWS = ("column_sum", "block_sum", "sample", "block_scales")


def check(gemm: Node, context: Context) -> None:
    """Raises `Decline` unless our kernel should run this grouped GEMM."""
    is_wgrad = grouped.is_weight_gradient(gemm)
    if not (is_wgrad or grouped.is_by_rows(gemm)):
        raise Decline(reasons.BATCHED)
    grouped.check(gemm, context)
    if not context.options.fuse_experts:
        raise Decline(reasons.GROUPED)
    left, right = (gemms.contiguous_axis(arg(gemm, side)) for side in (0, 1))
    if (left, right) != (0, 1) if is_wgrad else left != 1:
        raise Decline(
            "an expert's rows may start anywhere, so TMA needs each in one piece; make them contiguous"
        )


def is_eligible(gemm: Node, context: Context) -> bool:
    return accepts(check, gemm, context)


def check_epilogue(parts: Iterable[Input | Output]) -> None:
    if any(part.kind in _ACROSS_ROWS for part in parts):
        raise Decline(
            "a grouped GEMM's tiles start at any row, so its epilogue cannot tell rows by their place"
        )


def as_input(operand: Operand, gemm: Node) -> Operand:
    """A bias that is looked up for each row is read from its table, and never written out."""
    check_epilogue([operand.spec])
    is_plain = operand.spec.kind == "tile" and frames.is_matrix(operand.frame) and grouped.is_by_rows(gemm)
    if is_plain and (table := _table_of(operand.node, arg(gemm, 2, "offs"))):
        return dataclasses.replace(operand, node=table, spec=Input("expert", operand.spec.dtype))
    return operand


def _table_of(node: Node, offsets: Node) -> Node | None:
    """Match `table [E, N][experts]`, where each row's number is that of its group; return the table.

    Rows past the last offset must name the last expert.
    """
    lookup = grouped.as_lookup(node) if is_op(node, aten.index) else None
    if not lookup or not nodes.same(shape(lookup[0])[0], count := shape(offsets)[0]):
        return None
    table, experts = lookup
    if is_op(experts, aten.clamp_max) and _is_number(arg(experts, 1), count - 1):
        experts = arg(experts, 0)
    is_sorted = nodes.is_getitem(experts) and _sorts_upwards(arg(experts, 0)) and arg(experts, 1) == 0
    return table if is_sorted and _counted_by(offsets, count) is experts else None


def _is_number(value: object, wanted: nodes.Size) -> bool:
    return isinstance(value, int) and nodes.same(value, wanted)


def _sorts_upwards(sort: Node) -> bool:
    return is_op(sort, aten.sort) and not arg(sort, 2, "descending") and _is_never_negative(arg(sort, 0))


def _is_never_negative(numbers: Node) -> bool:
    """A histogram leaves negative numbers out, which would shift every group."""
    while is_op(numbers, *nodes.VIEWS, *nodes.COPIES):
        numbers = arg(numbers, 0)
    if is_op(numbers, aten.clamp_min, aten.remainder):
        return isinstance(arg(numbers, 1), int) and arg(numbers, 1) >= 0
    return nodes.is_getitem(numbers) and is_op(arg(numbers, 0), aten.topk) and arg(numbers, 1) == 1


def _counted_by(offsets: Node, count: nodes.Size) -> Node | None:
    """Match `cumsum(histc(experts, E, 0, E - 1))`; return `experts`."""
    if not is_op(offsets, aten.cumsum) or not is_op(histogram := arg(offsets, 0), aten.histc):
        return None
    if len(histogram.args) != 4 or not all(map(_is_number, histogram.args[1:], (count, 0, count - 1))):
        return None
    experts = arg(histogram, 0)
    is_exact = is_op(experts, prims.convert_element_type) and nodes.fake(experts).element_size() >= 4
    return arg(experts, 0) if is_exact else experts
