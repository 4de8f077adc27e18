"""Gives our calls of cuDNN's attention backward plans of their own, all for one layout.

torch caches a plan under the sizes, the dropout and the strides of q, k and v alone. A call whose result or
incoming gradient is laid out otherwise than an earlier call's gets that call's plan, and wrong gradients
without an error. The cache compares bytes, so a dropout of -0.0, or the next float32 number, is another key.
"""

import numpy
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.graph.nodes import arg, aten, fake, shape, static
from coda_compile.torch_internals import inductor_prims

_FORWARD = aten._scaled_dot_product_cudnn_attention.default
_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
_DROPOUTS: dict[object, int] = {_FORWARD: 5, _BACKWARD: 13}  # positions among the arguments
_GRADIENT, _QUERY, _KEY, _RESULT = 0, 1, 2, 4
_SEQUENCE_MAJOR = [0, 2, 1, 3]  # of [B, H, S, D]


def mark_dropouts(graph: Graph, context: Context) -> None:
    """On the joint graph, so that both passes draw the same mask."""
    for call in nodes.find(graph, *_DROPOUTS):
        position = _DROPOUTS[call.target]
        if dropout := arg(call, position, "dropout_p"):
            call.update_arg(position, float(numpy.nextafter(numpy.float32(dropout), numpy.float32(0))))
        elif call.target is _BACKWARD:
            call.update_arg(position, -0.0)


def fix_layouts(graph: Graph, context: Context) -> None:
    """Both layouts follow from those of q and k, which are in the key. A fused q or k is sequence-major."""
    for call in nodes.find(graph, _BACKWARD):
        order = _order(arg(call, _QUERY))
        is_sequence_major = any(_has_order(arg(call, x), _SEQUENCE_MAJOR) for x in (_QUERY, _KEY))
        _lay_out(call, _GRADIENT, _SEQUENCE_MAJOR if is_sequence_major else order)
        _lay_out(call, _RESULT, order)


def _order(node: Node) -> list[int]:
    """cuDNN needs each head's elements side by side, even where another dimension is expanded."""
    return [*(dim for dim in nodes.memory_order(fake(node)) if dim != 3), 3]


def _has_order(tensor: Node, order: list[int]) -> bool:
    long = [dim for dim, size in enumerate(shape(tensor)) if static(size) != 1]
    return [x for x in nodes.memory_order(fake(tensor)) if x in long] == [x for x in order if x in long]


def _lay_out(call: Node, position: int, order: list[int]) -> None:
    tensor = arg(call, position)
    if not (_has_order(tensor, order) and nodes.is_dense(tensor)):
        emit = Emitter(call, tensor, custom=call.meta.get("custom", {})).as_glue()
        # Inductor would drop a plain copy.
        copy = emit.contiguous(emit.permute(tensor, order))
        forced = emit(inductor_prims.force_stride_order, copy, list(fake(copy).stride()))
        call.update_arg(position, emit.permute(forced, inverse(order)))
