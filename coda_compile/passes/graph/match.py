"""Patterns that look like the arithmetic they match, and see through casts and views.

    (full("x") - row("mean")).match(node)  ->  {"x": ..., "mean": ...} or None

Sums and products match in either order. A name that occurs twice must be the same value both times.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from coda_compile.passes.graph import broadcasts, nodes, tags
from coda_compile.passes.graph.nodes import aten

Found = dict[str, Any]


class Pattern:
    def match(self, node: Node) -> Found | None:
        return next(self.bind(node, nodes.shape(node), {}), None) if nodes.is_tensor(node) else None

    def bind(self, operand: Any, sizes: Sequence[nodes.Size], found: Found) -> Iterator[Found]:
        """Each way to extend `found`. `sizes` are those of the operand's user."""
        raise NotImplementedError

    def named(self, name: str) -> Pattern:
        return self.that(value(name))

    def that(self, other: Pattern) -> Pattern:
        """Both at once."""
        return _Both(self, other)

    def __or__(self, other: Pattern) -> Pattern:
        return _Either(self, other)

    def __add__(self, other: Pattern) -> Pattern:
        return call(aten.add, self, other)

    def __sub__(self, other: Pattern) -> Pattern:
        return call(aten.sub, self, other)

    def __mul__(self, other: Pattern) -> Pattern:
        return call(aten.mul, self, other)


@dataclass(frozen=True)
class _Value(Pattern):
    name: str
    kind: broadcasts.Kind | None

    def bind(self, operand: Any, sizes: Sequence[nodes.Size], found: Found) -> Iterator[Found]:
        if self.kind:
            factor = broadcasts.classify(operand, sizes, by_sample=self.kind == "sample")
            if not factor or factor.kind != self.kind:
                return
            operand = factor.value
        if not nodes.is_tensor(operand):
            return
        if nodes.origin(found.get(self.name, operand)) is nodes.origin(operand):
            yield {self.name: operand} | found


@dataclass(frozen=True)
class _Both(Pattern):
    first: Pattern
    second: Pattern

    def bind(self, operand: Any, sizes: Sequence[nodes.Size], found: Found) -> Iterator[Found]:
        for partial in self.first.bind(operand, sizes, found):
            yield from self.second.bind(operand, sizes, partial)


@dataclass(frozen=True)
class _Either(Pattern):
    first: Pattern
    second: Pattern

    def bind(self, operand: Any, sizes: Sequence[nodes.Size], found: Found) -> Iterator[Found]:
        yield from self.first.bind(operand, sizes, found)
        yield from self.second.bind(operand, sizes, found)


@dataclass(frozen=True)
class _Inside(Pattern):
    unwrap: Callable[[Node], Node | None]
    inner: Pattern

    def bind(self, operand: Any, sizes: Sequence[nodes.Size], found: Found) -> Iterator[Found]:
        if nodes.is_tensor(operand) and (node := self.unwrap(nodes.origin(operand))):
            yield from self.inner.bind(node, nodes.shape(node), found)


@dataclass(frozen=True)
class _Call(Pattern):
    operator: Any
    operands: tuple[Pattern, ...]

    def bind(self, operand: Any, sizes: Sequence[nodes.Size], found: Found) -> Iterator[Found]:
        node = nodes.origin(operand) if nodes.is_tensor(operand) else None
        if not node or not nodes.is_float_arithmetic(node, self.operator) or tags.GEMM_RESULT in node.meta:
            return
        if nodes.is_op(node, *nodes.REDUCTIONS) and not nodes.reduces_last(node, self.operator):
            return
        commutes = self.operator in (aten.add, aten.mul)
        for arguments in (node.args, node.args[::-1]) if commutes else (node.args,):
            partials = [found]
            for pattern, argument in zip(self.operands, arguments):
                partials = [x for known in partials for x in pattern.bind(argument, nodes.shape(node), known)]
            yield from partials


def value(name: str) -> Pattern:
    """Any tensor."""
    return _Value(name, None)


def full(name: str) -> Pattern:
    """An operand [M, N] that is as large as its user."""
    return _Value(name, "full")


def row(name: str) -> Pattern:
    """An operand [M, 1]."""
    return _Value(name, "row")


def column(name: str) -> Pattern:
    """An operand [N]."""
    return _Value(name, "column")


def sample(name: str) -> Pattern:
    """An operand [B, 1, N] of a user [B, S, N]."""
    return _Value(name, "sample")


def call(operator: Any, *operands: Pattern) -> Pattern:
    """A float operator without keywords. A reduction must run over the last dimension alone."""
    return _Call(operator, operands)


def inside(unwrap: Callable[[Node], Node | None], inner: Pattern) -> Pattern:
    """A node from which `unwrap` gets one that matches."""
    return _Inside(unwrap, inner)
