"""A warning about a default of torch that costs most of our fusions."""

from torch.fx import Graph

from coda_compile.notices import warn_once
from coda_compile.passes.graph.context import Context


def warn_of_cuts(graph: Graph, context: Context) -> None:
    if "DDPOptimizer" in str(getattr(graph.owning_module, "compile_subgraph_reason", "")):
        warn_once(
            "torch.compile(DDP(model)) cuts the graph at gradient buckets, which parts norms from their "
            "projections. Use coda_compile.prepare(model) instead, or set "
            "torch._dynamo.config.optimize_ddp = False to keep every fusion and lose the overlap."
        )
