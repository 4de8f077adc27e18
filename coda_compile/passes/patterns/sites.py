"""A match in its graph: whether its calls may all be made at one place, and putting others there."""

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy
from torch.fx.node import map_aggregate
from torch.fx.proxy import GraphAppendingTracer

from coda_compile.passes.analysis import writes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.patterns.recording import results_of
from coda_compile.torch_internals import evaluate_size

_CONTIGUOUS: dict[str, Any] = {"memory_format": torch.contiguous_format}
_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior")
_SYMBOLIC = (torch.SymInt, torch.SymFloat)


class Site:
    """`roots` are the calls that give the results. A `Decline` ends a sentence about the pattern."""

    def __init__(self, calls: list[Node], inputs: list[Node], roots: list[Node]) -> None:
        self._calls, self._inputs, self._roots = calls, inputs, roots
        self._graph = calls[0].graph
        # The replacement makes all its results at once.
        self._place = min([calls[-1], *(x for root in roots for x in self._readers(root))])

    def check(self) -> None:
        is_cyclic = not nodes.ancestors_after(self._inputs, self._calls[0]).isdisjoint(self._roots)
        if is_cyclic or not all(x < self._place for x in self._inputs):
            raise Decline("has a result that is used before one of its inputs is made")
        others = [x for x in self._calls if x not in self._roots and self._readers(x)]
        if _shared(self._roots, [*self._inputs, *others]):
            raise Decline("gives a view of a tensor that is used elsewhere, and a replacement would not")
        between = [x for x in _from(self._calls[0]) if x < self._calls[-1] and x not in self._calls]
        writer = next(filter(_changes_state, between), None)
        if writer := writer or writes.first_write(between, [*self._inputs, *self._calls]):
            raise Decline(f"has {writer.name} in its middle, which may change a tensor or a setting")

    def replace(self, replacement: Graph) -> list[Node]:
        """Returns the new nodes."""
        before, later = self._place.prev, _from(self._place)
        results, placeholders = results_of(replacement), replacement.find_nodes(op="placeholder")
        # The model may overwrite a tensor that only the replacement saves for its gradient.
        has_gradient = any(example(root).requires_grad for root in self._roots)
        watched = [*self._inputs, *self._roots] if has_gradient else []
        outside = [x for x in later if x not in self._calls]
        written = _written(watched, outside)
        with self._graph.inserting_before(self._place):
            copies = {
                own: self._copied(x, x) if x in written else x for own, x in zip(placeholders, self._inputs)
            }
            for node in (node for node in replacement.nodes if node.op.startswith("call")):
                args, kwargs = map_aggregate(
                    (node.args, node.kwargs), lambda x: copies[x] if isinstance(x, Node) else self._number(x)
                )
                copies[node] = self._add(node.op, node.target, args, kwargs, example(node))
            shared = _shared(results, placeholders)
            for root, own in zip(self._roots, results):
                is_alike = nodes.same_shape(example(own).stride(), example(root).stride())
                is_apart = own not in shared and root not in written
                result = copies[own] if is_alike and is_apart else self._copied(copies[own], root)
                result.meta["example_value"] = example(root)
                root.replace_all_uses_with(result, set(later).__contains__)
        added = [x for x in _from(before.next) if x < self._place]
        for node in reversed(self._calls):
            if not node.users:
                self._graph.erase_node(node)
        self._graph.owning_module.recompile()
        return added

    def _readers(self, call: Node) -> list[Node]:
        """Those outside the match that need more than its sizes."""
        return [x for x in call.users if x not in self._calls and nodes.op_name(x) not in ("size", "numel")]

    def _add(self, op: str, target: Any, args: Any, kwargs: Any, value: Any) -> Node:
        node = self._graph.create_node(op, target, args, kwargs)
        node.meta = self._calls[-1].meta | {"example_value": value}
        return node

    def _copied(self, node: Node, like: Node) -> Node:
        """In another's order in memory, since later code may view it. Inductor drops a needless copy."""
        order = nodes.memory_order(example(like))
        steps = [("permute", (order,), {}), ("clone", (), _CONTIGUOUS), ("permute", (inverse(order),), {})]
        for name, args, kwargs in steps:
            value = getattr(example(node), name)(*args, **kwargs)
            node = self._add("call_method", name, (node, *args), kwargs, value)
        return node

    def _number(self, value: Any) -> Any:
        """One that changes between calls is computed in the graph."""
        if not isinstance(value, _SYMBOLIC):
            return value
        expression = value.node.expr
        if expression.is_number:
            return value.node.pytype(expression)
        if found := self._holder(expression):
            return found
        holders = {symbol: self._holder(symbol) for symbol in expression.free_symbols}
        if not all(holders.values()):
            raise Decline("needs a changing number that the model does not have there")
        tracer, first = GraphAppendingTracer(self._graph), self._place.prev
        result = evaluate_size({x: Proxy(node, tracer) for x, node in holders.items() if node}, expression)
        while (first := first.next) is not self._place:
            first.meta["example_value"] = first.target(*torch.fx.map_arg(first.args, example))  # type: ignore[operator]
        return result.node

    def _holder(self, expression: Any) -> Node | None:
        def is_it(value: Any) -> bool:
            return isinstance(value, _SYMBOLIC) and value.node.expr == expression

        for source in self._inputs:
            for dim, size in enumerate(example(source).shape):
                if is_it(size):
                    return self._add("call_method", "size", (source, dim), {}, size)
        return next((x for x in self._graph.nodes if x < self._place and is_it(example(x))), None)


def _from(node: Node) -> list[Node]:
    """It and all that follow."""
    found = [node]
    while (node := node.next).op != "root":
        found.append(node)
    return found


def _written(tensors: list[Node], calls: list[Node]) -> set[Node]:
    """Those of the tensors that one of these calls may overwrite."""
    found = set()
    for tensor in tensors:
        memory = writes.storages(example(tensor))

        def is_alias(node: Node, memory: Any = memory) -> bool:
            return not memory.isdisjoint(writes.storages(example(node)))

        aliases = nodes.reach([tensor], lambda x: filter(is_alias, (*x.users, *x.all_input_nodes)))
        users = {user for alias in aliases for user in alias.users}
        if writes.first_write(users.intersection(calls), [tensor]):
            found.add(tensor)
    return found


def _shared(results: list[Node], others: list[Node]) -> list[Node]:
    """The results whose memory is also another result's, or one of the others'."""
    counts = Counter(memory for node in (*results, *others) for memory in writes.storages(example(node)))
    return [x for x in results if any(counts[memory] > 1 for memory in writes.storages(example(x)))]


def _changes_state(node: Node) -> bool:
    name = nodes.op_name(node)
    is_in_place = (
        name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or node.kwargs.get("inplace")
    )
    return node.op.startswith("call") and bool(is_in_place or "out" in node.kwargs or example(node) is None)
