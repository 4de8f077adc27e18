"""One form for `x * y`, `x.mul(y)` and `torch.mul(x, y)`, with or without default arguments."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from coda_compile.passes.graph import nodes

Arguments = dict[tuple[Any, ...], Any]  # each node and literal, by its place among the arguments
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "negative": "neg"}
_COMMUTATIVE = ("add", "mul")


def name_of(node: Node) -> str | None:
    if node.op not in ("call_function", "call_method"):
        return None
    packet = getattr(node.target, "overloadpacket", node.target)
    if qualified := getattr(packet, "_qualified_op_name", None):
        return str(qualified).removeprefix("aten::")
    name = nodes.op_name(node).removeprefix("__r" if _is_reflected(node) else "__").removesuffix("__")
    module = "torch" if node.op == "call_method" else str(getattr(node.target, "__module__", ""))
    is_torch = module.startswith(("torch", "_operator"))
    return _SYNONYMS.get(name, name) if is_torch else f"{name} {id(node.target)}"


def arguments_of(node: Node) -> Arguments:
    return _by_place(*_normalised(node)) if name_of(node) else {}


def orders_of(node: Node) -> Iterator[Arguments]:
    """Its arguments, and if they commute, in the other order too."""
    args, kwargs = _normalised(node)
    yield _by_place(args, kwargs)
    if name_of(node) in _COMMUTATIVE and not kwargs and args != args[::-1]:
        yield _by_place(args[::-1], kwargs)


def _is_reflected(node: Node) -> bool:
    name = nodes.op_name(node)
    return name.startswith("__r") and name not in ("__repr__", "__rshift__")


def _normalised(node: Node) -> tuple[tuple[Any, ...], dict[str, Any]]:
    name, args, kwargs = nodes.op_name(node), node.args, dict(node.kwargs)
    if _is_reflected(node):
        return args[::-1], kwargs
    if node.op == "call_method" and name == "where":  # `x.where(c, y)` is `torch.where(c, x, y)`
        return (*args[1::-1], *args[2:]), kwargs
    if node.target is F.linear and args[2:] == (None,):  # as `nn.Linear` calls it
        return args[:2], kwargs
    # A function written in Python passes all its arguments on to the recorder, and Dynamo keeps the caller's.
    function = getattr(torch.Tensor, name, None) if node.op == "call_method" else node.target
    function = F.rms_norm if function is torch.rms_norm else function  # Dynamo traces into that one
    if inspect.isfunction(function) and not name.startswith("__"):
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs).arguments
        defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
        args = tuple(value for key, value in bound.items() if defaults[key] is inspect.Parameter.empty)
        kwargs = {key: bound.get(key, x) for key, x in defaults.items() if x is not inspect.Parameter.empty}
    return args, kwargs


def _by_place(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    def leaves(value: Any, place: tuple[Any, ...]) -> Iterator[Any]:
        if isinstance(value, slice):
            value = {"start": value.start, "stop": value.stop, "step": value.step}
        elif isinstance(value, (tuple, list)):
            value = dict(enumerate(value))
        if not isinstance(value, dict) or not value:
            yield place, value
            return
        for key, part in value.items():
            yield from leaves(part, (*place, key))

    return dict(leaves(dict(enumerate(args)) | kwargs, ()))
