"""One launch: its regions as a program, and the rewrite that puts it into the graph."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch.fx import Node

from coda_compile.ir.gemm import Side, Tokens
from coda_compile.ir.program import Grouped, Problem, Program, SectionArguments
from coda_compile.ir.sections import Output, Section
from coda_compile.ir.sizes import dtype_name
from coda_compile.ir.target import Target
from coda_compile.ops.launch import run
from coda_compile.ops.sequencing import donate
from coda_compile.passes import cost
from coda_compile.passes.fusion.gathers import Gather
from coda_compile.passes.fusion.gemm_groups import GemmSum
from coda_compile.passes.fusion.operands import Operand
from coda_compile.passes.fusion.reductions import Reduction
from coda_compile.passes.fusion.region import Region
from coda_compile.passes.fusion.schedule import Schedule
from coda_compile.passes.graph import gemms, grouped, nodes, quantized
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter, erase_if_dead, refresh_views
from coda_compile.passes.graph.nodes import fake, static
from coda_compile.torch_internals import real_tensors


@dataclass
class _Part:
    region: Region
    accumulators: Sequence[GemmSum]
    section: Section
    operands: list[Operand]
    slots: dict[Any, int]  # the position of each distinct output


class Plan:
    """`program` is None if no tiling can run the regions. A memory pass has no gemm_sums."""

    def __init__(
        self,
        target: Target,
        schedule: Schedule,
        regions: Sequence[Region],
        gemm_sums: Sequence[Sequence[GemmSum]],
        returned: set[Any],
        is_forward: bool = False,
    ) -> None:
        self._target, self.schedule, self._returned = target, schedule, returned
        self._parts = [self._part(region, sums, is_forward) for region, sums in zip(regions, gemm_sums)]
        self.regions = regions
        self.device = fake(regions[0].roots[0]).device
        self.gemm_sums = [gemm_sum for accumulators in gemm_sums for gemm_sum in accumulators]
        self._lefts = self.gemm_sums[0].lefts if self.gemm_sums else []
        self._scaling = quantized.scaling_of(self.gemm_sums[0].terms[0]) if self.gemm_sums else ""
        offsets = grouped.offsets_of(self.gemm_sums[0].terms[0]) if self.gemm_sums else None
        self._offsets = [offsets] if offsets else []
        matrices = [region.tracer.traced[region.roots[0]].frame for region in regions]
        problem = Problem(
            matrices[0].rows,
            tuple(frame.columns for frame in matrices),
            tuple(nodes.shape(left)[1] for left in self._lefts),
            all(static(frame.columns) is not None for frame in matrices),
            bool(self._scaling),
            nodes.numel(offsets) if offsets else 0,
            bool(offsets) and grouped.is_weight_gradient(self.gemm_sums[0].terms[0]),
            is_forward,
        )
        self.problem = cost.to_tile(problem)
        self.program = self._program()
        self._live: list[Node] = []
        self._gather: Gather | None = None

    def _key(self, output: Output, view: Node | None) -> Any:
        """Results that the caller gets must not come to share memory."""
        memory = nodes.storage(view) if view else None
        return output, memory if memory in self._returned else None

    def _reduction_keys(self, reduction: Reduction) -> list[Any]:
        return [
            self._key(output, reduction.result if reduction.is_finished else None)
            for output in reduction.stored
        ]

    def _part(self, region: Region, accumulators: Sequence[GemmSum], is_forward: bool) -> _Part:
        distinct: dict[Any, Output] = {self._key(x.output, x.node): x.output for x in region.exports}
        for reduction in region.reductions:
            distinct |= zip(self._reduction_keys(reduction), reduction.stored)
        section, operands = region.tracer.ops.section(len(accumulators), list(distinct.values()), is_forward)
        return _Part(
            region, accumulators, section, operands, {key: slot for slot, key in enumerate(distinct)}
        )

    def _program(self) -> Program | None:
        sections = tuple(part.section for part in self._parts)
        if not (chosen := self._target.choose_tiling(sections, self.problem)):
            return None
        if not self.gemm_sums:
            return Program("bfloat16", 0, sections, chosen)
        tokens = (
            Tokens("grouped", "depth" if self.problem.is_wgrad else "rows") if self._offsets else Tokens()
        )
        if self._scaling:
            sides = Side("fp8-rows" if self._scaling == "rows" else "fp8-blocks"), Side("fp8-blocks")
            return Program("bfloat16", len(self._lefts), sections, chosen, *sides, tokens)
        left, weight = self._lefts[0], self.gemm_sums[0].weights[0]
        sides = (
            Side("k-major" if gemms.contiguous_axis(left) else "mn-major"),
            Side("mn-major" if gemms.contiguous_axis(weight) else "k-major"),
        )
        return Program(dtype_name(fake(left).dtype), len(self._lefts), sections, chosen, *sides, tokens)

    @property
    def removed_bytes(self) -> int:
        """Unfused, each GEMM's result is written and read back. Of one that is stored, only the read goes."""
        total = 0
        for part in self._parts:
            tiles = [x.output.value for x in part.region.exports if x.output.traits.is_matrix]
            is_stored = any(not part.region.tracer.ops.tiles(value) for value in tiles)
            total += sum(cost.byte_count(x.node) * (2 * len(x.terms) - is_stored) for x in part.accumulators)
        return total

    def tune(self, may_unfuse: bool) -> None:
        assert self.program
        with real_tensors():
            self.program = self._target.tune(self.program, self.problem, self.device, may_unfuse)
        if self.program is None:
            raise Decline("max-autotune found cuBLAS and a separate pass faster")

    def skip(self, axis: Literal["rows", "depth"], flags: Node) -> None:
        assert self.program
        self.program, self._live = replace(self.program, tokens=Tokens("live", axis)), [flags]

    def gather(self, gather: Gather) -> None:
        assert self.program
        self.program, self._gather = self.program.gathering(gather.side), gather

    def apply(self, description: str = "", like: Node | None = None) -> Node:
        """Emit the launch, hand its results to their users, and drop what it replaces."""
        assert self.program
        weights = [weight for gemm_sum in self.gemm_sums for weight in gemm_sum.weights]
        inputs = [operand.node for part in self._parts for operand in part.operands]
        self.schedule.hoist([*self._lefts, *weights, *self._live, *self._offsets, *inputs])
        emit = Emitter(self.schedule.point, like or self.regions[0].roots[0]).as_glue()
        sections = [
            SectionArguments(
                [list(x.weights) for x in part.accumulators], [x.materialize(emit) for x in part.operands], []
            )
            for part in self._parts
        ]
        given = Grouped(list(self._lefts), sections, self._live, offsets=self._offsets)
        given = _in_fp8(emit, given) if self._scaling else given
        if gather := self._gather:
            owner = given.list_of(next(x for x in self.program.operands if x.role == gather.side))
            owner[0], given.indices = gather.operand(emit, self.problem.is_wgrad), [gather.indices(emit)]
        operands = self.program.flatten(given)
        positions = self.program.group(range(len(operands))).sections
        reusable = [
            -1 if slot is None else own.inputs[slot]
            for part, own in zip(self._parts, positions)
            for slot in _overwritable(part)
        ]
        band = self._target.band(self.program, self.problem)
        launch = emit(run, operands, self.program.to_json(), self._target.name, band, reusable, description)
        results = iter([emit(operator.getitem, launch, index) for index in range(len(reusable))])
        shares = [[next(results) for _ in part.slots] for part in self._parts]
        views = {
            x.node: x.view(emit, share[part.slots[self._key(x.output, x.node)]])
            for part, share in zip(self._parts, shares)
            for x in part.region.exports
        }
        last = self.schedule.point.prev
        for part, share in zip(self._parts, shares):
            for reduction in part.region.reductions:
                outputs = [share[part.slots[key]] for key in self._reduction_keys(reduction)]
                width, glue = self.program.tile_width(part.section), Emitter(reduction.node).as_glue()
                views[reduction.result] = glue.like(reduction.finish(glue, outputs, width), reduction.result)
        for old, new in views.items():
            old.replace_all_uses_with(new)
        nodes.delay_users([views[node] for region in self.regions for node in region.adopted], last)
        for old in views:
            erase_if_dead(old)
        refresh_views(views.values())
        return launch


def _in_fp8(emit: Emitter, given: Grouped[Node]) -> Grouped[Node]:
    """With the bytes and the scales of each GEMM operand in its place."""

    def split(operands: list[Node]) -> tuple[list[Node], list[Node]]:
        pairs = [quantized.data_and_scales(emit, operand) for operand in operands]
        return [data for data, _ in pairs], [scales for _, scales in pairs]

    given.lefts, given.left_scales = split(given.lefts)
    for section in given.sections:
        section.weights, section.weight_scales = map(list, zip(*map(split, section.weights)))
    return given


def _overwritable(part: _Part) -> list[int | None]:
    """For each output, an input whose buffer it could take: saved or donated, and read by nothing else."""
    section, taken = part.section, []
    inside = {*part.region.tracer.traced, *(reduction.node for reduction in part.region.reductions)}
    root = part.region.roots[0]
    is_private = root.op == "placeholder" and not part.accumulators and all(x in inside for x in root.users)
    # A warp then reads each box before it writes it, and no other warp touches that box.
    spare = [
        slot
        for slot, operand in enumerate(part.operands)
        if section.period == 1 and (operand.node.target is donate or (operand.node is root and is_private))
    ]
    for output in section.outputs:
        fits = spare and output.traits.is_matrix and output.dtype == section.inputs[spare[0]].dtype
        taken.append(spare.pop() if fits else None)
    return taken
