"""A merged `gate_up` of experts becomes sibling GEMMs, so that the gate fits one epilogue.

Its gradient stays one matrix, since two wgrads would have to be copied together. The epilogue that makes
the parts writes them side by side.
"""

import itertools

from torch.fx import Graph, Node

from coda_compile.passes.analysis.restriction import ColumnRun
from coda_compile.passes.graph import grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape


def split_gates(graph: Graph, context: Context) -> None:
    for gemm in grouped.eligible(graph, context):
        if nodes.is_backward(gemm):
            _mask_each_part(arg(gemm, 0))
        elif context.fuses_experts:
            _split(gemm, context)


def _split(gemm: Node, context: Context) -> None:
    """Match a result that is only read in runs of columns, after steps such as a bias and a mask."""
    steps = [gemm]
    while len(steps[-1].users) == 1 and _keeps_shape(user := next(iter(steps[-1].users)), gemm):
        steps.append(user)
    parts = {user: _run_of_columns(user) for user in steps[-1].users}
    runs = sorted(filter(None, parts.values()))
    is_disjoint = all(first[1] <= second[0] for first, second in itertools.pairwise(runs))
    is_returned = any(
        nodes.storage(part) in nodes.returned_storages(gemm.graph) for part in parts if parts[part]
    )
    if not (2 <= len(runs) == len(parts) <= context.target.most_siblings and is_disjoint) or is_returned:
        return
    context.rewrote(gemm, "merged", f"{len(parts)} projections from one weight")
    results = {part: _Gate(*run, steps).of(steps[-1]) for part, run in parts.items() if run}
    for part, result in results.items():
        replace(part, result)


def _keeps_shape(node: Node, gemm: Node) -> bool:
    return nodes.is_pointwise(node) and nodes.same_shape(shape(node), shape(gemm))


def _run_of_columns(node: Node) -> tuple[int, int] | None:
    if not is_op(node, aten.slice) or arg(node, 1, "dim", 0) % 2 != 1 or arg(node, 4, "step", 1) != 1:
        return None
    ends = arg(node, 2, "start"), arg(node, 3, "end")
    if any(isinstance(end, Node) for end in ends):
        return None
    start, stop, _ = slice(*ends).indices(fixed(shape(arg(node, 0))[1]))
    return (start, stop) if start % 8 == stop % 8 == 0 and start < stop else None


class _Gate(ColumnRun):
    def emitter(self, node: Node) -> Emitter:
        """The parts keep their order."""
        return Emitter(node) if node in self.steps else Emitter.after(node)

    def take(self, emit: Emitter, node: Node, dims: range) -> Node:
        """A bias that is looked up for each row stays a lookup, which an epilogue can read from its table."""
        if is_op(node, aten.index) and (lookup := grouped.as_lookup(node)):
            return emit(aten.index.Tensor, super().take(emit, lookup[0], dims), [lookup[1]])
        return super().take(emit, node, dims)


def _mask_each_part(gradient: Node) -> None:
    """`where(mask, 0, cat(parts))` becomes `cat(where(mask, 0, part))`, which takes no further pass."""
    joined, mask = grouped.as_masked(gradient)
    if mask and is_op(gradient, aten.where) and is_op(joined, aten.cat) and arg(joined, 1, "dim", 0) % 2 == 1:
        emit = Emitter(gradient)
        parts = [emit(aten.where.self, mask, arg(gradient, 1), part) for part in arg(joined, 0)]
        replace(gradient, emit.like(emit(aten.cat.default, parts, 1), gradient))
