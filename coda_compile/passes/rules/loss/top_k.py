"""The gradient of a loss that picks several columns of each row, as top-k distillation does.

Autograd adds those columns' gradients into a float32 matrix of zeros. Instead, the whole gradient is made
without them, and the picked elements are then computed by themselves and written over it.
"""

import torch
from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes.graph import cleanup, nodes, saving, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.nodes import arg, aten, fake, shape
from coda_compile.passes.rules.loss.at_label import AtLabel


def is_sparse(node: Node) -> bool:
    """Match `scatter_add(zeros [M, N], columns [M, k], values [M, k])`."""
    is_distinct = node.target is aten.scatter.src and is_from_top_k(arg(node, 2))
    return (
        (node.target is aten.scatter_add.default or is_distinct)
        and nodes.constant_of(arg(node, 0)) == 0
        and nodes.picks_columns(node)
        and nodes.same_shape(shape(arg(node, 2)), shape(arg(node, 3)))
    )


def is_from_top_k(columns: Node) -> bool:
    return nodes.is_getitem(columns) and nodes.is_op(arg(columns, 0), aten.topk)


def patch_picked_columns(graph: Graph, context: Context) -> None:
    scatters = [
        x
        for x in nodes.find(graph, aten.scatter_add.default, aten.scatter.src)
        if nodes.is_backward(x) and is_sparse(x)
    ]
    sizes = [shape(head) for head in context.notes[Fact.HEADS]] if scatters else []
    if sizes:
        cleanup.merge_duplicates(graph, context)  # both passes then have the same columns
    for scatter in scatters:
        width = shape(scatter)[-1]
        if any(nodes.same_shape((nodes.numel(scatter) // width, width), size) for size in sizes):
            with context.attempt(scatter):
                if not context.cost.compares_picks(shape(arg(scatter, 2))[-1], width):
                    raise Decline(
                        "the loss picks so many columns that their gradient is made as a whole matrix"
                    )
                _patch(scatter)
                context.rewrote(scatter, "loss", "the picked columns are written over the gradient")


def _patch(scatter: Node) -> None:
    gradient = _gradient_of_logits(scatter)
    emit, readers = Emitter.after(gradient), list(gradient.users)
    glue = emit.as_glue()
    columns, values = glue.matrix(arg(scatter, 2)), glue.cast(glue.matrix(arg(scatter, 3)))
    known = {scatter: values if is_from_top_k(arg(scatter, 2)) else _with_repeats(glue, columns, values)}
    for stored, picked in _picked_operands(gradient, columns, glue).items():
        known.setdefault(stored, glue.cast(picked) if fake(picked).is_floating_point() else picked)
    exact = glue.cast(AtLabel(emit, columns, known=known).of(gradient), fake(gradient).dtype)
    rows = glue.reshape(glue.arange(shape(columns)[0]), [shape(columns)[0], 1])
    patched = glue(aten.index_put.default, emit.matrix(gradient), [rows, columns], exact)
    patched.meta[tags.IN_PLACE] = True
    patched = emit.like(patched, gradient)
    for reader in readers:
        reader.replace_input_with(gradient, patched)
    zeros = Emitter(scatter)
    replace(scatter, zeros.expand(zeros.full([], 0, fake(scatter).dtype), shape(scatter)))


def _with_repeats(emit: Emitter, columns: Node, values: Node) -> Node:
    """A column that is picked twice gets the sum of its values both times."""
    is_same = emit(aten.eq.Tensor, *(emit(aten.unsqueeze.default, columns, dim) for dim in (2, 1)))
    first = emit(aten.argmax.default, emit.cast(is_same, torch.int32), 2)
    sums = emit(aten.scatter_add.default, emit.full(shape(values), 0), 1, first, values)
    return emit(aten.gather.default, sums, 1, first)


def _gradient_of_logits(scatter: Node) -> Node:
    """The one matrix that elementwise steps make from the scatter."""
    steps = {scatter}
    readers = list(nodes.users_through(scatter, nodes.is_elementwise, steps))
    read = {x for reader in readers for x in reader.all_input_nodes if x in steps}
    found = {nodes.narrowest(x) for x in read}
    if len(found) != 1 or found == {scatter} or not nodes.same(nodes.numel(min(found)), nodes.numel(scatter)):
        raise Decline("the picked columns' gradient is used in several ways, so it is made as a whole matrix")
    return min(found)


def _picked_operands(gradient: Node, columns: Node, emit: Emitter) -> dict[Node, Node]:
    """The picked columns of the matrices that the gradient is made from.

    What the forward pass has picked is saved, so that the gradient may overwrite the logits.
    """
    forward = {
        nodes.origin(arg(pick, 0)): pick
        for pick in nodes.find(gradient.graph, aten.gather.default)
        if not nodes.is_backward(pick)
        and nodes.without_reshapes(arg(pick, 2)) is nodes.without_reshapes(columns)
        if nodes.picks_columns(pick) and fake(pick).dtype == torch.float32
    }
    found, seen, pending = {}, set(), [gradient]
    while pending:
        seen.add(node := pending.pop())
        if node in forward:
            saving.advise(forward[node])
            found[node] = emit.matrix(forward[node])
        elif node.target is pin or not (nodes.is_elementwise(node) or nodes.is_op(node, aten.expand)):
            found[node] = emit(aten.gather.default, emit.matrix(node), 1, columns)
        else:
            pending += [
                x
                for x in nodes.tensor_inputs(node)
                if x not in seen and nodes.same(nodes.numel(x), nodes.numel(node))
            ]
    return found
