"""A matrix as a product of factors, seen through casts and views."""

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import Node

from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.broadcasts import Factor, classify
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.match import full, row
from coda_compile.passes.graph.nodes import arg, aten, is_op, is_tensor, shape


def as_centred(factor: Factor) -> tuple[Node, Node] | None:
    """Match a factor `x - m`, with `m` of shape [M, 1]; return `(x, m)`."""
    found = (full("x") - row("m")).match(factor.value) if factor.kind == "full" else None
    return (nodes.origin(found["x"]), nodes.origin(found["m"])) if found else None


def identity(factor: Factor) -> tuple[Any, str, int]:
    """Equal for factors with the same value, however they are cast."""
    value = as_centred(factor) or (nodes.origin(factor.value) if is_tensor(factor.value) else factor.value)
    return value, factor.kind, factor.power


def factors(
    node: Node, worth_opening: Callable[[list[Factor]], bool] = lambda parts: True, by_sample: bool = False
) -> list[Factor]:
    """Flatten nested products and quotients. One for whose factors `worth_opening` is false stays whole."""
    product = nodes.origin(node)
    parts: list[Factor] = []
    if nodes.is_float_arithmetic(product, aten.neg):
        parts = [*factors(arg(product, 0), worth_opening, by_sample), Factor(-1, "scalar")]
    if nodes.is_float_arithmetic(product, aten.mul, aten.div) and tags.GEMM_RESULT not in product.meta:
        for operand, power in zip(product.args, (1, -1 if is_op(product, aten.div) else 1)):
            factor = classify(operand, shape(product), by_sample)
            if factor is None:
                return [Factor(nodes.narrowest(node), "full")]
            inner = factors(factor.value, worth_opening, by_sample) if factor.kind == "full" else [factor]
            parts += [Factor(part.value, part.kind, part.power * power) for part in inner]
    return parts if parts and worth_opening(parts) else [Factor(nodes.narrowest(node), "full")]


def is_more_than_a_scaled_stream(parts: list[Factor]) -> bool:
    """For `worth_opening`. An activation times one stored number stays whole, since that may be zero."""
    matrices = [part for part in parts if part.kind != "scalar"]
    is_stream = [part.kind for part in matrices] == ["full"] and not nodes.is_backward(matrices[0].value)
    return not (is_stream and any(is_tensor(part.value) for part in parts if part.kind == "scalar"))


def multiply(emit: Emitter, start: Node, parts: Sequence[Factor], power: int = 1) -> Node:
    """A float32 matrix times the product of these factors, to a power of 1 or -1."""
    for part in parts:
        operand, target = part.value, aten.mul.Tensor if part.power == power else aten.div.Tensor
        if is_tensor(operand):
            operand = emit.cast(emit.matrix(operand) if shape(operand) else operand)
        start = (
            with_vectors(emit, target, start, operand)
            if part.kind == "sample"
            else emit(target, start, operand)
        )
    return start


def with_vectors(emit: Emitter, target: Any, matrix: Node, vectors: Node) -> Node:
    """An elementwise operator on a matrix and one vector [N], or one for each sample [B, N]."""
    *samples, width = shape(vectors)
    if nodes.same_shape(samples, [1] * len(samples)) or nodes.same(shape(matrix)[0], 1):
        return emit(target, matrix, vectors)
    rows, own_width = shape(matrix)
    by_sample = emit.reshape(matrix, [*samples, rows // samples[0], own_width])
    return emit.matrix(emit(target, by_sample, emit.reshape(vectors, [*samples, 1, width])))


def as_pair(node: Node) -> tuple[list[Node], list[Factor]]:
    """Match two matrices times any factors of shape [M, 1]; return any such two, and the rest."""
    parts = factors(node)
    wide = [part for part in parts if part.kind in ("full", "column")]
    is_pair = [(part.kind, part.power) for part in wide] == [("full", 1)] * 2
    return [part.value for part in wide if is_pair], [part for part in parts if part not in wide]
