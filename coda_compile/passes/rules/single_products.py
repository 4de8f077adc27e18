"""`einsum` writes a plain GEMM as a `bmm` with a batch of one. The other rules know it as `mm`."""

from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, is_op


def as_matrices(graph: Graph, context: Context) -> None:
    for product in gemms.single_products(graph, context):
        emit = Emitter(product)
        result = emit(gemms.MM, *(_matrix(emit, arg(product, side)) for side in (0, 1)))
        replace(product, emit.like(result, product))


def _matrix(emit: Emitter, stack: Node) -> Node:
    """A transpose stays outermost, since that is how a wgrad is told."""
    if is_op(stack, aten.permute) and list(arg(stack, 1)) == [0, 2, 1]:
        return emit.permute(_matrix(emit, arg(stack, 0)), [1, 0])
    return emit.reshape(stack, nodes.shape(stack)[1:])
