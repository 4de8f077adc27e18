"""Saved tensors that a backward graph must not overwrite, since their memory has another name too.

The partitioner may save our `reshape` of a tensor beside that tensor. torch lets Inductor overwrite either
after its last reader, while the other is still to be read.
"""

from collections import Counter

from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.nodes import arg, aten


def shared_results(forward: Graph) -> set[int]:
    """The positions of those that may share memory with an input or with another result."""
    results = enumerate(arg(forward.output_node(), 0))
    # An example may be older than its node's operands, so its storage would not tell.
    bases = {place: nodes.strip(x, _may_be_a_view) for place, x in results if isinstance(x, Node)}
    counts = Counter(bases.values())
    return {place for place, base in bases.items() if counts[base] > 1 or base.op != "call_function"}


def _may_be_a_view(node: Node) -> bool:
    """A pin may yet be dropped."""
    if nodes.is_getitem(node):
        return _may_be_a_view(arg(node, 0))
    return node.target in (pin, aten._unsafe_view.default) or getattr(node.target, "is_view", False)
