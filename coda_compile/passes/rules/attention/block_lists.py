"""Gives each masked attention its mask's formula, and lists of the blocks in which something is visible.

The lists are made on the device, once for all layers that share a mask. The dense mask is then dead code.
"""

import operator

import torch
from torch.fx import Graph, Node

from coda_compile.ir.sizes import ceil_div
from coda_compile.ops.mask_formula import BATCH, BLOCK, HEAD, KEY, QUERY
from coda_compile.ops.masked_attention import (
    BLOCKS,
    FORMULA,
    MASK,
    masked_attention,
    masked_attention_backward,
)
from coda_compile.ops.visible_counts import visible_counts
from coda_compile.passes.analysis.masks import kernel_form
from coda_compile.passes.analysis.masks.formula import Element
from coda_compile.passes.graph import nodes, saving
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.guards import block_slack
from coda_compile.passes.graph.nodes import arg, aten, shape


def list_blocks(graph: Graph, context: Context) -> None:
    made: dict[str, tuple[list[Node], list[Node]]] = {}
    for call in nodes.find(graph, masked_attention, masked_attention_backward):
        if arg(call, FORMULA):
            continue
        formula, tables = kernel_form.read(arg(call, MASK)[0])
        sizes = (*shape(arg(call, 0))[:3], shape(arg(call, 1))[2])
        if (key := repr((formula, tables, sizes))) not in made:
            emit = Emitter(call, arg(call, 0)).as_glue()
            saving.forget(emit.tags)  # other layers share the lists
            extents = [_size(emit, arg(call, 0), axis) for axis in (BATCH, HEAD, QUERY)]
            extents.append(_size(emit, arg(call, 1), 2))
            own = [_squeezed(emit, table, extents[BATCH]) for table in tables]
            blocks = [_block_count(emit, extents[axis]) for axis in (QUERY, KEY)]
            counts = emit(visible_counts, own, formula.to_json(), extents, blocks, device=emit.device)
            made[key] = own, _lists(emit, counts)
            for node, _ in filter(kernel_form.is_dense, tables):
                maker = "is an input" if node.op == "placeholder" else f"is made with {nodes.op_name(node)}"
                context.declined(call, f"the attention mask {maker}, so it is read from memory")
        for position, value in zip((MASK, BLOCKS), made[key]):
            call.update_arg(position, value)
        call.update_arg(FORMULA, formula.to_json())
    if made:
        graph.eliminate_dead_code()


def _size(emit: Emitter, tensor: Node, dim: int) -> int | Node:
    try:
        return emit.size_node(shape(tensor)[dim])
    except Decline:
        return emit(aten.sym_size.int, tensor, dim)


def _block_count(emit: Emitter, length: int | Node) -> int | Node:
    if isinstance(length, int):
        return ceil_div(length, BLOCK)
    return emit(operator.floordiv, emit(operator.add, length, block_slack(length.meta["val"], BLOCK)), BLOCK)


def _squeezed(emit: Emitter, table: Element, batch: int | Node) -> Node:
    """With one dimension for each axis that indexes it. The batch indexes a single number."""
    node, axes = table
    for dim in reversed([dim for dim, axis in enumerate(axes) if axis is None]):
        node = emit(aten.select.int, node, dim, 0)
    return node if shape(node) else emit.contiguous(emit(aten.expand.default, node, [batch]))


def _lists(emit: Emitter, counts: Node) -> list[Node]:
    whole = emit(aten.eq.Scalar, counts, BLOCK * BLOCK)
    partial = emit(aten.logical_xor.default, emit(aten.gt.Scalar, counts, 0), whole)
    found = []
    for order in ([0, 1, 2, 3], [0, 1, 3, 2]):
        for is_listed in (partial, whole):
            flags = emit.contiguous(emit.permute(emit.cast(is_listed, torch.int32), order))
            ranking = emit(aten.sort.stable, flags, stable=True, dim=3, descending=True)
            # Inductor would store a sum of integers as int64, whatever its `dtype`.
            found.append(emit.cast(emit(aten.sum.dim_IntList, flags, [3]), torch.int32))
            found.append(emit.cast(emit(operator.getitem, ranking, 1), torch.int32))
    return found
