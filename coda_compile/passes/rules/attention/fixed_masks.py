"""What can be proved about a mask that depends on no input's values, at every size that the graph serves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from coda_compile.passes.analysis import writes
from coda_compile.passes.analysis.masks import index_formulas
from coda_compile.passes.analysis.masks.index_formulas import Formulas
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import Outer, callable_of, example
from coda_compile.passes.rules.attention.calls import Call
from coda_compile.torch_internals import HigherOrderOperator, enable_python_dispatcher

Claim = Callable[[Formulas, torch.Tensor], bool]


def why_not(claim: Claim, call: Call, graph: Graph, context: Context) -> str | None:
    """Why a claim about a call's mask cannot be proved, unless it can."""
    if (claim, call.mask) not in context.notes:
        context.notes[claim, call.mask] = _obstacle(claim, call, graph)
    return context.notes[claim, call.mask]


def _obstacle(claim: Claim, call: Call, graph: Graph) -> str | None:
    formulas = Formulas()
    values: dict[Node, Any] = {}
    try:
        with example(call.mask).fake_mode, enable_python_dispatcher(), torch.no_grad():
            result = _replay(call.mask, call.outer, formulas, values)
        if not claim(formulas, result):
            return index_formulas.NOT_CAUSAL
        return index_formulas.CHANGED if writes.first_write(graph.nodes, values) else None
    except Decline as decline:
        return str(decline)


def _replay(mask: Node, outer: Outer, formulas: Formulas, values: dict[Node, Any]) -> Any:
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
