"""An epilogue's values as formulas, which are equal if they are written alike."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from coda_compile.ir.primitives import PRIMITIVES

_SAME_ALONG_A_ROW = ("scalar", "row", "group")


class Term:
    """Only a load has a `kind`."""

    def __init__(self, name: str, *args: Term, attrs: tuple[Any, ...] = (), kind: str = "") -> None:
        self.name, self.args, self.attrs, self.kind = name, args, attrs, kind
        self._identity: int = self._digest(attrs, [x._identity for x in args])
        # The same in every epilogue, however that numbers its inputs.
        self.outline: int = self._digest(() if kind else attrs, [x.outline for x in args])
        self.varies: bool = self._varies()
        self.bounds: tuple[float, float] = self._bounds()

    def _digest(self, attrs: tuple[Any, ...], parts: list[int]) -> int:
        text = repr((self.name, self.kind, attrs, sorted(parts) if PRIMITIVES[self.name].commutes else parts))
        return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=16).digest(), "little")

    def __hash__(self) -> int:
        return self._identity

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Term) and self._identity == other._identity

    def __add__(self, other: Term | float) -> Term:
        return Term("add", self, as_term(other))

    def __mul__(self, other: Term | float) -> Term:
        return self if other == 1 else Term("mul", self, as_term(other))

    def _varies(self) -> bool:
        """Whether a kernel computes it for each element, and not once for a row or a group."""
        if self.name == "load":
            return self.kind not in _SAME_ALONG_A_ROW
        if self.name in ("accumulator", "is_column", "group_sum"):
            return self.name != "group_sum"
        return any(x.varies for x in self.args)

    def _bounds(self) -> tuple[float, float]:
        """The least and the greatest that it can be, if it is not NaN."""
        if self.name == "constant":
            return self.attrs[0], self.attrs[0]
        if self.name in ("tanh", "erf"):
            return -1.0, 1.0
        if self.name in ("abs", "exp", "exp2"):
            return 0.0, math.inf
        if self.name not in ("add", "sub", "mul"):
            return -math.inf, math.inf
        (a, b), (c, d) = (x.bounds for x in self.args)
        if self.name != "mul":
            return (a + c, b + d) if self.name == "add" else (a - d, b - c)
        corners = [x * y if x and y else 0.0 for x in (a, b) for y in (c, d)]
        return 0.0 if self.args[0] == self.args[1] else min(corners), max(corners)

    @property
    def peak(self) -> float:
        return math.inf if any(map(math.isnan, self.bounds)) else max(map(abs, self.bounds))


def as_term(x: Term | float) -> Term:
    return x if isinstance(x, Term) else Term("constant", attrs=(float(x),))


def steps(results: Iterable[Term]) -> list[Term]:
    """All that these are made from, and they themselves, each after its operands."""
    found: dict[Term, None] = {}

    def visit(term: Term) -> None:
        if term not in found:
            for arg in term.args:
                visit(arg)
            found[term] = None

    for result in results:
        visit(result)
    return list(found)


def readers(results: Sequence[Term]) -> Counter[Term]:
    return Counter([*results, *(arg for term in steps(results) for arg in term.args)])


def substituted(results: Sequence[Term], old: Term, new: Term) -> tuple[Term, ...]:
    changed = {old: new}
    for term in steps(results):
        if term != old and any(arg in changed for arg in term.args):
            changed[term] = Term(term.name, *(changed.get(x, x) for x in term.args), attrs=term.attrs)
    return tuple(changed.get(x, x) for x in results)
