"""Users' patterns, applied to Dynamo's graph, so that autograd differentiates the replacement."""

import contextlib
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import example, in_order, is_transformed, with_blocks
from coda_compile.passes.patterns import near_misses, registry
from coda_compile.passes.patterns.matching import Match, Matcher, value_of
from coda_compile.passes.patterns.recording import on_tensors, record, results_of
from coda_compile.passes.patterns.registry import Pattern
from coda_compile.passes.patterns.sites import Site
from coda_compile.passes.patterns.spelling import name_of
from coda_compile.torch_internals import FakeTensor, autocast_calls, real_tensors

_MOST_TRIES = 8  # of the ways in which one call can end a match


def apply_patterns(graph: Graph, context: Context) -> None:
    if registry.registered:
        with _unused_results(graph):
            _apply(graph, context)


def _apply(graph: Graph, context: Context) -> None:
    is_inside_a_transform = is_transformed(graph)
    taken: set[Node] = set()  # by a match, whether it was replaced or not
    for pattern in registry.registered:
        declined: dict[Node, str] = {}
        for node in _calls(graph):
            found = () if node._erased else Matcher(exact=False).matches(pattern.outlines[0], node, {})
            for match in itertools.islice(found, _MOST_TRIES):
                taken.update(match.calls)
                try:
                    if is_inside_a_transform:
                        raise Decline("does not apply under forward mode or torch.func")
                    with _autocasts_at(graph, node):
                        taken.update(_replace(pattern, match, node, context))
                    break
                except Decline as decline:
                    declined.setdefault(node, f"the pattern {pattern.name} {decline}")
        for node in (x for x in declined if not x._erased):
            context.declined(node, declined[node])
    for pattern in registry.registered if context.is_watched else ():
        near_misses.report_near_misses(pattern, _calls(graph), set(taken), context)


def _calls(graph: Graph) -> list[Node]:
    return [node for block, _ in with_blocks(graph) for node in block.nodes if node.op.startswith("call")]


@contextlib.contextmanager
def _unused_results(graph: Graph) -> Iterator[None]:
    """Dynamo drops the node for a part of a tuple that nothing uses, and a pattern may return that part."""
    names = {name_of(node) for pattern in registry.registered for node in pattern.outlines[0].nodes}
    added = []
    for call in (x for x in _calls(graph) if name_of(x) in names and isinstance(example(x), (tuple, list))):
        used = [user.args[1] for user in call.users if nodes.is_getitem(user)]
        for index in (index for index in range(len(example(call))) if index not in used):
            with call.graph.inserting_after(call):
                added.append(call.graph.call_function(operator.getitem, (call, index)))
            added[-1].meta = call.meta | {"example_value": example(call)[index]}
    yield
    for node in (x for x in added if not x._erased and not x.users):
        node.graph.erase_node(node)
        node.graph.owning_module.recompile()


@contextlib.contextmanager
def _autocasts_at(graph: Graph, call: Node) -> Iterator[None]:
    """Those that the graph itself has entered."""
    entered: list[Any] = []
    for node, _ in itertools.takewhile(lambda x: x[0] is not call, in_order(graph)):
        if node.target in autocast_calls:
            entered = [*entered, node.args] if node.target is autocast_calls[0] else entered[:-1]
    with contextlib.ExitStack() as stack:
        for arguments in entered:
            stack.enter_context(torch.autocast(*arguments))
        yield


def _replace(pattern: Pattern, outlined: Match, last: Node, context: Context) -> list[Node]:
    """Returns the new nodes. A `Decline` ends a sentence about the pattern."""
    outline = pattern.outlines[0]
    arguments = [outlined.binding[x] for x in outline.find_nodes(op="placeholder")]
    inputs, given = [x for x in arguments if torch.is_tensor(value_of(x))], list(map(value_of, arguments))
    roots = [outlined.binding[x] for x in results_of(outline)]
    search, replacement = sides = _recorded(pattern, given)
    known = dict(zip(search.find_nodes(op="placeholder"), inputs)) | dict(zip(results_of(search), roots))
    match = _exact_match(search, last, known)
    roots = [match.binding[x] for x in results_of(search)]
    if not all(map(_is_alike, roots, results_of(replacement))):
        raise Decline("has sides that differ in shape or type for these inputs")
    site = Site(match.calls, inputs, roots)
    site.check()
    with real_tensors():
        if doubt := pattern.doubt_about(given, sides):
            raise Decline(doubt)
    added = site.replace(replacement)
    context.rewrote(last, pattern.name, f"a registered pattern, {pattern.evidence}")
    return added


def _recorded(pattern: Pattern, arguments: list[Any]) -> list[Graph]:
    """Both sides, at the model's sizes."""
    tensors: list[Any] = list(filter(torch.is_tensor, arguments))
    if not all(isinstance(x, FakeTensor) for x in tensors):
        raise Decline("does not apply to tensor subclasses")
    try:
        with tensors[0].fake_mode, torch.no_grad():
            return [record(on_tensors(x, arguments), tensors) for x in (pattern.search, pattern.replace)]
    except Exception as error:
        raise Decline(f"raises {error!r} for the model's inputs") from error


def _exact_match(search: Graph, last: Node, known: dict[Node, Node]) -> Match:
    for match in Matcher(exact=True).matches(search, last, known):
        # `2` equals `2.0`, and `[0, 1]` equals `(0, 1)`, but their results may differ.
        if all(_is_alike(own, x) for own, x in match.binding.items() if torch.is_tensor(example(own))):
            return match
    missed = near_misses.closest(x for x in Matcher(True, 0).matches(search, last, known) if x.differences)
    raise Decline(near_misses.in_words(missed) if missed else "makes other calls for the model's inputs")


def _is_alike(first: Node, second: Node) -> bool:
    x, y = example(first), example(second)
    return (
        torch.is_tensor(y)
        and (x.dtype, x.device) == (y.dtype, y.device)
        and nodes.same_shape(x.shape, y.shape)
    )
