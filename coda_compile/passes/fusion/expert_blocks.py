"""FP8 operands for the experts' wgrads, which sum over whole blocks of tokens.

Each expert's tokens are filled up with zeros to whole blocks, by the pass that quantises them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.fx import Graph, Node

from coda_compile.ir.fp8 import BLOCK
from coda_compile.ops.quantize import dequantize
from coda_compile.passes.fusion import gathers
from coda_compile.passes.graph import gemms, grouped, nodes, quantized, tags
from coda_compile.passes.graph.emit import Emitter, erase_if_dead
from coda_compile.passes.graph.nodes import arg, aten, shape

_FORM = "transposed"


class _Blocks(NamedTuple):
    tokens: Node  # for each place, its token or -1
    offsets: Node


def quantize_wgrad_operands(graph: Graph, mutations: Sequence[Node]) -> None:
    """After the other GEMMs are fused, so that their epilogues store these operands as for bfloat16."""
    blocks: dict[Node, _Blocks] = {}
    restored: dict[tuple[Node, Node], Node] = {}
    for gemm in nodes.find(graph, grouped.GROUPED_MM):
        if not grouped.is_weight_gradient(gemm) or gemm.meta.get(tags.WHY_NOT_FP8) != "":
            continue
        emit, old, offsets = Emitter(gemm), gemm.all_input_nodes, arg(gemm, 2, "offs")
        if offsets not in blocks:
            blocks[offsets] = _in_blocks(emit.as_glue(), offsets, shape(arg(gemm, 1))[0])
        left = arg(gemm, 0)
        sides = arg(left, 0) if gemms.is_transpose(left) else emit.permute(left, [1, 0]), arg(gemm, 1)
        for matrix in sides:
            if (matrix, offsets) not in restored:
                padded = _picked(emit, matrix, blocks[offsets].tokens, mutations)
                restored[matrix, offsets] = emit(dequantize, *quantized.emit_form(emit, padded, _FORM), _FORM)
        left, right = (restored[matrix, offsets] for matrix in sides)
        gemm.args, gemm.kwargs = (emit.permute(left, [1, 0]), right, blocks[offsets].offsets), {}
        for node in old:
            erase_if_dead(node)


def _in_blocks(emit: Emitter, offsets: Node, tokens: nodes.Size) -> _Blocks:
    (experts,), floor = shape(offsets), functools.partial(emit, aten.div.Tensor_mode, rounding_mode="floor")
    ends = emit.cast(offsets, torch.int64)
    counts = emit(aten.sub.Tensor, ends, emit(aten.constant_pad_nd.default, ends, [1, -1]))
    own_blocks = floor(emit(aten.add.Tensor, counts, BLOCK - 1), BLOCK)
    last_blocks = emit(aten.cumsum.default, own_blocks, 0)
    numbers = emit(aten.unsqueeze.default, emit.arange(tokens // BLOCK + experts), 1)
    # [blocks, experts]: how many of the expert's tokens lie before the block.
    before = emit(aten.add.Tensor, emit(aten.sub.Tensor, numbers, last_blocks), own_blocks)
    before = emit(aten.mul.Tensor, before, BLOCK)
    left = emit(aten.sub.Tensor, counts, before)
    is_own = emit(aten.bitwise_and.Tensor, emit(aten.ge.Scalar, before, 0), emit(aten.gt.Scalar, left, 0))
    end, left = (emit.row_sum(emit(aten.mul.Tensor, is_own, x)) for x in (ends, left))
    within = emit(aten.sub.Tensor, emit.arange(BLOCK), left)
    nothing = emit.full([], -1, torch.int64)
    picked = emit(
        aten.where.self, emit(aten.lt.Scalar, within, 0), emit(aten.add.Tensor, within, end), nothing
    )
    padded_ends = emit.cast(emit(aten.mul.Tensor, last_blocks, BLOCK), torch.int32)
    return _Blocks(emit.reshape(picked, [-1]), padded_ends)


def _picked(emit: Emitter, matrix: Node, tokens: Node, mutations: Sequence[Node]) -> Node:
    """Tokens that are gathered already come straight from their table."""
    glue, rows, gather = emit.as_glue(), tokens, gathers.as_gather(matrix, "input")
    if gather and not gather.is_changed_before(emit.before, mutations):
        matrix, rows = gather.operand(emit, False), glue(aten.index.Tensor, gather.indices(glue), [tokens])
    is_masked = glue(aten.lt.Scalar, glue(aten.minimum.default, glue.like(rows, tokens), tokens), 0)
    return grouped.masked(emit, emit(aten.index.Tensor, matrix, [rows]), is_masked)
