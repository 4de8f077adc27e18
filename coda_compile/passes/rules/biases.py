"""`addmm(b, x, W)` becomes `alpha * mm(x, W) + beta * b`, so that other rules need only know `mm`."""

from torch.fx import Graph

from coda_compile.passes.graph import gemms
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten


def separate_biases(graph: Graph, context: Context) -> None:
    for gemm in gemms.eligible(graph, context, gemms.may_be_a_head):
        if gemm.target is aten.addmm.default:
            inner = gemms.inner_emitter(gemm)
            product, bias = inner(gemms.MM, arg(gemm, 1), arg(gemm, 2)), arg(gemm, 0)
            alpha, beta = (gemm.kwargs.get(name, 1) for name in ("alpha", "beta"))
            if alpha == beta == 1:
                replace(gemm, Emitter(gemm)(aten.add.Tensor, product, bias))
                continue
            total = inner(aten.mul.Tensor, inner.cast(product), alpha)
            if beta != 0:  # else even a NaN in the bias is ignored
                total = inner(aten.add.Tensor, total, inner(aten.mul.Tensor, inner.cast(bias), beta))
            replace(gemm, Emitter(gemm).like(total, gemm))
