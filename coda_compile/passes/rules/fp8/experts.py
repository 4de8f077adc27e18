"""FP8 operands for the experts' forward GEMMs and dgrads. Each token and each weight is quantised once."""

import itertools

from torch.fx import Node

from coda_compile.ir.fp8 import BLOCK
from coda_compile.ops.quantize import STACK, dequantize
from coda_compile.passes.fusion import experts, gathers
from coda_compile.passes.graph import gemms, grouped, nodes, quantized
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape


def check(gemm: Node, context: Context) -> None:
    """Raises `Decline` unless this grouped GEMM can run in FP8."""
    experts.check(gemm, context)
    if any(map(nodes.is_data_dependent, (gemm, arg(gemm, 0)))):
        raise Decline("the count of the experts' tokens depends on tensor values")
    if grouped.is_weight_gradient(gemm):
        _check_sides(gemm)
    else:
        _as_views(arg(gemm, 1))


def _check_sides(*stacks: Node) -> None:
    if any((nodes.static(size) or 1) % BLOCK for x in stacks for size in shape(x)[1:]):
        raise Decline(f"an expert's sides are not fixed multiples of {BLOCK}")


def _as_views(weights: Node) -> tuple[Node, list[Node]]:
    """Match transposes and slices of a stack [E, A, B], all in whole blocks; return it, and the views."""
    views: list[Node] = []
    while gemms.without_transposes(weights)[0] is not weights or _slices_blocks(weights):
        views.insert(0, weights)
        weights = arg(weights, 0)
    _check_sides(weights, *views)
    if not fake(weights).is_contiguous():
        raise Decline("the experts' weights are not contiguous")
    return weights, views


def _slices_blocks(node: Node) -> bool:
    if not is_op(node, aten.slice) or arg(node, 1, "dim", 0) % 3 == 0 or arg(node, 4, "step", 1) != 1:
        return False
    start = arg(node, 2, "start") or 0
    return isinstance(start, int) and start >= 0 and start % BLOCK == 0


def split_joined(gemm: Node) -> list[Node]:
    """`cat(parts) @ W` becomes a sum of GEMMs, so that the epilogue which makes a part also quantises it."""
    joined = arg(gemm, 0)
    if not is_op(joined, aten.cat) or arg(joined, 1, "dim", 0) % 2 != 1:
        return [gemm]
    parts, emit = arg(joined, 0), Emitter(gemm)
    if any((nodes.static(shape(part)[1]) or 1) % BLOCK for part in parts):
        return [gemm]
    ends = itertools.pairwise([0, *itertools.accumulate(fixed(shape(part)[1]) for part in parts)])
    weights = [emit.slice(arg(gemm, 1), 1, *run) for run in ends]
    terms = [emit(grouped.GROUPED_MM, *pair, grouped.offsets_of(gemm)) for pair in zip(parts, weights)]
    replace(gemm, emit.total(terms))
    return terms


def quantized_tokens(gemm: Node) -> Node | None:
    """Gathered tokens are quantised in their table, and their bytes and scales are gathered."""
    if not (gather := gathers.as_gather(arg(gemm, 0), "left")):
        return None
    emit = Emitter(gemm).as_glue()
    data, scales = quantized.emit_form(Emitter(gemm), gather.operand(Emitter(gemm), False), "rows")
    rows = gather.indices(emit)
    is_masked = emit(aten.lt.Scalar, rows, 0)
    data, scales = emit(aten.index.Tensor, data, [rows]), emit(aten.index.Tensor, scales, [None, rows])
    nothing = emit.full([], 0, fake(data).dtype)
    data = emit(aten.where.self, emit(aten.unsqueeze.default, is_masked, 1), nothing, data)
    return emit(dequantize, data, emit(aten.where.self, is_masked, emit.full([], 0), scales), "rows")


def quantized_weights(gemm: Node, forms: dict[tuple[Node, str], list[Node]]) -> Node:
    """The whole stack is quantised as one matrix, and then viewed as before. `forms` holds earlier ones."""
    (stack, views), emit = _as_views(arg(gemm, 1)), Emitter(gemm)
    form = "blocks" if sum(is_op(view, aten.permute) for view in views) % 2 else "transposed"
    if (stack, form) not in forms:
        forms[stack, form] = quantized.emit_form(emit, emit.matrix(stack), form)
    (data, scales), (count, height, width) = forms[stack, form], shape(stack)
    data = emit.reshape(data, [count, height, width])
    scales = emit.reshape(emit.permute(scales, [1, 0]), [count, height // BLOCK, width // BLOCK])
    for view in views:
        if is_op(view, aten.permute):
            data, scales = (emit.permute(x, [0, 2, 1]) for x in (data, scales))
        else:
            dim, start = arg(view, 1), arg(view, 2, "start") or 0
            stop = start + fixed(shape(view)[dim])
            data, scales = (
                emit.slice(data, dim, start, stop),
                emit.slice(scales, dim, start // BLOCK, stop // BLOCK),
            )
    return emit(dequantize, data, scales, STACK)
