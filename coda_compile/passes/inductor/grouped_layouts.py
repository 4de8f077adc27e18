"""The layouts that torch's grouped GEMM counts on.

A group may start at any token, so each token must lie in one piece. Inductor does not know that, and stores
a transposed operand that the backward pass makes again with the tokens innermost.
"""

from torch.fx import Graph

from coda_compile.passes.graph import gemms, grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.torch_internals import inductor_prims


def force_row_major_wgrad_operand(graph: Graph, context: Context) -> None:
    for gemm in filter(grouped.is_weight_gradient, nodes.find(graph, grouped.GROUPED_MM)):
        tokens, is_transposed = gemms.without_transposes(nodes.arg(gemm, 0))
        if is_transposed and nodes.fake(tokens).is_contiguous():
            emit = Emitter(gemm).as_glue()
            stored = emit(inductor_prims.force_stride_order, tokens, list(nodes.fake(tokens).stride()))
            gemm.update_arg(0, emit.permute(stored, [1, 0]))
