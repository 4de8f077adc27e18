"""The skip rule: a GEMM leaves out blocks of rows that are zero, or whose results are multiplied by zero.

The gradient of an unlabelled row is zero at the head, and that of a padded row in every layer. Up to an
attention, that follows from the loss's mask. What comes out of a masked attention is scanned instead. The
flags are made on the device in each step, so they assume nothing about the model or the batch.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch.fx import Graph, Node

from coda_compile.ir.program import LIVE_BLOCK
from coda_compile.passes import cost
from coda_compile.passes.analysis import zero_rows
from coda_compile.passes.analysis.zero_rows import Mask, Masks, ZeroRows
from coda_compile.passes.fusion import memory_passes
from coda_compile.passes.graph import gemms, nodes, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, erase_if_dead
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.guards import block_slack
from coda_compile.passes.graph.nodes import Size, arg, aten, fake, is_op, same, shape


@dataclass(frozen=True)
class Skip:
    """The GEMM needs only the tokens that are set in one of `live_rows`, each of booleans [tokens]."""

    axis: Literal["rows", "depth"]
    live_rows: frozenset[Node]


class Skips:
    """What each GEMM of a graph may skip. The fuser asks for flags when it places a launch."""

    def __init__(self) -> None:
        self.by_gemm: dict[Node, Skip] = {}
        self._flags: dict[frozenset[Node], Node] = {}

    @staticmethod
    def of(context: Context) -> Skips:
        return context.notes.get(Fact.SKIPS) or Skips()

    def shared_by(self, terms: Sequence[Node]) -> Skip | None:
        """What one launch of all these GEMMs may skip."""
        found = [self.by_gemm[term] for term in terms if term in self.by_gemm]
        if len(found) < len(terms) or len({skip.axis for skip in found}) > 1:
            return None
        return Skip(found[0].axis, frozenset().union(*(skip.live_rows for skip in found)))

    def flags(self, skip: Skip) -> Node:
        """One for each block. Each layer adds its masks to the flags of the layer above."""
        if skip.live_rows not in self._flags:
            known = max((x for x in self._flags if x < skip.live_rows), key=len, default=frozenset())
            added = sorted(skip.live_rows - known)
            earlier = [self._flags[known]] if known else []
            emit = Emitter.after(max(added + earlier)).as_glue()
            either = functools.partial(functools.reduce, functools.partial(emit, aten.logical_or.default))
            self._flags[skip.live_rows] = either([_any_in_blocks(emit, either(added)), *earlier])
        return self._flags[skip.live_rows]

    def drop_unused(self) -> None:
        for node in {node for skip in self.by_gemm.values() for node in skip.live_rows}:
            erase_if_dead(node)


def _any_in_blocks(emit: Emitter, live_rows: Node) -> Node:
    """Rows are looked up, since padding would need a guard on a dynamic size."""
    (rows,) = shape(live_rows)
    starts = emit(
        aten.unsqueeze.default, emit.arange((rows + block_slack(rows, LIVE_BLOCK)) // LIVE_BLOCK), 1
    )
    index = emit(aten.add.Tensor, emit(aten.mul.Tensor, starts, LIVE_BLOCK), emit.arange(LIVE_BLOCK))
    inside = emit(aten.minimum.default, index, emit.full([], rows - 1, torch.int64))
    is_live = emit(aten._unsafe_index.Tensor, live_rows, [inside])
    return emit(aten.any.dim, emit(aten.logical_and.default, is_live, emit(aten.eq.Tensor, index, inside)), 1)


def find_zero_rows(graph: Graph, context: Context) -> None:
    context.notes[Fact.SKIPS] = Skips()
    by_tokens: dict[str, list[Node]] = {}
    for gemm in gemms.eligible(graph, context) if context.enabled("skip") else ():
        if gemm.target is gemms.MM:
            by_tokens.setdefault(str(_tokens(gemm)), []).append(gemm)
    for group in by_tokens.values():
        _Finder(graph, group, context).run()


def _tokens(gemm: Node) -> Size:
    return shape(arg(gemm, 0))[gemms.is_weight_gradient(gemm)]


class _Finder:
    """For GEMMs that all have the same number of tokens."""

    def __init__(self, graph: Graph, group: list[Node], context: Context) -> None:
        self._graph, self._group, self._context = graph, group, context
        self._zeros = ZeroRows(_tokens(group[0]))
        self._live_rows: dict[Mask, Node] = {}
        self._is_padded = any(map(_is_masked_attention, graph.nodes))
        self._read_anyway = {root for roots in memory_passes.roots(graph) for root, _ in roots}
        flops = sum(2 * nodes.numel(gemm) * shape(arg(gemm, 0))[1] for gemm in group)
        self._elements_to_scan = context.cost.scannable_elements(flops)

    def run(self) -> None:
        by_rows = [gemm for gemm in self._group if not gemms.is_weight_gradient(gemm)]
        worth_scanning = {nodes.origin(arg(gemm, 0)) for gemm in by_rows}
        # A layer that is compiled on its own gets the stream's gradient as an input.
        for node in self._graph.find_nodes(op="placeholder") if self._is_padded else ():
            if nodes.is_tensor(node) and any(same(nodes.numel(node), nodes.numel(x)) for x in by_rows):
                worth_scanning.add(node)
        for node in self._graph.nodes:
            self._zeros.visit(node)
            if node in worth_scanning and self._zeros.of(node) is None and self._affords_scan(node):
                self._zeros.scan(node)
        for gemm in self._group:
            if masks := self._masks(gemm):
                axis: Literal["rows", "depth"] = "depth" if gemms.is_weight_gradient(gemm) else "rows"
                Skips.of(self._context).by_gemm[gemm] = Skip(
                    axis, frozenset(map(self._emitted, sorted(masks)))
                )

    def _masks(self, gemm: Node) -> Masks | None:
        if gemms.is_weight_gradient(gemm):
            factors = [arg(arg(gemm, 0), 0), arg(gemm, 1)]
        else:
            factors = [arg(gemm, 0), *(factor for _, factor in zero_rows.row_scalings(gemm))]
        return min(filter(None, map(self._zeros.of, factors)), key=len, default=None)

    def _affords_scan(self, node: Node) -> bool:
        """A scan is free in a memory pass of ours. It is kept out of epilogues, which it would slow."""
        steps = nodes.light_ancestors(node)
        sources = {step for step in steps if not nodes.is_light(step)}
        gradients = list(filter(self._zeros.is_gradient, sources))
        if not gradients or any(is_op(gradient, *nodes.GEMMS) for gradient in gradients):
            return False
        is_free = not self._read_anyway.isdisjoint(sources)
        # With no padding, only a masked loss's gradient is likely to have rows of zeros.
        is_masked_loss = any(tags.LOGITS in x.meta for x in sources) and any(map(self._zeros.of, steps))
        if not (self._is_padded or (is_free and is_masked_loss)):
            return False
        # Without this scan, the cut between two pieces would end all skipping.
        is_cut = self._context.boundary and nodes.is_tangent(node)
        price = 0 if is_free or is_cut else cost.element_count(node)
        if price > self._elements_to_scan:
            return False
        self._elements_to_scan -= price
        return True

    def _emitted(self, mask: Mask) -> Node:
        """Emitted now, since the fuser may replace the mask's node."""
        if mask not in self._live_rows:
            emit = Emitter.after(mask.node).as_glue()
            # A copy, which has no user that could erase it along with itself.
            self._live_rows[mask] = emit(aten.clone.default, mask.emit_live_rows(emit, self._zeros.rows))
        return self._live_rows[mask]


def _is_masked_attention(node: Node) -> bool:
    """Whether an attention reads booleans, or a bias with a row and a column for each query and key."""
    if not nodes.is_attention(node):
        return False
    tensors = [fake(x) for x in nodes.tensor_inputs(node)]
    schema = getattr(node.target, "_schema", None)
    names = [argument.name for argument in schema.arguments] if schema else []
    biases = [arg(node, names.index(name), name) for name in ("attn_bias", "attn_mask") if name in names]
    return any(x.dtype == torch.bool for x in tensors) or any(map(nodes.is_tensor, biases))
