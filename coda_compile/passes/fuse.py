"""The fusion pass, on each partitioned graph: every GEMM takes the largest epilogue that is worth it."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from coda_compile import journal
from coda_compile.passes import (
    anchors,
    attention_layouts,
    centring,
    cleanup,
    frames,
    gemms,
    leftovers,
    loss,
    mutation,
    nodes,
    rounding,
    speculation,
    sweeps,
    wgrads,
)
from coda_compile.passes.anchors import Anchor
from coda_compile.passes.context import Context, Decline, module_of
from coda_compile.passes.emit import Emitter, replace
from coda_compile.passes.frames import Frame
from coda_compile.passes.nodes import GLUE, arg, aten, hint, is_op, shape
from coda_compile.passes.plan import Plan
from coda_compile.passes.region import MOST_OPS, Region
from coda_compile.passes.schedule import Schedule
from coda_compile.report import Fusion
from coda_compile.short_sums import short_sum
from coda_compile.torch_internals import inductor_config

Roots = Sequence[tuple[Node, Frame]]
_SHORT_SUM_TERMS, _SHORT_SUM_ELEMENTS = 2048, 2**22  # for each result, and in all


def fuse(graph: Graph, context: Context) -> None:
    is_backward = any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))
    context.phase = "backward" if is_backward else "forward"
    everything = nodes.find(graph, gemms.MM, aten.addmm.default)
    with attention_layouts.kept(graph):
        if everything and context.enabled("fuse"):
            _fuse_gemms(graph, everything, context)


def _fuse_gemms(graph: Graph, everything: list[Node], context: Context) -> None:
    eligible = gemms.eligible(graph, context)
    smallest = leftovers.smallest_activation(eligible or everything)
    if eligible:
        cleanup.clean(graph)
        cleanup.detach_sizes(graph)
    _Fuser(graph, context).run()
    if eligible:
        rounding.drop_needless_pins(graph)
        centring.launch_centring(graph, context)
        cleanup.merge_duplicates(graph)
        graph.eliminate_dead_code()
        _patch_results_in_place(graph)
    if context.is_watched:
        leftovers.report(graph, context, smallest)
    _keep_short_sums_whole(graph)
    mutation.copy_vectors_together(graph)


def _patch_results_in_place(graph: Graph) -> None:
    """Inductor would do so too, but would then copy a result whose rows are padded."""
    for node in nodes.find(graph, aten.index_put.default):
        matrix = arg(node, 0)
        if GLUE in node.meta and GLUE in matrix.meta and nodes.is_getitem(matrix) and len(matrix.users) == 1:
            replace(node, Emitter(node).as_glue()(aten.index_put_.default, *node.args))


def _keep_short_sums_whole(graph: Graph) -> None:
    """Only those of our own making; the user's are lowered as ever."""
    for total in nodes.find(graph, aten.sum.dim_IntList):
        if GLUE in total.meta:
            elements, results = hint(nodes.numel(arg(total, 0))), hint(nodes.numel(total))
            if elements <= min(_SHORT_SUM_TERMS * results, _SHORT_SUM_ELEMENTS):
                replace(total, Emitter(total).as_glue()(short_sum, *total.args))


class _Fuser:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self._mutations = list(filter(nodes.is_mutation, graph.nodes))
        self._returned = nodes.returned_storages(graph)
        self._sees_strides = any(is_op(node, *nodes.STRIDE_READERS) for node in graph.nodes)
        self._done: set[Node] = set()

    def run(self) -> None:
        # Weight gradients go last, so that other epilogues can first adopt their operands.
        self._fuse_gemms(weight_gradients=False)
        wgrads.turn_into_siblings(self._graph, self._context)
        self._fuse_gemms(weight_gradients=True)
        for roots in sweeps.roots(self._graph):
            with self._context.attempt(roots[0][0]):
                self._fuse_pass(roots)

    def _fuse_gemms(self, weight_gradients: bool) -> None:
        everything = nodes.find(self._graph, gemms.MM, aten.addmm.default)
        for gemm in [x for x in everything if gemms.is_weight_gradient(x) == weight_gradients]:
            if gemm not in self._done and not gemm._erased:
                with self._context.attempt(gemm), speculation.guessing(gemm):
                    self._fuse_gemm(gemm)

    def _fuse_gemm(self, gemm: Node) -> None:
        context, done = self._context, self._done
        if context.thrifty and gemms.is_weight_gradient(gemm) and not gemms.is_always_ours(gemm):
            return
        gemms.check(gemm, context)
        if gemm.target is not gemms.MM:
            raise Decline("addmm has a scale of its own")
        members = [anchors.as_sum(gemm, context)]
        done.update(members[0].terms)
        schedule = Schedule([members[0].node], self._mutations)
        if len(members[0].terms) == 1:
            siblings = [node for node in anchors.siblings(gemm, context) if node not in done]
            alone = Schedule([gemm, *siblings], self._mutations)
            members += [Anchor(node, (node,)) for node in siblings if alone.is_ready(node.all_input_nodes)]
            schedule = Schedule([member.node for member in members], self._mutations)
        sections = anchors.in_lanes(members)
        roots = [[(x.node, frames.of_matrix(*shape(x.node))) for x in lanes] for lanes in sections]
        plan = self._plan(schedule, roots, sections)
        names = _taken_over(plan)
        is_bare = not names and len(members[0].terms) == 1
        if tunes := self._tunes(plan):
            done.update(member.node for member in members)
            plan.tune()
        if context.thrifty and is_bare and not tunes and not gemms.prefers_ours(gemm, plan.problem):
            for node, reason in plan.regions[0].refusals.items():
                if nodes.is_light(node):
                    raise Decline(f"nothing fuses: {reason}")
            return
        done.update(member.node for member in members)
        assert plan.program
        modules = tuple(module_of(term) for member in members for term in member.terms)
        fusion = Fusion(
            *context.locate(gemm), modules, names, plan.program, plan.removed_bytes if names else 0
        )
        plan.apply(context.options.target, str(fusion))
        context.record(fusion)

    def _fuse_pass(self, roots: Roots) -> None:
        # A pass has no place of its own: it goes where the first node that it replaces is.
        anywhere = Schedule([self._graph.output_node()], [])
        plan = self._plan(anywhere, [[root] for root in roots], [[] for _ in roots])
        replaced = [end.node for region in plan.regions for end in (*region.exports, *region.sinks)]  # type: ignore[attr-defined]
        has_gain = any(region.exports or region.roots[0].op != "placeholder" for region in plan.regions)
        if not has_gain or not all(
            region.sinks or loss.LOGITS in region.roots[0].meta for region in plan.regions
        ):
            return
        plan.schedule = Schedule(replaced, self._mutations)
        plan.schedule.check_reach(max(replaced))
        plan.schedule.check_ready(operand.node for region in plan.regions for operand in region.operands)
        if self._tunes(plan):
            plan.tune()
        names = _taken_over(plan)
        plan.apply(self._context.options.target).meta[leftovers.PASS_OPS] = names

    def _tunes(self, plan: Plan) -> bool:
        if not (inductor_config.max_autotune or inductor_config.max_autotune_gemm):
            return False
        if torch.are_deterministic_algorithms_enabled() or inductor_config.deterministic:
            journal.warn_once(
                "timings differ between runs, so our kernels are not tuned in deterministic mode"
            )
            return False
        return self._context.options.target == "sm90" and plan.device.type == "cuda"

    def _plan(self, schedule: Schedule, roots: Sequence[Roots], sections: Sequence[Sequence[Anchor]]) -> Plan:
        """An epilogue that no tiling can hold is tried again with less in it."""
        read = [x for lanes in sections for anchor in lanes for x in (*anchor.lefts, *anchor.weights)]
        limit = MOST_OPS
        while limit:
            regions = [Region(schedule, read, limit, self._context.thrifty) for _ in roots]
            for region, own in zip(regions, roots):
                region.grow(own)
                for node, reason in region.refusals.items():
                    node.meta.setdefault(leftovers.REASON, reason)
            plan = Plan(schedule, regions, sections, self._returned)
            if plan.program:
                self._check_layouts(plan)
                return plan
            limit = min(limit, max(len(region.tracer.traced) for region in regions)) * 3 // 4
        raise Decline("no tiling can run this GEMM")

    def _check_layouts(self, plan: Plan) -> None:
        for export in (export for region in plan.regions for export in region.exports):
            if self._sees_strides and not export.keeps_strides:
                raise Decline("the graph uses as_strided, and fusing would change a tensor's strides")


def _taken_over(plan: Plan) -> tuple[str, ...]:
    """The arithmetic that a launch does in place of the graph's nodes."""
    names = []
    for region in plan.regions:
        ends = [export.node for export in region.exports] + [sink.node for sink in region.sinks]
        needed = nodes.ancestors_after(ends, min(region.roots))
        own = [node for node in region.tracer.traced if node in needed and node not in region.roots]
        own += [node for sink in region.sinks for node in (*sink.covers, sink.node)] + region.adopted
        names += [nodes.op_name(node) for node in sorted(own) if not is_op(node, *nodes.VIEWS)]
    return tuple(names)
