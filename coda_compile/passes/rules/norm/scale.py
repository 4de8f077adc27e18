"""The scale rule: `(r * x) @ W = r * (x @ W)` for a norm's row scale `r`.

The GEMM then no longer waits for a reduction over the previous GEMM's output, so both halves of the
norm fit into epilogues.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass
from itertools import filterfalse

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes, products, tags
from coda_compile.passes.graph.broadcasts import Factor
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, fake
from coda_compile.passes.rules.norm import shift


@dataclass
class Projection:
    """`result = scales * (unscaled @ weight) + offset`, for its norm's factors."""

    gemm: Node
    weight: Node
    result: Node
    offset: Node | None = None


@dataclass
class ScaledNorm:
    """A norm's output as `prod(scales) * prod(unscaled)`, each scale of shape [M, 1], and its users."""

    scales: list[Factor]
    unscaled: list[Factor]
    projections: list[Projection]


def move_scales(graph: Graph, context: Context) -> None:
    by_input: dict[tuple[Node, torch.dtype], list[Node]] = defaultdict(list)
    for gemm in gemms.eligible(graph, context):
        if not nodes.is_backward(gemm) and gemm.target is gemms.MM:
            by_input[nodes.origin(arg(gemm, 0)), fake(gemm).dtype].append(gemm)
    norms, centring = [], shift.Centring()
    for siblings in by_input.values():
        with context.attempt(siblings[0]):
            parts, offset = _open(arg(siblings[0], 0))
            is_shifted = offset or any(map(products.as_centred, parts))
            if any(map(_is_norm_scale, parts)) and (context.enabled("shift") or not is_shifted):
                _check(siblings, [part for part in parts if not _is_norm_scale(part)], context)
                if not is_shifted and _is_of_an_embedding(parts):
                    norms.append(_norm_of(parts, [Projection(gemm, arg(gemm, 1), gemm) for gemm in siblings]))
                    continue
                for part in parts:
                    centring.split(part)
                norms.append(_move_scale(siblings, centring, context))
    context.notes[ScaledNorm] = norms


def _open(operand: Node) -> tuple[list[Factor], Node | None]:
    """Match a GEMM's operand as `product + offset [K]`; return the factors and any offset."""
    product, offset = shift.without_offset(operand)
    return products.factors(product, lambda inner: any(map(_is_norm_scale, inner))), offset


def _statistic(node: Node) -> Node | None:
    """The row reduction that a per-row value is computed from."""
    if nodes.is_getitem(node):
        return node if shift.is_row_moments(arg(node, 0)) else None
    if nodes.is_op(node, *nodes.REDUCTIONS):
        return node if nodes.reduces_last(node, aten.sum, aten.mean) else None
    if not nodes.is_light(node):
        return None
    return next(filter(None, map(_statistic, nodes.tensor_inputs(node))), None)


def _is_norm_scale(factor: Factor) -> bool:
    return factor.kind == "row" and _statistic(factor.value) is not None


def _is_of_an_embedding(parts: list[Factor]) -> bool:
    """The norm of an embedding keeps its scale. It follows no GEMM, so moving the scale would free nothing.

    It would also round differently from eager, and in the same way for every occurrence of a token. A
    batch does not average that out, so the loss curve would drift from eager's.
    """
    matrices = [part.value for part in _norm_of(parts, []).unscaled if part.kind == "full"]
    return all(nodes.is_op(nodes.origin(matrix), aten.embedding) for matrix in matrices)


def _norm_of(parts: list[Factor], projections: list[Projection]) -> ScaledNorm:
    norm = ScaledNorm(list(filter(_is_norm_scale, parts)), [], projections)
    for part in filterfalse(_is_norm_scale, parts):
        inner = products.factors(part.value) if part.kind == "full" else [Factor(part.value, part.kind)]
        norm.unscaled += [Factor(factor.value, factor.kind, factor.power * part.power) for factor in inner]
    return norm


def _check(siblings: list[Node], unscaled: list[Factor], context: Context) -> None:
    if not any(part.kind == "full" and part.power == 1 for part in unscaled):
        raise Decline("the norm has no factor left once its scale is moved")
    if fake(siblings[0]).dtype == torch.float16:
        raise Decline("without the norm's scale the GEMM could overflow float16; use bfloat16")
    normed = nodes.origin(arg(siblings[0], 0))
    others = [user for user in nodes.users_through(normed, nodes.is_transparent) if user not in siblings]
    if not context.cost.allows_extra_passes and not all(map(nodes.is_backward, others)):
        raise Decline("the norm's output is computed anyway; it fuses only if GEMMs are its sole users")


def _move_scale(siblings: list[Node], centring: shift.Centring, context: Context) -> ScaledNorm:
    parts, offset = _open(arg(siblings[0], 0))
    norm = _norm_of(parts, [])
    unscaled = [part for part in parts if not _is_norm_scale(part)]
    first = next(part for part in unscaled if part.kind == "full" and part.power == 1)
    rest = list(unscaled)
    rest.remove(first)
    moments = centring.of(first) if all(part.kind in ("column", "scalar") for part in rest) else None
    emit = gemms.inner_emitter(siblings[0])
    operand = moments.x if moments else emit.matrix(first.value)
    operand = products.multiply(emit, emit.cast(operand), rest) if rest else operand
    operand = emit.cast(operand, fake(siblings[0]).dtype)
    if moments:
        operand, remainder = shift.centred_where_needed(emit, operand, moments, rest)
    for gemm in siblings:
        emit, weight = gemms.inner_emitter(gemm), arg(gemm, 1)
        value = emit.cast(unscaled_gemm := emit(gemms.MM, operand, weight))
        if moments:
            drift = emit(aten.mul.Tensor, remainder, shift.project(emit, weight, rest))
            value = emit(aten.sub.Tensor, value, drift)
        value = products.multiply(emit, value, norm.scales)
        moved = shift.project(emit, weight, [Factor(offset, "column")]) if offset else None
        replaced = gemm
        if moved:
            # The projection's own bias joins in, so that the epilogue reads one vector for both.
            (user, *others) = gemm.users
            if not others and (bias := _bias_of(user, gemm)):
                replaced, moved = user, emit(aten.add.Tensor, moved, emit.cast(bias))
            value = emit(aten.add.Tensor, value, moved)
        value.meta[tags.GEMM_RESULT] = True
        result = emit.cast(value, fake(replaced).dtype)
        result.meta.update(Emitter(gemm).tags)
        context.rewrote(gemm, "scale", "the norm's row scale is applied after the GEMM")
        if moments or offset:
            context.rewrote(gemm, "shift", "the norm's mean and bias are applied after the GEMM")
        replace(replaced, result)
        norm.projections.append(Projection(unscaled_gemm, weight, result, moved))
    return norm


def _bias_of(user: Node, gemm: Node) -> Node | None:
    if user.target is not aten.add.Tensor or not nodes.same_shape(nodes.shape(user), nodes.shape(gemm)):
        return None
    bias = shift.without_offset(user)[1]
    return bias if bias and bias < gemm else None
