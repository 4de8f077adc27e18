"""What still takes a pass over memory of its own, once the GEMMs have their epilogues."""

import statistics
from collections.abc import Iterable

from torch.fx import Graph, Node

from coda_compile.ir.program import Program
from coda_compile.ops import launch
from coda_compile.passes import cost
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.gemms import is_product
from coda_compile.passes.graph.names import idioms_of
from coda_compile.passes.graph.nodes import arg, aten, is_op
from coda_compile.passes.hints import hint
from coda_compile.report.entries import Leftover

_NO_GEMM = "it follows no GEMM"


def note_smallest_activation(graph: Graph, context: Context) -> None:
    """Smaller tensors are not reported: the least that a GEMM over the tokens reads or writes."""
    all_gemms = gemms.eligible(graph, context) or list(filter(is_product, graph.nodes))
    over_tokens = [gemm for gemm in all_gemms if not gemms.is_weight_gradient(gemm)]
    sides = [x for gemm in over_tokens for x in (gemm, gemms.left_operand(gemm))]
    sizes = [hint(nodes.numel(side)) for side in sides] or [0]
    # An adapter's low rank does not count.
    if all_gemms and context.is_watched:
        context.notes[Fact.SMALLEST] = min(x for x in sizes if 8 * x >= statistics.median_low(sizes))


def report_leftovers(graph: Graph, context: Context) -> None:
    if (smallest := context.notes.get(Fact.SMALLEST)) is None:
        return

    def is_large(node: Node) -> bool:
        return (
            nodes.is_tensor(node)
            and tags.GLUE not in node.meta
            and hint(nodes.numel(node)) >= max(smallest, 2)
        )

    def is_memory_pass(node: Node) -> bool:
        if node.op != "call_function" or tags.GLUE in node.meta or _is_free(node) or _is_compute_bound(node):
            return False
        if _is_only_sampled(node):
            return False
        reads = [] if is_op(node, aten.gather, aten.index, aten.embedding) else nodes.tensor_inputs(node)
        return is_large(node) or any(is_large(x) or _is_result(x, smallest) for x in reads)

    seen: set[Node] = set()
    for node in graph.nodes:
        if tags.PASS_OPS in node.meta:
            moved = _bytes(arg(node, 0)) + _bytes(node.users)
            program = Program.from_json(arg(node, 1))
            ops, idioms = node.meta[tags.PASS_OPS]
            context.record(Leftover(*context.locate(node), ops, moved, _NO_GEMM, "", program, idioms))
        elif node not in seen and is_memory_pass(node):
            group = nodes.reach([node], lambda x: filter(is_memory_pass, _neighbours(x)))
            seen |= group
            context.record(_describe(sorted(group), context))


def _is_result(node: Node, smallest: int) -> bool:
    """Whether a node is a tile output of a launch; it carries the launch's tags."""
    return tags.GLUE in node.meta and hint(nodes.numel(node)) >= max(smallest, 2)


def _is_only_sampled(node: Node) -> bool:
    """Whether Inductor computes just the elements that a gather asks for."""
    return nodes.is_pointwise(node) and all(
        is_op(user, aten.gather) for user in nodes.users_through(node, nodes.is_light)
    )


def _is_free(node: Node) -> bool:
    # Inductor has cuBLAS write straight into a concatenation.
    if is_op(node, aten.cat):
        return all(is_op(part, *nodes.GEMMS) for part in arg(node, 0))
    unwritten = aten.empty, aten.empty_permuted, aten.empty_strided, aten.sym_size, aten.split
    views = *nodes.VIEWS, aten.view_as_real, aten.view_as_complex
    return is_op(node, *views, *nodes.CONSTANTS, *unwritten) or nodes.is_getitem(node)


def _is_compute_bound(node: Node) -> bool:
    return (
        node.target in (launch.run, launch.rerun)
        or is_op(node, *nodes.GEMMS)
        or is_product(node)
        or nodes.is_attention(node)
    )


def _neighbours(node: Node) -> list[Node]:
    sources = [nodes.without_views(x) for x in node.all_input_nodes]
    sources = [arg(x, 0) if nodes.is_getitem(x) else x for x in sources]
    return [*sources, *nodes.users_through(node, _is_free)]


def _bytes(tensors: Iterable[Node]) -> int:
    return sum(map(cost.byte_count, filter(nodes.is_tensor, set(tensors))))


def _describe(group: list[Node], context: Context) -> Leftover:
    members = set(group)
    read = {nodes.without_views(x) for node in group for x in node.all_input_nodes} - members
    # A lookup reads only as much of its table as it returns.
    lookups = {nodes.without_views(arg(x, 0)): x for x in group if is_op(x, aten.embedding, aten.index)}
    read = {lookups.get(x, x) for x in read}
    written = [node for node in group if any(user not in members for user in nodes.consumers(node))]
    moved = _bytes(x for x in read if not is_op(x, *nodes.CONSTANTS)) + _bytes(written)
    views = [x for node in group for x in node.all_input_nodes if nodes.is_view(x)]
    refused = next((node for node in (*group, *views) if tags.REASON in node.meta), group[0])
    unfused = "its GEMM stays with Inductor" if any(map(is_product, read)) else _NO_GEMM
    ops, reason = tuple(map(nodes.op_name, group)), refused.meta.get(tags.REASON, unfused)
    return Leftover(
        *context.locate(refused), ops, moved, reason, nodes.op_name(refused), idioms=idioms_of(group)
    )
