"""The calls in Dynamo's graph that make a mask, as ATen operators from which its formula can be read."""

from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx

from coda_compile.passes.analysis import writes
from coda_compile.passes.analysis.masks.proofs import Mask, cannot_follow
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.dynamo_graphs import Outer, callable_of, example
from coda_compile.torch_internals import HigherOrderOperator, enable_python_dispatcher, select_decomp_table

_FROM_INPUTS = "the attention mask depends on an input's values, so it stays"
CHANGED = "the attention mask is changed in place, so it stays"


def trace(mask: Node, outer: Outer, graph: Graph) -> Mask:
    """Raises `Decline` if nothing can be known of it."""
    for is_any_boolean_known in (True, False):
        steps, unknown = _steps(mask, outer, is_any_boolean_known)
        if mask in unknown:
            raise Decline(unknown[mask])
        if not writes.first_write(graph.nodes, steps):
            return _traced(steps, unknown, outer)
    raise Decline(CHANGED)


def _sources(node: Node, outer: Outer) -> list[Node]:
    """The nodes whose values, and not only their sizes, a node is made from."""
    if node in outer:
        return [outer[node]]
    name = nodes.op_name(node)
    inputs = node.all_input_nodes[name.startswith("new_") or name.endswith("_like") :]
    return [x for x in inputs if not isinstance(example(x), (int, torch.SymInt))]


def _is_boolean(node: Node) -> bool:
    return getattr(example(node), "dtype", None) == torch.bool


def _steps(mask: Node, outer: Outer, follows_booleans: bool) -> tuple[list[Node], dict[Node, str]]:
    """The calls to make again, in order, and why others cannot be. An unknown boolean is still 0 or 1."""
    done: dict[Node, None] = {}
    unknown: dict[Node, str] = {}
    pending = [mask]
    while pending:
        node = pending[-1]
        if node not in outer and node.op not in ("call_function", "call_method"):
            unknown[node] = _FROM_INPUTS
        elif isinstance(node.target, HigherOrderOperator) or "unbacked_bindings" in node.meta:
            unknown[node] = str(cannot_follow(nodes.op_name(node)))
        elif _is_boolean(node) and not follows_booleans:
            unknown[node] = CHANGED
        elif waiting := [x for x in _sources(node, outer) if x not in done]:
            pending += waiting
            continue
        elif causes := [unknown[x] for x in _sources(node, outer) if x in unknown and not _is_boolean(x)]:
            unknown[node] = causes[0]
        done[pending.pop()] = None
    needed = {mask}
    for node in reversed(done):
        needed.update(_sources(node, outer) if node in needed and node not in unknown else ())
    return [node for node in done if node in needed and node not in unknown], unknown


def _traced(steps: list[Node], unknown: dict[Node, str], outer: Outer) -> Mask:
    read = (x for node in steps for x in ([outer[node]] if node in outer else node.all_input_nodes))
    inputs = list(dict.fromkeys(x for x in read if x not in steps))

    def replay(given: list[Any]) -> Any:
        values = dict(zip(inputs, given))
        for node in steps:
            args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = values[outer[node]] if node in outer else callable_of(node)(*args, **kwargs)
        return values[steps[-1]]

    try:
        with example(steps[-1]).fake_mode, enable_python_dispatcher(), torch.no_grad():
            traced = make_fx(replay, select_decomp_table())(list(map(example, inputs))).graph
    except Exception as error:
        raise cannot_follow(nodes.op_name(steps[-1])) from error
    reasons = (unknown.get(node, _FROM_INPUTS) for node in inputs)
    return Mask(
        traced.output_node().all_input_nodes[0], dict(zip(traced.find_nodes(op="placeholder"), reasons))
    )
