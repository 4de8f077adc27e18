"""The scale rule: `(r * x) @ W = r * (x @ W)` for a norm's row scale `r`.

The GEMM then no longer waits for a reduction over the previous GEMM's output, so both halves of the
norm fit into epilogues.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from coda_compile.passes import gemms, nodes, products
from coda_compile.passes.context import Context, Decline
from coda_compile.passes.emit import Emitter, replace
from coda_compile.passes.nodes import arg, aten, fake
from coda_compile.passes.products import Factor


@dataclass
class ScaledNorm:
    """Each projection's result is `scales * (unscaled @ weight)`."""

    scales: list[Factor]
    unscaled: list[Factor]
    projections: list[tuple[Node, Node]]  # weight, result


def move_scales(graph: Graph, context: Context) -> list[ScaledNorm]:
    by_input: dict[tuple[Node, torch.dtype], list[Node]] = defaultdict(list)
    for gemm in gemms.eligible(graph, context):
        if not nodes.is_backward(gemm):
            by_input[nodes.origin(arg(gemm, 0)), fake(gemm).dtype].append(gemm)
    norms = []
    for siblings in by_input.values():
        with context.attempt(siblings[0]):
            parts = products.factors(arg(siblings[0], 0), lambda inner: any(map(_is_norm_scale, inner)))
            if any(map(_is_norm_scale, parts)):
                norms.append(_move_scale(siblings, parts, context))
    return norms


def _statistic(node: Node) -> Node | None:
    """The row reduction that a per-row value is computed from."""
    if nodes.is_op(node, *nodes.REDUCTIONS) or nodes.is_getitem(node):
        return node if nodes.reduces_last(node, aten.sum, aten.mean) else None
    if not nodes.is_light(node):
        return None
    return next(filter(None, map(_statistic, nodes.tensor_inputs(node))), None)


def _is_norm_scale(factor: Factor) -> bool:
    return factor.kind == "row" and _statistic(factor.value) is not None


def _check(siblings: list[Node], unscaled: list[Factor], context: Context) -> None:
    if not any(part.kind == "full" and part.power == 1 for part in unscaled):
        raise Decline("the norm has no factor left once its scale is moved")
    untouched = len(unscaled) == 1 and fake(unscaled[0].value).dtype == torch.float16
    if fake(siblings[0]).dtype == torch.float16 and not untouched:
        raise Decline("without its scale the norm's output could overflow float16; use bfloat16")
    normed = nodes.origin(arg(siblings[0], 0))
    others = [user for user in nodes.users_through(normed, nodes.keeps_rows) if user not in siblings]
    if context.thrifty and not all(map(nodes.is_backward, others)):
        raise Decline("the norm's output has users other than these GEMMs, so it is computed anyway")


def _move_scale(siblings: list[Node], parts: list[Factor], context: Context) -> ScaledNorm:
    scales = list(filter(_is_norm_scale, parts))
    unscaled = [part for part in parts if not _is_norm_scale(part)]
    _check(siblings, unscaled, context)
    first = next(part for part in unscaled if part.kind == "full" and part.power == 1)
    rest = list(unscaled)
    rest.remove(first)
    emit = inner_emitter(siblings[0])
    operand = emit.matrix(first.value)
    operand = products.multiply(emit, emit.cast(operand), rest) if rest else operand
    operand = emit.cast(operand, fake(siblings[0]).dtype)
    norm = ScaledNorm(scales, [], [])
    for part in unscaled:
        inner = products.factors(part.value) if part.kind == "full" else [Factor(part.value, part.kind)]
        norm.unscaled += [Factor(factor.value, factor.kind, factor.power * part.power) for factor in inner]
    for gemm in siblings:
        emit, weight = inner_emitter(gemm), arg(gemm, 1)
        scaled = products.multiply(emit, emit.cast(emit(gemms.MM, operand, weight)), scales)
        scaled.meta[products.SEALED] = True
        result = emit.cast(scaled, fake(gemm).dtype)
        result.meta.update(Emitter(gemm).tags)
        context.rewrote(gemm, "scale", "the norm's row scale is applied after the GEMM")
        replace(gemm, result)
        norm.projections.append((weight, result))
    return norm


def inner_emitter(gemm: Node) -> Emitter:
    """Where selective checkpointing saves a GEMM, only the final result takes that over."""
    return (
        Emitter(gemm, recompute=CheckpointPolicy.PREFER_RECOMPUTE)
        if "recompute" in gemm.meta
        else Emitter(gemm)
    )
