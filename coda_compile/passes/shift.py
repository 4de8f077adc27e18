"""The shift rule: LayerNorm's mean and bias move past a projection, as the scale rule moves its scale.

`((x - mean) * g + beta) @ W = (x * g) @ W - mean * (g @ W) + beta @ W`

So that nothing cancels when a row's mean is large, `x` is first centred on the part of its mean that
is known before its GEMM runs: that of the residual which the GEMM is added to.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from torch.fx import Node

from coda_compile.passes import gemms, nodes, products
from coda_compile.passes.emit import Emitter, replace
from coda_compile.passes.nodes import arg, aten, is_op, shape
from coda_compile.passes.products import Factor

_FURTHEST_GEMM = 4  # pointwise steps, such as a bias and dropout, between a GEMM and its residual


@dataclass(frozen=True)
class Centred:
    """`x - mean = values - remainder`, where `values` needs no statistic of a GEMM's result."""

    values: Node
    remainder: Node
    mean: Node
    variance: Node


def without_offset(node: Node) -> tuple[Node, Node | None]:
    """A matrix as another plus a column vector, if it is that."""
    total = nodes.origin(node)
    if total.target is aten.add.Tensor and not total.kwargs and products.SEALED not in total.meta:
        kinds = {
            factor.kind: factor.value for x in total.args if (factor := products.classify(x, shape(total)))
        }
        if kinds.keys() == {"full", "column"}:
            return kinds["full"], kinds["column"]
    return node, None


def is_row_moments(node: Node) -> bool:
    return nodes.reduces_last(node, aten.var_mean) and node.kwargs == {"correction": 0, "keepdim": True}


def project(emit: Emitter, weight: Node, columns: Sequence[Factor]) -> Node:
    """The product of some column vectors, times a weight, in float32."""
    small = emit.as_glue()
    stored = [
        Factor(nodes.narrowest(x.value) if nodes.is_tensor(x.value) else x.value, x.kind, x.power)
        for x in columns
    ]
    scaled = products.multiply(small, small.cast(small.permute(weight, [1, 0])), stored)
    return small(aten.sum.dim_IntList, scaled, [1])


class Centring:
    """Rewrites `var_mean` as sums that an epilogue can take, and remembers the pieces."""

    def __init__(self) -> None:
        self._by_input: dict[Node, Centred] = {}
        self._means: dict[Node, Node] = {}

    def split(self, factor: Factor) -> None:
        """If the factor is `x - mean(x)`, and `x` comes from a GEMM."""
        pair = products.as_centred(factor)
        if not pair or not nodes.is_getitem(pair[1]) or arg(pair[1], 1) != 1:
            return
        x, moments = pair[0], arg(pair[1], 0)
        if not is_row_moments(moments) or nodes.origin(arg(moments, 0)) is not x:
            return
        if x not in self._by_input:
            known = self._known_means(x)
            if None not in known:
                self._means[x] = pair[1]
                return
            self._by_input[x] = _centre(Emitter(moments, pair[1]), arg(moments, 0), [x for x in known if x])
            self._means[x] = self._by_input[x].mean
        centred = self._by_input[x]
        if centred.mean < moments:
            for user in list(moments.users):
                replace(user, Emitter(user).like(centred.mean if arg(user, 1) else centred.variance, user))

    def of(self, factor: Factor) -> Centred | None:
        pair = products.as_centred(factor)
        centred = self._by_input.get(pair[0]) if pair else None
        return centred if pair and centred and nodes.origin(centred.mean) is pair[1] else None

    def _known_means(self, node: Node) -> list[tuple[Node, bool] | None]:
        """For each term of a sum: its mean (True), the term itself (False), or None for a GEMM's result."""
        node = nodes.origin(node)
        if node in self._means:
            return [(self._means[node], True)]
        if gemms.is_plain_sum(node):
            return [known for term in nodes.tensor_inputs(node) for known in self._known_means(term)]
        return [None if _follows_gemm(node, _FURTHEST_GEMM) else (node, False)]


def _follows_gemm(node: Node, steps: int) -> bool:
    node = nodes.origin(node)
    if is_op(node, aten.mm):
        return True
    large = [x for x in nodes.tensor_inputs(node) if nodes.same(nodes.numel(x), nodes.numel(node))]
    return steps > 0 and nodes.is_pointwise(node) and any(_follows_gemm(x, steps - 1) for x in large)


def _centre(emit: Emitter, x: Node, known: list[tuple[Node, bool]]) -> Centred:
    """Any guess of the mean gives the same statistics; a good one keeps them accurate."""

    def row_mean(node: Node) -> Node:
        return emit(aten.mean.dim, emit.cast(node), [-1], True)

    sizes = [*shape(x)[:-1], 1]
    guesses = [emit.reshape(emit.cast(node) if is_mean else row_mean(node), sizes) for node, is_mean in known]
    guess = emit.total(guesses) if guesses else None
    values = emit(aten.sub.Tensor, emit.cast(x), guess) if guess else emit.cast(x)
    remainder = row_mean(values)
    squares = row_mean(emit(aten.mul.Tensor, values, values))
    variance = emit(aten.sub.Tensor, squares, emit(aten.mul.Tensor, remainder, remainder))
    mean = emit(aten.add.Tensor, guess, remainder) if guess else remainder
    return Centred(values, remainder, mean, emit(aten.clamp_min.default, variance, 0.0))
