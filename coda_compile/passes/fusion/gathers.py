"""Tokens that a launch reads straight from their table, so that they are never gathered in memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Node

from coda_compile.ir.sizes import ALIGNMENT
from coda_compile.ops.quantize import dequantize
from coda_compile.passes.fusion import experts
from coda_compile.passes.graph import gemms, grouped, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter
from coda_compile.passes.graph.nodes import arg, aten, fake, is_op, same, shape

Side = Literal["left", "weight", "input"]
_SIDES: tuple[Side, ...] = ("left", "weight")


@dataclass(frozen=True)
class Gather:
    """`where(mask, 0, table.repeat_interleave(copies, 0)[rows].to(dtype))`."""

    side: Side
    table: Node
    copies: int
    rows: Node
    mask: Node | None
    dtype: torch.dtype

    def is_changed_before(self, point: Node, mutations: Sequence[Node]) -> bool:
        return any(self.table < mutation < point for mutation in mutations)

    def operand(self, emit: Emitter, is_wgrad: bool) -> Node:
        table = emit.cast(emit.matrix(self.table), self.dtype)
        return emit.permute(table, [1, 0]) if is_wgrad and self.side == "left" else table

    def indices(self, emit: Emitter) -> Node:
        """A lookup of the table's row numbers, so that Inductor wraps and checks them as before."""
        count = nodes.numel(self.table) // shape(self.table)[-1] * self.copies
        picked = emit(aten.index.Tensor, emit.arange(count), [emit.reshape(self.rows, [-1])])
        if self.copies > 1:
            picked = emit(aten.div.Tensor_mode, picked, self.copies, rounding_mode="floor")
        if self.mask:
            nothing = emit.full([], -1, torch.int64)
            picked = emit(aten.where.self, emit.reshape(self.mask, shape(picked)), nothing, picked)
        return emit.cast(picked, torch.int32)


def find(gemm: Node, context: Context) -> Gather | None:
    """Match an operand that is a lookup, and that only our grouped GEMMs read."""
    found = _own(gemm)
    if not found or not context.enabled("experts"):
        return None
    tokens = _tokens(gemm, found.side)
    for reader in nodes.users_through(tokens, lambda x: nodes.is_view(x) or x.target is dequantize):
        theirs = _own(reader) if experts.is_eligible(reader, context) else None
        if not theirs or _tokens(reader, theirs.side) is not tokens:
            return None
    return found


def _tokens(gemm: Node, side: Side) -> Node:
    """Of an FP8 operand, its bytes."""
    source, _ = gemms.without_transposes(arg(gemm, _SIDES.index(side)))
    return arg(source, 0) if source.target is dequantize else source


def _own(gemm: Node) -> Gather | None:
    """A wgrad prefers its right operand, since a cluster shares the loads of its left."""
    is_wgrad = grouped.is_weight_gradient(gemm)
    for side in _SIDES[::-1] if is_wgrad else _SIDES[:1]:
        _, is_transposed = gemms.without_transposes(arg(gemm, _SIDES.index(side)))
        if is_transposed == (is_wgrad and side == "left") and (found := as_gather(_tokens(gemm, side), side)):
            return found
    return None


def as_gather(tokens: Node, side: Side) -> Gather | None:
    picked, mask = grouped.as_masked(tokens) if is_op(tokens, aten.where) else (tokens, None)
    steps = [picked, arg(picked, 0)] if nodes.is_float_cast(picked) else [picked]
    lookup, is_shared = grouped.as_lookup(steps[-1]), any(len(x.users) > 1 for x in steps if x is not tokens)
    grain = ALIGNMENT // fake(tokens).element_size()
    if not lookup or is_shared or (nodes.static(shape(tokens)[1]) or 1) % grain:
        return None
    table, copies = _without_repeats(lookup[0])
    wide = nodes.strip(table, lambda x: is_op(x, *nodes.RESHAPES) and nodes.is_transparent(x))
    if (
        nodes.is_widening(wide)
        and fake(arg(wide, 0)).dtype == fake(tokens).dtype
        and nodes.is_plain(arg(wide, 0))
    ):
        table = arg(wide, 0)  # or it would be copied by two casts
    is_readable = fake(table).is_contiguous() and same(fake(table).storage_offset() % grain, 0)
    return Gather(side, table, copies, lookup[1], mask, fake(tokens).dtype) if is_readable else None


def _without_repeats(table: Node) -> tuple[Node, int]:
    """Match `x [T, 1, N].expand(T, k, N).reshape(T * k, N)`; return `(x, k)`, or else `(table, 1)`."""
    source = table
    while is_op(source, *nodes.RESHAPES, aten.clone) and same(shape(arg(source, 0))[-1], shape(table)[-1]):
        source = arg(source, 0)
    if is_op(source, aten.expand) and len(shape(source)) == 3 and (copies := nodes.static(shape(source)[1])):
        tokens, _, width = shape(source)
        if nodes.same_shape(shape(arg(source, 0)), (tokens, 1, width)):
            return arg(source, 0), copies
    return table, 1
