"""Report what no rule even tries: GEMMs of other kinds, and logits that leave the graph."""

from __future__ import annotations

import functools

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
    for head in returned_results(graph):
        users = nodes.users_through(head, functools.partial(_precedes_loss, head))
        if any(map(_is_loss, users)):
            context.declined(head, reasons.LOGITS_RETURNED)
        elif widens_like_a_head(head):
            context.declined(head, reasons.LOSS_OUTSIDE)


def widens_like_a_head(gemm: Node) -> bool:
    return hint(shape(gemm)[1]) > _LEAST_WIDENING * hint(shape(gemms.left_operand(gemm))[1])


def returned_results(graph: Graph) -> list[Node]:
    """The GEMMs whose results the caller gets, after at most a bias, a temperature or a softcap."""
    results = [x for x in nodes.tensor_inputs(graph.output_node()) if not nodes.is_backward(x)]
    return list(dict.fromkeys(filter(None, map(_head_of, results))))


def _head_of(result: Node) -> Node | None:
    node, is_scaled = result, False
    while nodes.is_elementwise(node):
        sources = [x for x in nodes.tensor_arguments(node) if nodes.same(nodes.numel(x), nodes.numel(node))]
        is_affine = nodes.is_transparent(node) or is_op(node, aten.add, aten.sub, aten.mul, aten.div)
        if len(sources) != 1 or not (is_affine or (is_scaled and is_op(node, aten.tanh))):
            return None
        is_scaled |= is_op(node, aten.mul)
        (node,) = sources
    return node if node.target in (gemms.MM, aten.addmm.default) else None


def _precedes_loss(head: Node, node: Node) -> bool:
    """Whether a node is still the head's matrix, or most of it, as without each sequence's last row."""
    is_step = (
        nodes.is_light(node) and not _is_loss(node) and not nodes.is_backward(node) and nodes.is_tensor(node)
    )
    return is_step and nodes.same_shape(shape(node)[-1:], shape(head)[-1:]) and not gemms.is_plain_sum(node)


def _is_loss(node: Node) -> bool:
    return node.meta.get(tags.IDIOM) == "cross-entropy"
