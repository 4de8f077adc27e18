"""Cross-entropy and its relatives, rewritten so that nothing needs the log-probabilities whole.

Forward, a row's picked element and its sum are taken from the logits, before the row's offset.
Backward, the one-hot becomes a comparison, and its row sum a closed form.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.broadcasts import classify
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.match import column, full, row, value
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same_shape, shape
from coda_compile.passes.rules.loss.at_label import AtLabel
from coda_compile.passes.rules.loss.heads import find_heads


def simplify_losses(graph: Graph, context: Context) -> None:
    logit_shapes = [shape(head) for head in find_heads(graph, context)]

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
        aten.mean.dim,
        aten.mul.Tensor,
    )
    for node in nodes.find(graph, *targets):
        if not node._erased and is_logit_sized(node if is_op(node, aten.mul) else arg(node, 0)):
            with context.attempt(node):
                if not is_op(node, aten.sum, aten.mean, aten.mul) and nodes.picks_one_column(node):
                    node.update_arg(2, _checked_labels(arg(node, 2), node))
                for rule, detail in _RULES:
                    if simpler := rule(Emitter(node), node):
                        context.rewrote(node, "loss", detail)
                        replace(node, simpler)
                        break


def _checked_labels(labels: Node, user: Node) -> Node:
    """The same labels, looked up in a range so that one outside it raises, as in eager.

    A comparison with the columns would let it pass, and Inductor's gather counts -1 from the end.
    """
    emit, width = Emitter(user).as_glue(), shape(arg(user, 0))[-1]
    beyond = emit.full([], width, torch.int64)
    unwrapped = emit(aten.where.self, emit(aten.lt.Scalar, labels, 0), beyond, emit.cast(labels, torch.int64))
    return emit(aten.index.Tensor, emit.arange(width), [unwrapped])


def _without_offsets(node: Node) -> tuple[Node, list[Node]]:
    """Match `x - r1 - r2 ...`, each `r` of shape [M, 1]; return `(x, [r1, r2, ...])`."""
    offsets: list[Node] = []
    while found := (full("x") - row("offset")).match(node):
        node = found["x"]
        offsets.insert(0, found["offset"])
    return node, offsets


def _before_offsets(emit: Emitter, node: Node) -> Node | None:
    """`gather(z - r)` becomes `gather(z) - r`, and likewise a row's sum or mean."""
    is_gather = is_op(node, aten.gather)
    if not (nodes.picks_one_column(node) if is_gather else nodes.reduces_last(node, aten.sum, aten.mean)):
        return None
    logits, offsets = _without_offsets(arg(node, 0))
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
    if not found or not _without_offsets(found["x"])[1]:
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
    heights = emit.reshape(emit(aten.mul.Tensor, weights, _small(emit, arg(hot, 1))), shape(labels))
    heights = emit.cast(heights, fake(node).dtype)
    result = emit(aten.where.self, arg(hot, 0), heights, emit.full([], 0, fake(node).dtype))
    result.meta[tags.ONE_HOT] = True
    return emit.like(result, node)


def _is_broadcast(node: Node, user: Node) -> bool:
    """Whether a matrix is made from vectors alone."""
    if not nodes.same(nodes.numel(node), nodes.numel(user)):
        return True
    is_step = nodes.is_pointwise(node) or nodes.is_transparent(node) or is_op(node, aten.expand)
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


def _closed_sum(emit: Emitter, node: Node) -> Node | None:
    """The row sum of one-hots and broadcast vectors becomes arithmetic on [M, 1] values."""
    if not nodes.reduces_last(node, aten.sum) or fake(node).dtype not in nodes.FLOATS:
        return None
    if not (total := _row_sum(emit, arg(node, 0), shape(arg(node, 0)))):
        return None
    rows = nodes.numel(arg(node, 0)) // shape(arg(node, 0))[-1]
    result = emit.like(emit(aten.mul.Tensor, emit.expand(total, [rows, 1]), 1), node)
    result.meta[tags.ROW_SUM_OF] = arg(node, 0).name
    return result


def _small(emit: Emitter, value: Any) -> Node:
    return emit.cast(emit.matrix(value)) if nodes.is_tensor(value) else emit.full([1, 1], value)


def _row_sum(emit: Emitter, operand: Any, sizes: tuple[nodes.Size, ...]) -> Node | None:
    """The sum over the last dimension, if it can be had without visiting the whole matrix."""
    factor = classify(operand, sizes)
    if factor is None:
        return None
    if factor.kind == "column":
        return emit.row_sum(_small(emit, factor.value))
    if factor.kind != "full":
        return emit(aten.mul.Tensor, _small(emit, factor.value), sizes[-1])
    node = nodes.origin(factor.value)
    if node.meta.get(tags.ONE_HOT):
        return _small(emit, arg(node, 1))
    if is_op(node, aten.expand):
        return _row_sum(emit, node, shape(node))
    if not nodes.is_float_arithmetic(node, aten.add, aten.sub, aten.neg, aten.mul, aten.div):
        return None
    if is_op(node, aten.mul, aten.div):
        kinds = [classify(x, shape(node)) for x in node.args]
        for index in (1,) if is_op(node, aten.div) else (1, 0):
            scale = kinds[index]
            if (
                scale
                and scale.kind in ("row", "scalar")
                and (total := _row_sum(emit, node.args[1 - index], shape(node)))
            ):
                return emit(
                    aten.div.Tensor if is_op(node, aten.div) else aten.mul.Tensor,
                    total,
                    _small(emit, scale.value),
                )
        return None
    totals = [_row_sum(emit, x, shape(node)) for x in node.args]
    target = aten.neg.default if is_op(node, aten.neg) else getattr(aten, nodes.op_name(node)).Tensor
    return None if None in totals else emit(target, *totals)


_RULES = (
    (_before_offsets, "taken from the logits instead of the log-probabilities"),
    (_before_class_weights, "the label's weight is applied after its logit is picked"),
    (_weighted_one_hot, "the class weights become the label's own weight"),
    (_as_comparison, "the one-hot is a comparison with the label"),
    (_closed_sum, "the one-hot's row sum has a closed form"),
)
