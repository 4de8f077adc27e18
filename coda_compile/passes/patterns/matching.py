"""Finding a pattern's calls in Dynamo's graph."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example

Binding = dict[Node, Any]  # from a pattern's nodes to the graph's, or to numbers
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "negative": "neg"}
_COMMUTATIVE = ("add", "mul")


def results_of(side: Graph) -> list[Node]:
    return list(nodes.arg(side.output_node(), 0))


class Matcher:
    """Unless it is `exact`, any two literals are equal."""

    def __init__(self, exact: bool) -> None:
        self._exact = exact
        # How many calls agreed on the best way that failed, and the two that then differed.
        self.furthest: tuple[int, Node, Any] | None = None

    def match(self, side: Graph, last: Node, known: Binding) -> Binding | None:
        """`last` stands for the result that the pattern makes last."""
        final, *others = sorted(results_of(side), reverse=True)
        bindings = (
            x
            for binding in self._bindings(final, last, known)
            for x in self._with(others, last.graph, binding)
        )
        return next(bindings, None)

    def _with(self, results: Sequence[Node], graph: Graph, binding: Binding) -> Iterator[Binding]:
        if not results:
            yield binding
            return
        for candidate in [binding[results[0]]] if results[0] in binding else graph.nodes:
            for more in self._bindings(results[0], candidate, binding):
                yield from self._with(results[1:], graph, more)

    def _bindings(self, own: Any, other: Any, binding: Binding) -> Iterator[Binding]:
        """Each way to extend a binding so that a part of the pattern matches a part of the graph."""
        if isinstance(own, Node):
            yield from self._node_bindings(own, other, binding)
        elif isinstance(own, slice) and isinstance(other, slice):
            yield from self._bindings(
                (own.start, own.stop, own.step), (other.start, other.stop, other.step), binding
            )
        elif isinstance(own, (tuple, list)):
            if isinstance(other, (tuple, list)) and len(own) == len(other):
                for first in self._bindings(own[0], other[0], binding) if own else ():
                    yield from self._bindings(own[1:], other[1:], first)
                yield from () if own else [binding]
        else:
            value = example(other) if isinstance(other, Node) else other
            if not isinstance(value, torch.Tensor) and (not self._exact or _is_same_literal(own, value)):
                yield binding

    def _node_bindings(self, own: Node, other: Any, binding: Binding) -> Iterator[Binding]:
        if own in binding:
            yield from [binding] if binding[own] == other else ()
        elif own.op == "placeholder":
            is_tensor = isinstance(other, Node) and torch.is_tensor(example(other))
            fits = is_tensor if torch.is_tensor(example(own)) else type(other) in (int, float)
            yield from [binding | {own: other}] if fits else ()
        elif isinstance(other, Node) and other.op in ("call_function", "call_method") and not other._erased:
            yield from self._call_bindings(own, other, binding)
        else:
            self._note(own, other, binding)

    def _call_bindings(self, own: Node, other: Node, binding: Binding) -> Iterator[Binding]:
        (name, args, kwargs), (other_name, other_args, other_kwargs) = _spelling(own), _spelling(other)
        is_found = False
        if name == other_name and kwargs.keys() == other_kwargs.keys():
            keywords, binding = (
                [[given[key] for key in kwargs] for given in (kwargs, other_kwargs)],
                binding | {own: other},
            )
            for order in (args, args[::-1]) if name in _COMMUTATIVE and not kwargs else (args,):
                for more in self._bindings((order, keywords[0]), (other_args, keywords[1]), binding):
                    is_found = True
                    yield more
        if not is_found:
            self._note(own, other, binding)

    def _note(self, own: Node, other: Any, binding: Binding) -> None:
        agreed = sum(node.op != "placeholder" for node in binding)
        # Of two that tie, an operand's difference was noted first, and is the cause of its user's.
        if agreed > (self.furthest[0] if self.furthest else 0):
            self.furthest = agreed, own, other


def _spelling(node: Node) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """The same for `x * y`, `x.mul(y)` and `torch.mul(x, y)`, and with or without default arguments."""
    args, kwargs = node.args, dict(node.kwargs)
    packet = getattr(node.target, "overloadpacket", node.target)
    if qualified := getattr(packet, "_qualified_op_name", None):
        return qualified.removeprefix("aten::"), args, kwargs
    name = nodes.op_name(node)
    if name.startswith("__r") and name not in ("__repr__", "__rshift__"):
        return _SYNONYMS.get(name[3:-2], name[3:-2]), args[::-1], kwargs
    # A function written in Python passes all its arguments on to the recorder, and Dynamo keeps the caller's.
    function = getattr(torch.Tensor, name, None) if node.op == "call_method" else node.target
    function = F.rms_norm if function is torch.rms_norm else function  # Dynamo traces into that one
    if inspect.isfunction(function) and not name.startswith("__"):
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs).arguments
        defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
        args = tuple(value for key, value in bound.items() if defaults[key] is inspect.Parameter.empty)
        kwargs = {key: bound.get(key, x) for key, x in defaults.items() if x is not inspect.Parameter.empty}
    is_torch = node.op == "call_method" or str(getattr(node.target, "__module__", "")).startswith(
        ("torch", "_operator")
    )
    name = name.removeprefix("__").removesuffix("__")
    return _SYNONYMS.get(name, name) if is_torch else f"{name} {id(node.target)}", args, kwargs


def _is_same_literal(own: Any, other: Any) -> bool:
    is_symbolic = any(isinstance(x, (torch.SymInt, torch.SymFloat)) for x in (own, other))
    if is_symbolic and all(isinstance(x, (int, float, torch.SymInt, torch.SymFloat)) for x in (own, other)):
        return nodes.same(own, other)
    return not is_symbolic and bool(own == other)
