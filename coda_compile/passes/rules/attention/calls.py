"""Calls of `scaled_dot_product_attention` with a mask, in Dynamo's graph.

The rules run there, before attention has picked a kernel, so that the backward pass follows.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes, writes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.dynamo_graphs import Outer, example, with_blocks
from coda_compile.passes.graph.nodes import same, same_shape
from coda_compile.torch_internals import is_checkpointed_block

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


@dataclass
class Call:
    node: Node
    outer: Outer
    arguments: dict[str, Any]

    @property
    def mask(self) -> Node:
        return self.arguments["attn_mask"]

    def shape(self, name: str) -> tuple[nodes.Size, ...]:
        return tuple(example(self.arguments[name]).shape)

    def check_mask_fits(self) -> None:
        """A mask with more batches or heads than the query would also widen the result."""
        mask, query = self.shape("attn_mask"), self.shape("query")
        pairs = zip(reversed(mask[:-2]), reversed(query[:-2]))
        if len(mask) > len(query) or not all(same(own, 1) or same(own, other) for own, other in pairs):
            raise Decline("the attention mask is larger than the query, so it stays")

    def drop_mask(self, is_causal: bool) -> None:
        arguments = self.arguments | {"attn_mask": None, "is_causal": is_causal} | ungrouped(self.arguments)
        self.node.args, self.node.kwargs = tuple(arguments.pop(name) for name in _PARAMETERS[:3]), arguments
        self.node.graph.owning_module.recompile()


def masked_calls(graph: Graph) -> Iterator[Call]:
    # Inductor first shows each block on its own, where nothing is known about a mask from outside.
    if is_checkpointed_block(graph):
        return
    for block, outer in with_blocks(graph):
        for node in nodes.find(block, F.scaled_dot_product_attention):
            arguments: dict[str, Any] = dict(zip(_PARAMETERS, node.args)) | node.kwargs
            if isinstance(arguments.get("attn_mask"), Node) and arguments.get("is_causal", False) is False:
                yield Call(node, outer, arguments)


def ungrouped(arguments: dict[str, Any]) -> dict[str, Any]:
    """A dense mask also makes callers copy each key and value head for its group of queries."""
    key, value = (_before_repeat(arguments[name]) for name in ("key", "value"))
    # Only the kernels for 16-bit heads of up to 256 take groups; others would fall back to plain math.
    heads = example(arguments["value"])
    has_kernel = not heads.is_cuda or (heads.element_size() == 2 and nodes.hint(heads.shape[-1]) <= 256)
    # A query with one head is broadcast over the keys' heads, which groups cannot express.
    is_grouped = same_shape(example(arguments["query"]).shape[:-2], heads.shape[:-2])
    if (
        has_kernel
        and is_grouped
        and key
        and value
        and same_shape(example(key).shape[:2], example(value).shape[:2])
    ):
        return {"key": key, "value": value, "enable_gqa": True}
    return {}


def _before_repeat(node: Node) -> Node | None:
    """The x of `x[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d)`."""
    chain = [node]
    for names in (("reshape",), ("expand",), (operator.getitem,)):
        if chain[-1].target not in names or len(chain[-1].users) != 1:
            return None
        chain.append(chain[-1].all_input_nodes[0])
    whole = slice(None)
    repeated, expanded, _, source = map(example, chain)
    is_inserted = chain[2].args[1] in ((whole, whole, None, whole, whole), (whole, whole, None))
    if not is_inserted or source.dim() != 4 or writes.first_write(node.graph.nodes, chain):
        return None
    batch, heads, length, size = source.shape
    copies = expanded.shape[2]
    is_repeat = same_shape(expanded.shape, (batch, heads, copies, length, size))
    return (
        chain[3] if is_repeat and same_shape(repeated.shape, (batch, heads * copies, length, size)) else None
    )
