"""A gate whose halves alternate gets the form that `fusion/interleaved.py` puts into epilogues."""

from torch.fx import Graph, Node

from coda_compile.passes.graph import columns, gemms, grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, shape


def pair_alternate_columns(graph: Graph, context: Context) -> None:
    for gemm in grouped.eligible(graph, context) if context.fuses_experts else ():
        if nodes.is_backward(gemm):
            _stack_gradients(arg(gemm, 0))
        else:
            for user in list(nodes.users_through(gemm, nodes.is_pointwise)):
                _mask_after_slicing(user)


def _mask_after_slicing(half: Node) -> None:
    """`where(mask, 0, x)[:, ::2]` becomes `where(mask, 0, x[:, ::2])`, which reads `x` as it is stored."""
    if half._erased or columns.first_of_alternate(half) is None:
        return
    whole, mask = grouped.as_masked(arg(half, 0))
    if mask and arg(half, 0).target is aten.where.self:
        emit = Emitter(half)
        replace(half, grouped.masked(emit, emit(half.target, whole, *half.args[1:], **half.kwargs), mask))


def _stack_gradients(gradient: Node) -> None:
    """Autograd scatters each half's gradient into zeros and adds the two. That is `stack(halves, 2)`."""
    total, mask = grouped.as_masked(gradient)
    terms = nodes.tensor_arguments(total) if gemms.is_plain_sum(total) else []
    halves = {
        columns.first_of_alternate(x): arg(x, 1)
        for x in terms
        if x.target is aten.slice_scatter.default and nodes.constant_of(arg(x, 0)) == 0
    }
    if halves.keys() == {0, 1}:
        emit = Emitter(gradient)
        parts = [grouped.masked(emit, halves[first], mask) for first in (0, 1)]
        stacked = emit(aten.cat.default, [emit.reshape(x, [*shape(x), 1]) for x in parts], 2)
        replace(gradient, emit.like(stacked, gradient))
