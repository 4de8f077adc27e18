"""The exponent rule: the head stores `exp(z - s)` instead of the logits `z`.

Cross-entropy's gradient is that matrix, with one element of each row replaced, times a row scale.
The scale moves past both backward GEMMs, so the backward pass makes no sweep over the logits.

The offset `s` must be known before the GEMM, and near enough to the row's maximum for bfloat16's
range. It is taken from the label's logit. If any row's maximum is far above that, `s` is the maxima
instead, and the head runs a second time (see `speculation`).
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes.analysis.heads import PROBABILITIES
from coda_compile.passes.graph import gemms, nodes, products, saving, tags
from coda_compile.passes.graph.broadcasts import Factor, classify
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.match import full, row
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape
from coda_compile.passes.rules.loss.at_label import AtLabel
from coda_compile.passes.rules.loss.early_copies import EarlyCopies
from coda_compile.passes.rules.loss.ranges import at_least_one

# Stored values then lie between exp(-25) and exp(39) at a row's maximum.
_HEADROOM, _WIDEST_GAP = 25.0, 64.0

_OF_LOG_SOFTMAX = full("hot") - PROBABILITIES * row("weight")
_OF_LOG_SUM_EXP = full("hot") + PROBABILITIES * row("weight")


@dataclass(frozen=True)
class _Match:
    """`gradient = weight * (one_hot - softmax(logits)) * factors`, and `total = sum(exp(logits - peak))`.

    The factors are the derivatives of the steps between the head and the logits, such as a softcap.
    """

    logits: Node
    peak: Node
    total: Node
    one_hot: Node
    weight: Node
    gradient: Node
    factors: list[Factor]


def store_exponentials(graph: Graph, context: Context) -> None:
    plans = context.notes[Fact.HEAD_PLANS]
    for match, head, uses in candidates([head for head in plans if plans[head].keeps == "exponentials"]):
        with context.attempt(head):
            _rewrite(match, head, uses)
            context.rewrote(head, "exponent", "exp(logits) is stored, so their gradient takes no pass")


def candidates(heads: list[Node]) -> Iterator[tuple[_Match, Node, list[Node]]]:
    for node in nodes.find(heads[0].graph, aten.sub.Tensor, aten.add.Tensor) if heads else ():
        if not node._erased and nodes.is_backward(node) and (match := _match(node)):
            head = next((head for head in heads if _is_mapped_from(match.logits, head)), None)
            uses = _uses(match) if head else None
            if head and uses and fake(head).dtype != torch.float16 and not saving.is_decided(match.logits):
                yield match, head, uses


def _match(gradient: Node) -> _Match | None:
    found = (_OF_LOG_SOFTMAX | _OF_LOG_SUM_EXP).match(gradient)
    if not found:
        return None
    parts = products.factors(found["hot"])
    matrices = [part for part in parts if part.kind in ("full", "column")]
    if len(matrices) != 1 or matrices[0].power != 1:
        return None
    one_hot = nodes.origin(matrices[0].value)
    if tags.ONE_HOT not in one_hot.meta:
        return None
    weight = found["weight"]
    if is_op(gradient, aten.add):
        if len(parts) > 1 or not _are_opposite(arg(one_hot, 1), weight):
            return None
        weight = arg(one_hot, 1)
    elif weight.meta.get(tags.ROW_SUM_OF) != found["hot"].name:
        return None
    peak, total = nodes.origin(found["peak"]), nodes.origin(found["total"])
    return _Match(found["logits"], peak, total, arg(one_hot, 0), weight, *_with_factors(gradient))


def _are_opposite(first: Node, second: Node) -> bool:
    def signed(node: Node) -> tuple[Node, int]:
        node = nodes.without_reshapes(node)
        if is_op(node, aten.select_scatter) and same(nodes.numel(arg(node, 1)), nodes.numel(node)):
            return signed(arg(node, 1))
        if is_op(node, aten.neg):
            inner, sign = signed(arg(node, 0))
            return inner, -sign
        return node, 1

    (one, sign), (other, other_sign) = signed(first), signed(second)
    return one is other and sign != other_sign


def _with_factors(gradient: Node) -> tuple[Node, list[Factor]]:
    """Follow the gradient through products with anything that the forward pass can compute."""
    factors = []
    while len(gradient.users) == 1:
        (user,) = gradient.users
        if nodes.is_float_arithmetic(user, aten.mul) or (
            nodes.is_float_arithmetic(user, aten.div) and arg(user, 0) is gradient
        ):
            other = arg(user, int(arg(user, 0) is gradient))
            factor = classify(other, shape(user))
            if not factor or not nodes.same_shape(shape(user), shape(gradient)) or not _is_known_early(other):
                break
            factors.append(Factor(factor.value, factor.kind, -1 if is_op(user, aten.div) else 1))
        elif not nodes.is_transparent(user):
            break
        gradient = user
    return nodes.origin(gradient), factors


def _is_known_early(value: Any) -> bool:
    if not isinstance(value, Node) or not nodes.is_backward(value):
        return not (isinstance(value, Node) and nodes.is_tangent(value))
    return nodes.is_light(value) and all(map(_is_known_early, value.all_input_nodes))


def _is_mapped_from(node: Node, head: Node) -> bool:
    node = nodes.origin(node)
    if node is head or not (
        is_op(node, aten.add, aten.sub, aten.mul, aten.div, aten.tanh) or node.target is pin
    ):
        return node is head
    return any(_is_mapped_from(x, head) for x in nodes.tensor_inputs(node)[:1])


def _uses(match: _Match) -> list[Node] | None:
    """The gradient's GEMMs and statistics, if it has no other use, and the logits are not needed whole."""
    uses = []
    for use in nodes.users_through(
        match.gradient, lambda x: nodes.is_transparent(x) or gemms.is_transpose(x)
    ):
        if use.target is gemms.MM and _gemm_side(use, match.gradient) is not None:
            uses.append(use)
        elif is_op(use, aten.mul) and all(tags.STATISTIC in user.meta for user in use.users):
            uses += use.users
        else:
            return None
    ends = nodes.users_through(nodes.origin(match.logits), _is_forward_step)
    is_small = (aten.amax, aten.argmax, aten.sum, aten.gather)
    return uses if all(nodes.is_backward(end) or is_op(end, *is_small) for end in ends) else None


def _is_forward_step(node: Node) -> bool:
    return not nodes.is_backward(node) and nodes.is_elementwise(node)


def _gemm_side(gemm: Node, gradient: Node) -> str | None:
    """Whether a GEMM keeps the gradient's rows, or sums over them with it on the left or the right."""
    left, right = (nodes.origin(operand) for operand in (arg(gemm, 0), arg(gemm, 1)))
    transposed = gemms.is_transpose(left) and nodes.origin(arg(left, 0)) is gradient
    sides = {"rows": left is gradient, "left": transposed, "right": right is gradient}
    found = [side for side, holds in sides.items() if holds]
    return found[0] if len(found) == 1 else None


def _rewrite(match: _Match, head: Node, uses: list[Node]) -> None:
    emit = Emitter.after(match.peak)
    forward = EarlyCopies(emit)
    labels = emit.matrix(forward.of(arg(match.one_hot, 0)))
    at_label = AtLabel(emit, labels, head)
    estimate, peak = at_label.of(match.logits), emit.cast(emit.matrix(match.peak))
    is_near = emit.as_glue()(aten.le.Scalar, emit(aten.sub.Tensor, peak, estimate), _WIDEST_GAP)
    is_any_far = emit(aten.any.dims, emit(aten.logical_not.default, is_near))
    offset = emit(aten.where.self, is_any_far, peak, emit(aten.add.Tensor, estimate, _HEADROOM))
    offset.meta[tags.LIKELY_FALSE] = head.meta[tags.LIKELY_FALSE] = True

    logits = emit.cast(emit.matrix(match.logits))
    # The estimate may be rounded otherwise than the GEMM's own result, so it only places the offset.
    picked = emit(aten.gather.default, logits, 1, labels)
    powers = emit(aten.exp.default, emit(aten.sub.Tensor, logits, offset))
    is_label = emit(aten.eq.Tensor, labels, forward.of(arg(match.one_hot, 1)))
    others = emit(aten.where.self, is_label, emit.full([], 0), powers)
    rest = emit.row_sum(others)
    total = emit(aten.add.Tensor, rest, emit(aten.exp.default, emit(aten.sub.Tensor, picked, offset)))
    # `powers` less `total` at the label, with nothing left to cancel.
    correction = emit(aten.neg.default, rest)
    for part in (part for part in match.factors if part.kind in ("full", "column")):
        value = forward.of(part.value)
        others = products.multiply(emit, others, [Factor(value, part.kind, part.power)])
        own = at_label.of(value) if part.kind == "full" else at_label.of_operand(emit.matrix(value), head)
        correction = products.multiply(emit, correction, [Factor(own, "row", part.power)])
    # The statistics must see the very numbers that the backward GEMMs will read.
    stored, correction = (emit(pin, emit.cast(x, fake(head).dtype)) for x in (others, correction))
    statistics = {}
    for use in (use for use in uses if use.target is not gemms.MM):
        factor = forward.of(arg(arg(use, 0), 1))
        own = emit(aten.mul.Tensor, emit.cast(correction), at_label.of_operand(factor, head))
        statistics[use] = emit(
            aten.add.Tensor, emit.row_sum(emit(aten.mul.Tensor, emit.cast(stored), factor)), own
        )
    rows = emit.arange(shape(head)[0])
    indices = [rows, emit.reshape(labels, [shape(head)[0]])]
    matrix = emit(aten.index_put.default, stored, indices, emit.reshape(correction, [shape(head)[0]]))
    matrix.meta |= {tags.GLUE: True, tags.IN_PLACE: True}

    # The label's term is added last, so that a token whose label is certain has a loss of exactly zero.
    factor, own = (emit(aten.exp.default, emit(aten.sub.Tensor, x, peak)) for x in (offset, picked))
    replacements = {match.total: at_least_one(emit, emit.total([emit(aten.mul.Tensor, rest, factor), own]))}
    for user in nodes.users_through(nodes.origin(match.logits), nodes.is_transparent):
        if is_op(user, aten.gather) and user is not picked and _formula(arg(user, 2)) == _formula(labels):
            replacements[user] = picked
    for use in uses:
        # The dgrad needs no tangent now, but only in the backward pass can it skip rows and take an epilogue.
        later = Emitter(use, partitioner_tag="must_be_in_backward")
        scale = later(aten.div.Tensor, later(aten.neg.default, later.cast(later.matrix(match.weight))), total)
        scale = products.multiply(later, scale, [x for x in match.factors if x.kind in ("row", "scalar")])
        is_gemm = use.target is gemms.MM
        replacements[use] = (
            _scaled_gemm(later, use, match, matrix, scale)
            if is_gemm
            else later(aten.mul.Tensor, statistics[use], scale)
        )
    for old, new in replacements.items():  # the label's logit may have been picked before the softmax
        replace(old, Emitter(max(old, new.next), old).like(new, old))


def _formula(labels: Any) -> Any:
    """Equal for the forward and the backward pass's labels, which differ in where they are reshaped."""
    if not isinstance(labels, Node):
        return labels
    if is_op(labels, *nodes.RESHAPES, *nodes.COPIES):
        return _formula(arg(labels, 0))
    others = [x for x in nodes.tensor_inputs(labels) if shape(x) and not is_op(x, nodes.prims.iota)]
    is_elementwise = nodes.is_pointwise(labels) or is_op(
        labels, aten.index, nodes.prims.iota, *nodes.CONSTANTS
    )
    if not is_elementwise or not all(nodes.same_shape(shape(x), shape(labels)) for x in others):
        return labels
    return labels.target, torch.fx.map_arg((labels.args, labels.kwargs), _formula)


def _scaled_gemm(emit: Emitter, gemm: Node, match: _Match, matrix: Node, scale: Node) -> Node:
    def scaled(operand: Node) -> Node:
        return emit.cast(emit(aten.mul.Tensor, emit.cast(operand), scale), fake(gemm).dtype)

    left, right = arg(gemm, 0), arg(gemm, 1)
    side = _gemm_side(gemm, match.gradient)
    if side == "rows":
        return scaled(emit(gemms.MM, matrix, right))
    if side == "left":
        return emit(gemms.MM, emit.permute(matrix, [1, 0]), scaled(right))
    rows = arg(left, 0) if gemms.is_transpose(left) else emit.permute(left, [1, 0])
    return emit(gemms.MM, emit.permute(scaled(rows), [1, 0]), matrix)
