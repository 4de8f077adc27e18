"""Report what no rule even tries: GEMMs of other kinds, and logits that leave the graph."""

import functools

from torch.fx import Graph, Node

from coda_compile.notices import warn_once
from coda_compile.passes import cost
from coda_compile.passes.analysis.heads import has_row_maxima, returned_results, widens_like_a_head
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.gemms import is_product
from coda_compile.passes.graph.nodes import shape
from coda_compile.report import reasons

_COSTLY_LOGITS = 2**28  # bytes
_OTHER_KINDS = {
    **dict.fromkeys(("bmm", "baddbmm"), reasons.BATCHED),
    **{op.__name__: reasons.SCALED for op in gemms.SCALED_PRODUCTS},
    **dict.fromkeys(("_int_mm", "_weight_int8pack_mm", "_weight_int4pack_mm"), reasons.QUANTIZED),
    "convolution": reasons.CONVOLUTION,
}


def report_other_gemms(graph: Graph, context: Context) -> None:
    for node in graph.nodes if context.is_watched else ():
        if nodes.op_name(node) in _OTHER_KINDS and is_product(node):
            context.declined(node, _inside_attention(node) or _OTHER_KINDS[nodes.op_name(node)])


def _inside_attention(product: Node) -> str | None:
    calls = product.meta.get("source_fn_stack") or product.meta.get("fwd_source_fn_stack") or [("", None)]
    if "scaled_dot_product_attention" not in str(calls[-1][1]):
        return None
    return reasons.UNFUSED_ATTENTION if nodes.fake(product).is_cuda else reasons.ATTENTION_OFF_GPU


def report_returned_logits(graph: Graph, context: Context) -> None:
    """On the joint graph of a training step, once it has its labels."""
    for head in returned_results(graph) if any(map(nodes.is_backward, graph.nodes)) else ():
        if cost.byte_count(head) >= _COSTLY_LOGITS and has_row_maxima(head):
            warn_once(
                "the compiled step returns large logits beside its loss, which costs time and memory; "
                "coda_compile.prepare(model) in place of torch.compile leaves them out"
            )
        if not context.is_watched:
            continue
        users = nodes.users_through(head, functools.partial(_precedes_loss, head))
        if any(map(_is_loss, users)):
            context.declined(head, reasons.LOGITS_RETURNED)
        elif widens_like_a_head(head):
            context.declined(head, reasons.LOSS_OUTSIDE)


def _precedes_loss(head: Node, node: Node) -> bool:
    """Whether a node is still the head's matrix, or most of it, as without each sequence's last row."""
    is_step = (
        nodes.is_light(node) and not _is_loss(node) and not nodes.is_backward(node) and nodes.is_tensor(node)
    )
    return is_step and nodes.same_shape(shape(node)[-1:], shape(head)[-1:]) and not gemms.is_plain_sum(node)


def _is_loss(node: Node) -> bool:
    return node.meta.get(tags.IDIOM) == "cross-entropy"
