"""transformers compiles experts that are not bfloat16 to an operator that loops over them in Python."""

from torch.fx import Graph

from coda_compile.notices import warn_once
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.report import reasons


def warn_of_loops(graph: Graph, context: Context) -> None:
    """Before autograd, which cannot trace that loop and then leaves the whole graph to eager."""
    for node in graph.nodes:
        if nodes.op_name(node) == "grouped_mm_fallback":
            context.declined(node, reasons.LOOPED_EXPERTS)
            warn_once(
                f"{reasons.LOOPED_EXPERTS}; load the model in bfloat16, since autocast does not reach them"
            )
