"""The few numbers that a floating-point mask can hold, read from the calls that make it."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.analysis import writes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.dynamo_graphs import Outer, example

_MOST_NUMBERS = 4
_FILLS = {"zeros": 0, "ones": 1}
_MOVES = {
    *("getitem", "expand", "expand_as", "view", "reshape", "unsqueeze", "squeeze", "repeat", "transpose"),
    *("permute", "contiguous", "clone", "detach", "to", "type_as", "float", "half", "bfloat16"),
}
_ARITHMETIC = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}
_UNKNOWN = "the attention mask is added to the scores, and may hold any number, so it stays; make it boolean"


def possible_numbers(mask: Node, outer: Outer, graph: Graph) -> set[float]:
    """Raises `Decline` if they are not known."""
    found: dict[Node, set[float]] = {}

    def numbers(node: Any) -> set[float]:
        if not isinstance(node, Node):
            if not isinstance(node, (int, float)):
                raise Decline(_UNKNOWN)
            return {node}
        if not isinstance(value := example(node), torch.Tensor):
            raise Decline(_UNKNOWN)
        if value.dtype == torch.bool:
            return {0, 1}
        if node not in found:
            exact = numbers(outer[node]) if node in outer else made_by(node)
            if len(exact) > _MOST_NUMBERS or not (value.is_floating_point() or exact <= {0, 1}):
                raise Decline(_UNKNOWN)
            with nodes.real_tensors():
                wide = torch.tensor(list(exact), dtype=torch.float64, device="cpu")
                found[node] = set(wide.to(value.dtype).tolist())
        return found[node]

    def made_by(node: Node) -> set[float]:
        name = (
            nodes.op_name(node).removeprefix("new_").removesuffix("_like")
            if node.op.startswith("call")
            else ""
        )
        args = node.args
        if name in _FILLS:
            return {_FILLS[name]}
        if name in ("full", "tensor", "scalar_tensor") and args:
            return numbers(node.kwargs.get("fill_value", args[-1]))
        if name in _MOVES and not (name == "view" and example(node).dtype != example(args[0]).dtype):  # type: ignore[arg-type]
            return numbers(args[0])
        if name in ("tril", "triu"):
            return numbers(args[0]) | {0}
        if name in ("where", "masked_fill") and len(args) == 3:
            is_function = name == "where" and node.op == "call_function"
            return numbers(args[1 if is_function else 0]) | numbers(args[2])
        if name in _ARITHMETIC and len(args) == 2 and not node.kwargs:
            return set(itertools.starmap(_ARITHMETIC[name], itertools.product(*map(numbers, args))))
        raise Decline(_UNKNOWN)

    result = numbers(mask)
    if writes.first_write(graph.nodes, found):
        raise Decline(
            "the attention mask is added to the scores and changed in place, so it stays; make it boolean"
        )
    return result
