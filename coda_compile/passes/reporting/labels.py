"""Label the nodes of the joint graph before the rules take its idioms apart."""

from torch.fx import Graph

from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.reporting import idioms
from coda_compile.passes.reporting.activations import find_activations


def label_idioms(graph: Graph, context: Context) -> None:
    if not context.is_watched:
        return
    forward = [node for node in graph.nodes if not nodes.is_backward(node)]
    found = [idiom for finder in idioms.FINDERS for node in forward for idiom in finder(node)]
    activations = [idiom for node in filter(nodes.is_tensor, forward) for idiom in find_activations(node)]
    # The largest comes first: GELU, and not the tanh inside it.
    found += sorted(activations, key=lambda idiom: -len(idiom[1]))
    labels = {node: name for name, members in reversed(found) for node in members}
    # Autograd gives a backward node the number of the forward node that it differentiates.
    by_number = {node.meta.get("seq_nr"): name for node, name in labels.items()} | {None: ""}
    for node in graph.nodes:
        is_derivative = nodes.is_backward(node) and not node.meta.get("is_gradient_acc")
        name = by_number.get(node.meta.get("seq_nr")) if is_derivative else labels.get(node)
        # Whatever replaces a GEMM inherits its tags.
        if name and not nodes.is_op(node, *nodes.GEMMS, *nodes.VIEWS):
            node.meta.setdefault(tags.IDIOM, name)
