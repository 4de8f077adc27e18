"""One launch: its regions as a program, and the rewrite that puts it into the graph."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from coda_compile import lowering, tiling, tuning
from coda_compile.kernels.launch import dtype_name
from coda_compile.passes import frames, gemms, nodes
from coda_compile.passes.anchors import Anchor
from coda_compile.passes.context import Decline
from coda_compile.passes.emit import Emitter, erase_if_dead, refresh_views
from coda_compile.passes.nodes import fake, hint, static
from coda_compile.passes.operands import Operand
from coda_compile.passes.region import Region
from coda_compile.passes.schedule import Schedule
from coda_compile.passes.sinks import Sink
from coda_compile.program import Output, Program, Section


@dataclass
class _Part:
    region: Region
    lanes: Sequence[Anchor]
    section: Section
    operands: list[Operand]
    slots: dict[Any, int]  # the position of each distinct output


class Plan:
    """`program` is None if no tiling can run the regions. A pass has no anchors."""

    def __init__(
        self,
        schedule: Schedule,
        regions: Sequence[Region],
        anchors: Sequence[Sequence[Anchor]],
        returned: set[Any],
    ) -> None:
        self.schedule, self._returned = schedule, returned
        self._parts = [self._part(region, lanes) for region, lanes in zip(regions, anchors)]
        self.regions = regions
        self.device = fake(regions[0].roots[0]).device
        self.anchors = [anchor for lanes in anchors for anchor in lanes]
        self._lefts = self.anchors[0].lefts if self.anchors else []
        matrices = [region.tracer.traced[region.roots[0]].frame for region in regions]
        self.problem = tiling.Problem(
            hint(matrices[0].rows),
            tuple(hint(frame.columns) for frame in matrices),
            tuple(hint(nodes.shape(left)[1]) for left in self._lefts),
            all(static(frame.columns) is not None for frame in matrices),
        )
        self.program = self._program()

    def _key(self, output: Output, view: Node | None) -> Any:
        """Results that the caller gets must not come to share memory."""
        memory = nodes.storage(view) if view else None
        return output, memory if memory in self._returned else None

    def _sink_keys(self, sink: Sink) -> list[Any]:
        return [self._key(output, sink.result if sink.is_finished else None) for output in sink.stored]

    def _part(self, region: Region, lanes: Sequence[Anchor]) -> _Part:
        distinct: dict[Any, Output] = {self._key(x.output, x.node): x.output for x in region.exports}
        for sink in region.sinks:
            distinct |= zip(self._sink_keys(sink), sink.stored)
        section, operands = region.tracer.ops.section(len(lanes), list(distinct.values()))
        return _Part(region, lanes, section, operands, {key: slot for slot, key in enumerate(distinct)})

    def _program(self) -> Program | None:
        sections = tuple(part.section for part in self._parts)
        if not (chosen := tiling.choose(sections, self.problem)):
            return None
        if not self.anchors:
            return Program("bfloat16", 0, sections, chosen)
        left, weight = self._lefts[0], self.anchors[0].weights[0]
        a_major = "k" if gemms.contiguous_axis(left) else "m"
        b_major = "n" if gemms.contiguous_axis(weight) else "k"
        return Program(dtype_name(fake(left).dtype), len(self._lefts), sections, chosen, a_major, b_major)  # type: ignore[arg-type]

    @property
    def removed_bytes(self) -> int:
        """Unfused, each GEMM's result is written and read back. Of one that is stored, only the read goes."""
        total = 0
        for part in self._parts:
            tiles = [x.output.value for x in part.region.exports if x.output.kind == "tile"]
            is_stored = any(not part.region.tracer.ops.tiles(value) for value in tiles)
            total += sum(nodes.byte_size(x.node) * (2 * len(x.terms) - is_stored) for x in part.lanes)
        return total

    def tune(self) -> None:
        assert self.program
        with nodes.real_tensors():
            self.program = tuning.fastest(self.program, self.problem, self.device)
        if self.program is None:
            raise Decline("max-autotune found cuBLAS and a separate pass faster")

    def apply(self, target: str, description: str = "") -> Node:
        """Emit the launch, hand its results to their users, and drop what it replaces."""
        assert self.program
        weights = [weight for anchor in self.anchors for weight in anchor.weights]
        self.schedule.hoist(
            [*self._lefts, *weights, *(x.node for part in self._parts for x in part.operands)]
        )
        emit = Emitter(self.schedule.point, self.regions[0].roots[0]).as_glue()
        operands, reusable = list(self._lefts), []
        for part in self._parts:
            operands += [weight for anchor in part.lanes for weight in anchor.weights]
            reusable += [-1 if slot is None else len(operands) + slot for slot in _overwritable(part)]
            operands += [operand.materialize(emit) for operand in part.operands]
        band = tiling.band(self.program, self.problem)
        launch = emit(lowering.run, operands, self.program.to_json(), target, band, reusable, description)
        results = iter([emit(operator.getitem, launch, index) for index in range(len(reusable))])
        shares = [[next(results) for _ in part.slots] for part in self._parts]
        views = {
            x.node: frames.from_matrix(emit, share[part.slots[self._key(x.output, x.node)]], x.frame)
            for part, share in zip(self._parts, shares)
            for x in part.region.exports
        }
        last = self.schedule.point.prev
        for part, share in zip(self._parts, shares):
            for sink in part.region.sinks:
                outputs = [share[part.slots[key]] for key in self._sink_keys(sink)]
                width, glue = self.program.section_columns(part.section), Emitter(sink.node).as_glue()
                views[sink.result] = glue.like(sink.finish(glue, outputs, width), sink.result)
        for old, new in views.items():
            old.replace_all_uses_with(new)
        nodes.delay_users([views[node] for region in self.regions for node in region.adopted], last)
        for old in views:
            erase_if_dead(old)
        refresh_views(views.values())
        return launch


def _overwritable(part: _Part) -> list[int | None]:
    """For each output, an input whose buffer it could take: a saved tensor that nothing else reads."""
    section, taken = part.section, []
    inside = {*part.region.tracer.traced, *(sink.node for sink in part.region.sinks)}
    root = part.region.roots[0]
    is_private = root.op == "placeholder" and all(user in inside for user in root.users)
    # A warp then reads each box before it writes it, and no other warp touches that box.
    spare = [
        slot
        for slot, operand in enumerate(part.operands)
        if operand.node is root and is_private and section.period == 1 and not part.lanes
    ]
    for output in section.outputs:
        fits = spare and output.kind == "tile" and output.dtype == section.inputs[spare[0]].dtype
        taken.append(spare.pop() if fits else None)
    return taken
