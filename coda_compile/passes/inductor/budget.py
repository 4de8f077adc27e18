"""`activation_memory_budget`: keep no more for the backward pass than Inductor would at that budget.

The partitioner takes a budget as a share of the graph that it is given, and ours is another graph. So both
are partitioned, and ours at smaller and smaller budgets until it keeps no more bytes.
"""

from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from coda_compile.ops.pin import pin
from coda_compile.passes import cost
from coda_compile.passes.graph import grouped, nodes, saving, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import arg
from coda_compile.passes.rules.choices import find_choices
from coda_compile.torch_internals import (
    OpOverload,
    inductor_config,
    inductor_prims,
    joint_graph_passes,
    memory_budget,
    set_memory_budget,
)

Halves = tuple[GraphModule, GraphModule]
_SHARES = (1.0, 0.75, 0.5, 0.25, 0.0)  # of the user's budget
_LEAST_BUDGET = 1e-6  # at zero, the partitioner would also recompute random seeds and choices


def remember_original(graph: Graph, context: Context) -> None:
    if memory_budget(graph) >= 1 or not any(map(nodes.is_backward, graph.nodes)):
        return
    if grouped.has_our_gemms(graph, context) or find_choices(graph):
        graph.output_node().meta[tags.ORIGINAL_GRAPH] = _copy_of(graph)


def _copy_of(graph: Graph) -> GraphModule:
    copy = Graph()
    nodes.copy_nodes(graph, copy)
    return GraphModule(graph.owning_module, copy)


def partition_within_budget(
    joint: GraphModule, partition: Callable[[GraphModule], Halves], outputs: int, weights: Collection[int]
) -> Halves:
    """`outputs` counts the forward results that are not saved tensors, and `weights` numbers inputs."""
    graph = joint.graph
    original = graph.output_node().meta.pop(tags.ORIGINAL_GRAPH, None)
    if original is None:
        return partition(joint)
    with inductor_config.patch(joint_custom_pre_pass=None, joint_custom_post_pass=None):
        limit = _kept_bytes(partition(joint_graph_passes(original))[0].graph, outputs, weights)
    for seeds in nodes.find(graph, inductor_prims.seeds, inductor_prims.seed):
        saving.save(seeds)
        limit += cost.byte_count(seeds)
    for _ in _ever_leaner(graph):
        forward, backward = partition(_copy_of(graph))
        while unsafe := _unsafe_nodes(graph, forward.graph, backward.graph):
            for node in unsafe:
                saving.prefer_recomputing(node)
            forward, backward = partition(_copy_of(graph))
        if _kept_bytes(forward.graph, outputs, weights) <= limit:
            break
    return forward, backward


def _ever_leaner(graph: Graph) -> Iterator[None]:
    """Each step sets the graph up to keep less, at the cost of more recomputation."""
    budget = memory_budget(graph)
    set_memory_budget(graph, 1.0)
    yield
    for node in filter(saving.is_advised, graph.nodes):
        saving.forget(node.meta)
    for share in _SHARES if budget else (0.0,):
        set_memory_budget(graph, max(share * budget, _LEAST_BUDGET))
        yield
    for node in graph.nodes:
        # A tag on attention would save the random state, even where there is no dropout.
        is_attention = nodes.is_attention(arg(node, 0) if nodes.is_getitem(node) else node)
        if node.op == "call_function" and not (is_attention or nodes.is_backward(node) or _has_effects(node)):
            saving.prefer_recomputing(node)
    yield


def _has_effects(node: Node) -> bool:
    is_collective = getattr(node.target, "namespace", "").startswith("_c10d")
    return is_collective or node.is_impure(impure_random=False)


def _kept_bytes(forward: Graph, outputs: int, weights: Collection[int]) -> int:
    return sum(kept_memory(forward, outputs, weights).values())


def kept_memory(forward: Graph, outputs: int, weights: Collection[int]) -> dict[Any, int]:
    inputs = forward.find_nodes(op="placeholder")
    free = {nodes.storage(inputs[index]) for index in weights if nodes.is_tensor(inputs[index])}
    saved = filter(nodes.is_tensor, arg(forward.output_node(), 0)[outputs:])
    sizes = {nodes.storage(node): cost.stored_bytes(node) for node in saved}
    return {storage: size for storage, size in sizes.items() if storage not in free}


def _unsafe_nodes(joint: Graph, forward: Graph, backward: Graph) -> list[Node]:
    """Nodes that this partition gets wrong unless they are tagged for recomputation.

    Only a tagged node has its random state replayed. And a pinned value that is computed again may
    come out otherwise, so its statistics must be computed again too.
    """
    saved = {node.name for node in forward.output_node().all_input_nodes}
    computed = {node.name for node in backward.nodes if node.op == "call_function"}
    unsafe = [node for node in joint.nodes if node.name in computed and _draws_numbers(node)]
    for pinned in nodes.find(joint, pin):
        if not nodes.is_backward(pinned) and not _is_reproducible(pinned, saved):
            unsafe += [node for node in _statistics(pinned) if node.name in saved]
    unsafe += [arg(node, 0) for node in unsafe if nodes.is_getitem(node)]
    return [node for node in unsafe if not saving.is_decided(node) and not nodes.is_backward(node)]


def _is_reproducible(node: Node, saved: Collection[str]) -> bool:
    """Whether a value is saved, or is one GEMM and some pointwise steps away from what is."""
    if node.name in saved or node.op != "call_function":
        return True
    if nodes.is_op(node, *nodes.GEMMS):
        stored = [nodes.without_views(x) for x in nodes.tensor_inputs(node)]
        return all(x.op == "placeholder" or saving.is_advised(x) for x in stored)
    return nodes.is_light(node) and all(_is_reproducible(x, saved) for x in nodes.tensor_inputs(node))


def _statistics(value: Node) -> set[Node]:
    """What the forward pass derives from a value in other sizes, through no GEMM and no other pin."""

    def follows(user: Node) -> bool:
        is_cheap = (
            nodes.is_light(user)
            or nodes.is_getitem(user)
            or nodes.is_op(user, *nodes.REDUCTIONS, nodes.aten.gather)
        )
        return is_cheap and user.target is not pin and not nodes.is_backward(user)

    derived = nodes.followed([value], follows)
    return {x for x in derived if nodes.is_tensor(x) and not nodes.same(nodes.numel(x), nodes.numel(value))}


def _draws_numbers(node: Node) -> bool:
    if not isinstance(node.target, OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    names = [argument.name for argument in node.target._schema.arguments]
    return "dropout_p" not in names or bool(arg(node, names.index("dropout_p"), "dropout_p"))
