"""Cross-entropy and its relatives, rewritten so that nothing needs the log-probabilities whole.

Forward, a row's picked element and its sum are taken from the logits, before the row's offset.
Backward, the one-hot becomes a comparison, and its row sum a closed form.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.passes.analysis.heads import without_offsets
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.match import column, full, value
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same_shape, shape
from coda_compile.passes.rules.loss.at_label import AtLabel
from coda_compile.passes.rules.loss.row_sums import RowSums
from coda_compile.passes.rules.loss.top_k import is_from_top_k


def simplify_losses(graph: Graph, context: Context) -> None:
    logit_shapes = [shape(head) for head in context.notes[Fact.HEADS]]

    def is_logit_sized(node: Node) -> bool:
        sizes = shape(node)
        return len(sizes) > 1 and any(
            nodes.same(sizes[-1], columns) and nodes.same(nodes.numel(node), rows * columns)
            for rows, columns in logit_shapes
        )

    targets = (
        aten.gather.default,
        aten.scatter.value,
        aten.scatter_add.default,
        aten.sum.dim_IntList,
        aten.sum.default,
        aten.mean.dim,
        aten.mul.Tensor,
    )
    for node in nodes.find(graph, *targets):
        if not node._erased and is_logit_sized(node if is_op(node, aten.mul) else arg(node, 0)):
            with context.attempt(node):
                if not is_op(node, aten.sum, aten.mean, aten.mul) and _needs_check(node):
                    node.update_arg(2, _checked_labels(arg(node, 2), node))
                for rule, detail in _RULES:
                    if simpler := rule(Emitter(node), node):
                        context.rewrote(node, "loss", detail)
                        replace(node, simpler)
                        break


def _needs_check(node: Node) -> bool:
    return nodes.picks_columns(node) and not is_from_top_k(arg(node, 2))


def _checked_labels(labels: Node, user: Node) -> Node:
    """The same labels, looked up in a range so that one outside it raises, as in eager.

    A comparison with the columns would let it pass, and Inductor's gather counts -1 from the end.
    """
    emit, width = Emitter(user).as_glue(), shape(arg(user, 0))[-1]
    beyond = emit.full([], width, torch.int64)
    unwrapped = emit(aten.where.self, emit(aten.lt.Scalar, labels, 0), beyond, emit.cast(labels, torch.int64))
    return emit(aten.index.Tensor, emit.arange(width), [unwrapped])


def _before_offsets(emit: Emitter, node: Node) -> Node | None:
    """`gather(z - r)` becomes `gather(z) - r`, and likewise a row's sum or mean."""
    is_gather = is_op(node, aten.gather)
    if not (nodes.picks_columns(node) if is_gather else nodes.reduces_last(node, aten.sum, aten.mean)):
        return None
    logits, offsets = without_offsets(arg(node, 0))
    if not offsets:
        return None
    logits = emit.cast(emit.matrix(logits))
    if is_gather:
        result = emit(aten.gather.default, logits, 1, emit.matrix(arg(node, 2)))
    else:
        result = emit(aten.mean.dim, logits, [1], True)
    for offset in offsets:
        result = emit(aten.sub.Tensor, result, emit.cast(emit.matrix(offset)))
    if is_op(node, aten.sum):
        result = emit(aten.mul.Tensor, result, shape(logits)[1])
    return emit.like(result, node)


def _before_class_weights(emit: Emitter, node: Node) -> Node | None:
    """`gather((z - r) * w)`, with `w` of shape [N], becomes `(gather(z) - r) * w[labels]`."""
    is_pick = is_op(node, aten.gather) and nodes.picks_one_column(node)
    found = (full("x") * column("w")).match(arg(node, 0)) if is_pick else None
    if not found or not without_offsets(found["x"])[1]:
        return None
    labels = emit.matrix(arg(node, 2))
    picked = emit(aten.gather.default, emit.matrix(found["x"]), 1, labels)
    weights = AtLabel(emit, labels).of_operand(found["w"], arg(node, 0))
    return emit.like(emit(aten.mul.Tensor, _before_offsets(emit, picked), weights), node)


def _weighted_one_hot(emit: Emitter, node: Node) -> Node | None:
    """A one-hot times class weights becomes a one-hot of the label's weight."""
    found = (full("hot") * value("other")).match(node) if is_op(node, aten.mul) else None
    if found and tags.ONE_HOT not in nodes.origin(found["hot"]).meta:
        found = {"hot": found["other"], "other": found["hot"]}
    if not found or tags.ONE_HOT not in (hot := nodes.origin(found["hot"])).meta:
        return None
    if not same_shape(shape(found["other"])[-1:], shape(node)[-1:]) or not _is_broadcast(
        found["other"], node
    ):
        return None
    labels = arg(arg(hot, 0), 0)
    weights = AtLabel(emit, labels).of_operand(found["other"], node)
    heights = emit.reshape(emit(aten.mul.Tensor, weights, emit.cast(emit.matrix(arg(hot, 1)))), shape(labels))
    heights = emit.cast(heights, fake(node).dtype)
    result = emit(aten.where.self, arg(hot, 0), heights, emit.full([], 0, fake(node).dtype))
    result.meta[tags.ONE_HOT] = True
    return emit.like(result, node)


def _is_broadcast(node: Node, user: Node) -> bool:
    """Whether a matrix is made from vectors alone."""
    if not nodes.same(nodes.numel(node), nodes.numel(user)):
        return True
    is_step = nodes.is_elementwise(node) or is_op(node, aten.expand)
    return is_step and all(_is_broadcast(x, user) for x in nodes.tensor_inputs(node))


def _as_comparison(emit: Emitter, node: Node) -> Node | None:
    """`scatter(zeros [M, N], labels [M, 1], v)` becomes `where(labels == arange(N), v, 0)`."""
    if not is_op(node, aten.scatter, aten.scatter_add) or nodes.constant_of(arg(node, 0)) != 0:
        return None
    height, dtype = arg(node, 3), fake(node).dtype
    if not nodes.picks_one_column(node) or (
        nodes.is_tensor(height) and not same_shape(shape(height), shape(arg(node, 2)))
    ):
        return None
    columns = emit.arange(shape(node)[-1])
    hot = height if nodes.is_tensor(height) else emit.full([], height, dtype)
    result = emit(aten.where.self, emit(aten.eq.Tensor, arg(node, 2), columns), hot, emit.full([], 0, dtype))
    result.meta[tags.ONE_HOT] = True
    return result


def _by_rows(emit: Emitter, node: Node) -> Node | None:
    """A sum of all elements becomes a sum of row sums, which an epilogue can take."""
    if not nodes.is_float_arithmetic(node, aten.sum) or nodes.is_backward(node):
        return None
    if len(nodes.reduced_dims(node)) < len(shape(arg(node, 0))):
        return None
    return emit.like(emit(aten.sum.default, emit.row_sum(emit.cast(arg(node, 0)))), node)


def _closed_sum(emit: Emitter, node: Node) -> Node | None:
    """The row sum of one-hots, broadcast vectors and probabilities becomes arithmetic on [M, 1] values."""
    if not nodes.reduces_last(node, aten.sum) or fake(node).dtype not in nodes.FLOATS:
        return None
    if not (total := RowSums(emit, node).of(arg(node, 0), shape(arg(node, 0)))):
        return None
    rows = nodes.numel(arg(node, 0)) // shape(arg(node, 0))[-1]
    result = emit.like(emit(aten.mul.Tensor, emit.expand(total, [rows, 1]), 1), node)
    result.meta[tags.ROW_SUM_OF] = arg(node, 0).name
    return result


_RULES = (
    (_before_offsets, "taken from the logits instead of the log-probabilities"),
    (_before_class_weights, "the label's weight is applied after its logit is picked"),
    (_weighted_one_hot, "the class weights become the label's own weight"),
    (_as_comparison, "the one-hot is a comparison with the label"),
    (_by_rows, "the sum over all logits is taken row by row"),
    (_closed_sum, "a sum over the logits has a closed form"),
)
