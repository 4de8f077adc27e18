"""Experts' rows that are weighted after they are put back get the backward pass of ones weighted before.

With `y = rows[inverse]`, `(g * w)[order] = g[order] * w[order]`, and
`rowsum(g * y) = rowsum(g[order] * rows)[inverse]`. The routing weight's rule then applies.
"""

from collections.abc import Iterator

from torch.fx import Graph, Node

from coda_compile.passes.graph import grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape
from coda_compile.passes.rules.experts.permutations import are_inverses


def sort_weighted_gradients(graph: Graph, context: Context) -> None:
    for dgrad in filter(nodes.is_backward, grouped.eligible(graph, context)):
        operand, _ = grouped.as_masked(arg(dgrad, 0))
        lookup = grouped.as_lookup(_without_copies(operand))
        if not lookup or not (factors := _as_weighted(nodes.origin(lookup[0]))):
            continue
        order, (gradient, weights) = lookup[1], factors
        if found := next(_weights_gradients(gradient, order), None):
            with context.attempt(dgrad):
                _rewrite(operand, order, gradient, weights, *found)


def _as_weighted(product: Node) -> tuple[Node, Node] | None:
    """Match `gradient [..., N] * weights [..., 1]`."""
    factors = nodes.tensor_arguments(product) if nodes.is_float_arithmetic(product, aten.mul) else []
    for gradient, weights in (factors, factors[::-1]) if len(factors) == 2 else ():
        sizes = shape(product)
        if nodes.same_shape(shape(gradient), sizes) and nodes.same_shape(shape(weights), (*sizes[:-1], 1)):
            return gradient, weights
    return None


def _without_copies(node: Node) -> Node:
    return nodes.strip(
        node,
        lambda x: (
            nodes.is_transparent(x)
            or (is_op(x, aten.expand) and nodes.same_shape(shape(x), shape(arg(x, 0))))
        ),
    )


def _weights_gradients(gradient: Node, order: Node) -> Iterator[tuple[Node, Node, Node]]:
    """Match `total = rowsum(gradient * rows[inverse])`; yield `(total, rows, inverse)`."""
    for product in sorted(gradient.users):
        total = nodes.only_user(product)
        if total and nodes.reduces_last(total, aten.sum) and nodes.is_float_arithmetic(product, aten.mul):
            for other in (x for x in nodes.tensor_arguments(product) if x is not gradient):
                lookup = grouped.as_lookup(nodes.origin(other))
                if (
                    lookup
                    and are_inverses(lookup[1], order)
                    and nodes.same(shape(lookup[0])[0], nodes.numel(order))
                    and nodes.same_shape(shape(other), shape(gradient))
                ):
                    yield total, *lookup


def _rewrite(
    operand: Node, order: Node, gradient: Node, weights: Node, total: Node, rows: Node, inverse: Node
) -> None:
    emit = Emitter(operand)
    in_order = emit(aten.index.Tensor, emit.matrix(gradient), [order])
    weighted = emit(aten.mul.Tensor, in_order, emit(aten.index.Tensor, emit.matrix(weights), [order]))
    later = Emitter(max(total, operand), total)
    sums = later.row_sum(later(aten.mul.Tensor, in_order, rows))
    unsorted = later.like(later(aten.index.Tensor, sums, [inverse]), total)
    replace(operand, emit.like(weighted, operand))
    replace(total, unsorted)
