"""The causal rule: a dense mask that is fixed and exactly causal becomes `is_causal=True`.

It runs on Dynamo's graph, before attention has picked a kernel, so the backward pass follows.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node, map_arg

from coda_compile.passes import nodes
from coda_compile.passes.context import Context, Decline
from coda_compile.passes.nodes import same, same_shape

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
Outer = dict[Node, Node]  # what the outermost graph passes for a checkpointed block's inputs


def drop_masks(graph: Graph, context: Context) -> None:
    if not context.enabled("causal"):
        return
    verdicts: dict[Node, torch.Size | Decline] = {}
    for call, outer in list(_attention_calls(graph, {})):
        arguments: dict[str, Any] = dict(zip(_PARAMETERS, call.args)) | call.kwargs
        mask = arguments.get("attn_mask")
        if not isinstance(mask, Node) or arguments.get("is_causal", False) is not False:
            continue
        with context.attempt(call):
            if mask not in verdicts:
                verdicts[mask] = _verdict(mask, outer)
            if isinstance(verdict := verdicts[mask], Decline):
                raise verdict
            lengths = [_example(arguments[name]).shape[-2] for name in ("query", "key")]
            if not same_shape(verdict[-2:], lengths) or not _fits(
                verdict, _example(arguments["query"]).shape
            ):
                raise Decline("the attention mask is broadcast, so it stays")
            arguments |= {"attn_mask": None, "is_causal": True} | _ungrouped(arguments)
            call.args, call.kwargs = tuple(arguments.pop(name) for name in _PARAMETERS[:3]), arguments
            call.graph.owning_module.recompile()
            context.rewrote(call, "causal", "the mask is exactly causal, so attention takes no mask")


def _example(node: Node) -> Any:
    return node.meta.get("example_value")


def _fits(mask: torch.Size, query: torch.Size) -> bool:
    pairs = zip(reversed(mask[:-2]), reversed(query[:-2]))
    return len(mask) <= len(query) and all(own == 1 or same(own, other) for own, other in pairs)


def _attention_calls(graph: Graph, outer: Outer) -> Iterator[tuple[Node, Outer]]:
    for node in graph.nodes:
        if node.target is F.scaled_dot_product_attention:
            yield node, outer
        elif getattr(node.target, "__name__", "") == "tag_activation_checkpoint":
            body: GraphModule = operator.attrgetter(node.args[0].target)(graph.owning_module)
            yield from _attention_calls(
                body.graph, outer | dict(zip(body.graph.find_nodes(op="placeholder"), node.args[1:]))
            )


def _verdict(mask: Node, outer: Outer) -> torch.Size | Decline:
    try:
        with nodes.real_tensors(), torch.no_grad():
            value = _Constants(outer).final(mask)
            if value.dim() >= 2 and value.shape[-1] == value.shape[-2] and _is_causal(value):
                return value.shape
        return Decline("the attention mask is not exactly causal, so it stays")
    except Decline as decline:
        return decline


def _is_causal(mask: torch.Tensor) -> bool:
    lower = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril()
    if mask.dtype == torch.bool:
        return bool((mask == lower).all())
    # The lowest bfloat16 or float32 number hides a score as infinity does; float16's may not.
    return bool(torch.where(lower, mask == 0, mask.float() <= -1e38).all())


class _Constants:
    """Computes a tensor that depends on no input's values."""

    def __init__(self, outer: Outer) -> None:
        self._outer = outer
        self._values: dict[Node, Any] = {}

    def final(self, node: Node) -> torch.Tensor:
        result = self._value(node)
        for step, value in self._values.items():
            # The traced tensor counted every change in place, also those that are not among its ancestors.
            if isinstance(value, torch.Tensor) and value._version != _example(step)._version:
                raise Decline("the attention mask is changed in place, so it stays")
        return result

    def _value(self, node: Node) -> Any:
        node = self._resolved(node)
        if node not in self._values:
            self._values[node] = self._compute(node)
        return self._values[node]

    def _resolved(self, node: Node) -> Node:
        return self._resolved(self._outer[node]) if node in self._outer else node

    def _compute(self, node: Node) -> Any:
        example = _example(node)
        if node.op not in ("call_function", "call_method"):
            what = "values" if isinstance(example, torch.Tensor) else "changing size"
            raise Decline(f"the attention mask depends on an input's {what}, so it stays")
        name = getattr(node.target, "__name__", str(node.target))
        if name not in _EXACT or not isinstance(example, torch.Tensor) or example.is_meta:
            raise Decline(f"the attention mask is made with {name}, which may differ from call to call")
        args, kwargs = map_arg((node.args, node.kwargs), self._value)
        if node.op == "call_method":
            return getattr(args[0], node.target)(*args[1:], **kwargs)  # type: ignore[arg-type]
        return node.target(*args, **kwargs)  # type: ignore[operator]


# Functions with no state and no randomness, out of which masks are made.
_EXACT = frozenset(
    [
        "arange",
        "ones",
        "zeros",
        "full",
        "tensor",
        "ones_like",
        "zeros_like",
        "full_like",
        "new_ones",
        "new_zeros",
        "new_full",
        "tril",
        "triu",
        "to",
        "bool",
        "long",
        "int",
        "float",
        "type_as",
        "clone",
        "contiguous",
        "detach",
        "view",
        "reshape",
        "expand",
        "unsqueeze",
        "squeeze",
        "transpose",
        "repeat",
        "getitem",
        "cat",
        "stack",
        "diff",
        "cumsum",
        "add",
        "sub",
        "mul",
        "neg",
        "lt",
        "le",
        "gt",
        "ge",
        "eq",
        "ne",
        "and_",
        "or_",
        "invert",
        "__and__",
        "__or__",
        "__eq__",
        "__ne__",
        "logical_and",
        "logical_or",
        "logical_not",
        "where",
        "masked_fill",
        "masked_fill_",
    ]
)


def _ungrouped(arguments: dict[str, Any]) -> dict[str, Any]:
    """A dense mask also makes callers copy each key and value head for its group of queries."""
    key, value = (_before_repeat(arguments[name]) for name in ("key", "value"))
    # Only the kernels for 16-bit heads of up to 256 take groups; others would fall back to plain math.
    heads = _example(arguments["value"])
    has_kernel = not heads.is_cuda or (heads.element_size() == 2 and nodes.hint(heads.shape[-1]) <= 256)
    if has_kernel and key and value and same(_example(key).shape[1], _example(value).shape[1]):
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
    repeated, expanded, _, source = map(_example, chain)
    is_inserted = chain[2].args[1] in ((whole, whole, None, whole, whole), (whole, whole, None))
    if not is_inserted or source.dim() != 4 or source._version:
        return None
    batch, heads, length, size = source.shape
    copies = expanded.shape[2]
    is_repeat = same_shape(expanded.shape, (batch, heads, copies, length, size))
    return (
        chain[3] if is_repeat and same_shape(repeated.shape, (batch, heads * copies, length, size)) else None
    )
