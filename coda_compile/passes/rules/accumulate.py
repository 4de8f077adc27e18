"""The accumulate rule: a wgrad that is left to cuBLAS, or a table's gradient, is added into `.grad`."""

import torch
from torch.fx import Graph, Node

from coda_compile.ops.accumulation import gradient_plus_products, gradient_so_far
from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes, tags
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
        is_weight = nodes.is_tensor(output) and len(shape(output)) >= 2 and all(map(static, shape(output)))
        if not is_weight or outputs.count(output) > 1 or not fake(output).is_contiguous():
            continue
        if context.cost.accumulates_in_place(cost.byte_count(output)):
            dtype = torch.float32 if slot in context.float32_gradients else fake(output).dtype
            if _start_from_gradient(output, dtype, slot, len(outputs)):
                total = arg(graph.output_node(), 0)[slot]
                context.rewrote(total, "accumulate", "the gradient is added into .grad in place")


def _start_from_gradient(total: Node, dtype: torch.dtype, *slot: int) -> bool:
    """`total` becomes the same plus the gradient so far, if that takes no pass of its own."""
    like = fake(total)
    if len(total.users) != 1:
        return False
    if products := _stacked_products(total, shape(total)[-1]):
        first, last = min(products)[0], max(products)[0]
        if any(first < x < last and nodes.is_mutation(x) for x in total.graph.nodes):
            return False
        emit = Emitter(last)
        pairs = [
            [emit.permute(arg(gemm, side), [1, 0]) for side in (1, 0)] if turns else gemm.args
            for gemm, turns in products
        ]
        replace(total, emit(gradient_plus_products, *map(list, zip(*pairs)), list(like.shape), dtype, *slot))
        return True
    if dtype != like.dtype:
        return False
    if gemms.is_plain_sum(total):  # of a tied weight
        return any(_join(total, *pair, *slot) for pair in (total.args, total.args[::-1]))  # type: ignore[arg-type]
    # In a narrower type, each token would be rounded against the whole gradient so far.
    if not _is_lookup_gradient(total) or not (dtype == torch.float32 or tags.SUMMED_BY_ENTRY in total.meta):
        return False
    if nodes.constant_of(start := arg(total, 0)) != 0:
        return _start_from_gradient(start, dtype, *slot)
    total.update_arg(0, Emitter(total)(gradient_so_far, list(like.shape), dtype, like.device, *slot))
    return True


def _stacked_products(node: Node, columns: nodes.Size, turns: bool = False) -> list[tuple[Node, bool]]:
    """The GEMMs whose results, transposed or not, are its rows. Nothing else reads any of them."""
    is_matrix = len(shape(node)) == 2
    if (
        len(node.users) != 1
        or fake(node).element_size() > 4
        or not nodes.same(shape(node)[-1 - turns], columns)
    ):
        return []
    if node.target is gemms.MM:
        return [(node, turns)]
    if is_op(node, aten.permute) and is_matrix:
        return _stacked_products(arg(node, 0), columns, turns ^ (arg(node, 1)[0] % 2 == 1))
    is_widened = nodes.is_float_cast(node) and nodes.is_widening(node)
    if is_widened or (is_op(node, *nodes.RESHAPES) and not turns and len(shape(arg(node, 0))) >= 2):
        return _stacked_products(arg(node, 0), columns, turns)
    if is_op(node, aten.cat) and arg(node, 1, "dim", 0) % len(shape(node)) == turns:
        parts = [_stacked_products(x, columns, turns) for x in arg(node, 0)]
        return sum(parts, []) if all(parts) else []  # noqa: RUF017
    return []


def _join(total: Node, lookup: Node, other: Node, *slot: int) -> bool:
    """`other + index_put(0, ...) = index_put(other, ...)`, in float32."""
    is_wide = all(nodes.is_tensor(x) and fake(x).dtype == torch.float32 for x in (lookup, other))
    if not (is_wide and _is_lookup_gradient(lookup) and nodes.constant_of(arg(lookup, 0)) == 0):
        return False
    place = total.args.index(other)
    if not nodes.same_shape(shape(other), shape(lookup)) or not _start_from_gradient(
        other, torch.float32, *slot
    ):
        return False
    replace(total, Emitter(total, lookup)(lookup.target, total.args[place], *lookup.args[1:]))
    return True


def _is_lookup_gradient(node: Node) -> bool:
    is_added = is_op(node, aten.index_put, aten._unsafe_index_put) and arg(node, 3, "accumulate", False)
    return is_added or is_op(node, aten._unsafe_masked_index_put_accumulate)
