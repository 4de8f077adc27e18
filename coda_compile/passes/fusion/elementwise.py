"""ATen's pointwise operators, in the primitives of an epilogue. All arithmetic is float32."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.fx import Node

from coda_compile.ir.primitives import PRIMITIVES
from coda_compile.ir.sizes import dtype_name
from coda_compile.passes.analysis import positions
from coda_compile.passes.fusion.op_table import Ops
from coda_compile.passes.graph import nodes, tags
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import fake

Rule = Callable[..., int]
_LARGEST_UNROLLED_POWER = 8
_LIFT = 2.0**64


def _primitive(name: str) -> Rule:
    return lambda ops, *args: ops(name, *args)


def _add(ops: Ops, x: int, y: int) -> int:
    """`x + (round(x) - x)` is whole in eager. With a fused multiply-add it is not, and a clamp would see."""
    for value, other in ((x, y), (y, x)):
        step = ops.table[_unrounded(ops, other)]
        is_undone = step.name == "sub" and step.args[1] == value
        if is_undone and ops.table[_unrounded(ops, step.args[0])].name in ("nearest", "floor"):
            return step.args[0]
    return ops("add", x, y)


def _unrounded(ops: Ops, x: int) -> int:
    return ops.table[x].args[0] if ops.table[x].name == "round" else x


def _divide(ops: Ops, x: int, y: int) -> int:
    divisor = ops.table[y]
    if divisor.name == "constant" and divisor.attrs[0]:
        return ops("mul", x, ops.constant(1 / divisor.attrs[0]))
    if divisor.name == "add" or not ops.tiles(y):
        return ops("mul", x, ops("reciprocal", y))
    # A stored probability may be subnormal, and then only the quotient is in range.
    is_tiny = ops("lt", ops("abs", y), ops.constant(1 / _LIFT))
    lift = ops("where", is_tiny, ops.constant(_LIFT), ops.constant(1))
    return ops("mul", ops("mul", x, ops("reciprocal", ops("mul", y, lift))), lift)


def _sigmoid(ops: Ops, x: int) -> int:
    return ops("reciprocal", ops("add", ops("exp", ops("neg", x)), ops.constant(1)))


def _power(ops: Ops, x: int, y: int) -> int:
    if ops.table[y].name != "constant":
        raise Decline("pow has an exponent that is not a fixed number")
    (exponent,) = ops.table[y].attrs
    if abs(exponent) == 0.5:
        return ops("sqrt" if exponent > 0 else "rsqrt", x)
    if exponent % 1:
        return ops("exp", ops("mul", ops("log", x), y))
    if abs(exponent) > _LARGEST_UNROLLED_POWER:
        raise Decline(f"pow has the exponent {exponent:g}")
    product = ops.constant(1)
    for _ in range(int(abs(exponent))):
        product = ops("mul", product, x)
    return product if exponent >= 0 else ops("reciprocal", product)


def _sign(ops: Ops, x: int) -> int:
    zero = ops.constant(0)
    return ops("sub", ops("to_float", ops("gt", x, zero)), ops("to_float", ops("lt", x, zero)))


_COMPARISONS = [name for name, primitive in PRIMITIVES.items() if primitive.compares]
_ARITHMETIC: dict[str, Rule] = {name: _primitive(name) for name, x in PRIMITIVES.items() if x.is_aten} | {
    "add": _add,
    "div": _divide,
    "pow": _power,
    "sigmoid": _sigmoid,
    "sign": _sign,
    "round": _primitive("nearest"),
    "ceil": lambda ops, x: ops("neg", ops("floor", ops("neg", x))),
    "trunc": lambda ops, x: ops("mul", _sign(ops, x), ops("floor", ops("abs", x))),
    "clamp_min": _primitive("maximum"),
    "clamp_max": _primitive("minimum"),
    "relu": lambda ops, x: ops("maximum", x, ops.constant(0)),
    "log2": lambda ops, x: ops("mul", ops("log", x), ops.constant(1 / math.log(2))),
    "fma": lambda ops, x, y, z: ops("add", ops("mul", x, y), z),
}
_LOGIC = {
    f"{family}_{name}": f"logical_{name}"
    for family in ("logical", "bitwise")
    for name in ("and", "or", "not")
}


def is_known(node: Node) -> bool:
    known = nodes.op_name(node) in (*_ARITHMETIC, *_LOGIC, "where", "clone") or node.target is nodes.CAST
    return known and nodes.is_pointwise(node) and node.target.namespace in ("aten", "prims")  # type: ignore[union-attr]


def translate(ops: Ops, node: Node, value_of: Callable[[Any], int]) -> int:
    """The op for a pointwise node. `value_of` gives the op for each of its arguments."""
    name, dtype = nodes.op_name(node), fake(node).dtype
    if not is_known(node):
        raise Decline(f"{name} is not an epilogue primitive")
    if dtype not in (*nodes.FLOATS, torch.bool) and not positions.fits_float32(node):
        _refuse(node, f"{name} gives {dtype_name(dtype)}, and epilogues compute in float32")

    def number(argument: Any) -> int:
        return ops("to_float", value_of(argument)) if _is_bool(argument) else value_of(argument)

    def truth(argument: Any) -> int:
        return value_of(argument) if _is_bool(argument) else ops("ne", value_of(argument), ops.constant(0))

    own = truth if dtype == torch.bool else number
    if name == "clone" or node.target is nodes.CAST:
        value = own(node.args[0])
    elif name == "where":
        value = ops("where", truth(node.args[0]), *map(own, node.args[1:]))
    elif name in _LOGIC:
        value = ops(_LOGIC[name], *map(truth, node.args))
    else:
        _check_arithmetic(node, name)
        arguments = list(map(number, node.args))
        if "alpha" in node.kwargs:
            arguments[1] = ops("mul", arguments[1], number(node.kwargs["alpha"]))
        is_precise = name == "tanh" and tags.PRECISE in node.meta
        value = ops("precise_tanh", *arguments) if is_precise else _ARITHMETIC[name](ops, *arguments)
    return rounded(ops, value, dtype)


def rounded(ops: Ops, value: int, dtype: torch.dtype) -> int:
    return ops("round", value, attrs=(dtype_name(dtype),)) if dtype.itemsize == 2 else value


def _is_bool(argument: Any) -> bool:
    return nodes.is_tensor(argument) and fake(argument).dtype == torch.bool


def _check_arithmetic(node: Node, name: str) -> None:
    if any(value is not None for key, value in node.kwargs.items() if key != "alpha"):
        raise Decline(f"{name} has the argument {next(iter(node.kwargs))}")
    if (fake(node).dtype == torch.bool) != (name in _COMPARISONS):
        raise Decline(f"{name} does arithmetic on booleans")
    if name in _COMPARISONS and not _compares_in_float32(node):
        _refuse(node, f"{name} compares values that float32 may not hold; cast them to float32 if it does")


def _refuse(node: Node, reason: str) -> NoReturn:
    """An operand that an epilogue cannot compute is loaded instead, so the report needs the reason on it."""
    node.meta.setdefault(tags.REASON, reason)
    raise Decline(reason)


def _compares_in_float32(node: Node) -> bool:
    """An integer that float32 rounds stays on its side of all those that float32 holds."""
    dtypes = [fake(x).dtype for x in nodes.tensor_arguments(node)]
    others = set(dtypes) - {*nodes.FLOATS, torch.bool}
    if any(dtype.is_floating_point or dtype.is_complex for dtype in others):
        return False
    # Otherwise an operand is first cast to a narrow type, in which it may wrap or be rounded.
    is_uncast = set(dtypes) <= set(nodes.INDICES) or dtypes == dtypes[:1] * 2
    return not others or (is_uncast and any(map(positions.fits_float32, node.args)))
