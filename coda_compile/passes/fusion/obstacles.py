"""Report what no rule even tries: GEMMs of other kinds, and logits that leave the graph."""

from __future__ import annotations

from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import aten, hint, is_op, shape
from coda_compile.report import reasons

_OTHER_KINDS = {
    **dict.fromkeys(("bmm", "baddbmm"), reasons.BATCHED),
    **dict.fromkeys(
        ("_scaled_mm", "_scaled_mm_v2", "_scaled_grouped_mm", "_scaled_grouped_mm_v2"), reasons.SCALED
    ),
    **dict.fromkeys(("_int_mm", "_weight_int8pack_mm", "_weight_int4pack_mm"), reasons.QUANTIZED),
    "convolution": reasons.CONVOLUTION,
}
_PRODUCTS = (aten.mm, aten.addmm, aten._grouped_mm, *(getattr(aten, name) for name in _OTHER_KINDS))
_LEAST_WIDENING = 4  # of a GEMM whose result is taken for logits, with no softmax to show it


def is_product(node: Node) -> bool:
    """An outer product, as of RoPE's positions and frequencies, does not count."""
    return is_op(node, *_PRODUCTS) and hint(shape(gemms.left_operand(node))[-1]) > 1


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
    if not context.is_watched or not any(map(nodes.is_backward, graph.nodes)):
        return
    for head, reason in returned_logits(graph).items():
        context.declined(head, reason)


def returned_logits(graph: Graph) -> dict[Node, str]:
    """The heads whose results the caller gets, each with what follows from that."""
    heads = {}
    for result in nodes.tensor_inputs(graph.output_node()):
        if not nodes.is_backward(result) and (head := _head_of(result)):
            users = nodes.users_through(head, lambda x: _is_same_matrix(x, head) and not _is_loss(x))
            if any(map(_is_loss, users)):
                heads[head] = reasons.LOGITS_RETURNED
            elif hint(shape(head)[1]) > _LEAST_WIDENING * hint(shape(gemms.left_operand(head))[1]):
                heads[head] = reasons.LOSS_OUTSIDE
    return heads


def _head_of(result: Node) -> Node | None:
    """The GEMM that gives a result, through such steps as a bias, a temperature or a softcap."""
    node = result
    while nodes.is_elementwise(node):
        sources = [x for x in nodes.tensor_inputs(node) if nodes.same(nodes.numel(x), nodes.numel(node))]
        if len(sources) != 1 or node.meta.get(tags.IDIOM) not in (None, "bias", "softcap"):
            return None
        (node,) = sources
    return node if node.target in (gemms.MM, aten.addmm.default) else None


def _is_same_matrix(node: Node, head: Node) -> bool:
    """Or most of it: a loss may leave out each sequence's last position."""
    is_step = nodes.is_light(node) and not nodes.is_backward(node) and nodes.is_tensor(node)
    return is_step and nodes.same_shape(shape(node)[-1:], shape(head)[-1:]) and not gemms.is_plain_sum(node)


def _is_loss(node: Node) -> bool:
    return node.meta.get(tags.IDIOM) == "cross-entropy"
