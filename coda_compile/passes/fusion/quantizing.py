"""Memory passes for the FP8 forms that no epilogue has made. Each reads its matrix once for all of them."""

from collections.abc import Sequence
from typing import Any

from torch.fx import Graph, Node

from coda_compile.ops.quantize import quantize
from coda_compile.passes.fusion import gathers
from coda_compile.passes.fusion.plan import Plan
from coda_compile.passes.fusion.region import Region
from coda_compile.passes.fusion.schedule import Schedule
from coda_compile.passes.graph import nodes, quantized, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.nodes import arg, shape


def launch_passes(graph: Graph, context: Context, mutations: Sequence[Node], returned: set[Any]) -> None:
    pending = list(dict.fromkeys(arg(node, 0) for node in nodes.find(graph, quantize)))
    while pending:
        first = pending.pop(0)
        gather = _gather(first, mutations)
        group = [first] if gather else [first, *_companions(first, pending, mutations)]
        del group[context.target.most_siblings :]
        pending = [x for x in pending if x not in group]
        results = [result for matrix in group for result in _results(matrix)]
        schedule = Schedule(results, [])
        for recomputes in (False,) if gather else (True, False):
            regions = [Region(schedule, [], context.target.most_ops, context) for _ in group]
            for region, matrix in zip(regions, group):
                region.quantize(matrix, recomputes)
            plan = Plan(context.target, schedule, regions, [[] for _ in group], returned)
            if plan.program:
                if gather:
                    plan.gather(gather)
                plan.apply(like=results[0]).meta[tags.PASS_OPS] = ("quantize",), ("FP8",)
                break


def _results(matrix: Node) -> list[Node]:
    return [result for user in quantized.quantizers(matrix) for result in user.users]


def _gather(matrix: Node, mutations: Sequence[Node]) -> gathers.Gather | None:
    is_read_otherwise = len(quantized.quantizers(matrix)) < len(matrix.users)
    found = None if is_read_otherwise else gathers.as_gather(matrix, "input")
    return None if found and found.is_changed_before(min(_results(matrix)), mutations) else found


def _first_reader(matrix: Node) -> Node:
    return min(reader for result in _results(matrix) for reader in nodes.consumers(result))


def _companions(first: Node, others: Sequence[Node], mutations: Sequence[Node]) -> list[Node]:
    """Matrices of as many rows that one launch reads, such as gate and up. Together they wait no longer."""
    reader, schedule = _first_reader(first), Schedule(_results(first), mutations)
    return [
        x
        for x in others
        if _first_reader(x) is reader and nodes.same(shape(x)[0], shape(first)[0])
        if not _gather(x, mutations) and schedule.is_ready(quantized.quantizers(x))
    ]
