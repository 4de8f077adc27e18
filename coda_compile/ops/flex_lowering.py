"""Lowers `coda::masked_attention` to torch's FlexAttention kernels, with the formula as their `mask_mod`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn.attention.flex_attention import BlockMask

from coda_compile.ops.mask_formula import AXES, BLOCK, MaskFormula
from coda_compile.ops.masked_attention import masked_attention, masked_attention_backward
from coda_compile.torch_internals import fallback_handler, ir, lowerings, register_lowering

_SETTINGS = {
    "BACKEND": "TRITON",
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
}


def _subgraph(name: str, inputs: int, body: Callable[[Graph, list[Node]], Any]) -> Any:
    graph = Graph()
    graph.output(body(graph, [graph.placeholder(f"{name}_{index}") for index in range(inputs)]))
    return ir.Subgraph(name=name, graph_module=GraphModule({}, graph))


def _unchanged_scores() -> Any:
    return _subgraph("scores", 1 + len(AXES), lambda graph, inputs: inputs[0])


def _unchanged_gradient() -> Any:
    return _subgraph("gradient", 2 + len(AXES), lambda graph, inputs: [inputs[-1], *[None] * len(AXES)])


def _in_memory(tensors: Sequence[Any]) -> list[Any]:
    stored = [ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(x)) for x in tensors]
    return [x if isinstance(x, ir.TensorBox) else ir.TensorBox(x) for x in stored]


def _block_mask(query: Any, key: Any, tables: int, blocks: Sequence[Any], formula: str) -> tuple[Any, ...]:
    def visible(graph: Graph, inputs: list[Node]) -> Node:
        def call(operator: Any, *args: Any, **kwargs: Any) -> Node:
            return graph.call_function(operator, args, kwargs)

        indices, own = inputs[: len(AXES)], inputs[len(AXES) :]
        return MaskFormula.from_json(formula).evaluate(call, indices, own, query.get_device())

    # torch flattens it, since the fields differ between its versions.
    names = ("kv", "full_kv", "q", "full_q")
    fields = [f"{name}_{part}" for name in names for part in ("num_blocks", "indices")]
    placeholder = torch.empty(1, 1, 1, 1, device="meta")
    flat = BlockMask(
        seq_lengths=(query.get_size()[2], key.get_size()[2]),
        BLOCK_SIZE=(BLOCK, BLOCK),
        mask_mod=_subgraph("mask", len(AXES) + tables, visible),
        **dict.fromkeys(fields, placeholder),  # type: ignore[arg-type]
    ).as_tuple()
    lists = iter(_in_memory(blocks))
    return tuple(next(lists) if field is placeholder else field for field in flat)


@register_lowering(masked_attention, type_promotion_kind=None)
def _lower(
    query: Any, key: Any, value: Any, mask: list[Any], blocks: list[Any], formula: str, scale: float
) -> Any:
    if query.get_device().type != "cuda" or not formula:
        return fallback_handler(masked_attention, False)(query, key, value, mask, blocks, formula, scale)
    block_mask = _block_mask(query, key, len(mask), blocks, formula)
    flex = lowerings[torch.ops.higher_order.flex_attention]
    return flex(
        query, key, value, _unchanged_scores(), block_mask, scale, dict(_SETTINGS), (), _in_memory(mask)
    )[:2]


@register_lowering(masked_attention_backward, type_promotion_kind=None)
def _lower_backward(*arguments: Any) -> Any:
    query, key, value, mask, blocks, formula, scale, result, totals, gradient = arguments
    if query.get_device().type != "cuda" or not formula:
        return fallback_handler(masked_attention_backward, False)(*arguments)
    tensors = query, key, value, result, *_in_memory([totals]), gradient, None
    graphs = _unchanged_scores(), _unchanged_gradient(), _block_mask(query, key, len(mask), blocks, formula)
    flex = lowerings[torch.ops.higher_order.flex_attention_backward]
    return flex(*tensors, *graphs, scale, dict(_SETTINGS), (), _in_memory(mask))[:3]
