"""Lowers `coda::masked_attention` to torch's FlexAttention kernels, with the formula as their `mask_mod`."""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn.attention.flex_attention import BlockMask

from coda_compile.ops.mask_formula import AXES, BLOCK, MaskFormula
from coda_compile.ops.masked_attention import masked_attention, masked_attention_backward
from coda_compile.torch_internals import (
    SIMDScheduling,
    V,
    fallback_handler,
    inductor_config,
    ir,
    lowerings,
    register_lowering,
)

_SETTINGS: dict[str, Any] = {
    "BACKEND": "TRITON",
    "PRESCALE_QK": False,
    "ROWS_GUARANTEED_SAFE": False,
    "BLOCKS_ARE_CONTIGUOUS": False,
    "WRITE_DQ": True,
    "OUTPUT_LOGSUMEXP": True,
    "OUTPUT_MAX": False,
}
# torch's forward tiles for heads of 128 and of 256. Its tile for heads of 64 spills 3 KB a thread under a
# padding mask, and that for heads between 128 and 256 nearly fills shared memory.
_NARROW_HEADS = {"BLOCK_M": 128, "BLOCK_N": 64, "num_warps": 8, "num_stages": 3}
_WIDE_HEADS = {"BLOCK_M": 64, "BLOCK_N": 32, "num_warps": 4, "num_stages": 3}
_is_on = contextvars.ContextVar("coda_lowers_to_flex", default=True)


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """What is compiled meanwhile calls the operators' plain PyTorch."""
    token = _is_on.set(False)
    try:
        yield
    finally:
        _is_on.reset(token)


def _takes(query: Any) -> bool:
    return _is_on.get() and query.get_device().type == "cuda"


def _subgraph(name: str, inputs: int, body: Callable[[Graph, list[Node]], Any]) -> Any:
    graph = Graph()
    graph.output(body(graph, [graph.placeholder(f"{name}_{index}") for index in range(inputs)]))
    return ir.Subgraph(name=name, graph_module=GraphModule({}, graph))


def _unchanged_scores() -> Any:
    return _subgraph("scores", 1 + len(AXES), lambda graph, inputs: inputs[0])


def _unchanged_gradient() -> Any:
    return _subgraph("gradient", 2 + len(AXES), lambda graph, inputs: [inputs[-1], *[None] * len(AXES)])


def _in_memory(tensors: Sequence[Any]) -> list[Any]:
    """As views, since Inductor would inline a buffer that reads nothing, with steps that a template lacks."""
    stored = [ir.ExternKernel.require_contiguous(ir.ExternKernel.realize_input(x)) for x in tensors]
    views = (ir.as_storage_and_layout(x, freeze=True) for x in stored)
    return [ir.TensorBox(ir.ReinterpretView(data=storage, layout=layout)) for storage, layout in views]


def _with_fixed_strides(tensors: Sequence[Any]) -> list[Any]:
    """torch 2.11 writes strides into the kernel, and lets a later reader choose others for the tensor."""
    stored = [ir.ExternKernel.realize_input(x) for x in tensors]
    for x in stored:
        ir.as_storage_and_layout(x, freeze=True)
    return [x if isinstance(x, ir.TensorBox) else ir.TensorBox(x) for x in stored]


def _fits_32_bits(sizes: Sequence[Any], *tensors: Any) -> bool:
    """If so, a guard keeps it so."""
    return SIMDScheduling.can_use_32bit_indexing(math.prod(sizes), tensors)


def _block_mask(query: Any, key: Any, tables: list[Any], lists: list[Any], formula: str) -> tuple[Any, ...]:
    is_huge = not all(_fits_32_bits(table.get_size(), table) for table in tables)

    def visible(graph: Graph, inputs: list[Node]) -> Node:
        def call(operator: Any, *args: Any, **kwargs: Any) -> Node:
            if is_huge and operator is torch.ops.aten.index.Tensor:
                cast = torch.ops.prims.convert_element_type.default
                args = args[0], [call(cast, index, torch.int64) for index in args[1]]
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
        mask_mod=_subgraph("mask", len(AXES) + len(tables), visible),
        **dict.fromkeys(fields, placeholder),  # type: ignore[arg-type]
    ).as_tuple()
    remaining = iter(lists)
    return tuple(next(remaining) if field is placeholder else field for field in flat)


@register_lowering(masked_attention, type_promotion_kind=None)
def _lower(
    query: Any, key: Any, value: Any, mask: list[Any], blocks: list[Any], formula: str, scale: float
) -> Any:
    if not _takes(query):
        return fallback_handler(masked_attention, False)(query, key, value, mask, blocks, formula, scale)
    operands, tables, lists = _with_fixed_strides([query, key, value]), _in_memory(mask), _in_memory(blocks)
    graphs = _unchanged_scores(), _block_mask(query, key, tables, lists, formula)
    tile = _NARROW_HEADS if query.get_size()[3] <= 128 else _WIDE_HEADS
    settings = _SETTINGS | ({} if inductor_config.max_autotune else tile)
    # torch guards on whether the queries are few enough for its decoding kernel, which we never use. That
    # would recompile, or break a range given to `mark_dynamic`. So only the guards on indexing are made.
    for tensor in (*operands, *lists):
        _fits_32_bits(tensor.get_size(), tensor)
    _fits_32_bits([*query.get_size()[:3], value.get_size()[3]])
    with V.graph.sizevars.shape_env.suppress_guards():
        flex = lowerings[torch.ops.higher_order.flex_attention]
        return flex(*operands, *graphs, scale, settings, (), tables)[:2]


@register_lowering(masked_attention_backward, type_promotion_kind=None)
def _lower_backward(*arguments: Any) -> Any:
    query, key, value, mask, blocks, formula, scale, result, totals, gradient = arguments
    if not _takes(query):
        return fallback_handler(masked_attention_backward, False)(*arguments)
    *operands, gradient = _with_fixed_strides([query, key, value, gradient])
    tensors, tables = (*operands, result, *_in_memory([totals]), gradient, None), _in_memory(mask)
    block_mask = _block_mask(query, key, tables, _in_memory(blocks), formula)
    graphs = _unchanged_scores(), _unchanged_gradient(), block_mask
    flex = lowerings[torch.ops.higher_order.flex_attention_backward]
    return flex(*tensors, *graphs, scale, dict(_SETTINGS), (), tables)[:3]
