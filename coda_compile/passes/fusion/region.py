"""The largest part of a graph that one epilogue can compute, and which of its values to store."""

import heapq
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from coda_compile.ir import fp8
from coda_compile.ir.sections import Output
from coda_compile.ir.sizes import ALIGNMENT, dtype_name
from coda_compile.ops.pin import pin
from coda_compile.ops.quantize import quantize
from coda_compile.passes.fusion import elementwise, experts, interleaved, reductions
from coda_compile.passes.fusion.op_table import Ops
from coda_compile.passes.fusion.operands import Operand
from coda_compile.passes.fusion.schedule import NEEDS_WHOLE_RESULT, Schedule
from coda_compile.passes.fusion.tracer import Traced, Tracer, compared_index
from coda_compile.passes.graph import frames, gemms, grouped, nodes, quantized, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape
from coda_compile.torch_internals import inductor_config

_DEEPEST_RECOMPUTATION = 24


@dataclass(frozen=True)
class Export:
    """A node whose value the launch stores."""

    node: Node
    frame: Frame
    output: Output

    def view(self, emit: Emitter, result: Node) -> Node:
        """The node, from the launch's result."""
        if fake(self.node).dtype == torch.float8_e4m3fn:
            result = emit(aten.view.dtype, result, torch.float8_e4m3fn)
        elif fake(result).dtype != fake(self.node).dtype:  # it holds pairs
            return emit.like(emit(aten.view.dtype, result, fake(self.node).dtype), self.node)
        return frames.from_matrix(emit, result, self.frame)

    @property
    def keeps_strides(self) -> bool:
        if self.output.traits.fp8_height:
            return True
        is_unpadded = self.frame.group or same(
            self.frame.columns % (16 // min(fake(self.node).itemsize, 2)), 0
        )
        return bool(is_unpadded) and frames.is_row_major(self.node, self.frame)


class Region:
    """`gemm_operands` are those of the launch's GEMMs, and `limit` caps how many nodes are taken in."""

    def __init__(
        self,
        schedule: Schedule,
        gemm_operands: Sequence[Node],
        limit: int,
        context: Context,
        grouped_gemm: Node | None = None,
    ) -> None:
        ops = Ops(inductor_config.emulate_precision_casts)
        self.tracer = Tracer(context.target, self._is_recomputable, ops, grouped_gemm)
        self._is_grouped = grouped_gemm is not None
        self.roots: list[Node] = []
        self.reductions: list[reductions.Reduction] = []
        self.exports: list[Export] = []
        self.adopted: list[Node] = []
        self._quantized: list[Node] = []
        self._encoded: list[Export] = []  # in a form that no later step reads
        self.refusals: dict[Node, str] = {}
        self._schedule, self._gemm_operands = schedule, gemm_operands
        self._limit, self._target, self._cost = limit, context.target, context.cost
        self._stored: dict[Node, bool] = {}
        self._is_memory_pass = not gemm_operands
        # There, where a value is rounded must not depend on what is saved for the backward pass.
        self._is_forward = context.phase == "forward"

    def grow(self, roots: Sequence[tuple[Node, Frame]]) -> None:
        for index, (root, frame) in enumerate(roots):
            if self._is_memory_pass:
                self.tracer.seed_tile(root, frame)
            else:
                self.tracer.seed_accumulator(root, frame, index)
        self.roots = [root for root, _ in roots]
        pending = sorted({user for root in self.roots for user in root.users})
        seen = set(pending)
        while pending:
            node = heapq.heappop(pending)
            if node.op == "output":
                continue
            try:
                self._take(node)
            except Decline as decline:
                self.refusals[node] = str(decline)
            for user in node.users if node in self.tracer.traced else ():
                if user not in seen:
                    seen.add(user)
                    heapq.heappush(pending, user)
        self.reductions = reductions.merge_sums(self.reductions, self.tracer)
        self._choose_exports()
        if self._drop_needless_picks():
            self._choose_exports()
        self._adopt(roots[0][1])

    def quantize(self, matrix: Node, recomputes: bool) -> None:
        """Instead of growing: a memory pass that only stores a matrix's FP8 forms."""
        seed = self.tracer.seed_recomputed if recomputes else self.tracer.seed_tile
        seed(matrix, frames.of_matrix(*shape(matrix)))
        self.roots = [matrix]
        self.exports = _fp8_exports(quantized.quantizers(matrix), self.tracer.traced[matrix].value)

    @property
    def outputs(self) -> list[Output]:
        return [export.output for export in self.exports] + [
            out for reduction in self.reductions for out in reduction.outputs
        ]

    @property
    def operands(self) -> list[Operand]:
        ops = self.tracer.ops
        return [ops.operands[slot] for slot in sorted(ops.reads(*(output.value for output in self.outputs)))]

    def _take(self, node: Node) -> None:
        traced, ops = self.tracer.traced, self.tracer.ops
        self._schedule.check_reach(node)
        if len(traced) + len(self.reductions) >= self._limit or len(ops.table) >= self._target.most_ops:
            raise Decline("the epilogue is full")
        if node.target is quantize:
            if not frames.is_matrix(traced[arg(node, 0)].frame):
                raise Decline("an FP8 operand has other rows than the GEMM that makes it")
            if self._is_grouped:
                experts.check_epilogue(output for _, output in quantized.as_outputs(node, 0))
            self._quantized.append(node)
            return
        if node.target is nodes.CAST and fake(node).dtype == torch.float8_e4m3fn:
            return self._store_as_fp8(node)
        halves = interleaved.halves_paired_by(node) if self._is_grouped else []
        if halves and all(x in traced and traced[x].frame.is_whole for x in halves):
            return self._pair(node, halves)
        if found := reductions.find(node, self.tracer, self._schedule):
            if self._is_grouped:
                experts.check_epilogue(output for reduction in found for output in reduction.outputs)
            self.reductions += found
            if found[0].node is not node and not found[0].covers:
                raise Decline(NEEDS_WHOLE_RESULT)
            return
        if nodes.is_light(node):
            self._schedule.check_ready(x for x in node.all_input_nodes if x not in traced)
        result = self.tracer.trace(node)
        tiles = ops.tiles(result.value, *(known.value for known in traced.values()))
        if len(tiles) > (most := self._target.most_tile_inputs):
            raise Decline(f"an epilogue reads at most {most} tensors of the result's size")
        for operand in (ops.operands[slot] for slot in ops.tiles(result.value)):
            if not self._cost.allows_extra_passes and not frames.is_row_major(operand.node, operand.frame):
                raise Decline("an operand is not laid out in the GEMM's rows, and would have to be copied")
        traced[node] = result

    def _store_as_fp8(self, cast: Node) -> None:
        source = self.tracer.traced[arg(cast, 0)]
        if not source.frame.is_whole or fake(arg(cast, 0)).dtype not in nodes.FLOATS:
            raise Decline("only floats of the result's size can be stored in FP8")
        gemms.check_padding(source.frame.columns, ALIGNMENT)
        self._encoded.append(Export(cast, source.frame, Output("tile", source.value, fp8.BYTES)))

    def _pair(self, node: Node, halves: Sequence[Node]) -> None:
        frame = self.tracer.traced[halves[0]].frame
        if not frames.is_matrix(matrix := frame.reshape(shape(node)[:2])) or not same(frame.columns % 4, 0):
            raise Decline("the parts of a stack have other rows or columns than the GEMM")
        pairs = self.tracer.ops("pair", *(self.tracer.value(x, frame) for x in halves))
        self._encoded.append(Export(node, matrix, Output("tile", pairs, "float32")))

    def _is_stored(self, node: Node) -> bool:
        """Whether a node will be in memory before the launch, whatever the epilogue does."""
        if node not in self._stored:
            self._stored[node] = (
                not (nodes.is_light(node) or is_op(node, *nodes.GENERATED))
                or node.target is pin
                or (
                    _is_gemm_result(node)
                    if self._is_forward
                    else _is_returned(node) or _is_sum_of_gemms(node)
                )
                or node in nodes.ancestors_after(self._gemm_operands, node)
            )
        return self._stored[node]

    def _is_recomputable(self, node: Node) -> bool:
        """Whether a node is cheap arithmetic on stored tensors, and is not stored itself."""
        if self._is_stored(node):
            return False
        pending = [node]
        seen: set[Node] = set()
        while pending and len(seen) <= _DEEPEST_RECOMPUTATION:
            step = pending.pop()
            if step in seen or not same(nodes.numel(step), nodes.numel(node)) or is_op(step, aten.expand):
                continue
            if self._is_stored(step) or nodes.constant_of(step) is not None or _is_one_hot(step):
                continue
            if not (elementwise.is_known(step) or nodes.is_view(step)):
                return False
            seen.add(step)
            pending += nodes.tensor_inputs(step)
        return not pending

    def _choose_exports(self) -> None:
        """Store each value that a node outside needs, unless Inductor can recompute it from fewer bytes."""
        traced = self.tracer.traced
        inside = {
            *traced,
            *self._quantized,
            *(export.node for export in self._encoded),
            *(node for reduction in self.reductions for node in (reduction.node, *reduction.covers)),
        }
        costs = self._costs(inside)
        self.exports = list(self._encoded)
        for node in sorted(traced, reverse=True):
            if all(user in inside for user in node.users):
                continue
            if costs[node][1]:
                self.exports.insert(0, self._export(node))
            else:
                inside.remove(node)
                if traced[node].frame.period and not all(map(_can_fuse_inputs, nodes.consumers(node))):
                    self.refusals[node] = "it covers only some of the GEMM's columns, which are stored whole"
        for node in self._quantized:
            self.exports += _fp8_exports([node], traced[arg(node, 0)].value)

    def _costs(self, inside: Collection[Node]) -> dict[Node, tuple[float, bool]]:
        """For each node: the fewest bytes per element that make it available outside, and whether
        to store it.
        """
        traced = self.tracer.traced
        costs: dict[Node, tuple[float, bool]] = {}
        for node in sorted(traced):
            frame = traced[node].frame
            inputs = sum(costs[x][0] for x in node.all_input_nodes if x in traced)
            outside = [user for user in nodes.consumers(node) if user not in inside]
            readers = [user for user in outside if not (self._is_forward and user.op == "output")]
            if node in self.roots and self._is_memory_pass:
                costs[node] = (0, False)
            elif node not in self.roots and not self._can_store(node, frame):
                costs[node] = (inputs, False)
            elif any(map(self._needs_memory, readers)):
                costs[node] = (0, True)
            else:
                own = fake(node).element_size() / (frame.group or 1)
                others = [x for x in nodes.tensor_inputs(node) if x not in traced]
                inputs += sum(
                    fake(x).element_size() / 2 for x in others if same(nodes.numel(x), nodes.numel(node))
                )
                # On a tie, the later value is the one that the backward pass is likely to keep.
                is_cheaper = own <= inputs if self._is_forward and not frame.period else own < inputs
                if node in self.roots or not nodes.is_light(node) or node.target is pin or is_cheaper:
                    costs[node] = (0 if self._is_forward and (readers or node.target is pin) else own, True)
                else:
                    costs[node] = (inputs, len(readers) < len(outside))
        return costs

    def _can_store(self, node: Node, frame: Frame) -> bool:
        if nodes.is_view(node) or (frame.group and fake(node).dtype not in nodes.FLOATS):
            return False
        is_alternate = self._is_grouped and interleaved.has_alternate_columns(frame)
        return not frame.period or (is_alternate and fake(node).dtype == torch.bfloat16)

    def _export(self, node: Node) -> Export:
        traced = self.tracer.traced[node]
        if not traced.frame.period:
            return _export(node, traced)
        value = self.tracer.ops("swap", traced.value) if traced.frame.offset else traced.value
        return Export(node, traced.frame, Output("even_columns", value, "bfloat16", 2))

    def _needs_memory(self, user: Node) -> bool:
        """A grouped GEMM writes its results straight into a concatenation."""
        return not _can_fuse_inputs(user) or (self._is_grouped and is_op(user, aten.cat))

    def _drop_needless_picks(self) -> bool:
        """Picking from a result that is stored anyway costs less afterwards than in the epilogue.

        Then a pick also has the bits that Inductor's maximum sees, where the epilogue takes none itself.
        """
        stored = {export.output.value for export in self.exports}
        has_matrix = any(
            export.output.traits.is_matrix and export.node.target is pin for export in self.exports
        )
        is_all_outside = has_matrix and not any(is_op(x.node, aten.amax) for x in self.reductions)
        count = len(self.reductions)
        self.reductions = [
            reduction
            for reduction in self.reductions
            if not is_op(reduction.node, aten.gather)
            or not (is_all_outside or self.tracer.traced[reduction.source].value in stored)
        ]
        return len(self.reductions) < count

    def _adopt(self, frame: Frame) -> None:
        """Also write other GEMMs' operands that follow from tiles which the epilogue reads anyway."""
        ops, whole = self.tracer.ops, frames.of_matrix(frame.rows, frame.columns)
        tiles = ops.tiles(*(output.value for output in self.outputs))
        for node in sorted(self._operands_made_from([ops.operands[slot].node for slot in tiles], whole)):
            try:
                own = whole.reshape(shape(node))
                self._schedule.check_ready([node])
                value = self.tracer.recomputed(node, own)
                exports = _exports_of_operand(node, Traced(value, own))
                experts.check_epilogue(export.output for export in exports if self._is_grouped)
            except Decline:
                continue
            read = [*self._gemm_operands, *(x.node for x in self.operands)]
            read += [ops.operands[slot].node for slot in ops.reads(value)]
            candidates = [*self.adopted, *(export.node for export in exports)]
            waits = not nodes.ancestors_after(read, min(candidates)).isdisjoint(candidates)
            if (
                ops.tiles(value) <= tiles
                and len(ops.table) <= self._target.most_ops
                and not waits
                and self._can_delay(node)
            ):
                self.adopted = candidates
                self.exports += exports

    def _operands_made_from(self, tiles: list[Node], whole: Frame) -> set[Node]:
        def follows(user: Node) -> bool:
            is_cheap = elementwise.is_known(user) or nodes.is_view(user)
            is_new = is_cheap and user not in self.tracer.traced
            return is_new and same(nodes.numel(user), whole.rows * whole.columns)

        found = set()
        for tile in tiles:
            made: set[Node] = set()
            for user in nodes.users_through(tile, follows, made):
                is_reader = user.target in (gemms.MM, quantize) or (
                    self._is_grouped and grouped.offsets_of(user)
                )
                if is_reader and tags.KEEP_APART not in user.meta:
                    found |= made & set(map(nodes.without_views, user.all_input_nodes))
        return {x for x in found if self._is_recomputable(x) and self._schedule.is_read_soon(x)}

    def _can_delay(self, node: Node) -> bool:
        return not any(map(nodes.is_impure, nodes.descendants_before([node], self._schedule.point)))


def _export(node: Node, traced: Traced) -> Export:
    frame = traced.frame
    output = Output(
        "group" if frame.group else "tile", traced.value, dtype_name(fake(node).dtype), frame.group
    )
    return Export(node, frame, output)


def _is_returned(node: Node) -> bool:
    return any(user.op == "output" for user in nodes.consumers(node))


def _is_sum_of_gemms(node: Node) -> bool:
    """One launch will make it, so an epilogue need not read each product."""
    terms = gemms.summands(node, shared=False) if gemms.is_plain_sum(node) else []
    return len(terms) > 1 and all(x.target is gemms.MM for x in terms)


def _is_gemm_result(node: Node) -> bool:
    return any(x.target is gemms.MM and gemms.stored_result(x) is node for x in nodes.light_ancestors(node))


def _fp8_exports(quantizers: Sequence[Node], value: int) -> list[Export]:
    results = [pair for node in quantizers for pair in quantized.as_outputs(node, value)]
    return [Export(result, frames.of_matrix(*shape(result)), output) for result, output in results]


def _exports_of_operand(node: Node, traced: Traced) -> list[Export]:
    """Its FP8 forms, and the node itself if anything else reads it."""
    readers = nodes.consumers(node)
    sizes = traced.frame.rows, traced.frame.columns
    quantizers = [x for x in readers if x.target is quantize and _is_reshaped(arg(x, 0), node, sizes)]
    plain = [_export(node, traced)] if len(quantizers) < len(readers) else []
    return plain + _fp8_exports(quantizers, traced.value)


def _is_reshaped(view: Node, source: Node, sizes: Sequence[nodes.Size]) -> bool:
    return (
        nodes.same_shape(shape(view), sizes)
        and nodes.strip(view, lambda x: is_op(x, *nodes.RESHAPES)) is source
    )


def _is_one_hot(node: Node) -> bool:
    if node.target is not aten.eq.Tensor or len(shape(node)) < 2:
        return False
    columns = shape(node)[-1]
    return bool(
        compared_index(node, frames.of_matrix(nodes.numel(node) // columns, columns).reshape(shape(node)))
    )


def _can_fuse_inputs(user: Node) -> bool:
    """Whether Inductor computes this node's pointwise inputs within its loop."""
    is_looped = is_op(user, *nodes.REDUCTIONS, aten.gather, aten.index, aten.index_put)
    return nodes.is_light(user) or (is_looped and tags.IN_PLACE not in user.meta)
