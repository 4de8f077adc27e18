"""The causal rule: a dense mask that is always exactly causal becomes `is_causal=True`.

It runs on Dynamo's graph, before attention has picked a kernel, so the backward pass follows.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg

from coda_compile.passes.graph import nodes, writes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import Outer, callable_of, example, with_blocks
from coda_compile.passes.graph.nodes import same, same_shape
from coda_compile.passes.rules.attention import index_formulas
from coda_compile.torch_internals import HigherOrderOperator, enable_python_dispatcher

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def drop_masks(graph: Graph, context: Context) -> None:
    verdicts: dict[Node, torch.Size | Decline] = {}
    for call, outer in _attention_calls(graph):
        arguments: dict[str, Any] = dict(zip(_PARAMETERS, call.args)) | call.kwargs
        mask = arguments.get("attn_mask")
        if not isinstance(mask, Node) or arguments.get("is_causal", False) is not False:
            continue
        with context.attempt(call):
            if mask not in verdicts:
                verdicts[mask] = _verdict(mask, outer, graph)
            if isinstance(verdict := verdicts[mask], Decline):
                raise verdict
            lengths = [example(arguments[name]).shape[-2] for name in ("query", "key")]
            if not same_shape(verdict[-2:], lengths) or not _fits(verdict, example(arguments["query"]).shape):
                raise Decline("the attention mask is broadcast, so it stays")
            arguments |= {"attn_mask": None, "is_causal": True} | _ungrouped(arguments)
            call.args, call.kwargs = tuple(arguments.pop(name) for name in _PARAMETERS[:3]), arguments
            call.graph.owning_module.recompile()
            context.rewrote(call, "causal", "the mask is exactly causal, so attention takes no mask")


def _fits(mask: torch.Size, query: torch.Size) -> bool:
    pairs = zip(reversed(mask[:-2]), reversed(query[:-2]))
    return len(mask) <= len(query) and all(same(own, 1) or same(own, other) for own, other in pairs)


def _attention_calls(graph: Graph) -> list[tuple[Node, Outer]]:
    return [
        (call, outer)
        for block, outer in with_blocks(graph)
        for call in nodes.find(block, F.scaled_dot_product_attention)
    ]


def _verdict(mask: Node, outer: Outer, graph: Graph) -> torch.Size | Decline:
    formulas = index_formulas.Formulas()
    values: dict[Node, Any] = {}
    try:
        with example(mask).fake_mode, enable_python_dispatcher(), torch.no_grad():
            result = _replay(mask, outer, formulas, values)
        if writes.first_write(graph.nodes, values):
            raise Decline(index_formulas.CHANGED)
        return result.shape if formulas.is_causal(result) else Decline(index_formulas.NOT_CAUSAL)
    except Decline as decline:
        return decline


def _replay(mask: Node, outer: Outer, formulas: index_formulas.Formulas, values: dict[Node, Any]) -> Any:
    """Makes the mask again from fake tensors. `values` gets each step's result."""
    pending = [mask]
    while pending:
        node = pending[-1]
        if waiting := [x for x in _sources(node, outer) if x not in values]:
            pending += waiting
        elif pending.pop() in outer:
            values[node] = values[outer[node]]
        elif node not in values:
            args, kwargs = map_arg((node.args, node.kwargs), lambda x: values.get(x, example(x)))
            with formulas:
                values[node] = callable_of(node)(*args, **kwargs)
    return values[mask]


def _sources(node: Node, outer: Outer) -> list[Node]:
    """The nodes whose values, and not only their sizes, a node is made from."""
    if node in outer:
        return [outer[node]]
    if node.op not in ("call_function", "call_method"):
        raise Decline(index_formulas.FROM_INPUTS)
    name = nodes.op_name(node)
    if isinstance(node.target, HigherOrderOperator):
        raise index_formulas.cannot_follow(name)
    inputs = node.all_input_nodes[name.startswith("new_") or name.endswith("_like") :]
    return [x for x in inputs if not isinstance(example(x), (int, torch.SymInt))]


def _ungrouped(arguments: dict[str, Any]) -> dict[str, Any]:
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
