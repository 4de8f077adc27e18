"""A biased result is saved in a form from which both it and the bare product follow with all their bits.

The activation's backward needs `z = p + b`, and the adjoint rule `p`. A rounded `z` loses a `p` that `b`
dwarfs, and a rounded `p` loses a `z` in which the two cancel. No `p` exceeds `|n| * |W_j|` for a normed row
`n`, so a bias of twice that cannot cancel, and is added after the rounding. Any other is added before it.
"""

from collections.abc import Sequence

from torch.fx import Node

from coda_compile.passes.graph import products, tags
from coda_compile.passes.graph.broadcasts import Factor
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake
from coda_compile.passes.rules.norm.scale import Projection


def save_between(projection: Projection, biases: Sequence[Node], result: Node) -> tuple[Node, Node | None]:
    """Rebuilds `result` from a matrix to save. Returns that, and the part of the biases that is in it."""
    emit = Emitter(result)
    small, saved = emit.as_glue(), emit.cast(emit.matrix(projection.bare))
    late, early = small.total([small.cast(small.matrix(bias)) for bias in biases]), None
    # FP8 has no bits to spare for any bias, and rounds the product more coarsely anyway.
    if projection.gemm.meta.get(tags.WHY_NOT_FP8) != "":
        # Not glue, so that it is saved like any other choice.
        is_large = emit(aten.gt.Tensor, small(aten.abs.default, late), _twice_the_largest(small, projection))
        zero = small.full([], 0)
        early, late = (small(aten.where.self, is_large, *pair) for pair in ((zero, late), (late, zero)))
        saved = products.with_vectors(emit, aten.add.Tensor, saved, early)
    saved = emit.cast(saved, fake(projection.gemm).dtype)
    replace(result, emit.like(products.with_vectors(emit, aten.add.Tensor, emit.cast(saved), late), result))
    return saved, early


def _twice_the_largest(emit: Emitter, projection: Projection) -> Node:
    """For each column. A norm makes all rows about as long as the first."""

    def first_row(matrix: Node) -> Node:
        return emit.slice(emit.matrix(matrix), 0, 0, 1)

    def length(vectors: Node) -> Node:
        return emit(
            aten.sqrt.default, emit(aten.sum.dim_IntList, emit(aten.mul.Tensor, vectors, vectors), [1])
        )

    scales = [Factor(first_row(x.value), x.kind, x.power) for x in projection.scales]
    row = products.multiply(
        emit, emit.cast(first_row(arg(projection.gemm, 0))), [*scales, Factor(2, "scalar")]
    )
    return emit(aten.mul.Tensor, length(row), length(emit.cast(emit.permute(projection.weight, [1, 0]))))
