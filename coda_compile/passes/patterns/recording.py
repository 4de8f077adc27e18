"""A function's calls to torch, as a graph at the level at which Dynamo writes its own."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Interpreter, Node
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from coda_compile.torch_internals import tree_leaves, version_of


class Unrecordable(ValueError):
    """The message is the end of a sentence about the function."""


class _Number:
    """Marks an argument, so that it can be told from an equal literal."""


class _Float(_Number, float): ...


class _Integer(_Number, int): ...


class _Recorder(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.graph = Graph()
        self._nodes: dict[int, Node] = {}

    def add(self, node: Node, value: Any) -> None:
        node.meta["example_value"] = value  # which also keeps its id from being reused
        self._nodes[id(value)] = node

    def node_of(self, value: Any) -> Any:
        if isinstance(value, Tensor) and id(value) not in self._nodes:
            raise Unrecordable("uses a tensor that is not one of its inputs")
        return self._nodes[id(value)] if isinstance(value, (Tensor, _Number)) else value

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        versions = list(map(version_of, given))
        result = function(*args, **(kwargs or {}))
        if versions != list(map(version_of, given)):
            raise Unrecordable(f"changes a tensor in place with {function.__name__}")
        if not any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            if function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__", "data_ptr"):
                raise Unrecordable(f"reads a tensor's values with {function.__name__}")
            return result
        if any(result is x for x in given):  # as after a cast to the same type, which is a node of its own
            result = result.detach()
        name = function.__name__
        args, kwargs = map_aggregate((args, kwargs or {}), self.node_of)
        if name == "__get__":
            node = self.graph.call_function(getattr, (args[0], function.__self__.__name__))
        elif getattr(Tensor, name, None) is function:
            node = self.graph.call_method(name, args, kwargs)
        else:
            node = self.graph.call_function(function, args, kwargs)
        self.add(node, result)
        for index, part in enumerate(result if isinstance(result, (tuple, list)) else ()):
            self.add(self.graph.call_function(operator.getitem, (node, index)), part)
        return result


def _marked(value: Any) -> Any:
    """A tensor gets an alias, so that one that is given twice makes two inputs."""
    return (
        torch.detach(value)
        if isinstance(value, Tensor)
        else (_Float if isinstance(value, float) else _Integer)(value)
    )


def record(function: Callable[..., Any], inputs: Sequence[Any]) -> Graph:
    recorder, distinct = _Recorder(), list(map(_marked, inputs))
    for index, value in enumerate(distinct):
        recorder.add(recorder.graph.placeholder(f"input_{index}"), value)
    with recorder:
        result = function(*distinct)
    results = tuple(result) if isinstance(result, (tuple, list)) else (result,)
    if not results or not all(isinstance(x, Tensor) for x in results):
        raise Unrecordable("must return a tensor, or a tuple of tensors")
    recorder.graph.output(tuple(map(recorder.node_of, results)))
    return recorder.graph


def as_recorded(function: Callable[..., Any]) -> Callable[..., Any]:
    """What a model gets of a function: its calls to torch, without a custom backward or a `no_grad`."""

    def call(*tensors: Tensor) -> Any:
        return Interpreter(torch.nn.Module(), graph=record(function, tensors)).run(*tensors)

    return call


def numbers_in(side: Graph) -> set[float]:
    """Those that are written into its calls."""
    found: list[Any] = []
    map_aggregate([(node.args, node.kwargs) for node in side.nodes], found.append)
    return {x for x in found if type(x) in (int, float)}


def results_of(side: Graph) -> list[Node]:
    return list(side.output_node().args[0])  # type: ignore[arg-type]


def on_tensors(function: Callable[..., Any], arguments: Sequence[Any]) -> Callable[..., Any]:
    """The function of its tensors alone, with the numbers among these arguments."""

    def call(*tensors: Tensor) -> Any:
        remaining = iter(tensors)
        return function(*(next(remaining) if isinstance(x, Tensor) else x for x in arguments))

    return call
