"""On request, what enters an activation between two FP8 projections is saved in FP8, with 1 x 128 scales."""

import torch
from torch.fx import Graph, Node, map_arg

from coda_compile.ir import fp8
from coda_compile.ops.quantize import dequantize
from coda_compile.passes.graph import gemms, nodes, quantized, saving
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, is_backward, shape
from coda_compile.passes.rules.fp8.choice import FORWARD, is_chosen

_FORM = "rows"


def save_preactivations(graph: Graph, context: Context) -> None:
    if context.options.precision != "fp8" or not context.options.fp8_preactivations:
        return
    for gemm in nodes.find(graph, gemms.MM):
        if (
            is_backward(gemm)
            or not is_chosen(gemm, context, FORWARD)
            or (nodes.static(shape(gemm)[1]) or 1) % fp8.BLOCK
        ):
            continue
        saved = gemms.stored_result(gemm)
        result = _before_any_bias(gemm, saved)
        steps = _activation_of(result, context)
        if list(filter(saving.is_advised, steps)) == [saved]:
            _read_from_fp8(result, steps)
            context.rewrote(gemm, "fp8", "its result is saved in FP8")


def _before_any_bias(gemm: Node, saved: Node) -> Node:
    """A large bias would take the few bits that FP8 has."""
    node = gemm
    while node is not saved:
        (user,) = (x for x in node.users if x.op != "output")
        if nodes.is_op(user, aten.add, aten.sub) and any(
            x.target is not gemms.MM for x in user.all_input_nodes
        ):
            break
        node = user
    return node


def _activation_of(result: Node, context: Context) -> set[Node]:
    """Match `f(result) @ W` in FP8 as the only forward use; return the steps of the elementwise `f`.

    No statistic is then taken of the result, so nothing can cancel against another rounding of it.
    """
    steps = {result}

    def is_step(node: Node) -> bool:
        return not is_backward(node) and (nodes.is_pointwise(node) or nodes.is_op(node, *nodes.VIEWS))

    readers = list(nodes.users_through(result, is_step, steps))
    forward = [x for x in readers if not is_backward(x)]
    is_operand = all(is_chosen(x, context, FORWARD) and arg(x, 1) not in steps for x in forward)
    return steps if is_operand and 0 < len(forward) < len(readers) else set()


def _read_from_fp8(result: Node, steps: set[Node]) -> None:
    """The backward pass gets its own copy of the steps."""
    readers = sorted({user for step in steps for user in step.users if is_backward(user)})
    for step in steps:
        saving.forget(step.meta)  # or the partitioner would save the result for it
    early = Emitter.after(result)
    stored = quantized.emit_form(early, early.matrix(result), _FORM)
    late = {"partitioner_tag": "is_backward", **saving.RECOMPUTED}
    emit = Emitter(readers[0], result, **late)
    copies = {result: emit.like(emit(dequantize, *stored, _FORM), result)}
    for step in sorted(steps.intersection(nodes.ancestors_after(readers, result)) - {result}):
        args, kwargs = map_arg((step.args, step.kwargs), lambda x: copies.get(x, x))
        copies[step] = Emitter(readers[0], step, **late)(step.target, *args, **kwargs)
    for reader in readers:
        for step in steps.intersection(reader.all_input_nodes):
            reader.replace_input_with(step, copies[step])


def spell_out_reads(graph: Graph, context: Context) -> None:
    """`dequantize(data, scales)` as `float(data) * scales`, which an epilogue or Inductor can compute."""
    for node in nodes.find(graph, dequantize):
        data, scales, form = (arg(node, index) for index in range(3))
        if form == _FORM:
            emit, (rows, width) = Emitter(node), shape(node)
            numbers = emit.cast(emit(aten.view.dtype, data, torch.float8_e4m3fn))
            blocks = emit.reshape(numbers, [rows, width // fp8.BLOCK, fp8.BLOCK])
            factors = emit(aten.unsqueeze.default, emit.permute(scales, [1, 0]), 2)
            replace(node, emit.like(emit(aten.mul.Tensor, blocks, factors), node))
