"""The rotation rule: for `y = R z` and `dz = R.T dy`, `rowsum(dz * z) = rowsum(dy * y)`.

Attention keeps the rotated `y`, so the adjoint rule needs no saved `z`. `R` may be any linear map
within a row. Both maps are traced to epilogues, and the identity is checked on those.
"""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from coda_compile.ir import evaluation
from coda_compile.ir.sections import Output
from coda_compile.ir.target import Target
from coda_compile.passes.fusion.op_table import Ops
from coda_compile.passes.fusion.tracer import Tracer
from coda_compile.passes.graph import frames, nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.frames import Frame
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import aten, is_op, same, shape
from coda_compile.torch_internals import real_tensors

_TRIAL_ROWS = 4


@dataclass
class Rotated:
    result: tuple[Node, Frame]
    gradient: tuple[Node, Frame]

    def matrices(self, emit: Emitter) -> list[Node]:
        return [frames.to_matrix(emit, *placed) for placed in (self.gradient, self.result)]


def find(result: Node, gradient: Node, target: Target) -> Rotated | None:
    """Match `y = R result` in the forward pass and `gradient = R.T dy` in the backward; return `y`
    and `dy`.
    """
    size = nodes.numel(result)
    forward, backward = _chain(result, size, forward=True), _chain(gradient, size, forward=False)
    if not forward or not backward or nodes.static(shape(gradient)[1]) is None:
        return None
    rows, columns = shape(gradient)
    try:
        rotate = _trace(result, frames.of_matrix(rows, columns).reshape(shape(result)), forward[1:], target)
        end = rotate.traced[forward[-1]].frame
        if not nodes.same_shape(shape(backward[0]), shape(forward[-1])):
            return None
        unrotate = _trace(backward[0], end, backward[1:], target)
    except Decline:
        return None
    if end.period or unrotate.traced[gradient].frame.key != frames.of_matrix(rows, columns).key:
        return None
    holds = _identity_holds((rotate, forward[-1]), (unrotate, gradient), fixed(columns))
    return Rotated((forward[-1], end), (backward[0], end)) if holds else None


def _is_linear(node: Node) -> bool:
    linear = (aten.add, aten.sub, aten.mul, aten.neg, *nodes.VIEWS, *nodes.JOINS)
    return is_op(node, *linear) or nodes.is_transparent(node)


def _chain(start: Node, size: nodes.Size, forward: bool) -> list[Node] | None:
    """Follow linear steps from `start` until its slices have joined into a whole tensor again;
    return them.
    """
    order = 1 if forward else -1
    chain: list[Node] = []
    frontier = [_Ordered(start, order)]
    was_cut = False
    while frontier:
        node = heapq.heappop(frontier).node
        chain.append(node)
        if was_cut and not frontier and same(nodes.numel(node), size):
            return sorted(chain + _other_forms(node, forward))
        if not _is_linear(node) and not (forward and node is start):
            return None
        was_cut |= not same(nodes.numel(node), size)
        if forward:
            following = [user for user in node.users if nodes.is_tensor(user) and not nodes.is_backward(user)]
        else:
            following = [x for x in nodes.tensor_inputs(node) if _carries_gradient(x)]
        for neighbour in following:
            if all(neighbour is not waiting.node for waiting in frontier):
                heapq.heappush(frontier, _Ordered(neighbour, order))
    return None


def _other_forms(node: Node, forward: bool) -> list[Node]:
    """A rotation that is done in pairs or in float32 is kept only after its reshape and cast."""
    following = (
        [user for user in node.users if not nodes.is_backward(user)] if forward else node.all_input_nodes[:1]
    )
    step = following[0] if forward and len(following) == 1 else node
    is_same = (is_op(step, *nodes.RESHAPES) or nodes.is_float_cast(step)) and (step is not node) == forward
    return [following[0], *_other_forms(following[0], forward)] if is_same else []


def _carries_gradient(node: Node) -> bool:
    if nodes.constant_of(node) is not None or (not nodes.is_backward(node) and node.op != "placeholder"):
        return False
    if node.op == "placeholder":
        return nodes.is_tangent(node)
    return not nodes.is_light(node) or any(map(_carries_gradient, nodes.tensor_inputs(node)))


@dataclass
class _Ordered:
    node: Node
    order: int

    def __lt__(self, other: _Ordered) -> bool:
        return self.node < other.node if self.order > 0 else other.node < self.node


def _trace(root: Node, frame: Frame, chain: list[Node], target: Target) -> Tracer:
    tracer = Tracer(target, lambda node: False, Ops())
    tracer.seed_accumulator(root, frame, 0)
    for node in chain:
        tracer.absorb(node)
    return tracer


def _identity_holds(rotate: tuple[Tracer, Node], unrotate: tuple[Tracer, Node], columns: int) -> bool:
    """Both sides are polynomials, so agreeing at random points means agreeing everywhere."""
    generator = torch.Generator().manual_seed(0)
    samples: dict[Any, torch.Tensor] = {}

    def sample(key: Any, *sizes: int) -> torch.Tensor:
        if key not in samples:
            samples[key] = torch.randn(sizes, generator=generator, device="cpu", dtype=torch.float32)
        return samples[key]

    sides = []
    with real_tensors():
        for name, (tracer, end) in (("z", rotate), ("dy", unrotate)):
            # Not a tile output, so that nothing is rounded.
            section, operands = tracer.ops.section(1, [Output("row_sum", tracer.traced[end].value)])
            if any(not op.traits.is_polynomial for op in section.ops) or any(
                operand.kind not in ("table", "column") for operand in section.inputs
            ):
                return False
            inputs = []
            for operand in operands:
                sizes = [_TRIAL_ROWS] * (operand.spec.kind == "table") + [
                    fixed(operand.frame.count("column"))
                ]
                elements = sample(operand.source, *sizes)
                inputs.append(elements[..., operand.indices()] if operand.spec.period else elements)
            values = evaluation.evaluate(
                section, [sample(name, _TRIAL_ROWS, columns)], inputs, (_TRIAL_ROWS, columns)
            )
            sides.append(values[section.outputs[0].value])
        before, after = (sides[1] * samples["z"]).double(), (sides[0] * samples["dy"]).double()
        return bool(((before - after).sum(1).abs() <= 1e-5 * after.norm(dim=1)).all())
