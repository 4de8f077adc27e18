"""Other ways to write one step of an epilogue, which add no cancellation, overflow or underflow.

Sums are never regrouped, and neither are products of unknown sizes: `(x * r) * s` may be finite where `r * s`
is not. What moves is a constant factor, to a place where it costs nothing, such as a multiply-add.
"""

import math
import struct
from collections.abc import Collection, Iterator

from coda_compile.passes.fusion.algebra.terms import Term, as_term

_MODERATE = 2.0**40  # a product of two such numbers is far from the ends of float32
# Abramowitz and Stegun 7.1.26, as in the kernels' erf. In float32 they add up to one, so erf(0) is zero.
_ERF_SLOPE, _ERF_SERIES = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


class Identities:
    """A step is left out only if it is exact or `private`, so that no two readers see two roundings of it."""

    def __init__(self, private: Collection[Term]) -> None:
        self._private = private

    def forms(self, term: Term) -> Iterator[Term]:
        for x, y in _both_ways(term, "mul"):
            if factor := _number(x):
                yield from self._scaled(y, factor, is_last=True)
            for factor, rest in self._peeled(x):
                yield from (rest * scaled for scaled in self._scaled(y, factor))
        for factor, rest in self._peeled(term.args[0]) if term.name == "exp" else ():
            yield Term("exp2", rest * (factor * math.log2(math.e)))
        for x, y in _both_ways(term, "add", "sub"):
            # x + x * q = x * (1 + q)
            for quotient in self._quotients(y, x):
                yield x * _with_operands(term, {x: as_term(1), y: quotient})
            if x.name == "erf" and abs(_number(y)) >= 0.5:
                yield _with_operands(term, {x: _erf_beside_a_constant(x.args[0])})

    def _may_skip(self, term: Term, *factors: float) -> bool:
        return term in self._private or any(map(_is_power_of_two, factors))

    def _peeled(self, term: Term) -> Iterator[tuple[float, Term]]:
        """Each way to write it as a constant times a rest that is as safely in range."""
        for x, y in _both_ways(term, "mul"):
            if (factor := _number(x)) and self._may_skip(term, factor):
                yield factor, y
            elif y.peak <= 1 and term in self._private:
                yield from ((factor, rest * y) for factor, rest in self._peeled(x) if abs(factor) <= 1)

    def _scaled(self, term: Term, factor: float, is_last: bool = False) -> Iterator[Term]:
        """Forms of `term * factor`. It must stay in range, unless it is the step that is replaced."""
        if _number(term):
            yield self._times(term, factor)
        for x, y in _both_ways(term, "mul"):
            if own := _number(x):
                if is_last or min(abs(own), 1) <= abs(own * factor) <= max(abs(own), 1):
                    yield self._times(term, factor)
            elif is_last and self._may_skip(term, factor):
                yield from (scaled * y for scaled in self._scaled(x, factor))
        for x, y in _both_ways(term, "add", "sub"):
            # Beside a constant, it does not matter if the other part underflows.
            if (own := _number(x)) and (is_last or abs(factor) <= 1 or term.peak <= _MODERATE):
                cannot_cancel = all(own * end * (-1 if term.name == "sub" else 1) >= 0 for end in y.bounds)
                if _is_power_of_two(factor) or (cannot_cancel and term in self._private):
                    yield _with_operands(term, {x: as_term(own * factor), y: self._times(y, factor)})

    def _times(self, term: Term, factor: float) -> Term:
        for x, y in _both_ways(term, "mul"):
            if (own := _number(x)) and self._may_skip(term, own, factor):
                return y * (own * factor)
        return as_term(_number(term) * factor) if _number(term) else term * factor

    def _quotients(self, term: Term, divisor: Term) -> Iterator[Term]:
        """Only those that are no larger than a value which is computed anyway."""
        for x, y in _both_ways(term, "mul") if term in self._private else ():
            if x == divisor:
                yield y
            for quotient in self._quotients(x, divisor):
                for factor, rest in ((_number(y), quotient), (_number(quotient), y)):
                    if 0 < abs(factor) <= 1:
                        yield self._times(rest, factor)


def _erf_beside_a_constant(argument: Term) -> Term:
    """There it needs no series near zero. Written out, it shares its Gaussian with its derivative."""
    products = ((_number(c), x) for c, x in _both_ways(argument, "mul") if _number(c) > 0)
    factor, x = next(products, (1.0, argument))
    t = Term("reciprocal", Term("abs", x) * (factor * _ERF_SLOPE) + 1)
    series = t * -_ERF_SERIES[0]
    for coefficient in _ERF_SERIES[1:]:
        series = (series + -coefficient) * t
    size = series * Term("exp", x * x * _as_float32(-factor * factor)) + 1
    return Term("with_sign", size, x)


def _both_ways(term: Term, *names: str) -> tuple[tuple[Term, ...], ...]:
    return (term.args, term.args[::-1]) if term.name in names else ()


def _with_operands(term: Term, new: dict[Term, Term]) -> Term:
    return Term(term.name, *(new.get(x, x) for x in term.args))


def _number(term: Term) -> float:
    """Zero, unless it is a constant of moderate size."""
    number = term.attrs[0] if term.name == "constant" else 0
    return number if 1 / _MODERATE <= abs(number) <= _MODERATE else 0


def _is_power_of_two(number: float) -> bool:
    return abs(math.frexp(number)[0]) == 0.5


def _as_float32(number: float) -> float:
    return struct.unpack("f", struct.pack("f", number))[0]
