"""The scale rule: `(r * x) @ W = r * (x @ W)` for a norm's row scale `r`.

The GEMM then no longer waits for a reduction over the previous GEMM's output, so both halves of the
norm fit into epilogues.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import filterfalse

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import gemms, nodes, products, tags
from coda_compile.passes.graph.broadcasts import Factor
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.nodes import arg, aten, fake
from coda_compile.passes.rules.adapters import Adapter
from coda_compile.passes.rules.norm import shift


@dataclass
class Projection:
    """`result = scales * (unscaled @ weight) + offset`, where any adapter counts as part of the weight."""

    gemm: Node
    weight: Node
    result: Node
    bare: Node  # the result before its offset
    adapter: Adapter | None
    scales: Sequence[Factor] = ()  # that are applied after the GEMM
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
    # An adapter's second product is replaced along with its base GEMM.
    for siblings in (group for group in by_input.values() if not any(gemm._erased for gemm in group)):
        with context.attempt(siblings[0]):
            parts, offset = _open(arg(siblings[0], 0))
            is_shifted = offset or any(map(products.as_centred, parts))
            if any(map(_is_norm_scale, parts)) and (context.enabled("shift") or not is_shifted):
                _check(siblings, [part for part in parts if not _is_norm_scale(part)], context)
                if not is_shifted and _is_of_an_embedding(parts):
                    norms.append(_norm_of(parts, _as_they_are(siblings, context)))
                    continue
                for part in parts:
                    centring.split(part)
                norms.append(_move_scale(siblings, centring, context))
    context.notes[Fact.NORMS] = norms


def _adapters(siblings: list[Node], context: Context) -> dict[Node, Adapter]:
    """By base GEMM: those whose first product is a sibling too, and so has the same scale."""
    weights = {arg(gemm, 1) for gemm in siblings}
    found = {gemm: context.notes.get(Fact.ADAPTERS, {}).get(gemm) for gemm in siblings}
    return {gemm: adapter for gemm, adapter in found.items() if adapter and adapter.first in weights}


def _as_they_are(siblings: list[Node], context: Context) -> list[Projection]:
    adapters = _adapters(siblings, context)
    results = {gemm: adapters[gemm].total if gemm in adapters else gemm for gemm in siblings}
    return [Projection(x, arg(x, 1), results[x], results[x], adapters.get(x)) for x in siblings]


def _open(operand: Node) -> tuple[list[Factor], Factor | None]:
    """Match a GEMM's operand as `product + offset [K]`; return the factors and any offset."""
    product, offset = shift.without_offset(operand)
    return products.factors(product, lambda inner: any(map(_is_norm_scale, inner)), by_sample=True), offset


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
        inner = (
            products.factors(part.value, products.is_more_than_a_scaled_stream, by_sample=True)
            if part.kind == "full"
            else [Factor(part.value, part.kind)]
        )
        norm.unscaled += [Factor(factor.value, factor.kind, factor.power * part.power) for factor in inner]
    return norm


def _check(siblings: list[Node], unscaled: list[Factor], context: Context) -> None:
    if not any(part.kind == "full" and part.power == 1 for part in unscaled):
        raise Decline("the norm has no factor left once its scale is moved")
    if len({str(nodes.numel(part.value)) for part in unscaled if part.kind == "sample"}) > 1:
        raise Decline("the norm's factors differ in what they take for a sample")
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
    moments = (
        centring.of(first) if all(part.kind in ("column", "scalar", "sample") for part in rest) else None
    )
    emit = gemms.inner_emitter(siblings[0])
    operand = moments.x if moments else emit.matrix(first.value)
    operand = products.multiply(emit, emit.cast(operand), rest) if rest else operand
    operand = emit.cast(operand, fake(siblings[0]).dtype)
    if moments:
        operand, remainder = shift.centred_where_needed(emit, operand, moments, rest)
    adapters, unscaled_gemms = _adapters(siblings, context), dict[Node, Node]()
    for gemm in sorted(siblings, key=adapters.__contains__):
        adapter, weight = adapters.get(gemm), arg(gemm, 1)
        replaced = adapter.total if adapter else gemm
        emit = Emitter(replaced, gemm, **gemms.inner_emitter(gemm).tags)
        value = product = emit(gemms.MM, operand, weight)
        unscaled_gemms.setdefault(weight, product)  # the first, since adapters may share a weight
        if adapter:
            narrow = unscaled_gemms[adapter.first]
            narrow = narrow if adapter.scale == 1 else emit(aten.mul.Tensor, narrow, adapter.scale)
            value = emit(aten.add.Tensor, value, emit(gemms.MM, narrow, adapter.second))
        value = emit.cast(value)
        if moments:
            drift = products.with_vectors(
                emit, aten.mul.Tensor, remainder, _project(emit, weight, adapter, rest)
            )
            value = emit(aten.sub.Tensor, value, drift)
        value = bare = products.multiply(emit, value, norm.scales)
        moved = _project(emit, weight, adapter, [offset]) if offset else None
        if moved:
            # The projection's own bias joins in, so that the epilogue reads one vector for both.
            (user, *others) = replaced.users
            if not others and (bias := _bias_of(user, replaced)):
                replaced, moved = user, emit(aten.add.Tensor, moved, emit.cast(bias))
            value = products.with_vectors(emit, aten.add.Tensor, value, moved)
        value.meta[tags.GEMM_RESULT] = True
        result = emit.cast(value, fake(replaced).dtype)
        result.meta.update(Emitter(adapter.total if adapter else gemm).tags)
        context.rewrote(gemm, "scale", "the norm's row scale is applied after the GEMM")
        if moments or offset:
            context.rewrote(gemm, "shift", "the norm's mean and bias are applied after the GEMM")
        replace(replaced, result)
        norm.projections.append(Projection(product, weight, result, bare, adapter, norm.scales, moved))
    return norm


def _project(emit: Emitter, weight: Node, adapter: Adapter | None, columns: list[Factor]) -> Node:
    """A vector through a projection and its adapter."""
    projected = shift.project(emit, weight, columns)
    if not adapter:
        return projected
    narrow = [shift.as_vectors(shift.project(emit, adapter.first, columns)), Factor(adapter.scale, "scalar")]
    return emit.as_glue()(aten.add.Tensor, projected, shift.project(emit, adapter.second, narrow))


def _bias_of(user: Node, gemm: Node) -> Node | None:
    if user.target is not aten.add.Tensor or not nodes.same_shape(nodes.shape(user), nodes.shape(gemm)):
        return None
    bias = shift.without_offset(user)[1]
    return bias.value if bias and bias.kind == "column" and bias.value < gemm else None
