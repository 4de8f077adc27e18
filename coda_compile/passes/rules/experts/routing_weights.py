"""The backward pass of `w * (a @ W)`, for a routing weight `w [M, 1]`, without the product `a @ W`.

With `u = g @ W.T`, the gradients are `da = w * u`, `dW = (w * a).T @ g` and `dw = rowsum(u * a)`. So the
down projection's result is not saved, and all work on `w` joins the activation's backward.
"""

from dataclasses import dataclass

from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, grouped, nodes, saving
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.grouped import GROUPED_MM
from coda_compile.passes.graph.match import full, row
from coda_compile.passes.graph.nodes import arg, aten, is_op


@dataclass(frozen=True)
class Weighted:
    """`where(mask, 0, gradient * weights)`."""

    gradient: Node
    weights: Node
    mask: Node | None


@dataclass(frozen=True)
class _WeightsGradient:
    """`total = rowsum(gradient * where(mask, 0, forward + bias))`."""

    total: Node
    forward: Node
    bias: Node | None


def move_routing_weights(graph: Graph, context: Context) -> None:
    for dgrad in filter(nodes.is_backward, grouped.eligible(graph, context)):
        weighted = None if dgrad._erased else as_weighted(arg(dgrad, 0))
        if weighted and (found := _weights_gradient(dgrad, weighted)):
            with context.attempt(dgrad):
                _rewrite(dgrad, weighted, found, context)


def as_weighted(operand: Node) -> Weighted | None:
    product, mask = grouped.as_masked(operand)
    found = (full("gradient") * row("weights")).match(product)
    return Weighted(nodes.narrowest(found["gradient"]), found["weights"], mask) if found else None


def _weights_gradient(dgrad: Node, weighted: Weighted) -> _WeightsGradient | None:
    source = nodes.origin(weighted.gradient)
    for product in sorted(
        nodes.users_through(source, lambda x: nodes.is_transparent(x) or is_op(x, aten.expand))
    ):
        total, found = nodes.only_user(product), (full("x") * full("y")).match(product)
        if not (found and total and nodes.reduces_last(total, aten.sum) and nodes.is_backward(total)):
            continue
        result, mask = grouped.as_masked(found["y" if nodes.origin(found["x"]) is source else "x"])
        result = nodes.origin(result)
        terms = nodes.tensor_arguments(result) if gemms.is_plain_sum(result) else [result]
        for forward, *bias in (terms, terms[::-1]):
            if mask is weighted.mask and _is_undone_by(nodes.origin(forward), dgrad):
                return _WeightsGradient(total, nodes.origin(forward), next(iter(bias), None))
    return None


def _is_undone_by(forward: Node, dgrad: Node) -> bool:
    """Whether the two have the same groups, and weights that are each other's transposes."""
    if not grouped.is_by_rows(forward) or grouped.offsets_of(forward) is not grouped.offsets_of(dgrad):
        return False
    (weight, is_flipped), (other, is_other_flipped) = (
        gemms.without_transposes(arg(x, 1)) for x in (forward, dgrad)
    )
    return weight is other and is_flipped != is_other_flipped


def _rewrite(dgrad: Node, weighted: Weighted, found: _WeightsGradient, context: Context) -> None:
    old, activation = arg(dgrad, 0), arg(found.forward, 0)
    wgrads = sorted(x for x in nodes.consumers(old) if _multiplies(x, old, activation, dgrad))
    emit = Emitter(old.next, dgrad)
    gradient = grouped.masked(emit, emit.like(weighted.gradient, old), weighted.mask)
    if not nodes.is_plain(gradient):
        gradient = emit.contiguous(gradient)
    weights = grouped.masked(emit, emit.cast(emit.matrix(weighted.weights)), weighted.mask)
    for wgrad in wgrads:
        emit = Emitter(wgrad)
        scaled = emit.like(emit(aten.mul.Tensor, emit.cast(activation), weights), activation)
        left, right = (scaled, gradient) if arg(wgrad, 1) is old else (gradient, scaled)
        replace(wgrad, emit(GROUPED_MM, emit.permute(left, [1, 0]), right, grouped.offsets_of(wgrad)))
    emit = Emitter(dgrad)
    plain = emit.cast(emit(GROUPED_MM, gradient, arg(dgrad, 1), grouped.offsets_of(dgrad)))
    total = emit.row_sum(emit(aten.mul.Tensor, plain, emit.cast(activation)))
    if found.bias:
        if grouped.as_lookup(lookup := nodes.origin(found.bias)):
            saving.recompute(lookup)
        of_bias = emit(aten.mul.Tensor, emit.cast(gradient), emit.cast(emit.matrix(found.bias)))
        total = emit(aten.add.Tensor, total, emit.row_sum(of_bias))
    total = emit.like(grouped.masked(emit, total, weighted.mask), found.total)
    context.rewrote(dgrad, "experts", "the routing weight's gradient needs no saved expert output")
    replace(dgrad, emit.like(emit(aten.mul.Tensor, plain, weights), dgrad))
    replace(found.total, total)
    nodes.delay_users([total], total)


def _multiplies(wgrad: Node, gradient: Node, activation: Node, dgrad: Node) -> bool:
    """Match `gradient.T @ activation` or `activation.T @ gradient`, over the dgrad's groups."""
    return (
        grouped.is_weight_gradient(wgrad)
        and grouped.offsets_of(wgrad) is grouped.offsets_of(dgrad)
        and gemms.is_transpose(arg(wgrad, 0))
        and {arg(arg(wgrad, 0), 0), arg(wgrad, 1)} == {gradient, activation}
    )
