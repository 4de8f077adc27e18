"""What the partitioner saves for the backward pass. No other module touches its tags.

From the strongest: what correctness demands, the user's checkpointing, a memory budget, and our advice.
"""

from typing import Any

from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from coda_compile.passes.graph import nodes, tags

_POLICY, _BLOCK = KEYS = "recompute", "ac_graph_id"
# Tags for an emitter.
SAVED = {_POLICY: CheckpointPolicy.MUST_SAVE}
RECOMPUTED = {_POLICY: CheckpointPolicy.MUST_RECOMPUTE}


def is_decided(node: Node) -> bool:
    return _POLICY in node.meta


def is_advised(node: Node) -> bool:
    return tags.ADVISED in node.meta


def is_binding(node: Node) -> bool:
    """Whether more than our advice has decided it."""
    return is_decided(node) and not is_advised(node)


def is_saved(node: Node) -> bool:
    return node.meta.get(_POLICY) == CheckpointPolicy.MUST_SAVE


def is_recomputed(node: Node) -> bool:
    return node.meta.get(_POLICY) in (CheckpointPolicy.PREFER_RECOMPUTE, CheckpointPolicy.MUST_RECOMPUTE)


def is_recomputed_with(node: Node, other: Node) -> bool:
    return is_recomputed(node) and node.meta.get(_BLOCK) == other.meta.get(_BLOCK)


def save(node: Node) -> None:
    """Whatever checkpointing or a budget says."""
    node.meta.pop(tags.ADVISED, None)
    node.meta |= SAVED


def advise(node: Node) -> None:
    """To save a node, unless checkpointing or a budget says otherwise."""
    if node.op == "call_function" and not is_decided(node) and not nodes.is_getitem(node):
        node.meta |= SAVED | {tags.ADVISED: True}


def recompute(node: Node) -> None:
    """Unless it is decided."""
    node.meta.setdefault(_POLICY, CheckpointPolicy.MUST_RECOMPUTE)


def prefer_recomputing(node: Node) -> None:
    """Unless it is decided."""
    node.meta.setdefault(_POLICY, CheckpointPolicy.PREFER_RECOMPUTE)


def forget(meta: dict[str, Any]) -> None:
    """Leaves a node, or all that an emitter makes, to the partitioner."""
    for key in (*KEYS, tags.ADVISED):
        meta.pop(key, None)


def for_steps_of(gemm: Node) -> dict[str, Any]:
    """Tags for the steps that replace a GEMM. Selective checkpointing saves its result, and none of those."""
    return {_POLICY: CheckpointPolicy.PREFER_RECOMPUTE} if is_decided(gemm) else {}
