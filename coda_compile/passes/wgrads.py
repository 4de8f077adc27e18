"""Weight gradients that are each too small to fill the GPU, as siblings in one launch.

They share their right operand, and siblings share their left, so the launch computes their transposes.
"""

from __future__ import annotations

from collections import defaultdict

from torch.fx import Graph, Node

from coda_compile.passes import anchors, gemms, nodes
from coda_compile.passes.context import Context
from coda_compile.passes.emit import Emitter, replace
from coda_compile.passes.nodes import arg, hint, shape
from coda_compile.program import ceil_div
from coda_compile.tiling import MULTIPROCESSORS

_TILE_ROWS, _TILE_COLUMNS = 128, 256
_FEWEST_TOKENS = 8192  # to pay for transposing the results


def turn_into_siblings(graph: Graph, context: Context) -> None:
    by_input: dict[Node, list[Node]] = defaultdict(list)
    for gemm in nodes.find(graph, gemms.MM):
        if gemms.is_weight_gradient(gemm) and gemms.KEEP_APART not in gemm.meta:
            by_input[arg(gemm, 1)].append(gemm)
    for group in by_input.values():
        if _fill_one_wave(group, context) and all(gemms.is_eligible(gemm, context) for gemm in group):
            _transpose(group)


def _fill_one_wave(group: list[Node], context: Context) -> bool:
    tokens, inputs = map(hint, shape(arg(group[0], 1)))
    tiles = [ceil_div(inputs, _TILE_ROWS) * ceil_div(hint(shape(x)[0]), _TILE_COLUMNS) for x in group]
    return (
        len(group) <= anchors.MOST_SIBLINGS
        and tokens >= _FEWEST_TOKENS
        and inputs >= context.options.min_rows
        and 2 * max(tiles) <= MULTIPROCESSORS
        and 0.9 * MULTIPROCESSORS <= sum(tiles) <= MULTIPROCESSORS
    )


def _transpose(group: list[Node]) -> None:
    shared = Emitter(group[0]).permute(arg(group[0], 1), [1, 0])
    for gemm in group:
        emit = Emitter(gemm)
        turned = emit(gemms.MM, shared, arg(arg(gemm, 0), 0))
        turned.meta[gemms.BETTER_OURS] = True
        replace(gemm, emit.as_glue().contiguous(emit.permute(turned, [1, 0])))
