"""Clears the rows of a head's result that the loss ignores, so that its GEMM can skip them.

They become zeros (or the bias) rather than nothing, so the softmax stays finite and needs no mask of its own.
"""

import functools
import heapq

import torch
from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes.analysis import axes, zero_rows
from coda_compile.passes.analysis.heads import LOG_TOTAL, POWERS, PROBABILITIES, TOTAL
from coda_compile.passes.analysis.zero_rows import Mask, ZeroRows
from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, shape
from coda_compile.passes.rules.loss.early_copies import EarlyCopies

_ALWAYS_FINITE = (aten.add, aten.sub, aten.mul, aten.neg, aten.abs, aten.tanh, aten.where)


def clear_unread_logits(graph: Graph, context: Context) -> None:
    # Every router is a head too, so all heads share one sweep over the graph, and are rewritten after it.
    zero_rows_by_count: dict[str, ZeroRows] = {}
    found: dict[Node, list[Mask]] = {}
    for head in context.notes[Fact.HEAD_PLANS]:
        if (rows := str(shape(head)[0])) not in zero_rows_by_count:
            zero_rows_by_count[rows] = ZeroRows(shape(head)[0])
            for node in graph.nodes:
                zero_rows_by_count[rows].visit(node)
        with context.attempt(head):
            found[head] = _masks_of_readers(head, zero_rows_by_count[rows])
    for head in filter(found.get, found):
        with context.attempt(head):
            _clear_rows(head, found[head])


def _masks_of_readers(head: Node, zeros: ZeroRows) -> list[Mask]:
    """A row of the logits is read only if it is live in one of these. None are found if all rows count."""
    dependent, found, obstacles = {head}, [], []
    pending, seen = sorted(head.users), set(head.users)
    while pending:
        node = heapq.heappop(pending)
        if is_op(node, aten.sym_size, aten.sym_numel):
            continue
        if not _is_safe_step(node, dependent, zeros):
            obstacles.append(node)
            continue
        dependent.add(node)
        masks = zeros.of(node)
        if masks is not None and not any(zeros.is_gradient(x.node) or x.node in dependent for x in masks):
            dependent.remove(node)
            found += sorted(masks)
            continue
        for user in node.users.keys() - seen:
            seen.add(user)
            heapq.heappush(pending, user)
    if found and obstacles:
        reader = "the caller" if obstacles[0].op == "output" else nodes.op_name(obstacles[0])
        raise Decline(f"the logits of unlabelled rows are computed too, since {reader} reads them")
    return found


def _is_safe_step(node: Node, dependent: set[Node], zeros: ZeroRows) -> bool:
    """Whether a node keeps the logits' rows apart, and is finite on a cleared row."""
    if not nodes.is_tensor(node):
        return False
    if nodes.is_transparent(node) or node.target is pin:
        return True
    if not nodes.is_pointwise(node):
        others = [x for x in node.all_input_nodes if x is not arg(node, 0)]
        return node.target is not gemms.MM and zeros.keeps_zero_rows(node) and dependent.isdisjoint(others)
    if not axes.keeps_rows(node, dependent.intersection(node.all_input_nodes), zeros.rows):
        return False
    if is_op(node, aten.div):
        return arg(node, 1) not in dependent or bool(TOTAL.match(arg(node, 1)))
    if is_op(node, *_ALWAYS_FINITE) or fake(node).dtype == torch.bool:
        return True
    return any(x.match(node) for x in (POWERS, LOG_TOTAL, PROBABILITIES))


def _clear_rows(head: Node, masks: list[Mask]) -> None:
    emit = Emitter(head).as_glue()
    early, rows = EarlyCopies(emit), shape(head)[0]
    each = [
        mask._replace(node=early.of(mask.node)).emit_live_rows(emit, rows) for mask in dict.fromkeys(masks)
    ]
    is_read = functools.reduce(functools.partial(emit, aten.logical_or.default), each)
    if scalings := zero_rows.row_scalings(head):
        # The norm's scale takes it along, at no cost to the epilogue.
        product, scale = scalings[0]
        emit = Emitter(product).as_glue()
        product.replace_input_with(scale, emit(aten.mul.Tensor, scale, emit.like(is_read, scale)))
        return
    factor = emit.cast(emit.reshape(is_read, [rows, 1]), fake(head).dtype)
    cleared = Emitter.after(head)(aten.mul.Tensor, head, factor)
    head.replace_all_uses_with(cleared, lambda user: user is not cleared)
