"""Gives each masked attention its mask's formula, and lists of the blocks in which something is visible.

The lists are made on the device, once for all layers that share a mask. The dense mask is then dead code.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from coda_compile.ops.mask_formula import BATCH, BLOCK, HEAD, KEY, QUERY, MaskFormula
from coda_compile.ops.masked_attention import (
    BLOCKS,
    FORMULA,
    MASK,
    masked_attention,
    masked_attention_backward,
)
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, arg, aten, shape
from coda_compile.passes.rules.attention import mask_reader
from coda_compile.passes.rules.attention.mask_reader import Table


def list_blocks(graph: Graph, context: Context) -> None:
    made: dict[str, tuple[list[Node], list[Node]]] = {}
    for call in nodes.find(graph, masked_attention, masked_attention_backward):
        if arg(call, FORMULA):
            continue
        formula, tables = mask_reader.read(arg(call, MASK)[0])
        sizes = (*shape(arg(call, 0))[:3], shape(arg(call, 1))[2])
        if (key := repr((formula, tables, sizes))) not in made:
            emit = Emitter(call, arg(call, 0)).as_glue()
            for tag in ("recompute", "ac_graph_id"):  # other layers share the lists
                emit.tags.pop(tag, None)
            own = [_squeezed(emit, table, sizes[BATCH]) for table in tables]
            made[key] = own, _lists(emit, _visible_counts(emit, formula, own, sizes))
            for node, _ in filter(mask_reader.is_dense, tables):
                maker = "is an input" if node.op == "placeholder" else f"is made with {nodes.op_name(node)}"
                context.declined(call, f"the attention mask {maker}, so it is read from memory")
        for position, value in zip((MASK, BLOCKS, FORMULA), (*made[key], formula.to_json())):
            call.update_arg(position, value)
    if made:
        graph.eliminate_dead_code()


def _squeezed(emit: Emitter, table: Table, batch: Size) -> Node:
    """With one dimension for each axis that indexes it. The batch indexes a single number."""
    node, axes = table
    for dim in reversed([dim for dim, axis in enumerate(axes) if axis is None]):
        node = emit(aten.select.int, node, dim, 0)
    return node if shape(node) else emit.contiguous(emit.expand(node, [batch]))


def _visible_counts(emit: Emitter, formula: MaskFormula, tables: list[Node], sizes: Sequence[Size]) -> Node:
    """How many elements of each block are visible, as [B or 1, H or 1, query blocks, key blocks]."""

    def along(values: Node, *dims: int) -> Node:
        spread: list[Size] = [1] * 6  # batch, head, query block, key block, query, key
        for dim, size in zip(dims, shape(values)):
            spread[dim] = size
        return emit(aten.reshape.default, values, spread)

    def counting(count: Size) -> Node:
        return emit.cast(emit.arange(count), torch.int32)

    indices = [along(counting(sizes[axis]), axis) for axis in (BATCH, HEAD)]
    inside = []
    for axis in (QUERY, KEY):
        # One spare block for a dynamic length, since a size of 1 would be compiled apart. It is added
        # before the division: Inductor fails to see that two products of sums are the same size.
        spare = BLOCK if nodes.static(sizes[axis]) is None else 0
        count = (sizes[axis] + spare + BLOCK - 1) // BLOCK
        starts = emit(aten.mul.Tensor, along(counting(count), axis), BLOCK)
        index = emit(aten.add.Tensor, starts, along(counting(BLOCK), axis + 2))
        inside.append(emit(aten.lt.Scalar, index, sizes[axis]))
        indices.append(emit(aten.mul.Tensor, index, inside[-1]))
    visible = formula.evaluate(emit, indices, tables, emit.device)
    visible = emit(aten.logical_and.default, emit(aten.logical_and.default, *inside), visible)
    return emit(aten.sum.dim_IntList, visible, [4, 5], False, dtype=torch.int32)


def _lists(emit: Emitter, counts: Node) -> list[Node]:
    whole = emit(aten.eq.Scalar, counts, BLOCK * BLOCK)
    partial = emit(aten.logical_xor.default, emit(aten.gt.Scalar, counts, 0), whole)
    found = []
    for order in ([0, 1, 2, 3], [0, 1, 3, 2]):
        for is_listed in (partial, whole):
            flags = emit.contiguous(emit.permute(emit.cast(is_listed, torch.int32), order))
            ranking = emit(aten.sort.stable, flags, stable=True, dim=3, descending=True)
            found.append(emit(aten.sum.dim_IntList, flags, [3], False, dtype=torch.int32))
            found.append(emit.cast(emit(operator.getitem, ranking, 1), torch.int32))
    return found
