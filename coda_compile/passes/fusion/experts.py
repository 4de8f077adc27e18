"""What our kernel needs of a grouped GEMM, and what its epilogue can do."""

import dataclasses
from collections.abc import Iterable

from torch.fx import Node

from coda_compile.ir.kinds import BLOCK_KINDS, SAMPLE_KINDS
from coda_compile.ir.sections import Input, Output
from coda_compile.passes.fusion.operands import Operand
from coda_compile.passes.graph import frames, gemms, grouped, nodes
from coda_compile.passes.graph.context import Context, Decline, accepts
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape
from coda_compile.report import reasons

_ACROSS_ROWS = ("column_sum", "block_scales", *BLOCK_KINDS, *SAMPLE_KINDS)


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
    """Match `table [E, N][experts]`, where each row's number is that of its group; return the table."""
    lookup = grouped.as_lookup(node) if is_op(node, aten.index) else None
    if not lookup or not nodes.same(shape(lookup[0])[0], shape(offsets)[0]):
        return None
    return lookup[0] if grouped.are_numbers(lookup[1], offsets) else None
