"""RoPE written as a product of complex numbers becomes arithmetic on adjacent columns."""

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape


def as_real_pairs(graph: Graph, context: Context) -> None:
    for node in nodes.find(graph, aten.view_as_real.default):
        product = _uncopied(arg(node, 0))
        if product.target is not aten.mul.Tensor or len(factors := nodes.tensor_inputs(product)) != 2:
            continue
        is_from_pairs = any(is_op(_uncopied(factor), aten.view_as_complex) for factor in factors)
        if is_from_pairs and all(fake(factor).dtype == torch.complex64 for factor in factors):
            emit = Emitter(node)
            emit.tags[tags.IDIOM] = "RoPE"  # the steps that the backward pass would be named after are gone
            (a, b), (c, d) = (_parts(emit, factor) for factor in factors)
            real = emit(aten.sub.Tensor, emit(aten.mul.Tensor, a, c), emit(aten.mul.Tensor, b, d))
            imaginary = emit(aten.add.Tensor, emit(aten.mul.Tensor, b, c), emit(aten.mul.Tensor, a, d))
            halves = [emit(aten.unsqueeze.default, part, -1) for part in (real, imaginary)]
            replace(node, emit(aten.cat.default, halves, len(shape(product))))


def _uncopied(node: Node) -> Node:
    return nodes.strip(node, lambda x: is_op(x, *nodes.COPIES))


def _parts(emit: Emitter, number: Node) -> tuple[Node, Node]:
    number = _uncopied(number)
    if is_op(number, aten._conj):
        real, imaginary = _parts(emit, arg(number, 0))
        return real, emit(aten.neg.default, imaginary)
    if is_op(number, aten.view_as_complex):
        pairs = arg(number, 0)
    else:
        # Made beside the table, so that both passes of every layer share them.
        emit = Emitter(max(number, *number.graph.find_nodes(op="placeholder")).next, number)
        pairs = emit(
            aten.view_as_real.default, emit(aten.clone.default, number) if fake(number).is_conj() else number
        )
    return emit(aten.select.int, pairs, -1, 0), emit(aten.select.int, pairs, -1, 1)
