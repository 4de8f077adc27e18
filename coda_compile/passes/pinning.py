"""Values that every reader must see alike, however the rules and epilogues rearrange the graph."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from coda_compile.passes import nodes
from coda_compile.passes.context import Context
from coda_compile.passes.emit import Emitter
from coda_compile.passes.frames import inverse
from coda_compile.passes.nodes import arg, aten, fake, is_op

_COMPARISONS = [getattr(aten, name).Tensor for name in ("eq", "ne", "lt", "le", "gt", "ge")]
_SAVED = {"recompute": CheckpointPolicy.MUST_SAVE}


@torch.library.custom_op("coda::pin", mutates_args=())
def _pin(value: Tensor) -> Tensor:
    """A copy that no pass can see through."""
    return value.clone(memory_format=torch.contiguous_format)


_pin.register_fake(lambda value: value.new_empty(value.shape))


def pin_compared_values(graph: Graph, context: Context) -> None:
    """In `x == x.amax()`, which is also `amax`'s backward, both sides must read the same bits.

    Otherwise one may get a value from before its rounding, or a recomputed one, and nothing is equal.
    """
    compared = {
        source
        for comparison in nodes.find(graph, *_COMPARISONS)
        for one, other in itertools.permutations(nodes.tensor_inputs(comparison), 2)
        if fake(source := _exact_source(one)).is_floating_point() and _is_statistic(other, source)
    }
    for source in sorted(filter(_may_vary, compared)):
        readers = {user for user in source.users if user.op != "output"}
        emit, order = Emitter(source.next, source), nodes.memory_order(fake(source))
        pinned = emit(torch.ops.coda.pin.default, emit.permute(source, order))
        pinned.meta |= {} if nodes.is_backward(source) else _SAVED
        source.replace_all_uses_with(emit.permute(pinned, inverse(order)), readers.__contains__)
        context.declined(source, "a value is compared with a statistic of itself, so it is stored whole")


def _exact_source(node: Node) -> Node:
    while is_op(node, *nodes.VIEWS, *nodes.COPIES, aten.abs, aten.neg) or nodes.is_widening(node):
        node = arg(node, 0)
    return node


def _is_statistic(node: Node, source: Node) -> bool:
    """Whether a node follows from `source` by more than pointwise steps."""
    between = {step for step in nodes.ancestors_after([node], source) if not is_op(step, aten.sym_size)}
    reached: set[Node] = set()
    list(nodes.users_through(source, between.__contains__, reached))
    return not all(map(nodes.is_light, reached))


def _may_vary(node: Node) -> bool:
    return nodes.is_light(node) or is_op(node, *nodes.GEMMS, *nodes.REDUCTIONS)


def pin_overwritten_inputs(graph: Graph) -> None:
    """The rules have the backward pass read inputs, such as a bias, that eager does not keep.

    If the forward pass overwrites one, a copy is saved. Inductor drops a copy that nothing needs.
    """
    if not any(map(nodes.is_backward, graph.nodes)):
        return
    writes = nodes.find(graph, aten.copy_.default)
    written = {arg(write, 0) for write in writes if not nodes.is_backward(write)}
    # An input that needs a gradient is overwritten after the graph, with one of its outputs.
    later = [getattr(role, "mutated_input", None) for role in graph.output_node().meta.get("desc", ())]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for target in graph.find_nodes(op="placeholder"):
        if target in written or target.meta.get("desc", target) in later:
            readers = {user for user in target.users if user.op != "output" and user not in writes}
            original = Emitter(first, target, **_SAVED)(aten.clone.default, target)
            target.replace_all_uses_with(original, readers.__contains__)
