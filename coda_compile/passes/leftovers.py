"""What still takes a pass over memory of its own, once the GEMMs have their epilogues."""

from __future__ import annotations

import statistics
from collections.abc import Iterable

from torch.fx import Graph, Node

from coda_compile import lowering
from coda_compile.passes import gemms, nodes
from coda_compile.passes.context import Context
from coda_compile.passes.nodes import GLUE, arg, aten, hint, is_op
from coda_compile.program import Program
from coda_compile.report import Leftover

REASON = "coda_reason"  # why an epilogue stopped at a node
PASS_OPS = "coda_pass_ops"  # on a launch with no GEMM: the operations that it took over
_NO_GEMM = "it follows no GEMM"


def smallest_activation(all_gemms: Iterable[Node]) -> int:
    """The fewest elements in an input or a result of a GEMM over the tokens."""
    sides = [x for gemm in all_gemms if not gemms.is_weight_gradient(gemm) for x in (gemm, arg(gemm, -2))]
    sizes = [hint(nodes.numel(side)) for side in sides] or [0]
    # An adapter's low rank does not count.
    return min(size for size in sizes if 8 * size >= statistics.median_low(sizes))


def report(graph: Graph, context: Context, smallest: int) -> None:
    def is_large(node: Node) -> bool:
        return nodes.is_tensor(node) and GLUE not in node.meta and hint(nodes.numel(node)) >= max(smallest, 2)

    def sweeps(node: Node) -> bool:
        if node.op != "call_function" or GLUE in node.meta or _is_free(node) or _is_compute_bound(node):
            return False
        if _is_only_sampled(node):
            return False
        reads = [] if is_op(node, aten.gather, aten.index, aten.embedding) else nodes.tensor_inputs(node)
        return is_large(node) or any(is_large(x) or _is_result(x, smallest) for x in reads)

    seen: set[Node] = set()
    for node in graph.nodes:
        if PASS_OPS in node.meta:
            moved = _bytes(arg(node, 0)) + _bytes(node.users)
            program = Program.from_json(arg(node, 1))
            context.record(
                Leftover(*context.locate(node), node.meta[PASS_OPS], moved, _NO_GEMM, program=program)
            )
        elif node not in seen and sweeps(node):
            group, pending = {node}, [node]
            while pending:
                for other in _neighbours(pending.pop()):
                    if other not in group and sweeps(other):
                        group.add(other)
                        pending.append(other)
            seen |= group
            context.record(_describe(sorted(group), context))


def _is_result(node: Node, smallest: int) -> bool:
    """Whether a node is a tile output of a launch; it carries the launch's tags."""
    return GLUE in node.meta and hint(nodes.numel(node)) >= max(smallest, 2)


def _is_only_sampled(node: Node) -> bool:
    """Whether Inductor computes just the elements that a gather asks for."""
    return nodes.is_pointwise(node) and all(is_op(user, aten.gather) for user in nodes.consumers(node))


def _is_free(node: Node) -> bool:
    # Inductor has cuBLAS write straight into a concatenation.
    if is_op(node, aten.cat):
        return all(is_op(part, *nodes.GEMMS) for part in arg(node, 0))
    return is_op(node, *nodes.VIEWS, *nodes.CONSTANTS, aten.sym_size, aten.split) or nodes.is_getitem(node)


def _is_compute_bound(node: Node) -> bool:
    return (
        node.target in (lowering.run, lowering.rerun) or is_op(node, *nodes.GEMMS) or nodes.is_attention(node)
    )


def _neighbours(node: Node) -> list[Node]:
    sources = [nodes.without_views(x) for x in node.all_input_nodes]
    sources = [arg(x, 0) if nodes.is_getitem(x) else x for x in sources]
    return [*sources, *nodes.users_through(node, _is_free)]


def _bytes(tensors: Iterable[Node]) -> int:
    return sum(map(nodes.byte_size, filter(nodes.is_tensor, set(tensors))))


def _describe(group: list[Node], context: Context) -> Leftover:
    members = set(group)
    read = {nodes.without_views(x) for node in group for x in node.all_input_nodes} - members
    # A lookup reads only as much of its table as it returns.
    lookups = {nodes.without_views(arg(x, 0)): x for x in group if is_op(x, aten.embedding, aten.index)}
    read = {lookups.get(x, x) for x in read}
    written = [node for node in group if any(user not in members for user in nodes.consumers(node))]
    moved = _bytes(x for x in read if not is_op(x, *nodes.CONSTANTS)) + _bytes(written)
    views = [x for node in group for x in node.all_input_nodes if is_op(x, *nodes.VIEWS)]
    refused = next((node for node in (*group, *views) if REASON in node.meta), group[0])
    unfused = "its GEMM stays with Inductor" if any(is_op(x, *nodes.GEMMS) for x in read) else _NO_GEMM
    ops, reason = tuple(map(nodes.op_name, group)), refused.meta.get(REASON, unfused)
    return Leftover(*context.locate(refused), ops, moved, reason, nodes.op_name(refused))
