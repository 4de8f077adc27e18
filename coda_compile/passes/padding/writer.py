"""Writing a new graph from the flat one, through proxies."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.padding import flat, forms
from coda_compile.torch_internals import copy_input_sources

_PLACE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom", flat.BLOCK)


class Writer(GraphAppendingTracer):
    """The new graph starts with all inputs of the old one."""

    def __init__(self, source: Graph) -> None:
        super().__init__(Graph())
        self._meta: dict[str, Any] = {}
        self.copies: dict[Node, Any] = {}
        self._symbols: dict[Any, Proxy] = {}
        for node in source.find_nodes(op="placeholder"):
            self.copies[node] = self.proxy(self.graph.node_copy(node))
            if isinstance(example(node), torch.SymInt):
                self._symbols.setdefault(forms.formula(example(node)), self.copies[node])
        copy_input_sources(source, self.graph)

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *unused: Any, **more: Any) -> Node:
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta |= self._meta
        return node

    @contextlib.contextmanager
    def like(self, node: Node, **changes: Any) -> Iterator[None]:
        """Meanwhile new nodes have this one's place in the model."""
        earlier, self._meta = self._meta, {key: x for key, x in node.meta.items() if key in _PLACE} | changes
        try:
            yield
        finally:
            self._meta = earlier

    def emit(self, target: Any, *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy(
            "call_method" if isinstance(target, str) else "call_function", target, args, kwargs
        )

    def add_input(self, name: str, form: Any) -> Any:
        first = next((x for x in self.graph.nodes if x.op != "placeholder"), None)
        with self.graph.inserting_before(first) if first else contextlib.nullcontext():
            node = self.graph.placeholder(name)
        node.meta[forms.FORM] = form
        return self.proxy(node)

    def size(self, size: Any) -> Any:
        if isinstance(size, torch.Size):
            return tuple(map(self.size, size))
        if not self._symbols.keys() >= forms.formula(size).free_symbols:
            raise Decline("a size does not follow from the graph's inputs")
        return forms.evaluate(forms.formula(size), self._symbols)

    def value(self, node: Node) -> Any:
        return self.size(example(node)) if flat.is_size(node) else self.copies[node]

    def call(self, node: Node, given: dict[Node, Any] | None = None, args: Any = None) -> Any:
        """A node's call again. `given` replaces some operands, and `args` all positional ones."""
        given = given or {}

        def value(x: Node) -> Any:
            if x in given:
                return given[x]
            if x in flat.operands(node) or flat.is_size(node):
                return self.value(x)
            return self.emit(torch.zeros, (), device=example(x).device).expand(self.size(example(x).shape))

        mapped: Any = map_arg((node.args if args is None else args, node.kwargs), value)
        own, kwargs = mapped
        if flat.WRITES not in node.meta:
            return self.emit(node.target, *own, **kwargs)
        self.emit(node.target, copy := own[0].clone(), *own[1:], **kwargs)
        return copy


def with_rank(value: Any, own: int, rank: int) -> Any:
    return value[(None,) * (rank - own)] if own < rank else value
