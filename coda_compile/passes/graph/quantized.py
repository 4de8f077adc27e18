"""FP8 operands in a graph: `dequantize(*quantize(x, form))`, or its transpose."""

import operator

from torch.fx import Node

from coda_compile.ir import fp8
from coda_compile.ir.sections import Output
from coda_compile.ops.quantize import STACK, dequantize, quantize
from coda_compile.passes.graph import gemms
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, is_op


def emit_form(emit: Emitter, matrix: Node, form: str) -> list[Node]:
    """The arguments of the `dequantize` that gives the matrix back."""
    both = emit(quantize, matrix, form)
    return [emit(operator.getitem, both, index) for index in (0, 1)]


def quantizers(matrix: Node) -> list[Node]:
    return [user for user in matrix.users if user.target is quantize]


def form_of(operand: Node) -> str | None:
    """None unless the operand is FP8."""
    source, _ = gemms.without_transposes(operand)
    return arg(source, 2) if source.target is dequantize else None


def scaling_of(gemm: Node) -> str:
    """As `Program.scaling`."""
    first = int(is_op(gemm, aten.addmm))
    forms = [form_of(arg(gemm, first + side)) for side in (0, 1)]
    return "" if None in forms else "rows" if forms[0] == "rows" else "blocks"


def data_and_scales(emit: Emitter, operand: Node) -> tuple[Node, Node]:
    """As a launch takes them: the bytes in the operand's shape, and the scales with K first."""
    source, is_transposed = gemms.without_transposes(operand)
    data, scales, form = (arg(source, index) for index in range(3))
    if form == STACK:
        return data, scales
    return (
        emit.permute(data, [1, 0]) if is_transposed else data,
        scales if fp8.FORMS[form].contiguous_axis else emit.permute(scales, [1, 0]),
    )


def as_outputs(both: Node, value: int) -> list[tuple[Node, Output]]:
    """The results of a `quantize`, each with the output that makes it from an epilogue's value."""
    outputs = Output.in_fp8(fp8.FORMS[arg(both, 1)], value)
    return [(result, outputs[arg(result, 1)]) for result in both.users]
