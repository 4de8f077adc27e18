"""Keeps what eager guarantees of a softmax: no logit is above its maximum, and no total is below 1.

Otherwise a confident token's cross-entropy can be -1e-7, and a power or a root of it NaN. Nor is the largest
logit below the maximum, which would make a certain label's probability 1 - 4e-6. Pinned logits need nothing.
But an epilogue and Inductor may differ in the last bit of a float32 step, such as a temperature.
"""

from collections.abc import Callable

from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes.analysis.heads import AT_MOST_ZERO, TOTAL, WEIGHTED_TOTAL
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, is_op
from coda_compile.passes.rules.rounding import follows_our_gemm, pin_in_place

_LAST_BITS = 2**-22  # of a float32 number: a quotient and a product with the reciprocal differ by less


def keep_ranges(graph: Graph, context: Context) -> None:
    peaks = {
        logits: peak
        for peak in nodes.find(graph, aten.amax.default)
        if nodes.reduces_last(peak, aten.amax) and not nodes.is_backward(peak)
        if (logits := nodes.strip(arg(peak, 0), _keeps_values)).target is not pin
        and follows_our_gemm(logits, context)
    }
    differences = [
        node
        for node in (nodes.find(graph, aten.sub.Tensor) if peaks else ())
        if AT_MOST_ZERO.match(node) and nodes.strip(arg(node, 0), _keeps_values) in peaks
    ]
    for difference in differences:
        _bound_difference(difference)
    bounded = {pick: peak for logits, peak in peaks.items() for pick in _picks(logits, _keeps_values)}
    wholes = {nodes.strip(logits, _is_part) for logits in peaks}
    # Where only parts of the rows have a maximum, a pick must at least be rounded before it is subtracted.
    for pick in sorted(
        {pick for x in wholes if x.target is not pin for pick in _picks(x, _is_part)} - bounded.keys()
    ):
        pin_in_place(pick)
    for pick, peak in bounded.items():
        _bound_pick(pick, peak)


def _picks(logits: Node, is_step: Callable[[Node], bool]) -> list[Node]:
    readers = nodes.users_through(logits, is_step)
    return [
        x for x in readers if is_op(x, aten.gather) and nodes.picks_columns(x) and not nodes.is_backward(x)
    ]


def _is_part(node: Node) -> bool:
    return _keeps_values(node) or nodes.is_view(node)


def _keeps_values(node: Node) -> bool:
    return nodes.is_transparent(node) and (nodes.is_widening(node) or not nodes.is_float_cast(node))


def at_least_one(emit: Emitter, total: Node) -> Node:
    """Unless it is zero, as the total of a row of `-inf` is."""
    return emit(aten.maximum.default, total, emit(aten.sign.default, total))


def at_most_zero(emit: Emitter, value: Node) -> Node:
    return emit(aten.clamp_max.default, value, 0)


def _zero_at_the_peak(emit: Emitter, difference: Node) -> Node:
    """A log-sum-exp is rounded as coarsely in eager, so it is only a bound."""
    found = AT_MOST_ZERO.match(difference)  # none, once a log-sum-exp's own total has been bounded
    if not found or "offset" in found:
        return at_most_zero(emit, difference)
    glue = emit.as_glue()
    least = glue(aten.mul.Tensor, glue(aten.abs.default, glue.cast(arg(difference, 1))), -_LAST_BITS)
    zero = emit.full([], 0, nodes.fake(difference).dtype)
    return emit(aten.where.self, emit(aten.gt.Tensor, difference, least), zero, difference)


def _bound_difference(difference: Node) -> None:
    """An epilogue takes the row sums before it knows the maximum, so those are bounded afterwards."""
    powers = [user for user in difference.users if is_op(user, aten.exp)]
    products = [x for power in powers for x in power.users if {*x.args} == {power, difference}]
    totals = [x for power in powers for x in power.users if TOTAL.match(x)]
    weighted = [x for product in products for x in product.users if WEIGHTED_TOTAL.match(x)]
    emit = Emitter.after(difference)
    _hand_over(difference, _zero_at_the_peak(emit, difference))
    for total in (x for x in (*totals, *weighted) if is_op(x, aten.sum)):
        terms = emit(aten.exp.default, difference)
        total.update_arg(0, terms if total in totals else emit(aten.mul.Tensor, terms, difference))
        bound = at_least_one if total in totals else at_most_zero
        _hand_over(total, bound(Emitter.after(total).as_glue(), total))


def _bound_pick(pick: Node, peak: Node) -> None:
    emit = Emitter(max(pick, peak).next, pick).as_glue()
    limit = emit.cast(emit.reshape(peak, [*nodes.shape(pick)[:-1], 1]), nodes.fake(pick).dtype)
    _hand_over(pick, emit(aten.where.self, emit(aten.gt.Tensor, pick, limit), limit, pick))


def _hand_over(value: Node, bounded: Node) -> None:
    own = nodes.ancestors_after([bounded], value)
    value.replace_all_uses_with(bounded, lambda user: user not in own)
    nodes.delay_users([bounded], bounded)
