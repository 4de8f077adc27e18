"""The accumulate rule: a wgrad that is left to cuBLAS, or a table's gradient, is added into `.grad`."""

import torch
from torch.fx import Graph, Node

from coda_compile.ops.accumulation import gradient_plus_product, gradient_so_far
from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape, static
from coda_compile.torch_internals import inductor_config


def add_into_gradients(graph: Graph, context: Context) -> None:
    # A CUDA graph would replay its first choice of a buffer.
    if context.phase != "backward" or inductor_config.triton.cudagraphs or inductor_config.cpp_wrapper:
        return
    outputs = list(arg(graph.output_node(), 0))
    for slot, output in enumerate(outputs):
        is_matrix = nodes.is_tensor(output) and len(shape(output)) == 2 and all(map(static, shape(output)))
        if not is_matrix or outputs.count(output) > 1 or not fake(output).is_contiguous():
            continue
        if context.cost.accumulates_in_place(cost.byte_count(output)) and _start_from_gradient(
            output, slot, len(outputs)
        ):
            context.rewrote(
                arg(graph.output_node(), 0)[slot], "accumulate", "the gradient is added into .grad in place"
            )


def _start_from_gradient(total: Node, *slot: int) -> bool:
    """`total` becomes the same plus the gradient so far, if that takes no pass of its own."""
    if len(total.users) != 1:
        return False
    if _is_lookup_gradient(total):
        start = arg(total, 0)
        if nodes.constant_of(start) != 0:
            return _start_from_gradient(start, *slot)
        like = fake(total)
        total.update_arg(0, Emitter(total)(gradient_so_far, list(like.shape), like.dtype, like.device, *slot))
        return True
    if gemms.is_plain_sum(total):  # of a tied weight
        return any(_join(total, *pair, *slot) for pair in (total.args, total.args[::-1]))  # type: ignore[arg-type]
    product, is_turned = total, False
    while len(product.users) == 1 and (nodes.is_float_cast(product) or is_op(product, aten.permute)):
        if nodes.is_float_cast(product) and not nodes.is_widening(product):
            return False
        is_turned ^= is_op(product, aten.permute) and [dim % 2 for dim in arg(product, 1)] == [1, 0]
        product = arg(product, 0)
    if product.target is not gemms.MM or len(product.users) != 1 or fake(total).element_size() > 4:
        return False
    emit, operands = Emitter(product), product.args
    operands = tuple(emit.permute(x, [1, 0]) for x in operands[::-1]) if is_turned else operands  # type: ignore[arg-type]
    replace(total, emit(gradient_plus_product, *operands, fake(total).dtype, *slot))
    return True


def _join(total: Node, lookup: Node, other: Node, *slot: int) -> bool:
    """`other + index_put(0, ...) = index_put(other, ...)`. In a narrower type, each addition would round."""
    is_wide = all(nodes.is_tensor(x) and fake(x).dtype == torch.float32 for x in (lookup, other))
    if not (is_wide and _is_lookup_gradient(lookup) and nodes.constant_of(arg(lookup, 0)) == 0):
        return False
    place = total.args.index(other)
    if not nodes.same_shape(shape(other), shape(lookup)) or not _start_from_gradient(other, *slot):
        return False
    replace(total, Emitter(total, lookup)(lookup.target, total.args[place], *lookup.args[1:]))
    return True


def _is_lookup_gradient(node: Node) -> bool:
    is_added = is_op(node, aten.index_put, aten._unsafe_index_put) and arg(node, 3, "accumulate", False)
    return is_added or is_op(node, aten._unsafe_masked_index_put_accumulate)
