"""The runs of calls between cuts: which are alike, and each as a graph of its own."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_aggregate

from coda_compile.ir.sizes import ALIGNMENT
from coda_compile.passes.analysis import writes
from coda_compile.passes.cost import CostModel
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Boundary
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.names import module_of
from coda_compile.passes.repeats import cuts
from coda_compile.passes.repeats.cuts import ENTER, EXIT
from coda_compile.torch_internals import CHECKPOINT_CONTEXTS, as_dynamos_graph, is_static_input

_LEAST_SAVING = 1 / 3  # of the calls to compile; each further graph has costs of its own
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format)
Label = Callable[[Node], Any]  # whatever else sets a node apart


@dataclasses.dataclass(eq=False)
class Piece:
    calls: list[Node]
    opened: list[Node]  # the autocasts that are on at its start
    left_open: list[Node]

    @functools.cached_property
    def inputs(self) -> list[Node]:
        """All of the graph's sizes come first, since any other size is a formula in them."""
        own, given = set(self.calls), self.calls[0].graph.find_nodes(op="placeholder")
        sizes = [node for node in given if isinstance(example(node), torch.SymInt)]
        read = (
            x for call in self.calls for x in call.all_input_nodes if x not in own and x not in self.opened
        )
        return list(dict.fromkeys([*sizes, *(x for x in read if x.op != "get_attr")]))

    @functools.cached_property
    def outputs(self) -> list[Node]:
        own = set(self.calls)
        return [x for x in self.calls if x.target is not ENTER and not own.issuperset(x.users)]

    @functools.cached_property
    def boundary(self) -> Boundary:
        graph = self.calls[0].graph
        seen = writes.storages(
            [example(x) for x in (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)]
        )

        def private(values: list[Node]) -> frozenset[int]:
            return frozenset(i for i, x in enumerate(values) if seen.isdisjoint(writes.storages(example(x))))

        return Boundary(private(self.inputs), private(self.outputs))

    def kind(self, label: Label) -> str:
        """Equal for two pieces that one compiled graph can serve."""
        memories = [frozenset(writes.storages(example(x))) for x in self.inputs]
        inputs = [(_form(x), memories.index(memory)) for x, memory in zip(self.inputs, memories)]
        steps = _spelled(self.inputs, [*self.opened, *self.calls], [*self.outputs, *self.left_open], label)
        return repr((inputs, steps, sorted(self.boundary.inputs), sorted(self.boundary.outputs)))

    def module_names(self, like: Piece) -> dict[str, str]:
        """Its own, by those of a piece of its kind."""
        return {module_of(theirs): module_of(own) for theirs, own in zip(like.nodes, self.nodes)}

    @property
    def nodes(self) -> list[Node]:
        """Its calls, and the nodes of their subgraphs."""
        whole = self.calls[0].graph.owning_module
        read = (x for call in self.calls for x in call.all_input_nodes if x.op == "get_attr")
        bodies = (operator.attrgetter(str(x.target))(whole) for x in read)
        return [*self.calls, *(node for x in bodies if isinstance(x, GraphModule) for node in x.graph.nodes)]

    def as_module(self) -> GraphModule:
        """Its names follow from its kind alone, so that Inductor's cache serves any depth."""
        graph, whole, attributes = Graph(), self.calls[0].graph.owning_module, dict[str, Any]()
        copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(self.inputs)}
        for node, copy in copies.items():
            copy.meta = dict(node.meta)

        def copied(node: Node) -> Node:
            if node.op == "get_attr" and node not in copies:
                attributes[name := f"attribute_{len(attributes)}"] = operator.attrgetter(str(node.target))(
                    whole
                )
                copies[node] = graph.get_attr(name)
                copies[node].meta = dict(node.meta)
            return copies[node]

        for call in (*self.opened, *self.calls):
            args, kwargs = torch.fx.map_arg((call.args, call.kwargs), copied)
            copies[call] = graph.create_node(call.op, call.target, args, kwargs)  # type: ignore[arg-type]
            copies[call].meta = dict(call.meta)
        for autocast in reversed(self.left_open):
            graph.call_function(EXIT, (copies[autocast],))
        graph.output(tuple(copies[x] for x in self.outputs))
        module = GraphModule(attributes, graph)
        as_dynamos_graph(module, whole, self.inputs)
        return module


def _form(node: Node) -> Any:
    value = example(node)
    if not isinstance(value, Tensor):
        return str(value)
    form = value.shape, value.dtype, value.device, value.requires_grad
    if node.op != "placeholder":
        return form
    is_aligned = nodes.same(value.storage_offset() * value.element_size() % ALIGNMENT, 0)
    return *form, value.stride(), is_aligned, is_static_input(node)


def _spelled(inputs: Sequence[Node], steps: Sequence[Node], results: Any, label: Label) -> list[Any]:
    numbers = {node: number for number, node in enumerate([*inputs, *steps])}

    def spell(x: Any) -> Any:
        if isinstance(x, Node):
            return _attribute(x, label) if x.op == "get_attr" else f"%{numbers[x]}"
        return (type(x), x) if isinstance(x, _LITERALS) else f"object {id(x)}"

    def of(node: Node) -> Any:
        target = node.target if isinstance(node.target, str) else (nodes.op_name(node), id(node.target))
        return (
            node.op,
            target,
            map_aggregate((node.args, node.kwargs), spell),
            node.meta.get("custom"),
            label(node),
        )

    return [*map(of, steps), map_aggregate(results, spell)]


def _attribute(node: Node, label: Label) -> Any:
    value = operator.attrgetter(str(node.target))(node.graph.owning_module)
    if not isinstance(value, GraphModule):
        return id(value)
    inputs, steps = (
        value.graph.find_nodes(op="placeholder"),
        [x for x in value.graph.nodes if x.op.startswith("call")],
    )
    policy = inspect.unwrap(value.meta.get(CHECKPOINT_CONTEXTS, print))
    return len(inputs), _spelled(inputs, steps, value.graph.output_node().args, label), id(policy)


def split(module: GraphModule, label: Label, cost: CostModel) -> list[list[Piece]]:
    """The pieces, by kind. There are none if cutting saves too little."""
    ends, pieces, opened = set(cuts.find(module, cost)), [Piece([], [], [])], list[Node]()
    for node in (x for x in module.graph.nodes if x.op.startswith("call")):
        pieces[-1].calls.append(node)
        if node.target in (ENTER, EXIT):
            opened = [*opened, node] if node.target is ENTER else [x for x in opened if x is not node.args[0]]
        if node in ends:
            pieces[-1].left_open = opened
            pieces.append(Piece([], opened, []))
    pieces = [piece for piece in pieces if piece.calls]
    kinds = [piece.kind(label) for piece in pieces]
    counts, by_kind, last = Counter(kinds), dict[Any, list[Piece]](), None
    for piece, kind in zip(pieces, kinds):
        if counts[kind] == 1 and last:  # neighbours that occur once stay together
            by_kind[last] = [
                Piece(by_kind[last][0].calls + piece.calls, by_kind[last][0].opened, piece.left_open)
            ]
            continue
        by_kind.setdefault(kind, []).append(piece)
        last = kind if counts[kind] == 1 else None
    compiled, total = (sum(len(x.nodes) for x in own) for own in ([x[0] for x in by_kind.values()], pieces))
    return list(by_kind.values()) if compiled <= (1 - _LEAST_SAVING) * total else []
