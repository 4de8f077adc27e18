"""The recompute rule: have the partitioner keep the residual stream and GEMM results.

What follows from those is recomputed. Inductor saves a norm's or an activation's output, since
recomputing it would cost a memory pass. For us it is one more output of a backward epilogue that
already reads its inputs.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes import cost
from coda_compile.passes.analysis import positions
from coda_compile.passes.graph import gemms, nodes, saving
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import arg, aten, fake, is_backward, is_op


def choose_saved_tensors(graph: Graph, context: Context) -> None:
    forward = [gemm for gemm in gemms.eligible(graph, context) if not is_backward(gemm)]
    if forward:
        _Steering(graph, forward).run(context)


class _Steering:
    def __init__(self, graph: Graph, forward: list[Node]) -> None:
        self._recomputed: set[Node] = set()
        self._results = set(map(gemms.stored_result, forward))
        self._sizes = {cost.element_count(x) for gemm in forward for x in (gemm, arg(gemm, 0))}
        # For each activation, the activations that are kept and that it can be recomputed from.
        self._sources: dict[Node, frozenset[Node]] = {}
        for node in graph.nodes:
            if self._is_activation(node):
                inputs = [self._sources[x] for x in node.all_input_nodes if self._sources.get(x)]
                self._sources[node] = frozenset(
                    [node] if self._is_kept(node, inputs) else frozenset().union(*inputs)
                )

    def _is_activation(self, node: Node) -> bool:
        return nodes.is_tensor(node) and not is_backward(node) and cost.element_count(node) in self._sizes

    def _is_kept(self, node: Node, inputs: list[frozenset[Node]]) -> bool:
        if nodes.is_view(node) and inputs:
            return False
        if not inputs and not saving.is_decided(node) and positions.is_positional(node):
            return any(map(_needs_memory, nodes.consumers(node)))
        if not inputs or not nodes.is_pointwise(node) or node in self._results or saving.is_decided(node):
            return True
        if node.target is pin:
            return True
        joins_streams = gemms.is_plain_sum(node) and len(set(inputs)) > 1
        is_mask = fake(node).dtype == torch.bool and not any(source in self._results for source in inputs[0])
        return joins_streams or is_mask or any(map(_needs_memory, nodes.consumers(node)))

    def run(self, context: Context) -> None:
        wanted = [node for node in self._sources if any(map(is_backward, node.users))]
        saved = {
            source
            for node in wanted
            if nodes.origin(node) in self._sources
            for source in self._saved_source(node)
        }
        for node in wanted:
            sources = self._sources[node]
            checkpointed = any(map(saving.is_binding, sources))
            if checkpointed or sum(map(cost.byte_count, sources - saved)) > cost.byte_count(node):
                continue
            saved |= sources
            recomputed = self._tag(node)
            if recomputed and any(
                is_backward(user) and user.target is gemms.MM for user in nodes.consumers(node)
            ):
                context.rewrote(
                    recomputed[0], "recompute", "recomputed in the backward pass instead of saved"
                )
        for node in saved:
            saving.advise(node)

    def _saved_source(self, node: Node) -> frozenset[Node]:
        """Strip casts and views; return the source if it is saved."""
        while node not in self._sources[node] and (nodes.is_view(node) or nodes.is_float_cast(node)):
            node = arg(node, 0)
        return self._sources[node] & {node}

    def _tag(self, node: Node) -> list[Node]:
        """Tag all steps from a node's sources to it for recomputation; return those that do arithmetic."""
        tagged, pending = [], [node]
        while pending:
            node = pending.pop()
            if node in self._sources and node not in self._sources[node] and node not in self._recomputed:
                self._recomputed.add(node)
                if not nodes.is_view(node):
                    saving.recompute(node)
                    tagged += [] if nodes.is_transparent(node) else [node]
                pending += node.all_input_nodes
        return tagged


def _needs_memory(user: Node) -> bool:
    """Whether a backward op, such as attention's, reads its operand from memory with no GEMM to supply it."""
    return is_backward(user) and not (
        nodes.is_light(user) or is_op(user, aten.mm, nodes.WIDE_PRODUCT, *nodes.REDUCTIONS)
    )
