"""The shift rule: LayerNorm's mean and bias move past a projection, as the scale rule moves its scale.

`((x - mean) * g + beta) @ W = (x * g) @ W - mean * (g @ W) + beta @ W`

The right side cancels in a row whose mean is not small beside its deviation. Such rows are found at run
time, and `coda::centre_rows` writes `(x - mean) * g` over their `x * g` before the GEMM reads it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.fx import Node

from coda_compile.ops.centre_rows import centre_rows
from coda_compile.passes.graph import nodes, products
from coda_compile.passes.graph.broadcasts import Factor
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.match import column, full, sample
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape

_FURTHEST_GEMM = 6  # pointwise steps, such as a bias, dropout and a residual, between a GEMM and the norm
_WIDEST_GROUP = 32  # columns whose moments an epilogue takes together
_LARGEST_MEAN = 0.5  # in standard deviations; rounding `x * g` then costs at most 12% more than in eager


@dataclass(frozen=True)
class Moments:
    """Of each row of `x` [M, N], as [M, 1]."""

    x: Node
    mean: Node
    variance: Node


def without_offset(node: Node) -> tuple[Node, Factor | None]:
    """Match `x + b`, with `b` of shape [N] or [B, 1, N]; return `(x, b)`, or else `(node, None)`."""
    found = (full("x") + (column("b") | sample("b"))).match(node)
    return (found["x"], as_vectors(found["b"])) if found else (node, None)


def as_vectors(node: Node) -> Factor:
    return Factor(node, "column" if nodes.same(nodes.numel(node), shape(node)[-1]) else "sample")


def is_row_moments(node: Node) -> bool:
    return nodes.reduces_last(node, aten.var_mean) and node.kwargs == {"correction": 0, "keepdim": True}


def project(emit: Emitter, weight: Node, columns: Sequence[Factor]) -> Node:
    """`prod(columns) [K] @ weight [K, N]`, as [N] in float32; or as [B, N] if they vary by sample."""
    small = emit.as_glue()
    if any(x.kind == "sample" for x in columns):
        vectors = small.cast(_product(small, columns, shape(weight)[0]), nodes.fake(weight).dtype)
        return small.cast(small(aten.mm.default, vectors, weight))
    stored = [
        Factor(nodes.narrowest(x.value) if nodes.is_tensor(x.value) else x.value, x.kind, x.power)
        for x in columns
    ]
    scaled = products.multiply(small, small.cast(small.permute(weight, [1, 0])), stored)
    return small(aten.sum.dim_IntList, scaled, [1])


def _product(emit: Emitter, columns: Sequence[Factor], width: nodes.Size) -> Node:
    """As [1, N] or [B, N]."""
    if len(columns) == 1 and columns[0].kind != "scalar" and columns[0].power == 1:
        return emit.matrix(nodes.narrowest(columns[0].value))
    return products.multiply(emit, emit.full([1, width], 1), columns)


class Centring:
    """Rewrites `var_mean` as sums that an epilogue can take, and remembers the results."""

    def __init__(self) -> None:
        self._by_input: dict[Node, Moments] = {}

    def split(self, factor: Factor) -> None:
        """Match `x - mean(x)` where `x` follows a GEMM, and replace its `var_mean`."""
        pair = products.as_centred(factor)
        if not pair or not nodes.is_getitem(pair[1]) or arg(pair[1], 1) != 1:
            return
        x, both = pair[0], arg(pair[1], 0)
        if not is_row_moments(both) or nodes.origin(arg(both, 0)) is not x:
            return
        if x not in self._by_input:
            if (nodes.static(shape(x)[-1]) or 1) % 8 or not _follows_gemm(x, _FURTHEST_GEMM):
                return
            self._by_input[x] = _moments_by_groups(Emitter(both, pair[1]), x)
        moments = self._by_input[x]
        if moments.mean < both:
            for user in list(both.users):
                replace(user, Emitter(user).like(moments.mean if arg(user, 1) else moments.variance, user))

    def of(self, factor: Factor) -> Moments | None:
        pair = products.as_centred(factor)
        moments = self._by_input.get(pair[0]) if pair else None
        return moments if pair and moments and nodes.origin(moments.mean) is pair[1] else None


def _follows_gemm(node: Node, steps: int) -> bool:
    node = nodes.origin(node)
    if is_op(node, aten.mm):
        return True
    large = [x for x in nodes.tensor_inputs(node) if nodes.same(nodes.numel(x), nodes.numel(node))]
    return steps > 0 and nodes.is_pointwise(node) and any(_follows_gemm(x, steps - 1) for x in large)


def _moments_by_groups(emit: Emitter, x: Node) -> Moments:
    """An epilogue takes the moments of groups of columns, each about its own mean, so nothing cancels."""

    def mean(node: Node) -> Node:
        return emit(aten.mean.dim, node, [-1], True)

    def squared(node: Node) -> Node:
        return emit(aten.mul.Tensor, node, node)

    matrix = emit.matrix(x)
    rows, width = shape(matrix)
    size = math.gcd(fixed(width), _WIDEST_GROUP)
    groups = emit.reshape(emit.cast(matrix), [rows, width // size, size])
    means = mean(groups)
    if nodes.fake(x).dtype == torch.float32:
        # A sum of equal float32 numbers is rounded, which would give a constant row a deviation.
        means = emit(aten.add.Tensor, means, mean(emit(aten.sub.Tensor, groups, means)))
    variances = mean(squared(emit(aten.sub.Tensor, groups, means)))
    emit = emit.as_glue()
    means, variances = (emit.reshape(node, [rows, width // size]) for node in (means, variances))
    # Counted from the first group, so that the mean of a constant row is exact.
    first = emit.slice(means, 1, 0, 1)
    offsets = emit(aten.sub.Tensor, means, first)
    between = squared(emit(aten.sub.Tensor, offsets, offset := mean(offsets)))
    return Moments(
        matrix, emit(aten.add.Tensor, first, offset), mean(emit(aten.add.Tensor, variances, between))
    )


def centred_where_needed(
    emit: Emitter, weighted: Node, moments: Moments, columns: Sequence[Factor]
) -> tuple[Node, Node]:
    """From `weighted = x * g`: the GEMM's operand, and the part [M, 1] of the mean that is still in it."""
    small, mean = emit.as_glue(), moments.mean
    limit = small(aten.mul.Tensor, moments.variance, _LARGEST_MEAN**2)
    is_far = small(aten.gt.Tensor, small(aten.mul.Tensor, mean, mean), limit)
    zero = small.full([], 0)
    centres, remainder = (small(aten.where.self, is_far, *pair) for pair in ((mean, zero), (zero, mean)))
    width = shape(weighted)[1]
    gain = _product(small, columns, width)
    gain = small.reshape(gain, [width]) if nodes.same(shape(gain)[0], 1) else gain
    per_row = [small.reshape(node, shape(weighted)[:1]) for node in (centres, is_far)]
    return small(centre_rows, weighted, moments.x, gain, *per_row), remainder
