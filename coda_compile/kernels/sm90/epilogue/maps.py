"""The elementwise and pairwise maps that generated epilogues call."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from cutlass import Boolean, Float32, Int32

from coda_compile.kernels.sm90 import ptx
from coda_compile.kernels.sm90.epilogue.values import Value, as_value, elementwise, thread_columns


def _instruction(name: str) -> Callable[..., Float32]:
    return functools.partial(ptx.float_op, name)


_abs = _instruction("abs")
_reciprocal = _instruction("rcp.approx.ftz")
scalar_maximum = _instruction("max.NaN")


def scalar_exp(x: Float32) -> Float32:
    return ptx.float_op("ex2.approx.ftz", x * math.log2(math.e))


def _log(x: Float32) -> Float32:
    return ptx.float_op("lg2.approx", x) * math.log(2)


def _near_zero(x: Float32, series: Float32, elsewhere: Float32) -> Float32:
    """The closed forms below cancel near zero, where a short series is exact to float32."""
    return ptx.select(_abs(x) < 0.03, series, elsewhere)


def _erf(x: Float32) -> Float32:
    # Abramowitz and Stegun 7.1.26: the absolute error is below 1.5e-7.
    t = _reciprocal(_abs(x) * 0.3275911 + 1.0)
    tail = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    signed = ptx.float_op("copysign", x, 1.0 - tail * scalar_exp(-(x * x)))
    slope = 2 / math.sqrt(math.pi)
    return _near_zero(x, x * (x * x * (-slope / 3) + slope), signed)


def _precise_tanh(x: Float32) -> Float32:
    closed = 1.0 - _reciprocal(scalar_exp(x + x) + 1.0) * 2.0
    return _near_zero(x, x * (x * x * (-1 / 3) + 1.0), closed)


def _within_one_turn(x: Float32) -> Float32:
    turns = ptx.float_op("cvt.rni.f32", x * (0.5 / math.pi))
    coarse = 6.2831854820251465  # 2 pi in float32
    reduced = ptx.float_op("fma.rn", turns, Float32(-coarse), x)
    return ptx.float_op("fma.rn", turns, Float32(coarse - 2 * math.pi), reduced)


def _sin(x: Float32) -> Float32:
    return _near_zero(x, x * (x * x * (-1 / 6) + 1.0), ptx.float_op("sin.approx", _within_one_turn(x)))


abs = elementwise(_abs)
reciprocal = elementwise(_reciprocal)
maximum = elementwise(scalar_maximum)
minimum = elementwise(_instruction("min.NaN"))
floor = elementwise(_instruction("cvt.rmi.f32"))
nearest = elementwise(_instruction("cvt.rni.f32"))
sqrt = elementwise(_instruction("sqrt.approx"))
rsqrt = elementwise(_instruction("rsqrt.approx"))
exp = elementwise(scalar_exp)
exp2 = elementwise(_instruction("ex2.approx.ftz"))
expm1 = elementwise(lambda x: _near_zero(x, x * (1.0 + x * (0.5 + x * (1 / 6))), scalar_exp(x) - 1.0))
log = elementwise(_log)
log1p = elementwise(lambda x: _near_zero(x, x * (1.0 + x * (-0.5 + x * (1 / 3))), _log(x + 1.0)))
tanh = elementwise(_instruction("tanh.approx"))  # off by at most a quarter of a bfloat16 rounding
precise_tanh = elementwise(_precise_tanh)
erf = elementwise(_erf)
with_sign = elementwise(lambda x, y: ptx.float_op("copysign", y, x))
sin = elementwise(_sin)
cos = elementwise(lambda x: ptx.float_op("cos.approx", _within_one_turn(x)))

lt, le, gt, ge, eq = map(elementwise, (operator.lt, operator.le, operator.gt, operator.ge, operator.eq))
logical_and = elementwise(operator.and_)
logical_or = elementwise(operator.or_)
logical_not = elementwise(lambda x: x ^ Boolean(True))
ne = elementwise(lambda x, y: (x == y) ^ Boolean(True))
where = elementwise(ptx.select)
to_float = elementwise(lambda x: ptx.select(x, Float32(1), Float32(0)))
pair = elementwise(lambda x, y: ptx.pack("bfloat16", x, y).bitcast(Float32))


def half(pairs: Value, position: int) -> Value:
    return elementwise(lambda x: ptx.decode("bfloat16", x.bitcast(Int32), position))(pairs)


def round(x: Value | float, dtype: str) -> Value:
    value = as_value(x)

    def unpack(row: int, column: int, *pair: Float32) -> Float32:
        return ptx.decode(dtype, value.packed(dtype, row, column & ~1), column & 1)

    return Value(unpack, lambda column: [(value, column & ~1), (value, column | 1)], value.span)


def _moved(source: Callable[[int], tuple[Value | float, int]]) -> Value:
    """Pairwise maps only rename registers."""

    def needs(column: int) -> list[tuple[Value, int]]:
        value, origin = source(column)
        return [(as_value(value), origin)]

    return Value(lambda row, column, element: element, needs)


def roll(x: Value | float, delta: int, period: int) -> Value:
    return _moved(lambda column: (x, column - column % period + (column + delta) % period))


def swap(x: Value | float) -> Value:
    return _moved(lambda column: (x, column ^ 1))


def merge(x: Value | float, y: Value | float, mask: int, period: int) -> Value:
    return _moved(lambda column: (x if mask >> column % period & 1 else y, column))


def across_row(combine: Callable[[Any, Any], Float32], partial: Float32) -> Float32:
    """Combine the partial results of the four threads that share a row."""
    for distance in (1, 2):
        partial = combine(partial, ptx.shuffle("bfly", partial, distance))
    return partial


def eight_in_a_row(words: Sequence[Int32], lane: Int32) -> list[Int32]:
    """Each of a row's four threads has two bytes of each of four eights, and gets all of one eight."""
    # Of two neighbours, the first gets four bytes of eights 0 and 2, and the second of 1 and 3.
    selector = ptx.select((lane & 1) != 0, Int32(0x3276), Int32(0x5410))
    low, high = (ptx.permute(word, ptx.shuffle("bfly", word, 1), selector) for word in words)
    is_upper = (lane & 2) != 0
    received = ptx.shuffle("bfly", ptx.select(is_upper, low, high), 2)
    return [ptx.select(is_upper, received, low), ptx.select(is_upper, high, received)]


def _pairwise_sum(terms: Sequence[Float32]) -> Float32:
    """Equal terms then add up exactly, so a constant row has no deviation from its mean."""
    half = len(terms) // 2
    return _pairwise_sum(terms[:half]) + _pairwise_sum(terms[half:]) if half else terms[0]


def group_sum(x: Value | float, period: int) -> Value:
    value = as_value(x)
    return Value(
        lambda row, column, *elements: across_row(operator.add, _pairwise_sum(elements)),
        lambda column: [(value, source) for source in thread_columns(column, period)],
        period,
    )
