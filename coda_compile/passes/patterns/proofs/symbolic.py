"""Evaluating a function on small tensors of sympy symbols."""

import functools
import operator
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Interpreter, Node
from torch.fx.experimental.proxy_tensor import make_fx

from coda_compile.passes.graph import nodes
from coda_compile.torch_internals import select_decomp_table, tree_leaves, tree_map

_MOST_SYMBOLS = 256


class _Undecided(BaseException):
    """Not an `Exception`, which sympy would catch on its way up."""


@dataclass(frozen=True)
class _Symbols:
    elements: list[Any]  # in row-major order
    shape: torch.Size


def _number(value: Any) -> Any:
    return (
        sympy.true
        if value is True
        else sympy.false
        if value is False
        else sympy.nsimplify(value, rational=True)
    )


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("mul", "neg", "pow", "lt", "le", "gt", "ge")},
    **{name: getattr(sympy, name) for name in ("exp", "log", "sqrt", "sin", "cos", "erf")},
    "add": lambda x, y, alpha=1: x + _number(alpha) * y,
    "sub": lambda x, y, alpha=1: x - _number(alpha) * y,
    "div": operator.truediv,
    "abs": sympy.Abs,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sympy.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + sympy.exp(-x)),
    "tanh": lambda x: 2 / (1 + sympy.exp(-2 * x)) - 1,
    "relu": lambda x: sympy.Max(x, 0),
    "maximum": sympy.Max,
    "minimum": sympy.Min,
    # Equality is taken at a generic point, where only identical expressions are equal.
    "eq": lambda x, y: _number(x == y),
    "ne": lambda x, y: _number(x != y),
    "where": lambda condition, x, y: sympy.Piecewise((x, condition), (y, True)),
}
_MOVES = (*nodes.VIEWS, *nodes.JOINS, *nodes.COPIES, nodes.aten.gather, nodes.aten.flip, nodes.aten.t)


def are_equal(
    left: Callable[..., Any], right: Callable[..., Any], examples: Sequence[Tensor], seconds: float
) -> bool:
    """False means only that sympy could not tell."""
    if sum(example.numel() for example in examples) > _MOST_SYMBOLS:
        return False
    inputs = [
        _Symbols([sympy.Symbol(f"x{index}_{i}", real=True) for i in range(x.numel())], x.shape)
        if x.is_floating_point()
        else x
        for index, x in enumerate(examples)
    ]
    with torch.no_grad():
        graphs = [
            make_fx(lambda *xs, side=side: side(*xs), select_decomp_table())(*(x.clone() for x in examples))
            for side in (left, right)
        ]
    try:
        with _time_limit(seconds):
            results = [
                [x for x in tree_leaves(_Evaluator(graph).run(*inputs)) if x is not None] for graph in graphs
            ]
            pairs = [
                pair
                for ours, theirs in zip(*results)
                for pair in zip(_lift(ours).elements, _lift(theirs).elements)
            ]
            return all(a == b or _is_zero(a - b) for a, b in pairs)
    except (_Undecided, TypeError, ValueError):
        return False


def _is_zero(difference: Any) -> bool:
    # With each root as a symbol, most identities are between polynomials, which is quick to settle.
    roots = {
        power.base: sympy.Dummy(positive=True)
        for power in difference.atoms(sympy.Pow)
        if not power.exp.is_Integer
    }
    plain = difference.replace(lambda x: x.is_Pow and x.base in roots, lambda x: roots[x.base] ** (2 * x.exp))
    return bool(sympy.expand(plain) == 0 or sympy.simplify(difference) == 0)


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """A profile hook works in any thread, which a signal does not."""
    deadline, previous = time.monotonic() + seconds, sys.getprofile()

    def check(frame: Any, event: str, argument: Any) -> None:
        if event == "call" and time.monotonic() > deadline and "sympy" in frame.f_code.co_filename:
            raise _Undecided

    sys.setprofile(check)
    try:
        yield
    finally:
        sys.setprofile(previous)


def _lift(value: Any) -> _Symbols:
    if isinstance(value, _Symbols):
        return value
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    return _Symbols(list(map(_number, tensor.flatten().tolist())), tensor.shape)


def _moved(move: Callable[..., Tensor], *args: Any) -> _Symbols:
    """An operator that only moves elements does the same to their positions."""
    pool: list[Any] = []

    def positions(value: Any) -> Any:
        if not isinstance(value, _Symbols) and not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        lifted = _lift(value)
        pool.extend(lifted.elements)
        return torch.arange(len(pool) - len(lifted.elements), len(pool), dtype=torch.float64).view(
            lifted.shape
        )

    result = move(*tree_map(positions, args))
    return _Symbols([pool[int(position)] for position in result.flatten().tolist()], result.shape)


def _mapped(function: Callable[..., Any], shape: torch.Size, *args: Any) -> _Symbols:
    columns = [_moved(lambda x: x.expand(shape), _lift(argument)).elements for argument in args]
    return _Symbols([function(*elements) for elements in zip(*columns)], shape)


def _reduced(combine: Callable[..., Any], x: _Symbols, dims: set[int], shape: torch.Size) -> _Symbols:
    order = [dim for dim in range(len(x.shape)) if dim not in dims] + sorted(dims)
    elements, count = _moved(lambda x: x.permute(order), x).elements, len(x.elements) // shape.numel()
    return _Symbols(
        [combine(*elements[start : start + count]) for start in range(0, len(elements), count)], shape
    )


class _Evaluator(Interpreter):
    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__(graph)
        self.extra_traceback = False

    def run_node(self, node: Node) -> Any:
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if node.op != "call_function" or not any(isinstance(x, _Symbols) for x in tree_leaves(args)):
            return super().run_node(node)
        if nodes.is_getitem(node):
            return args[0][args[1]]
        target: Any = node.target
        if nodes.is_op(node, nodes.aten.split, nodes.aten.split_with_sizes):
            return [_moved(lambda *x, i=i: target(*x)[i], *args) for i in range(len(node.meta["val"]))]
        if not nodes.is_tensor(node):
            raise _Undecided
        name, shape = nodes.op_name(node), nodes.fake(node).shape
        if target is nodes.CAST and all(
            nodes.fake(x).is_floating_point() for x in (node, nodes.arg(node, 0))
        ):
            return args[0]
        if nodes.is_op(node, *_MOVES):
            return _moved(functools.partial(target, **kwargs), *args)
        if nodes.is_pointwise(node) and name in _ELEMENTWISE:
            return _mapped(functools.partial(_ELEMENTWISE[name], **kwargs), shape, *args)
        if nodes.is_op(node, nodes.aten.mm):
            left = _moved(lambda x: x[:, None], _lift(args[0]))
            right = _moved(lambda x: x.T[None], _lift(args[1]))
            return _reduced(sympy.Add, _mapped(operator.mul, shape + left.shape[2:], left, right), {2}, shape)
        combiners = {"sum": sympy.Add, "mean": lambda *xs: sympy.Add(*xs) / len(xs), "amax": sympy.Max}
        if nodes.is_op(node, *nodes.REDUCTIONS) and name in combiners:
            return _reduced(combiners[name], args[0], nodes.reduced_dims(node), shape)
        raise _Undecided
