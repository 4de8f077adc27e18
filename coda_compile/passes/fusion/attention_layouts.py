"""The layouts that cuDNN's attention backward counts on, when epilogues choose others.

torch caches its plan under the strides of q, k and v alone. A call whose result or incoming gradient is laid
out otherwise than an earlier call's gets that call's plan, and wrong gradients without an error.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.graph.nodes import arg, aten, fake, shape, static
from coda_compile.torch_internals import inductor_prims

_GRADIENT, _QUERY, _RESULT = 0, 1, 4


def note_layouts(graph: Graph, context: Context) -> None:
    calls = nodes.find(graph, aten._scaled_dot_product_cudnn_attention_backward.default)
    context.notes[note_layouts] = {call: _order(arg(call, _GRADIENT)) for call in calls}


def restore_layouts(graph: Graph, context: Context) -> None:
    """As in eager, the result is laid out like the query, and its gradient as it was traced."""
    for call, order in context.notes[note_layouts].items():
        if not call._erased:
            _lay_out(call, _GRADIENT, order)
            _lay_out(call, _RESULT, _order(arg(call, _QUERY)))


def _order(node: Node) -> list[int]:
    return nodes.memory_order(fake(node))


def _lay_out(call: Node, position: int, order: list[int]) -> None:
    tensor = arg(call, position)
    long = [dim for dim, size in enumerate(shape(tensor)) if static(size) != 1]
    if [dim for dim in _order(tensor) if dim in long] != [dim for dim in order if dim in long]:
        emit = Emitter(call, tensor).as_glue()
        # Inductor would drop a plain copy.
        copy = emit.contiguous(emit.permute(tensor, order))
        forced = emit(inductor_prims.force_stride_order, copy, list(fake(copy).stride()))
        call.update_arg(position, emit.permute(forced, inverse(order)))
