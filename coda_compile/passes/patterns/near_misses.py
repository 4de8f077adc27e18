"""Telling the user where a model nearly makes a pattern's calls, and what differs first."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from torch.fx import Node, map_arg

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.patterns.matching import Match, Matcher, value_of
from coda_compile.passes.patterns.proofs.sides import tensors_in
from coda_compile.passes.patterns.registry import Pattern

_MOST_EDITS, _MOST_COMPARED = 2, 64


def report_near_misses(pattern: Pattern, calls: Sequence[Node], taken: set[Node], context: Context) -> None:
    """Where most of the pattern's calls agree, and none is `taken` by a match or a closer miss."""
    outline = pattern.outlines[0]
    count = sum(node.op.startswith("call") and not nodes.is_getitem(node) for node in outline.nodes)
    for edits in range(min(_MOST_EDITS, max(count - 1, 0) // 2) + 1):
        for node in (x for x in reversed(calls) if x not in taken):
            matches = itertools.islice(Matcher(False, edits).matches(outline, node, {}), _MOST_COMPARED)
            if match := closest(x for x in matches if x.differences and taken.isdisjoint(x.calls)):
                taken.update(match.calls)
                context.declined(min(match.differences)[1], f"the pattern {pattern.name} {in_words(match)}")


def closest(matches: Iterable[Match]) -> Match | None:
    return min(itertools.islice(matches, _MOST_COMPARED), key=lambda x: len(x.differences), default=None)


def in_words(match: Match) -> str:
    """The end of a sentence about the pattern."""
    own, other = min(match.differences)
    wanted = "the same tensor again" if own.op == "placeholder" else _shown(own, match)
    return f"nearly matches: it has {wanted} where the model has {_shown(other, match)}"


def _shown(call: Node, match: Match) -> str:
    def short(node: Node) -> Any:
        return ... if tensors_in(value_of(node)) else value_of(match.binding.get(node, node))

    if not call.op.startswith("call"):
        return "an input"
    args, kwargs = map_arg(call.args, short), map_arg(call.kwargs, short)
    arguments = [*map(repr, args), *(f"{name}={x!r}" for name, x in kwargs.items())]
    return f"{nodes.op_name(call)}({', '.join(arguments).replace('Ellipsis', '...')})"
