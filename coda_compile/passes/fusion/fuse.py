"""The fusion pass, on each partitioned graph: every GEMM takes the largest epilogue that is worth it."""

from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from coda_compile import notices
from coda_compile.ir import fp8
from coda_compile.passes.fusion import (
    expert_blocks,
    experts,
    gathers,
    gemm_groups,
    maxima,
    memory_passes,
    quantizing,
    speculation,
    strides,
    weight_gradients,
    widening,
)
from coda_compile.passes.fusion.gemm_groups import GemmSum
from coda_compile.passes.fusion.plan import Plan
from coda_compile.passes.fusion.region import Region
from coda_compile.passes.fusion.schedule import Schedule
from coda_compile.passes.fusion.skipping import Skip, Skips
from coda_compile.passes.graph import frames, gemms, grouped, nodes, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.gemms import is_product
from coda_compile.passes.graph.names import idioms_of, module_of
from coda_compile.passes.graph.nodes import aten, is_op, shape
from coda_compile.report.entries import Fusion
from coda_compile.torch_internals import inductor_config

Roots = Sequence[tuple[Node, Frame]]


def fuse(graph: Graph, context: Context) -> None:
    with strides.kept_where_needed(graph):
        _Fuser(graph, context).run()


class _Fuser:
    def __init__(self, graph: Graph, context: Context) -> None:
        self._graph, self._context = graph, context
        self._mutations = list(filter(nodes.is_mutation, graph.nodes))
        self._returned = nodes.returned_storages(graph)
        self._sees_strides = any(is_op(node, *nodes.STRIDE_READERS) for node in graph.nodes)
        self._is_forward = context.phase == "forward"
        self._done: set[Node] = set()
        self._skips = Skips.of(context)

    def run(self) -> None:
        maxima.split_pairs(self._graph)
        widening.make_room_for_shared_columns(self._graph, self._context)
        # Weight gradients go last, so that other epilogues can first adopt their operands.
        self._fuse_gemms(over_tokens=False)
        weight_gradients.turn_into_siblings(self._graph, self._context)
        expert_blocks.quantize_wgrad_operands(self._graph, self._mutations)
        self._fuse_gemms(over_tokens=True)
        for roots in memory_passes.roots(self._graph):
            with self._context.attempt(roots[0][0]):
                self._fuse_memory_pass(roots)
        quantizing.launch_passes(self._graph, self._context, self._mutations, self._returned)
        self._skips.drop_unused()

    def _fuse_gemms(self, over_tokens: bool) -> None:
        everything = filter(
            is_product, nodes.find(self._graph, gemms.MM, aten.addmm.default, grouped.GROUPED_MM)
        )
        for gemm in [x for x in everything if _sums_over_tokens(x) == over_tokens]:
            if gemm not in self._done and not gemm._erased and tags.GLUE not in gemm.meta:
                with self._context.attempt(gemm), speculation.guessing(gemm):
                    self._fuse_gemm(gemm)

    def _fuse_gemm(self, gemm: Node) -> None:
        context = self._context
        if gemm.target is grouped.GROUPED_MM:
            experts.check(gemm, context)
            return self._launch(gemm, is_needed=True)
        is_needed = gemms.needs_our_kernel(gemm) or (
            gemm in self._skips.by_gemm and context.cost.runs_to_skip(*shape(gemm))
        )
        if gemms.is_weight_gradient(gemm) and not (is_needed or context.cost.runs_weight_gradients()):
            return
        gemms.check(gemm, context)
        if gemm.target is not gemms.MM:
            raise Decline("addmm has a scale of its own")
        self._launch(gemm, is_needed)

    def _launch(self, gemm: Node, is_needed: bool) -> None:
        """With its terms or siblings. Unless it `is_needed`, only if an epilogue or our mainloop gains."""
        context, done = self._context, self._done
        members = [gemm_groups.as_sum(gemm, context)]
        done.update(members[0].terms)
        schedule = Schedule([members[0].node], self._mutations)
        if len(members[0].terms) == 1:
            siblings = [node for node in gemm_groups.siblings(gemm, context) if node not in done]
            alone = Schedule([gemm, *siblings], self._mutations)
            members += [GemmSum(node, (node,)) for node in siblings if alone.is_ready(node.all_input_nodes)]
            schedule = Schedule([member.node for member in members], self._mutations)
        sections = gemm_groups.in_sections(members)
        roots = [
            [(x.node, frames.of_stack(shape(x.node))) for x in accumulators] for accumulators in sections
        ]
        plan = self._plan(schedule, roots, sections)
        names, idioms = _taken_over(plan)
        is_bare = not names and len(members[0].terms) == 1
        skip = self._skip(members, schedule)
        is_optional = is_bare and not (is_needed or context.cost.runs_bare_gemm(plan.problem))
        # Only a timing can speak for such a launch, and no timing here can tell what skipping saves.
        if is_optional and (skip or not self._tunes()):
            for node, reason in plan.regions[0].refusals.items():
                if nodes.is_light(node):
                    raise Decline(f"nothing fuses: {reason}")
            return
        done.update(member.node for member in members)
        if skip:
            plan.skip(skip.axis, self._skips.flags(skip))
            what = "rows" if skip.axis == "rows" else "tokens"
            context.rewrote(gemm, "skip", f"blocks of unlabelled or padded {what} are left out")
        if gather := self._gather(members, schedule):
            plan.gather(gather)
            context.rewrote(gemm, "experts", "its tokens are gathered as they are loaded")
        if self._tunes():
            # A forward epilogue that is unfused in one graph only would round otherwise than in the other.
            plan.tune(may_unfuse=not is_needed and (is_bare or not self._is_forward))
        assert plan.program
        modules = tuple(module_of(term) for member in members for term in member.terms)
        main = min(members[0].terms, key=gemms.is_thin)
        fusion = Fusion(
            *context.locate(main), modules, names, plan.program, plan.removed_bytes if names else 0, idioms
        )
        plan.apply(str(fusion))
        context.record(fusion)

    def _skip(self, members: Sequence[GemmSum], schedule: Schedule) -> Skip | None:
        skip = self._skips.shared_by([term for member in members for term in member.terms])
        if not skip or (skip.axis == "depth" and len(members[0].terms) > 1):
            return None
        return skip if schedule.is_ready(skip.live_rows) else None

    def _gather(self, members: Sequence[GemmSum], schedule: Schedule) -> gathers.Gather | None:
        gemm, *others = members[0].terms
        found = gathers.find(gemm, self._context) if grouped.offsets_of(gemm) and not others else None
        return None if found and found.is_changed_before(schedule.point, self._mutations) else found

    def _fuse_memory_pass(self, roots: Roots) -> None:
        # A memory pass has no place of its own: it goes where the first node that it replaces is.
        anywhere = Schedule([self._graph.output_node()], [])
        plan = self._plan(anywhere, [[root] for root in roots], [[] for _ in roots])
        replaced = [end.node for region in plan.regions for end in (*region.exports, *region.reductions)]  # type: ignore[attr-defined]
        has_gain = any(region.exports or region.roots[0].op != "placeholder" for region in plan.regions)
        if not has_gain or not all(
            region.reductions or tags.LOGITS in region.roots[0].meta for region in plan.regions
        ):
            return
        plan.schedule = Schedule(replaced, self._mutations)
        plan.schedule.check_reach(max(replaced))
        plan.schedule.check_ready(operand.node for region in plan.regions for operand in region.operands)
        if self._tunes():
            plan.tune(may_unfuse=False)
        names = _taken_over(plan)
        plan.apply().meta[tags.PASS_OPS] = names

    def _tunes(self) -> bool:
        if not (inductor_config.max_autotune or inductor_config.max_autotune_gemm):
            return False
        if torch.are_deterministic_algorithms_enabled() or inductor_config.deterministic:
            notices.warn_once(
                "timings differ between runs, so our kernels are not tuned in deterministic mode"
            )
            return False
        return self._context.target.device_type == "cuda"

    def _plan(
        self, schedule: Schedule, roots: Sequence[Roots], sections: Sequence[Sequence[GemmSum]]
    ) -> Plan:
        """An epilogue that no tiling can hold is tried again with less in it."""
        read = [
            x
            for accumulators in sections
            for gemm_sum in accumulators
            for x in (*gemm_sum.lefts, *gemm_sum.weights)
        ]
        limit = self._context.target.most_ops
        first = sections[0][0].terms[0] if read else None
        grouped_gemm = first if first and grouped.offsets_of(first) else None
        while limit:
            regions = [Region(schedule, read, limit, self._context, grouped_gemm) for _ in roots]
            for region, own in zip(regions, roots):
                region.grow(own)
                for node, reason in region.refusals.items():
                    node.meta.setdefault(tags.REASON, reason)
            plan = Plan(self._context.target, schedule, regions, sections, self._returned, self._is_forward)
            if plan.program:
                self._check_layouts(plan)
                return plan
            limit = min(limit, max(len(region.tracer.traced) for region in regions)) * 3 // 4
        raise Decline("no tiling can run this GEMM")

    def _check_layouts(self, plan: Plan) -> None:
        for export in (export for region in plan.regions for export in region.exports):
            if self._sees_strides and not export.keeps_strides:
                raise Decline("the graph uses as_strided, and fusing would change a tensor's strides")


def _sums_over_tokens(gemm: Node) -> bool:
    """The experts' tokens may have been saved transposed, so their wgrad shows only in its ranks."""
    return gemms.is_weight_gradient(gemm) or grouped.is_weight_gradient(gemm)


def _taken_over(plan: Plan) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The arithmetic that a launch does in place of the graph's nodes: as operators, and as idioms."""
    steps = []
    for region in plan.regions:
        ends = [export.node for export in region.exports] + [
            reduction.node for reduction in region.reductions
        ]
        needed = nodes.ancestors_after(ends, min(region.roots))
        own = [node for node in region.tracer.traced if node in needed and node not in region.roots]
        own += [node for reduction in region.reductions for node in (*reduction.covers, reduction.node)]
        own += [x.node for x in region.exports if x.node.target is nodes.CAST and x.output.dtype == fp8.BYTES]
        own += [node for node in region.adopted if not nodes.is_getitem(node)]
        own += [nodes.arg(x.node, 0) for x in region.exports if x.output.traits.fp8_height]
        steps += [node for node in sorted(set(own)) if not nodes.is_view(node)]
    return tuple(map(nodes.op_name, steps)), idioms_of(steps)
