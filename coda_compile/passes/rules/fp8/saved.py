"""An activation that the backward pass reads only in FP8 wgrads is saved in FP8."""

from torch.fx import Graph, Node

from coda_compile.ir.sizes import ALIGNMENT
from coda_compile.ops.quantize import dequantize
from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes, quantized, saving
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import is_backward, shape
from coda_compile.passes.rules.fp8.choice import why_illegal
from coda_compile.passes.rules.fp8.operands import sibling_groups

_FORM = "transposed"


def save_in_fp8(graph: Graph, context: Context) -> None:
    # A hook's copy could lose the layout.
    if context.options.precision != "fp8" or gemms.may_copy_saved_tensors():
        return
    for matrix, wgrads in sibling_groups(graph).items():
        if _is_saved_only_for(matrix, wgrads) and not why_illegal(_largest(wgrads), context):
            emit = Emitter.after(matrix)
            saving.forget(emit.tags)
            restored = Emitter(wgrads[0])(dequantize, *quantized.emit_form(emit, matrix, _FORM), _FORM)
            for wgrad in wgrads:
                wgrad.update_arg(1, restored)
            context.rewrote(wgrads[0], "fp8", "its input is saved in FP8")


def _largest(wgrads: list[Node]) -> Node:
    return max(wgrads, key=cost.byte_count)


def _is_saved_only_for(matrix: Node, wgrads: list[Node]) -> bool:
    # Otherwise the pitch has padding, which the backward pass could not tell from the sizes.
    if is_backward(matrix) or not nodes.same(shape(matrix)[0] % ALIGNMENT, 0):
        return False
    source = nodes.strip(matrix, _keeps_values)
    same_values = {source}
    readers = list(nodes.users_through(source, _keeps_values, same_values))
    if any(map(saving.is_recomputed, (*same_values, *readers))):
        return False
    return all(reader in wgrads for reader in filter(is_backward, readers))


def _keeps_values(node: Node) -> bool:
    return nodes.is_transparent(node) or nodes.is_op(node, *nodes.VIEWS)
