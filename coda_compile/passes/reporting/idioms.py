"""Recognise norms, RoPE, softmax and the like by their arithmetic.

Each finder takes a node of the forward pass. If that is the heart of its idiom, it yields a name and the
idiom's nodes. These are looser than the rules' matches: a name changes nothing that is computed.
"""

from collections.abc import Callable, Iterator

from torch.fx import Node

from coda_compile.passes.graph import gemms, nodes
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape
from coda_compile.passes.hints import hint
from coda_compile.torch_internals import inductor_prims

Found = Iterator[tuple[str, set[Node]]]
NORMS = ("RMSNorm", "LayerNorm")
_RANDOM = (aten.rand, aten.rand_like, aten.bernoulli, inductor_prims.random.overloadpacket)
_SPLITS = (aten.split, aten.split_with_sizes, aten.unbind)


def _size(node: Node) -> int:
    return hint(nodes.numel(node)) if nodes.is_tensor(node) else 0


def _following(start: Node, follows: Callable[[Node], bool]) -> tuple[set[Node], list[Node]]:
    """The forward nodes that `follows` leads through, and those at which it stops."""
    passed: set[Node] = set()
    ends = list(nodes.users_through(start, lambda x: not nodes.is_backward(x) and follows(x), passed))
    return passed, [end for end in ends if not nodes.is_backward(end)]


def _is_square(node: Node) -> bool:
    if is_op(node, aten.mul) and len(factors := nodes.tensor_arguments(node)) == 2:
        return nodes.origin(factors[0]) is nodes.origin(factors[1])
    return is_op(node, aten.pow) and arg(node, 1) == 2


def _has_column(node: Node, *packets: object) -> bool:
    """Whether a node applies one number for each column."""
    return is_op(node, *packets) and any(
        shape(x) and _size(x) == hint(shape(x)[-1]) == hint(shape(node)[-1]) and 1 < _size(x) < _size(node)
        for x in nodes.tensor_inputs(node)
    )


def _norm(node: Node) -> Found:
    if not nodes.reduces_last(node, aten.mean, aten.sum, aten.var, aten.var_mean):
        return
    source, own = nodes.origin(arg(node, 0)), {node}
    is_centred = is_op(node, aten.var, aten.var_mean)
    if not is_centred:
        if not _is_square(source):
            return
        own.add(source)
        centred = nodes.origin(arg(source, 0))
        means = [x for x in nodes.tensor_inputs(centred) if nodes.reduces_last(nodes.origin(x), aten.mean)]
        if is_centred := bool(is_op(centred, aten.sub) and means):
            own |= {centred, nodes.origin(means[0])}
    statistics, uses = _following(
        node,
        lambda x: (
            nodes.is_getitem(x) or is_op(x, aten.expand) or (nodes.is_light(x) and _size(x) < _size(source))
        ),
    )
    scalings = [x for x in uses if is_op(x, aten.mul, aten.div, aten.sub)]
    if scalings and any(is_op(x, aten.rsqrt, aten.sqrt, aten.pow) for x in statistics):
        for scaling in scalings:
            own |= _following(
                scaling, lambda x: nodes.is_transparent(x) or _has_column(x, aten.mul, aten.add)
            )[0]
        yield NORMS[is_centred], {*own, *statistics, *scalings}


def _softmax(node: Node) -> Found:
    if not nodes.reduces_last(node, aten.amax):
        return

    def is_step(x: Node) -> bool:
        is_guard = is_op(x, aten.abs, aten.eq, aten.where) and _size(x) == _size(node)  # of logsumexp
        return (
            nodes.is_transparent(x)
            or is_guard
            or is_op(x, aten.sub, aten.exp, aten.log, aten.div)
            or nodes.reduces_last(x, aten.sum)
        )

    own, ends = _following(node, is_step)
    if any(is_op(x, aten.exp) for x in own):
        picks = [x for x in ends if is_op(x, aten.gather)]
        is_loss = picks and any(is_op(x, aten.log) for x in own)
        yield "cross-entropy" if is_loss else "softmax", {node, *own, *picks}


def _rope(node: Node) -> Found:
    """`a * cos + b * sin`, where `a` and `b` are parts of one tensor, and the tables have no heads."""
    products = (
        [nodes.origin(x) for x in nodes.tensor_arguments(node)] if is_op(node, aten.add, aten.sub) else []
    )
    if len(products) != 2 or not all(
        is_op(x, aten.mul) and len(nodes.tensor_inputs(x)) == 2 for x in products
    ):
        return
    paths = []
    for product in products:
        table, part = sorted(nodes.tensor_inputs(product), key=_size)
        if _size(table) == _size(part) or sum(hint(size) > 1 for size in shape(table)) < 2:
            return
        paths.append(_rearranged_from(part))
    steps = paths[0] ^ paths[1]
    if paths[0] & paths[1] and any(is_op(x, aten.slice, aten.select) or nodes.is_getitem(x) for x in steps):
        joins = _following(node, lambda x: is_op(x, *nodes.RESHAPES) or _joins_columns(x))[0]
        yield "RoPE", {node, *products, *steps, *joins}


def _joins_columns(node: Node) -> bool:
    return is_op(node, aten.cat) and arg(node, 1, "dim", 0) in (-1, len(shape(node)) - 1)


def _rearranged_from(node: Node) -> set[Node]:
    """A node and its sources, through steps that only move elements or change their sign."""
    moves = is_op(node, *nodes.VIEWS, *nodes.JOINS, *_SPLITS, aten.neg) or nodes.is_getitem(node)
    inputs = node.all_input_nodes if moves or nodes.is_transparent(node) else []
    return {node}.union(*(_rearranged_from(x) for x in inputs if _size(x) or is_op(x, *_SPLITS)))


def _dropout(node: Node) -> Found:
    if is_op(node, *_RANDOM):
        mask, uses = _following(
            node, lambda x: x.target is nodes.CAST or is_op(x, aten.gt, aten.lt, aten.div)
        )
        if masked := [x for x in uses if is_op(x, aten.mul) and (mask or is_op(node, aten.bernoulli))]:
            scaled = _following(masked[0], lambda x: is_op(x, aten.mul) and len(x.all_input_nodes) == 1)[0]
            yield "dropout", {node, *mask, *masked, *scaled}


def _bias(node: Node) -> Found:
    if _has_column(node, aten.add) and any(
        is_op(nodes.origin(x), *nodes.GEMMS) for x in nodes.tensor_inputs(node)
    ):
        yield "bias", {node}


def _residual(node: Node) -> Found:
    """A sum of a stream and of a branch that is computed from it through a GEMM."""
    if gemms.is_plain_sum(node):
        stream, branch = sorted(map(nodes.origin, nodes.tensor_arguments(node)))
        between = nodes.ancestors_after([branch], stream)
        if stream in between and any(is_op(x, *nodes.GEMMS) for x in between - {stream}):
            yield "residual", {node}


def _embedding(node: Node) -> Found:
    if is_op(node, aten.embedding):
        yield "embedding", {node}


FINDERS = (_norm, _softmax, _rope, _dropout, _bias, _residual, _embedding)
