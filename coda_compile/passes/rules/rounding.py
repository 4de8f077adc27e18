"""One value, one rounding: a value that meets a statistic of itself is the same for every reader.

`x - mean(x)`, `exp(z - logsumexp(z)) - 1` and `z >= max(z)` nearly cancel. If the statistic is taken from
one rounding of the value and then meets another, the result is noise. An epilogue sees values before they
are rounded, and the backward pass recomputes them, so this pass runs before both and pins such values.

A float32 value, such as softcapped logits, would be costly to keep. Its 16-bit sources are pinned instead,
and the steps from them to the value are widened to float32, where recomputing them changes nothing.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes.graph import gemms, grouped, nodes, saving, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op

STORED_WHOLE = "a value is compared with a statistic of itself, so it is stored whole"
_MEANS = (aten.mean, aten.var_mean, aten.var)
_LONGEST_SEARCH = 128  # nodes between a value and the place where it meets its statistic


@dataclass(frozen=True)
class _Meeting:
    """`node` has two operands that both follow from `value`, at least one of them through `statistics`."""

    node: Node
    value: Node
    statistics: frozenset[Node]

    @property
    def is_compared(self) -> bool:
        """Whether the outcome turns on the last bit, as in `z == max(z)` or `z - max(z) == 0`."""
        if is_op(self.node, *nodes.COMPARISONS):
            return True
        users = nodes.users_through(self.node, _keeps_bits)
        return not self.is_centred and any(is_op(user, *nodes.COMPARISONS) for user in users)

    @property
    def is_centred(self) -> bool:
        return any(is_op(statistic, *_MEANS) for statistic in self.statistics)


def pin_shared_values(graph: Graph, context: Context) -> None:
    pinned: dict[Node, list[_Meeting]] = defaultdict(list)
    steps: set[Node] = set()
    for meeting in _meetings(graph):
        value = nodes.strip(meeting.value, _keeps_bits)
        if meeting.is_compared:
            pinned[value].append(meeting)
            if any(nodes.strip(x, _keeps_bits) is value for x in nodes.tensor_inputs(meeting.node)):
                context.declined(value, STORED_WHOLE)
            continue
        # The shift rule reads a norm's input in the type that it has, so that input is not widened.
        can_widen = not meeting.is_centred and fake(meeting.value).dtype == torch.float32
        sources, between = _sources(value, can_widen)
        is_shifted = meeting.is_centred and context.cost.has_epilogues
        if is_shifted or any(follows_our_gemm(source, context) for source in sources):
            steps |= between
            for source in sources:
                pinned[source].append(meeting)
        else:
            # Inductor computes it in the forward pass, and an epilogue may again: neither rounds a step.
            for step in nodes.light_ancestors(meeting.value):
                step.meta[tags.PRECISE] = True
    for value in sorted(pinned):
        if nodes.is_light(value) or is_op(value, *nodes.GEMMS, *nodes.REDUCTIONS):
            _pin(value, pinned[value])
    _widen(sorted(steps - pinned.keys()))


def pin_in_place(value: Node) -> Node:
    pinned = Emitter.after(value)(pin, value)
    value.replace_all_uses_with(pinned, lambda user: user is not pinned)
    return pinned


def drop_needless_pins(graph: Graph, context: Context) -> None:
    """After fusion: what cuBLAS or one of our launches wrote is already rounded, and in memory."""
    for node in nodes.find(graph, pin):
        source = nodes.without_views(arg(node, 0))
        is_written = is_op(source, *nodes.GEMMS) or (nodes.is_getitem(source) and tags.GLUE in source.meta)
        if source.op == "placeholder" or (is_written and len(arg(node, 0).users) == 1):
            replace(node, arg(node, 0))


def _meetings(graph: Graph) -> Iterator[_Meeting]:
    for node in graph.nodes:
        can_cancel = is_op(node, aten.sub, aten.div) and not nodes.is_backward(node)
        if (can_cancel or is_op(node, *nodes.COMPARISONS)) and len(nodes.tensor_inputs(node)) == 2:
            meeting = _nearest_common_source(node)
            if meeting and meeting.statistics and fake(meeting.value).dtype in nodes.FLOATS:
                yield meeting


def _nearest_common_source(node: Node) -> _Meeting | None:
    """Walk back from both operands, latest node first, until the walks join. They cross no GEMM."""
    sides = {operand: {side} for side, operand in enumerate(nodes.tensor_inputs(node))}
    crossed: dict[Node, frozenset[Node]] = dict.fromkeys(sides, frozenset())
    pending = sorted(map(nodes.LatestFirst, sides))
    while pending and len(sides) < _LONGEST_SEARCH:
        step = heapq.heappop(pending).node
        if len(sides[step]) == 2 and nodes.is_tensor(step) and fake(step).is_floating_point():
            return _Meeting(node, step, crossed[step])
        if is_op(step, *nodes.GEMMS, aten.sym_size) or nodes.is_attention(step):
            continue
        own = crossed[step] if nodes.is_light(step) else crossed[step] | {step}
        for source in step.all_input_nodes:
            if source not in sides:
                heapq.heappush(pending, nodes.LatestFirst(source))
            sides.setdefault(source, set()).update(sides[step])
            crossed[source] = crossed.get(source, frozenset()) | own
    return None


def _keeps_bits(node: Node) -> bool:
    return is_op(node, *nodes.VIEWS, *nodes.COPIES, aten.abs, aten.neg) or nodes.is_widening(node)


def _large_inputs(node: Node) -> list[Node]:
    """The float inputs that are not broadcast."""
    inputs = [x for x in nodes.tensor_inputs(node) if fake(x).dtype in nodes.FLOATS]
    if nodes.is_view(node) and not is_op(node, aten.expand):
        return inputs
    return [x for x in inputs if nodes.same(nodes.numel(x), nodes.numel(node))]


def _sources(value: Node, can_widen: bool) -> tuple[set[Node], set[Node]]:
    """The stored tensors from which `value` may be recomputed, and the steps from them to `value`."""

    def is_step(node: Node) -> bool:
        if nodes.is_view(node) or not nodes.is_pointwise(node) or gemms.is_plain_sum(node):
            return nodes.is_view(node)
        if fake(node).dtype == torch.float32:
            return bool(_large_inputs(node))
        return can_widen and len(_large_inputs(node)) == 1 and not _is_stored_result(node)

    found = nodes.reach([value], lambda node: _large_inputs(node) if is_step(node) else ())
    steps = set(filter(is_step, found))
    return found - steps, steps


def _is_stored_result(node: Node) -> bool:
    source = node
    while nodes.is_light(source) and len(inputs := _large_inputs(source)) == 1:
        (source,) = inputs
    return source.target is gemms.MM and gemms.stored_result(source) is node


def follows_our_gemm(node: Node, context: Context, steps: int = 8) -> bool:
    if gemms.may_be_a_head(node, context) or grouped.is_eligible(node, context):
        return True
    inputs = _large_inputs(node) if steps and nodes.is_light(node) else []
    return any(follows_our_gemm(x, context, steps - 1) for x in inputs)


def _pin(value: Node, meetings: list[_Meeting]) -> None:
    """The partitioner saves an operator that it does not know, unless checkpointing tags it."""
    pinned = pin_in_place(value)
    statistics = [statistic for meeting in meetings for statistic in meeting.statistics]
    is_recomputed_with_statistics = all(saving.is_recomputed_with(x, value) for x in statistics)
    if not is_recomputed_with_statistics or any(meeting.is_compared for meeting in meetings):
        saving.forget(pinned.meta)


def _widen(steps: list[Node]) -> None:
    """Compute these steps in float32. Other users get the results rounded."""
    wide: dict[Node, Node] = {}
    for step in steps:
        emit = Emitter(step)
        is_exact = nodes.is_float_cast(step) or nodes.is_view(step)
        has_wide_input = any(x in wide for x in step.all_input_nodes)
        if not has_wide_input and (is_exact or fake(step).dtype == torch.float32):
            step.meta[tags.PRECISE] = True
            continue

        def widened(x: Node, emit: Emitter = emit) -> Node:
            is_float = nodes.is_tensor(x) and fake(x).dtype in nodes.FLOATS
            return wide.get(x) or (emit.cast(x) if is_float else x)

        args, kwargs = torch.fx.map_arg((step.args, step.kwargs), widened)
        result = widened(arg(step, 0)) if nodes.is_float_cast(step) else emit(step.target, *args, **kwargs)
        result.meta[tags.PRECISE] = True
        replacement = emit.cast(result, fake(step).dtype)
        if replacement is not result:
            wide[replacement] = result
        step.replace_all_uses_with(replacement)
