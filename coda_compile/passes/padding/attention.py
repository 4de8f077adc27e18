"""Masked attention in the flat graph, however it is spelled, as one node that a flash kernel can run."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.ops.flash_kernels import Settings
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.padding.rows import Grid
from coda_compile.passes.rules.attention import flash, spellings, written_out
from coda_compile.passes.rules.attention.calls import OPERANDS, Call, masked_calls, places


@dataclasses.dataclass
class Attention:
    call: Call
    spelling: spellings.Spelling | None  # if it is written out
    same_mask: Node | None = None  # an earlier one with the same values

    @property
    def grid(self) -> Grid:
        batch, _, length, _ = self.call.shape("query")
        return Grid(batch, length)

    @property
    def sinks(self) -> Node | None:
        return self.spelling.sinks if self.spelling else None

    @property
    def softcap(self) -> float:
        return self.spelling.softcap if self.spelling else 0.0

    @property
    def dropout(self) -> float:
        return self.call.arguments.get("dropout_p", 0)

    @property
    def sight(self) -> tuple[Node, bool, bool]:
        """The mask; whether a query may see no key; and whether the lowest number then hides a key too."""
        return self.same_mask or self.call.mask, not self.spelling or bool(self.sinks), bool(self.sinks)

    def as_flash_call(self, dtype: torch.dtype) -> tuple[list[torch.Tensor], Settings]:
        """With fake operands, and no documents yet."""
        operands = flash.examples(self.call.arguments | self.call.without_repeats(), dtype)
        sinks = example(self.sinks) if self.sinks else None
        return operands, Settings(sinks, None, self.call.scale, self.softcap, self.dropout)


def attend(query: Any, key: Any, value: Any, sinks: Any) -> Any:
    """The target of such a node."""
    raise NotImplementedError("the flat graph does not run")


def has_masks(graph: Graph) -> bool:
    return any(masked_calls(graph)) or any(spellings.looks_like_attention(x.node) for x in places(graph))


def mark(graph: Graph, context: Context) -> dict[Node, Attention]:
    """Those of the size of the last. Raises `Decline` if a flash kernel takes none."""
    found, obstacle = list[Attention](), None
    for attention in sorted(_candidates(graph, context), key=lambda x: x.call.node):
        obstacle = _obstacle(attention, context)
        found += [] if obstacle else [attention]
    if obstacle and not found:
        raise Decline(obstacle)
    return {_mark(x): x for x in found if nodes.same_shape(x.grid, found[-1].grid)}


def _candidates(graph: Graph, context: Context) -> Iterator[Attention]:
    yield from (Attention(call, None) for call in masked_calls(graph))
    for place in places(graph) if context.enabled("attention") else ():
        if spellings.looks_like_attention(place.node):
            try:
                found = spellings.read(place.node)
                call = written_out.as_call(found, place)
                written_out.check_products(found, call, context)
            except Decline:
                continue
            if call.mask and found.fill == -torch.inf:
                yield Attention(call, found)


def _obstacle(attention: Attention, context: Context) -> str | None:
    call, sinks = attention.call, attention.sinks
    if obstacle := flash.why_no_flash(call, context, bool(sinks or attention.softcap)):
        return obstacle
    batch, heads, queries, keys = (1, 1, 1, 1, *call.shape("attn_mask"))[-4:]
    fits = zip((batch, heads, queries, keys), (attention.grid.batch, 1, *[attention.grid.length] * 2))
    if len(call.shape("attn_mask")) > 4 or not all(nodes.same(x, 1) or nodes.same(x, y) for x, y in fits):
        return "the attention mask differs between heads"
    if sinks and not all(
        nodes.same(example(sinks).stride(dim), 0) or nodes.same(example(sinks).shape[dim], 1)
        for dim in (0, 2)
    ):
        return "attention's sinks differ between rows"
    return None


def _mark(attention: Attention) -> Node:
    call = attention.call
    arguments = call.arguments | call.without_repeats()
    node = call.emit(attend, *(arguments[name] for name in OPERANDS), attention.sinks)
    node.meta["example_value"] = example(call.node)
    call.node.replace_all_uses_with(node)
    return node
