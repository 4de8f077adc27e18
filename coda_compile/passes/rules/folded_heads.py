"""Work on `x.reshape(-1, head_size)` is done with the heads apart from the rows.

That view mixes a GEMM's rows with its columns, so no epilogue could take a norm of each head behind it.
"""

from torch.fx import Graph, Node, map_arg

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import Size, arg, aten, is_op, same, shape, static


def unfold_heads(graph: Graph, context: Context) -> None:
    done: set[Node] = set()
    for gemm in gemms.eligible(graph, context):
        rows, columns = shape(gemm)[0], static(shape(gemm)[1])
        if columns is None or gemms.is_weight_gradient(gemm):
            continue
        for view in sorted(nodes.followed([gemm], lambda x: _is_reshape(x) or nodes.is_transparent(x))):
            size = static(shape(view)[-1]) if len(shape(view)) == 2 and view not in done else None
            if size and 1 < size < columns and columns % size == 0:
                done |= (region := _region(view))
                with context.attempt(view):
                    _unfold(region, rows, columns // size)


def _is_reshape(node: Node) -> bool:
    return is_op(node, *nodes.RESHAPES)


def _region(view: Node) -> set[Node]:
    """The connected steps that treat each of the view's rows by itself."""

    def is_step(node: Node) -> bool:
        if not (nodes.is_tensor(node) and len(shape(node)) == 2 and same(shape(node)[0], shape(view)[0])):
            return False
        is_statistic = nodes.reduces_last(node, aten.sum, aten.mean) and len(shape(arg(node, 0))) == 2
        is_rowwise = is_statistic or nodes.is_pointwise(node) or is_op(node, aten.expand, aten.alias)
        return is_rowwise and static(shape(node)[1]) is not None

    return set(
        filter(is_step, nodes.reach([view], lambda x: filter(is_step, (*x.users, *x.all_input_nodes))))
    )


def _unfold(region: set[Node], rows: Size, heads: int) -> None:
    keeps_strides = all(nodes.is_view(x) or nodes.fake(x).is_contiguous() for x in region)
    if not (keeps_strides and any(is_op(node, aten.sum, aten.mean) for node in region)):
        return
    unfolded: dict[Node, Node] = {}
    for node in sorted(region):
        emit = Emitter(node)

        def operand(x: Node, emit: Emitter = emit) -> Node:
            if x in unfolded or not (nodes.is_tensor(x) and len(shape(x)) == 2) or same(shape(x)[0], 1):
                return unfolded.get(x, x)
            return emit.reshape(nodes.strip(x, _is_reshape), [rows, heads, shape(x)[1]])

        if is_op(node, aten.expand):
            new = emit(node.target, operand(arg(node, 0)), [rows, heads, shape(node)[1]])
        elif is_op(node, aten.sum, aten.mean):
            new = emit(node.target, operand(arg(node, 0)), [-1], True, **node.kwargs)
        else:
            new = emit(node.target, *map_arg(node.args, operand), **node.kwargs)
        unfolded[node] = new
    for node, new in unfolded.items():
        for user in [x for x in node.users if x not in region]:
            _read_unfolded(user, node, new)


def _read_unfolded(user: Node, old: Node, new: Node) -> None:
    if _is_reshape(user):
        user.replace_all_uses_with(Emitter(user).reshape(new, shape(user)))
    elif is_op(user, aten.sum) and nodes.reduced_dims(user) == {0}:  # a weight's gradient
        emit = Emitter(user)
        user.replace_all_uses_with(emit.reshape(emit(user.target, new, [0, 1], **user.kwargs), shape(user)))
    else:
        user.replace_input_with(old, Emitter(old).reshape(new, shape(old)))
