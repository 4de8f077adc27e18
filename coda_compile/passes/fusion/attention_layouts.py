"""The layouts that cuDNN's attention backward counts on, when epilogues choose others.

torch caches its plan under the strides of q, k and v alone. A call whose result or incoming gradient is laid
out otherwise than an earlier call's gets that call's plan, and wrong gradients without an error.

A fused q or k is sequence-major, whatever it was in eager, so it could meet the plan of an unrelated call.
The cache compares bytes: with a dropout of -0.0, such calls get plans of their own, all for one layout.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.graph.nodes import arg, aten, fake, shape, static
from coda_compile.torch_internals import inductor_prims

_GRADIENT, _QUERY, _KEY, _RESULT, _DROPOUT = 0, 1, 2, 4, 13
_SEQUENCE_MAJOR = [0, 2, 1, 3]  # of [B, H, S, D]


def note_layouts(graph: Graph, context: Context) -> None:
    calls = nodes.find(graph, aten._scaled_dot_product_cudnn_attention_backward.default)
    context.notes[note_layouts] = {call: _order(arg(call, _GRADIENT)) for call in calls}


def restore_layouts(graph: Graph, context: Context) -> None:
    """The result is laid out like the query. A call that shares eager's plans gets its gradient as traced."""
    for call, traced in context.notes[note_layouts].items():
        if call._erased:
            continue
        may_be_fused = any(_has_order(arg(call, x), _SEQUENCE_MAJOR) for x in (_QUERY, _KEY))
        has_own_plan = may_be_fused and arg(call, _DROPOUT) == 0
        if has_own_plan:
            call.update_arg(_DROPOUT, -0.0)
        _lay_out(call, _GRADIENT, _SEQUENCE_MAJOR if has_own_plan else traced, is_dense=has_own_plan)
        _lay_out(call, _RESULT, _order(arg(call, _QUERY)), is_dense=has_own_plan)


def _order(node: Node) -> list[int]:
    return nodes.memory_order(fake(node))


def _has_order(tensor: Node, order: list[int]) -> bool:
    long = [dim for dim, size in enumerate(shape(tensor)) if static(size) != 1]
    return [dim for dim in _order(tensor) if dim in long] == [dim for dim in order if dim in long]


def _lay_out(call: Node, position: int, order: list[int], is_dense: bool) -> None:
    tensor = arg(call, position)
    if not _has_order(tensor, order) or (is_dense and not nodes.is_dense(tensor)):
        emit = Emitter(call, tensor).as_glue()
        # Inductor would drop a plain copy.
        copy = emit.contiguous(emit.permute(tensor, order))
        forced = emit(inductor_prims.force_stride_order, copy, list(fake(copy).stride()))
        call.update_arg(position, emit.permute(forced, inverse(order)))
