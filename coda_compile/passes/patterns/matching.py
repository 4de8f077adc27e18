"""Finding a pattern's calls in Dynamo's graph, as they are or with a few differences."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.patterns import spelling
from coda_compile.passes.patterns.proofs.sides import tensors_in
from coda_compile.passes.patterns.recording import results_of

_SYMBOLIC = (torch.SymInt, torch.SymFloat)
_NEAREST = 64  # nodes among which the other results of a near miss are sought


@dataclass(frozen=True)
class Match:
    binding: dict[Node, Any]  # from a pattern's nodes to the graph's, or to numbers
    differences: tuple[tuple[Node, Node], ...] = ()  # the pattern's node, and what the graph has there
    edits: int = 0  # how many of those are more than other arguments

    @property
    def calls(self) -> list[Node]:
        return sorted({x for own, x in self.binding.items() if own.op != "placeholder"})

    def binds(self, own: Node, other: Any) -> Match:
        return replace(self, binding=self.binding | {own: other})

    def differs(self, own: Node, other: Node, edits: int) -> Match:
        return Match(self.binding, (*self.differences, (own, other)), self.edits + edits)


@dataclass(frozen=True)
class Matcher:
    """Unless it is `exact`, literals are not compared, since they may follow from the sizes.

    With a number of `edits`, calls may differ in their arguments, and so many be changed, added or left out.
    """

    exact: bool
    edits: int | None = None

    def matches(self, side: Graph, last: Node, known: dict[Node, Any]) -> Iterator[Match]:
        """`last` stands for the result that the pattern makes last. `known` may hold inputs and results."""
        results = sorted(results_of(side), reverse=True)
        start = Match({own: x for own, x in known.items() if own not in results})
        for match in self._node(results[0], last, start):
            yield from self._other_results(results[1:], [last], known, match)

    def _other_results(
        self, results: Sequence[Node], taken: list[Node], known: dict[Node, Any], match: Match
    ) -> Iterator[Match]:
        if not results:
            yield match
            return
        nearby = itertools.islice(_nearest_first(taken[0]), None if self.edits is None else _NEAREST)
        found = match.binding.get(results[0], known.get(results[0]))
        for candidate in [found] if found else nearby:
            for more in self._node(results[0], candidate, match) if candidate not in taken else ():
                yield from self._other_results(results[1:], [*taken, candidate], known, more)

    def _node(self, own: Node, other: Node, match: Match) -> Iterator[Match]:
        may_edit = self.edits is not None and match.edits < self.edits
        if own in match.binding:
            if match.binding[own] is other:
                yield match
            elif may_edit:
                yield match.differs(own, other, 1)
        elif own.op == "placeholder":
            yield from [match.binds(own, other)] if torch.is_tensor(example(other)) else ()
        elif spelling.name_of(own) == spelling.name_of(other):
            yield from self._call(own, other, match.binds(own, other))
        elif may_edit:
            yield from self._edited(own, other, match.differs(own, other, 1))

    def _call(self, own: Node, other: Node, match: Match) -> Iterator[Match]:
        theirs = spelling.arguments_of(other)
        for ours in spelling.orders_of(own):
            pairs = [(x, theirs.get(place)) for place, x in ours.items() if _is_operand(x)]
            has_operands = all(_is_operand(x) for _, x in pairs)
            if has_operands and (agreed := self._numbers(ours, theirs, match)):
                yield from self._pairs(pairs, agreed)
            elif self.edits is not None and len(pairs) <= len(operands := _operands(other)):
                pairs = pairs if has_operands else list(zip(_operands(own), operands))
                yield from self._pairs(pairs, match.differs(own, other, 0))

    def _numbers(self, ours: dict[Any, Any], theirs: dict[Any, Any], match: Match) -> Match | None:
        if self.exact and ours.keys() != theirs.keys():
            return None
        for place, own in ours.items():
            other = theirs.get(place)
            if isinstance(own, Node) and not _is_operand(own):
                is_number = type(value_of(other)) in (int, float, *_SYMBOLIC)
                if not is_number or not _is_same_literal(match.binding.get(own, other), other):
                    return None
                match = match.binds(own, other)
            elif self.exact and not isinstance(own, Node) and not _is_same_literal(own, other):
                return None
        return match

    def _edited(self, own: Node, other: Node, match: Match) -> Iterator[Match]:
        """The graph has another call here, one more, or one less."""
        ours, theirs = _operands(own), _operands(other)
        if theirs and len(ours) <= len(theirs):
            yield from self._pairs(list(zip(ours, theirs)), match.binds(own, other))
        if len(theirs) == 1:
            yield from self._node(own, theirs[0], match)
        if len(ours) == 1:
            yield from self._node(ours[0], other, match)

    def _pairs(self, pairs: Sequence[tuple[Node, Any]], match: Match) -> Iterator[Match]:
        if not pairs:
            yield match
            return
        for more in self._node(*pairs[0], match):
            yield from self._pairs(pairs[1:], more)


def value_of(argument: Any) -> Any:
    return example(argument) if isinstance(argument, Node) else argument


def _nearest_first(node: Node) -> Iterator[Node]:
    def walk(step: Node, direction: str) -> Iterator[Node]:
        while (step := getattr(step, direction)).op != "root":
            yield step

    for pair in itertools.zip_longest(walk(node, "prev"), walk(node, "next")):
        yield from filter(None, pair)


def _is_operand(argument: Any) -> bool:
    """Whether it is a tensor, or a tuple of them."""
    return isinstance(argument, Node) and bool(tensors_in(example(argument)))


def _operands(call: Node) -> list[Node]:
    return list(filter(_is_operand, spelling.arguments_of(call).values()))


def _is_same_literal(own: Any, other: Any) -> bool:
    if _is_operand(other):
        return False
    values = value_of(own), value_of(other)
    if not any(isinstance(x, _SYMBOLIC) for x in values):
        return bool(values[0] == values[1])
    return all(isinstance(x, (int, float, *_SYMBOLIC)) for x in values) and nodes.same(*values)
