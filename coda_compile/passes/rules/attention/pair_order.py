"""The pairs rule: `(P q) . (P k) = q . k` for any order `P` of a head's columns.

Some RoPEs read adjacent pairs and write halves, which moves columns between an epilogue's threads. Where
both queries and keys do so, attention gets the pairs in their places, and hands back their gradients so.
"""

import itertools
from typing import NamedTuple

from torch.fx import Graph, Node

from coda_compile.passes.graph import frames, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape, static
from coda_compile.torch_internals import OpOverload

# Their scores are plain dot products. In the backward pass, their first results are the gradients of q and k.
_KERNELS = ("aten::_scaled_dot_product_", "coda::flash_attention", "coda::masked_attention")


class _Halves(NamedTuple):
    """Two runs of a head's columns, one after the other."""

    start: int
    pairs: int

    @property
    def stop(self) -> int:
        return self.start + 2 * self.pairs


def keep_pairs_adjacent(graph: Graph, context: Context) -> None:
    paired: dict[Node, Node] = {}  # both passes read the same operands
    for call in list(graph.nodes):
        if not (isinstance(call.target, OpOverload) and call.target.name().startswith(_KERNELS)):
            continue
        names = [argument.name for argument in call.target._schema.arguments]
        places = [names.index(name) for name in ("query", "key")]
        query, key = (arg(call, place) for place in places)
        if not (halves := _find(query)) or _find(key) != halves:
            continue
        with context.attempt(call):
            operands = [_paired(x, paired) for x in (query, key)]
            for old, new in zip((query, key), operands):
                if not nodes.same_shape(fake(old).stride(), fake(new).stride()):
                    raise Decline("keeping RoPE's pairs adjacent would change the layout of q or k")
            for place, operand in zip(places, operands):
                call.update_arg(place, operand)
            if "backward" not in call.target.name():
                context.rewrote(call, "pairs", "queries and keys keep their rotated pairs adjacent")
                continue
            for gradient in [x for x in call.users if arg(x, 1) < 2]:
                _read_as_halves(gradient, halves)


def _keeps_columns(node: Node) -> bool:
    """Whether each column of a node follows from the same column of its one operand."""
    if not nodes.is_tensor(node) or not shape(node):
        return False
    last = len(shape(node)) - 1
    if is_op(node, aten.permute):
        return arg(node, 1)[-1] % (last + 1) == last
    if is_op(node, aten.sum):
        return len(shape(arg(node, 0))) - 1 not in nodes.reduced_dims(node)
    is_broadcast = is_op(node, aten.expand) and nodes.same_shape(shape(node)[-1:], shape(arg(node, 0))[-1:])
    return is_broadcast or nodes.is_transparent(node)


def _columns_joined_by(node: Node) -> list[Node]:
    is_join = is_op(node, aten.cat) and arg(node, 1, "dim", 0) in (-1, len(shape(node)) - 1)
    parts = arg(node, 0) if is_join and static(shape(node)[-1]) else []
    return parts if all(len(shape(x)) == len(shape(node)) and static(shape(x)[-1]) for x in parts) else []


def _is_from_pairs(node: Node) -> bool:
    """Whether a node is arithmetic on every other column of something."""
    steps = nodes.reach([node], lambda x: nodes.tensor_inputs(x) if nodes.is_elementwise(x) else ())
    return any(
        (is_op(x, aten.slice) and arg(x, 4, "step") == 2 and not same(shape(x)[-1], shape(arg(x, 0))[-1]))
        or (is_op(x, aten.select) and same(shape(arg(x, 0))[-1], 2) and fake(x).stride(-1) == 2)
        for x in steps
        if shape(x)
    )


def _first_half(parts: list[Node]) -> int | None:
    for index, (first, second) in enumerate(itertools.pairwise(parts)):
        is_alike = nodes.same_shape(shape(first), shape(second)) and fake(first).dtype == fake(second).dtype
        if is_alike and _is_from_pairs(first) and _is_from_pairs(second):
            return index
    return None


def _find(operand: Node) -> _Halves | None:
    parts = _columns_joined_by(nodes.strip(operand, _keeps_columns))
    starts = [0, *itertools.accumulate(fixed(shape(part)[-1]) for part in parts)]
    if (index := _first_half(parts)) is not None:
        return _Halves(starts[index], starts[index + 1] - starts[index])
    inner = ((start, _find(part)) for start, part in zip(starts, parts))
    return next((_Halves(start + x.start, x.pairs) for start, x in inner if x), None)


def _paired(node: Node, known: dict[Node, Node]) -> Node:
    """The node with the halves that `_find` finds interleaved. Its other readers keep their order."""
    if node not in known:
        emit = Emitter(node)
        if _keeps_columns(node):
            source = _paired(arg(node, 0), known)
            known[node] = (
                emit.reshape(source, shape(node))
                if is_op(node, *nodes.RESHAPES)
                else emit(node.target, source, *node.args[1:], **node.kwargs)
            )
            return known[node]
        parts, last = list(_columns_joined_by(node)), len(shape(node)) - 1
        if (index := _first_half(parts)) is not None:
            *others, pairs = shape(parts[index])
            halves = [emit(aten.unsqueeze.default, x, -1) for x in parts[index : index + 2]]
            parts[index : index + 2] = [
                emit.reshape(emit(aten.cat.default, halves, last + 1), [*others, 2 * pairs])
            ]
        else:
            index = next(index for index, part in enumerate(parts) if _find(part))
            parts[index] = _paired(parts[index], known)
        known[node] = emit(aten.cat.default, parts, last) if len(parts) > 1 else parts[0]
    return known[node]


def _read_as_halves(gradient: Node, halves: _Halves) -> None:
    """A gradient's columns are now pairs. Slices of the halves follow them; other readers get a copy."""
    width, last = fixed(shape(gradient)[-1]), len(shape(gradient)) - 1
    runs = [range(halves.start), *(range(halves.start + x, halves.stop, 2) for x in (0, 1))]
    runs = list(filter(None, [*runs, range(halves.stop, width)]))
    places = [column for run in runs for column in run]

    def taken(emit: Emitter, run: range) -> Node:
        return emit(aten.slice.Tensor, gradient, last, run.start, run.stop, run.step)

    for user in [x for x in gradient.users if not is_op(x, *nodes.SIZE_READERS)]:
        read = _columns_read_by(user, width)
        if _keeps_columns(user):
            _read_as_halves(user, halves)
        elif read and all(places[x] == x for x in read):
            continue
        elif read and read.step == 1 and read.start <= halves.start and halves.stop <= read.stop:
            _read_as_halves(user, _Halves(halves.start - read.start, halves.pairs))
        elif read and _has_no_views(user) and (run := _run_of(runs, [places[x] for x in read])):
            user.replace_all_uses_with(taken(Emitter(user), run))
        else:
            emit = Emitter(user, gradient)
            whole = emit(aten.cat.default, [taken(emit, run) for run in runs], last)
            user.replace_input_with(gradient, _laid_out_as(emit, whole, gradient))


def _columns_read_by(node: Node, width: int) -> range | None:
    if not is_op(node, aten.slice) or len(node.all_input_nodes) > 1:
        return None
    bounds = slice(arg(node, 2, "start"), arg(node, 3, "end"), arg(node, 4, "step", 1))
    return range(width)[bounds] if arg(node, 1, "dim", 0) in (-1, len(shape(node)) - 1) else None


def _run_of(runs: list[range], columns: list[int]) -> range | None:
    return next((run for run in runs if list(run) == columns), None)


def _has_no_views(node: Node) -> bool:
    """So that its strides may change."""
    return all(nodes.is_pointwise(user) or is_op(user, *nodes.JOINS) for user in node.users)


def _laid_out_as(emit: Emitter, node: Node, model: Node) -> Node:
    order = nodes.memory_order(fake(model))
    return emit.permute(emit.contiguous(emit.permute(node, order)), frames.inverse(order))
