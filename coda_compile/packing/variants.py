"""Compiling a graph when it is first called, with size symbols and guards of its own.

Dynamo can guard only sizes of its inputs. The count of live rows is known later, within the call.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import body_of, callable_of
from coda_compile.passes.padding import forms
from coda_compile.passes.repeats.cuts import ENTER, EXIT
from coda_compile.torch_internals import (
    FakeTensorMode,
    LocalSource,
    TracingContext,
    as_dynamos_graph,
    compiling_apart,
    enable_python_dispatcher,
    tracing,
)

Compile = Callable[[GraphModule, Sequence[Any]], Callable[..., Any]]
_STALE = ("example_value", "val", "grapharg", "unbacked_bindings")


class Variants:
    def __init__(self, module: GraphModule, compile: Compile) -> None:
        self._module, self._compile = module, compile
        self._forms = list(map(forms.form_of, module.graph.find_nodes(op="placeholder")))
        self._places = {x: place for place, x in enumerate(self._forms) if getattr(x, "is_Symbol", False)}
        self._known: list[tuple[Callable[[list[int]], bool], Callable[..., Any]]] = []

    def __call__(self, *inputs: Any) -> Any:
        return self.compiled_for(inputs)(*inputs)

    def compiled_for(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        sizes = [inputs[place] for place in self._places.values()]
        for fits, compiled in self._known:
            if fits(sizes):
                return compiled
        with compiling_apart():
            self._known.append(self._compiled(sizes))
        return self._known[-1][1]

    def _compiled(self, sizes: list[int]) -> tuple[Callable[[list[int]], bool], Callable[..., Any]]:
        shapes = ShapeEnv()
        symbolic = [_symbolic(shapes, place, size) for place, size in enumerate(sizes)]
        symbols = dict(zip(self._places, symbolic))

        def stand_ins(mode: FakeTensorMode) -> list[Any]:
            with mode:
                return [
                    x.make(symbols) if isinstance(x, forms.Form) else forms.evaluate(x, symbols)
                    for x in self._forms
                ]

        traced, mode = (FakeTensorMode(shape_env=shapes) for _ in range(2))
        examples = stand_ins(traced)
        with traced, enable_python_dispatcher(), torch.set_grad_enabled(torch.is_grad_enabled()):
            module, _ = _with_examples(self._module, examples)
        as_dynamos_graph(module, self._module, self._module.graph.find_nodes(op="placeholder"))
        with tracing(TracingContext(mode)):
            compiled = self._compile(module, stand_ins(mode))
        text = shapes.produce_guards_expression(symbolic, ignore_static=False)
        guards: Any = compile(text or "True", "<guards>", "eval")
        return lambda given: shapes.evaluate_guards_expression(guards, given), compiled


def _symbolic(shapes: ShapeEnv, place: int, size: int) -> Any:
    if size < 2:
        return size
    source = LocalSource(f"size_{place}")
    symbol = shapes.create_symbol(size, source, dynamic_dim=DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=size, source=source)


def _with_examples(module: GraphModule, inputs: Sequence[Any]) -> tuple[GraphModule, Any]:
    """A copy whose examples follow from these inputs, as Dynamo's do; and its results."""
    graph, copies, bodies = Graph(), dict[Node, Node](), dict[str, GraphModule]()
    values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs))
    with _closing_autocasts() as entered:
        for node in module.graph.nodes:
            args, kwargs = map_arg((node.args, node.kwargs), values.get)  # type: ignore[misc]
            if body := body_of(node):
                bodies[nodes.arg(node, 0).target], values[node] = _with_examples(body.owning_module, args[1:])
            elif node.op.startswith("call"):
                values[node] = callable_of(node)(*args, **kwargs)
                entered += [values[node]] * (node.target is ENTER)
                entered[:] = [x for x in entered if node.target is not EXIT or x is not args[0]]
            copy = copies[node] = graph.node_copy(node, copies.__getitem__)
            copy.meta = {key: x for key, x in node.meta.items() if key not in _STALE}
            if node in values and node.target is not ENTER:
                copy.meta["example_value"] = values[node]
    made = GraphModule(bodies, graph)
    made.meta |= module.meta
    vars(made).update({key: x for key, x in vars(module).items() if key == "__name__"})
    return made, args[0]


@contextlib.contextmanager
def _closing_autocasts() -> Iterator[list[Any]]:
    entered: list[Any] = []
    try:
        yield entered
    finally:
        for autocast in reversed(entered):
            EXIT(autocast)
