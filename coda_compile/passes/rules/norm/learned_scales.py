"""Norms whose input has a learned factor for each row, each sample or the whole stream.

A norm's backward removes the part of the gradient that lies along its input, and such a factor's gradient
consists of what is left of that part. If the statistic comes from other numbers than the gradient that it
corrects, a GEMM's rounding error stays there. That shows where the stream's type is finer than the GEMM's.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes, products
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape
from coda_compile.passes.rules import rounding


def sensitive_statistics(graph: Graph, context: Context) -> set[Node]:
    """The backward row sums that flow, through no GEMM, into the gradient of such a factor."""
    steps = nodes.reach(
        filter(nodes.is_backward, _products(graph, context)),
        lambda node: filter(nodes.is_backward, node.all_input_nodes if nodes.is_light(node) else ()),
    )
    return {node for node in steps if nodes.reduces_last(node, aten.sum)}


def pin_factors(graph: Graph, context: Context) -> None:
    """An epilogue would otherwise take its sums from other roundings of these than it stores."""
    if not (statistics := sensitive_statistics(graph, context)):
        return
    gradients = [
        part.value
        for total in statistics
        for part in products.factors(arg(total, 0), by_sample=True)
        if part.kind == "full" and nodes.is_backward(part.value)
    ]
    factors = [x for product in _products(graph, context) for x in nodes.tensor_inputs(product)]
    streams = [
        step
        for factor in factors
        for step in (() if nodes.is_backward(factor) else nodes.light_ancestors(factor))
        if gemms.is_plain_sum(step) and fake(step).dtype == torch.float32
    ]
    for value in sorted({*map(nodes.narrowest, (*gradients, *streams))}):
        if rounding.follows_our_gemm(value, context):
            rounding.pin_in_place(value)


def _products(graph: Graph, context: Context) -> list[Node]:
    """Of a stream and its gradient, whose sums over rows are the gradients of such factors."""
    finer_types = nodes.FLOATS if context.options.precision == "fp8" else (torch.float32,)
    return [
        product
        for total in nodes.find(graph, aten.sum.default, aten.sum.dim_IntList)
        if nodes.is_backward(total) and len(shape(arg(total, 0))) - 1 in nodes.reduced_dims(total)
        if is_op(product := nodes.origin(arg(total, 0)), aten.mul, aten.div) and not _is_spread_again(total)
        if all(fake(x).dtype in finer_types for x in _gradients_in(product))
    ]


def _is_spread_again(total: Node) -> bool:
    """Whether a row sum only goes back into whole rows, as a norm's or a softmax's statistic does."""

    def is_whole(node: Node) -> bool:
        return nodes.is_light(node) and nodes.same(nodes.numel(node), nodes.numel(arg(total, 0)))

    return all(map(is_whole, nodes.users_through(total, lambda x: nodes.is_light(x) and not is_whole(x))))


def _gradients_in(product: Node) -> list[Node]:
    return [x for x in map(nodes.origin, nodes.tensor_inputs(product)) if nodes.is_backward(x)]
