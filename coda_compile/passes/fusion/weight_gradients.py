"""Weight gradients that are each too small to fill the GPU, as siblings in one launch.

They share their right operand, and siblings share their left, so the launch computes their transposes.
"""

from collections import defaultdict

from torch.fx import Graph, Node

from coda_compile.passes.fusion.skipping import Skips
from coda_compile.passes.graph import gemms, nodes, quantized, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, shape


def turn_into_siblings(graph: Graph, context: Context) -> None:
    by_input: dict[Node, list[Node]] = defaultdict(list)
    for gemm in nodes.find(graph, gemms.MM):
        if (
            gemms.is_weight_gradient(gemm)
            and tags.KEEP_APART not in gemm.meta
            and not quantized.scaling_of(gemm)
        ):
            by_input[arg(gemm, 1)].append(gemm)
    for group in by_input.values():
        if _fill_one_wave(group, context) and all(gemms.is_eligible(gemm, context) for gemm in group):
            transpose(group, Skips.of(context))


def _fill_one_wave(group: list[Node], context: Context) -> bool:
    tokens, inputs = shape(arg(group[0], 1))
    outputs = [shape(gemm)[0] for gemm in group]
    return len(group) <= context.target.most_siblings and context.cost.joins_weight_gradients(
        tokens, inputs, outputs
    )


def transpose(group: list[Node], skips: Skips) -> None:
    """`dz.T @ x = (x.T @ dz).T`, for wgrads that share their `x`."""
    shared = Emitter(group[0]).permute(arg(group[0], 1), [1, 0])
    for gemm in group:
        emit = Emitter(gemm)
        turned = emit(gemms.MM, shared, arg(arg(gemm, 0), 0))
        turned.meta[tags.NEEDS_OUR_KERNEL] = True
        if gemm in skips.by_gemm:
            skips.by_gemm[turned] = skips.by_gemm[gemm]
        replace(gemm, emit.as_glue().contiguous(emit.permute(turned, [1, 0])))
