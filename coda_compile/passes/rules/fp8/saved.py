"""What only FP8 GEMMs read in the backward pass is saved in the form that they take."""

from torch.fx import Graph, Node

from coda_compile.ir.sizes import ALIGNMENT
from coda_compile.ops.quantize import dequantize
from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes, quantized, saving
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, is_backward, shape
from coda_compile.passes.rules.fp8.choice import is_chosen, why_illegal
from coda_compile.passes.rules.fp8.operands import sibling_groups
from coda_compile.torch_internals import memory_budget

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
    # Under a budget the forward GEMM may run again, and it cannot read the form that is saved.
    if memory_budget(graph) < 1:
        return
    for dgrad in filter(is_backward, nodes.find(graph, gemms.MM)):
        if forward := _forward_of(dgrad, context):
            _save_weight(forward, dgrad)
            context.rewrote(dgrad, "fp8", "its weight is quantised once for both passes")


def _forward_of(dgrad: Node, context: Context) -> Node | None:
    """Match `x @ W.T` and `g @ W` in FP8, where `W` is stored or a cast of what is; return the first."""
    weight, is_transposed = gemms.without_transposes(arg(dgrad, 1))
    is_stored = nodes.origin(weight).op == "placeholder" and nodes.is_plain(weight)
    if is_transposed or not is_stored or saving.is_recomputed(weight):
        return None
    readers = sorted(nodes.users_through(weight, gemms.is_transpose))
    if (
        len(readers) != 2
        or not all(is_chosen(x, context) for x in readers)
        or gemms.is_weight_gradient(dgrad)
    ):
        return None
    forward, (outputs, inputs) = readers[0], shape(weight)
    is_once = not (is_backward(forward) or saving.is_binding(forward))
    if not is_once or gemms.without_transposes(arg(forward, 1)) != (weight, True):
        return None
    is_small = context.cost.saves_fp8_weight(shape(dgrad)[0], outputs, inputs)
    return forward if is_small and nodes.same(outputs % ALIGNMENT, 0) else None


def _save_weight(forward: Node, dgrad: Node) -> None:
    """The partitioner saves only what the forward pass needs, so that reads this form too for now."""
    emit = Emitter(forward)
    saving.forget(emit.tags)
    weight, _ = gemms.without_transposes(arg(dgrad, 1))
    restored = emit(dequantize, *quantized.emit_form(emit, weight, _FORM), _FORM)
    forward.update_arg(1, emit.permute(restored, [1, 0]))
    dgrad.update_arg(1, restored)
    saving.recompute(restored)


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
