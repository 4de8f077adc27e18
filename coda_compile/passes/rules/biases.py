"""`addmm(b, x, W)` becomes `mm(x, W) + b`, so that other rules need only know `mm`."""

from __future__ import annotations

from torch.fx import Graph

from coda_compile.passes.graph import gemms
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten


def separate_biases(graph: Graph, context: Context) -> None:
    for gemm in gemms.eligible(graph, context):
        if gemm.target is aten.addmm.default:
            product = gemms.inner_emitter(gemm)(gemms.MM, arg(gemm, 1), arg(gemm, 2))
            replace(gemm, Emitter(gemm)(aten.add.Tensor, product, arg(gemm, 0)))
