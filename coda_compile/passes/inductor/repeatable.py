"""What Inductor computes in a forward graph must not depend on what that graph saves.

A reinforcement-learning ratio compares log-probabilities from a run with gradients and from one without. Any
last bit that differs flips some roundings, and later layers spread that over the whole row.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.ops.launch import run
from coda_compile.ops.short_sum import short_sum
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op
from coda_compile.torch_internals import ROUNDS_AS_IN_EAGER, inductor_config


def keep_roundings(graph: Graph, context: Context) -> None:
    """As in eager, also where they are recomputed. Inductor would round only what it happens to store."""
    for node in filter(nodes.is_pointwise, graph.nodes):
        if nodes.is_backward(node) or tags.PRECISE in node.meta:
            continue
        tensors = filter(nodes.is_tensor, (node, *node.all_input_nodes))
        if any(fake(x).dtype in (torch.bfloat16, torch.float16) for x in tensors):
            node.meta[ROUNDS_AS_IN_EAGER] = True


def widen_sums(graph: Graph, context: Context) -> None:
    """Sums on the way to a GEMM are float64, since their order follows from Inductor's tuning."""
    if context.phase != "forward":
        return
    products = [x for x in graph.nodes if x.target is run or is_op(x, *nodes.GEMMS) or nodes.is_attention(x)]
    for node in sorted(nodes.ancestors_after(products, next(iter(graph.nodes)))):
        # Inductor's C++ has no float64 variance of 16-bit vectors.
        is_variance = is_op(node, aten.var, aten.var_mean) and not fake(arg(node, 0)).is_cpu
        is_sum = is_variance or is_op(node, aten.sum, aten.mean) or node.target is short_sum
        if is_sum and fake(arg(node, 0)).dtype in nodes.FLOATS and not _is_unrolled(node):
            _widen(node)


def _is_unrolled(total: Node) -> bool:
    """Inductor adds so few terms one after the other."""
    terms = [nodes.static(nodes.shape(arg(total, 0))[dim]) for dim in nodes.reduced_dims(total)]
    return len(terms) == 1 and terms[0] in range(inductor_config.unroll_reductions_threshold)


def _widen(total: Node) -> None:
    results = [total] if nodes.is_tensor(total) else list(total.users)
    emit = Emitter(total, results[0], **{tags.GLUE: True})
    settings = {name: value for name, value in total.kwargs.items() if name != "dtype"}
    wide = emit(total.target, emit.cast(arg(total, 0), torch.float64), *total.args[1:], **settings)
    for result in results:
        own = wide if result is total else emit(result.target, wide, arg(result, 1))
        replace(result, emit.cast(own, fake(result).dtype))
