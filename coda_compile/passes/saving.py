"""Steering the partitioner: keep the residual stream and GEMM results, and recompute what follows them.

Inductor saves a norm's or an activation's output, since recomputing it would cost a pass. For us it
is one more output of a backward epilogue that already reads its inputs.
"""

from __future__ import annotations

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from coda_compile.passes import gemms, nodes
from coda_compile.passes.context import Context
from coda_compile.passes.nodes import arg, aten, fake, hint, is_backward, is_op


def steer(graph: Graph, context: Context) -> None:
    forward = [gemm for gemm in gemms.eligible(graph, context) if not is_backward(gemm)]
    if forward:
        _Steering(graph, forward).run(context)


def _is_view(node: Node) -> bool:
    return is_op(node, *nodes.VIEWS)


def _stored_result(gemm: Node) -> Node:
    """A GEMM's result after the scale and bias that only it feeds."""
    node = best = gemm
    while len(node.users) == 1:
        (node,) = node.users
        large = [x for x in nodes.tensor_inputs(node) if _is_dense(x, gemm)]
        if is_backward(node) or not (
            nodes.keeps_rows(node) or (is_op(node, aten.add, aten.sub, aten.mul) and len(large) == 1)
        ):
            break
        if not _is_view(node) and fake(node).element_size() <= fake(best).element_size():
            best = node
    return best


def _is_dense(node: Node, gemm: Node) -> bool:
    """Whether a node is as large as a GEMM's result, and not just a row vector times a column vector."""
    sizes = (
        [nodes.numel(x) for x in nodes.tensor_inputs(node)] if is_op(node, aten.mul) else [nodes.numel(node)]
    )
    return any(nodes.same(size, nodes.numel(gemm)) for size in sizes)


class _Steering:
    def __init__(self, graph: Graph, forward: list[Node]) -> None:
        self._results = set(map(_stored_result, forward))
        self._sizes = {hint(nodes.numel(x)) for gemm in forward for x in (gemm, arg(gemm, 0))}
        # For each activation, the activations that are kept and that it can be recomputed from.
        self._sources: dict[Node, frozenset[Node]] = {}
        for node in graph.nodes:
            if self._is_activation(node):
                inputs = [self._sources[x] for x in node.all_input_nodes if x in self._sources]
                self._sources[node] = frozenset(
                    [node] if self._is_kept(node, inputs) else frozenset().union(*inputs)
                )

    def _is_activation(self, node: Node) -> bool:
        return nodes.is_tensor(node) and not is_backward(node) and hint(nodes.numel(node)) in self._sizes

    def _is_kept(self, node: Node, inputs: list[frozenset[Node]]) -> bool:
        if _is_view(node) and inputs:
            return False
        if not inputs or not nodes.is_pointwise(node) or node in self._results or "recompute" in node.meta:
            return True
        joins_streams = gemms.is_plain_sum(node) and len(set(inputs)) > 1
        is_mask = fake(node).dtype == torch.bool and not any(source in self._results for source in inputs[0])
        return joins_streams or is_mask or any(map(_needs_memory, nodes.consumers(node)))

    def run(self, context: Context) -> None:
        wanted = [node for node in self._sources if any(map(is_backward, node.users))]
        saved = {
            source for node in wanted if nodes.origin(node) in self._sources for source in self._alone(node)
        }
        for node in wanted:
            sources = self._sources[node]
            checkpointed = any("recompute" in source.meta for source in sources)
            if checkpointed or sum(map(nodes.byte_size, sources - saved)) > nodes.byte_size(node):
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
            if node.op == "call_function" and "recompute" not in node.meta and not nodes.is_getitem(node):
                node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def _alone(self, node: Node) -> frozenset[Node]:
        """The kept activation that this node is but for a cast or a view."""
        while node not in self._sources[node] and (_is_view(node) or nodes.is_float_cast(node)):
            node = arg(node, 0)
        return self._sources[node] & {node}

    def _tag(self, node: Node) -> list[Node]:
        """Mark everything between a node and its sources; returns what among that is arithmetic."""
        tagged, pending = [], [node]
        while pending:
            node = pending.pop()
            if node in self._sources and node not in self._sources[node] and _TAGGED not in node.meta:
                node.meta[_TAGGED] = True
                if not _is_view(node):
                    node.meta["recompute"] = CheckpointPolicy.MUST_RECOMPUTE
                    tagged += [] if nodes.keeps_rows(node) else [node]
                pending += node.all_input_nodes
        return tagged


_TAGGED = "coda_recomputed"


def _needs_memory(user: Node) -> bool:
    """Whether a backward op, such as attention's, reads its operand from memory with no GEMM to supply it."""
    return is_backward(user) and not (nodes.is_light(user) or is_op(user, aten.mm, *nodes.REDUCTIONS))
