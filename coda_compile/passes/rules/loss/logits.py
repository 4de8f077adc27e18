"""Tags that tell later passes how a head's logits will reach the backward pass."""

from __future__ import annotations

from torch.fx import Graph

from coda_compile.passes.analysis.heads import feeds_softmax, find_heads
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.rules.loss import chunked, exponent


def tag_rounded_logits(graph: Graph, context: Context) -> None:
    """Tag the heads that neither the exponent rule nor `low_memory_loss` will keep from storing logits."""
    unrounded = exponent.suitable_heads(graph, context) if context.enabled("exponent") else set()
    if context.options.low_memory_loss:
        unrounded |= chunked.suitable_heads(graph, context)
    for head in gemms.eligible(graph, context):
        # Logits may also be a sum of GEMMs, as with an adapter.
        is_head = not nodes.is_backward(head) and feeds_softmax(gemms.outermost_sum(head))
        if is_head and head not in unrounded and nodes.fake(head).element_size() == 2:
            head.meta[tags.ROUNDED_LOGITS] = True


def tag_stored_logits(graph: Graph, context: Context) -> None:
    """If they are saved, their gradient becomes a memory pass of ours, which can overwrite them."""
    for head in find_heads(graph, context):
        gemms.stored_result(head).meta[tags.LOGITS] = True
