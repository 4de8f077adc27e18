"""Every primitive of an epilogue, with its meaning on [M, N] float32 or boolean tensors.

The meanings use only tensor methods, since kernel build workers import this module without torch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Primitive:
    meaning: Callable[..., Any] | None  # of its operands, then its attributes; None for those with no operand
    is_aten: bool = False  # ATen's pointwise operator of this name becomes this primitive
    compares: bool = False  # it takes numbers and gives a boolean
    commutes: bool = False
    is_polynomial: bool = False  # in its operands' elements
    has_period: bool = False  # its last attribute is a number of columns that a tile must not split
    reads_tile: bool = False  # its code needs the tile's place or memory, and not only its operands


def _aten(name: str, **traits: bool) -> dict[str, Primitive]:
    return {name: Primitive(lambda x, *others: getattr(x, name)(*others), is_aten=True, **traits)}


def _round(x: Any, dtype: str) -> Any:
    return {"bfloat16": x.bfloat16, "float16": x.half}[dtype]().float()


def _pair(x: Any, y: Any) -> Any:
    both = x.new_empty(*x.shape, 2).bfloat16()
    both[..., 0], both[..., 1] = x, y
    return both.view(x.dtype)[..., 0]


def _half(pair: Any, position: int) -> Any:
    return pair.contiguous().view(pair.new_empty(0).bfloat16().dtype)[:, position::2].float()


def _is_column(index: Any) -> Any:
    return index == index.new_ones(index.shape[1]).cumsum(0) - 1


def _roll(x: Any, delta: int, period: int) -> Any:
    return x.unflatten(1, (-1, period)).roll(-delta, 2).flatten(1)


def _merge(x: Any, y: Any, mask: int, period: int) -> Any:
    return x.where(x.new_tensor([mask >> column % period & 1 for column in range(x.shape[1])]).bool(), y)


def _group_sum(x: Any, period: int) -> Any:
    # In float64, so that equal terms add up exactly, as they do in the kernels.
    return x.unflatten(1, (-1, period)).double().sum(2).float().repeat_interleave(period, 1)


_FUNCTIONS = (
    *("abs", "reciprocal", "floor", "sqrt", "rsqrt"),
    *("exp", "exp2", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos"),
)
PRIMITIVES: dict[str, Primitive] = {
    # accumulator(index), load(input) and constant(number) take only an attribute.
    "accumulator": Primitive(None, is_polynomial=True, reads_tile=True),
    "load": Primitive(None, is_polynomial=True, reads_tile=True),
    "constant": Primitive(None, is_polynomial=True),
    # Elementwise.
    **{key: x for name in _FUNCTIONS for key, x in _aten(name).items()},
    **{
        key: x
        for name in ("lt", "le", "gt", "ge", "eq", "ne")
        for key, x in _aten(name, compares=True).items()
    },
    **_aten("add", commutes=True, is_polynomial=True),
    **_aten("mul", commutes=True, is_polynomial=True),
    **_aten("sub", is_polynomial=True),
    **_aten("neg", is_polynomial=True),
    **_aten("maximum", commutes=True),
    **_aten("minimum", commutes=True),
    "logical_and": Primitive(lambda x, y: x & y),
    "logical_or": Primitive(lambda x, y: x | y),
    "logical_not": Primitive(lambda x: ~x),
    "where": Primitive(lambda condition, x, y: x.where(condition, y)),
    "to_float": Primitive(lambda x: x.float()),
    "precise_tanh": Primitive(lambda x: x.tanh()),
    # with_sign(x, y): the size of x, and the sign of y.
    "with_sign": Primitive(lambda x, y: x.copysign(y)),
    # nearest(x): the nearest whole number, and of two, the even one.
    "nearest": Primitive(lambda x: x.round()),
    # round(x; dtype): x as it reads back from memory.
    "round": Primitive(_round),
    # pair(x, y): the float32 whose bits are those of x and then y in bfloat16. It is only ever stored.
    "pair": Primitive(_pair),
    # half(pair; position): one of those two.
    "half": Primitive(_half),
    # is_column(index): whether an element's column is the one that its row's index names.
    "is_column": Primitive(_is_column, reads_tile=True),
    # roll(x; delta, period): the element `delta` columns on, wrapping within each period.
    "roll": Primitive(_roll, is_polynomial=True, has_period=True),
    # swap(x): the other element of each even-odd pair of columns.
    "swap": Primitive(lambda x: _roll(x, 1, 2), is_polynomial=True),
    # merge(x, y; mask, period): x where bit `column % period` of the mask is set, and else y.
    "merge": Primitive(_merge, is_polynomial=True, has_period=True),
    # group_sum(x; period): the sum over the period that holds an element.
    "group_sum": Primitive(_group_sum, has_period=True),
}
