"""Cross-entropy and its relatives, rewritten so that nothing needs the log-probabilities whole.

Forward, a row's picked element and its sum are taken from the logits, before the row's shift.
Backward, the one-hot becomes a comparison, and its row sum a closed form.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes import gemms, nodes, products
from coda_compile.passes.context import Context
from coda_compile.passes.emit import Emitter, replace
from coda_compile.passes.nodes import arg, aten, fake, is_op, same_shape, shape

ONE_HOT = "coda_one_hot"  # tags `where(labels == columns, value, 0)`
LOGITS = "coda_logits"  # tags a head's stored result
ROW_SUM_OF = "coda_row_sum_of"  # on a sum in closed form: the name of the matrix that it is the sum of


def heads(graph: Graph, context: Context) -> list[Node]:
    """The GEMMs whose result goes into a softmax over its columns."""
    return [
        gemm
        for gemm in gemms.eligible(graph, context)
        if not nodes.is_backward(gemm) and _feeds_softmax(gemm)
    ]


def tag_logits(graph: Graph, context: Context) -> None:
    """If they are saved, their gradient is one of our passes, which can overwrite them."""
    for head in heads(graph, context):
        gemms.stored_result(head).meta[LOGITS] = True


def _feeds_softmax(node: Node) -> bool:
    return any(_is_softmax_peak(user, node) for user in nodes.users_through(node, _is_same_size(node)))


def _is_same_size(gemm: Node) -> Any:
    def follows(user: Node) -> bool:
        if nodes.is_backward(user) or not (nodes.is_pointwise(user) or nodes.keeps_rows(user)):
            return False
        # A residual sum leads on through the whole model.
        return not gemms.is_plain_sum(user) and nodes.same(nodes.numel(user), nodes.numel(gemm))

    return follows


def _is_softmax_peak(user: Node, gemm: Node) -> bool:
    return nodes.reduces_last(user, aten.amax) and nodes.same(shape(arg(user, 0))[-1], shape(gemm)[-1])


def simplify_losses(graph: Graph, context: Context) -> None:
    logit_shapes = [shape(head) for head in heads(graph, context)]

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
    )
    for node in nodes.find(graph, *targets):
        if not node._erased and is_logit_sized(arg(node, 0)):
            with context.attempt(node):
                if not is_op(node, aten.sum, aten.mean) and picks_one_column(node):
                    node.update_arg(2, _checked_labels(arg(node, 2), node))
                for rule, detail in _RULES:
                    if simpler := rule(Emitter(node), node):
                        context.rewrote(node, "loss", detail)
                        replace(node, simpler)
                        break


def picks_one_column(node: Node) -> bool:
    """Whether a gather or scatter names one column in each row."""
    sizes = shape(arg(node, 0))
    return arg(node, 1) % len(sizes) == len(sizes) - 1 and same_shape(shape(arg(node, 2)), (*sizes[:-1], 1))


def _checked_labels(labels: Node, user: Node) -> Node:
    """The same labels, looked up in a range so that one outside it raises, as in eager.

    A comparison with the columns would let it pass, and Inductor's gather counts -1 from the end.
    """
    emit, width = Emitter(user).as_glue(), shape(arg(user, 0))[-1]
    beyond = emit.full([], width, torch.int64)
    unwrapped = emit(aten.where.self, emit(aten.lt.Scalar, labels, 0), beyond, emit.cast(labels, torch.int64))
    return emit(aten.index.Tensor, emit.arange(width), [unwrapped])


def unshifted(node: Node) -> tuple[Node, list[Node]]:
    """A matrix as another less some per-row values."""
    shifts: list[Node] = []
    while nodes.is_float_arithmetic(inner := nodes.origin(node), aten.sub):
        kinds = [products.classify(operand, shape(inner)) for operand in inner.args]
        if not (kinds[0] and kinds[1] and (kinds[0].kind, kinds[1].kind) == ("full", "row")):
            break
        node = kinds[0].value
        shifts.insert(0, kinds[1].value)
    return node, shifts


def _before_shifts(emit: Emitter, node: Node) -> Node | None:
    is_gather = is_op(node, aten.gather)
    if not (picks_one_column(node) if is_gather else nodes.reduces_last(node, aten.sum, aten.mean)):
        return None
    logits, shifts = unshifted(arg(node, 0))
    if not shifts:
        return None
    logits = emit.cast(emit.matrix(logits))
    if is_gather:
        result = emit(aten.gather.default, logits, 1, emit.matrix(arg(node, 2)))
    else:
        result = emit(aten.mean.dim, logits, [1], True)
    for shift in shifts:
        result = emit(aten.sub.Tensor, result, emit.cast(emit.matrix(shift)))
    if is_op(node, aten.sum):
        result = emit(aten.mul.Tensor, result, shape(logits)[1])
    return emit.like(result, node)


def _as_comparison(emit: Emitter, node: Node) -> Node | None:
    if not is_op(node, aten.scatter, aten.scatter_add) or nodes.constant_of(arg(node, 0)) != 0:
        return None
    value, dtype = arg(node, 3), fake(node).dtype
    if not picks_one_column(node) or (
        nodes.is_tensor(value) and not same_shape(shape(value), shape(arg(node, 2)))
    ):
        return None
    columns = emit.arange(shape(node)[-1])
    hot = value if nodes.is_tensor(value) else emit.full([], value, dtype)
    result = emit(aten.where.self, emit(aten.eq.Tensor, arg(node, 2), columns), hot, emit.full([], 0, dtype))
    result.meta[ONE_HOT] = True
    return result


def _closed_sum(emit: Emitter, node: Node) -> Node | None:
    if not nodes.reduces_last(node, aten.sum) or fake(node).dtype not in nodes.FLOATS:
        return None
    if not (total := _row_sum(emit, arg(node, 0), shape(arg(node, 0)))):
        return None
    rows = nodes.numel(arg(node, 0)) // shape(arg(node, 0))[-1]
    result = emit.like(emit(aten.mul.Tensor, emit.expand(total, [rows, 1]), 1), node)
    result.meta[ROW_SUM_OF] = arg(node, 0).name
    return result


def _small(emit: Emitter, value: Any) -> Node:
    return emit.cast(emit.matrix(value)) if nodes.is_tensor(value) else emit.full([1, 1], value)


def _row_sum(emit: Emitter, operand: Any, sizes: tuple[nodes.Size, ...]) -> Node | None:
    """The sum over the last dimension, if it can be had without visiting the whole matrix."""
    factor = products.classify(operand, sizes)
    if factor is None:
        return None
    if factor.kind == "column":
        return emit.row_sum(_small(emit, factor.value))
    if factor.kind != "full":
        return emit(aten.mul.Tensor, _small(emit, factor.value), sizes[-1])
    node = nodes.origin(factor.value)
    if node.meta.get(ONE_HOT):
        return _small(emit, arg(node, 1))
    if is_op(node, aten.expand):
        return _row_sum(emit, node, shape(node))
    if not nodes.is_float_arithmetic(node, aten.add, aten.sub, aten.neg, aten.mul, aten.div):
        return None
    if is_op(node, aten.mul, aten.div):
        kinds = [products.classify(x, shape(node)) for x in node.args]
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
    (_before_shifts, "taken from the logits instead of the log-probabilities"),
    (_as_comparison, "the one-hot is a comparison with the label"),
    (_closed_sum, "the one-hot's row sum has a closed form"),
)
