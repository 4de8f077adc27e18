"""Users' patterns, applied to Dynamo's graph, so that autograd differentiates the replacement."""

from collections import Counter
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from coda_compile.passes.analysis import writes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import example, is_transformed, with_blocks
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.patterns import registry
from coda_compile.passes.patterns.matching import Matcher, results_of
from coda_compile.passes.patterns.recording import on_tensors, record
from coda_compile.passes.patterns.registry import Pattern
from coda_compile.torch_internals import real_tensors

_CONTIGUOUS: dict[str, Any] = {"memory_format": torch.contiguous_format}
_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior")


def apply_patterns(graph: Graph, context: Context) -> None:
    for pattern in registry.registered:
        outline = pattern.outlines[0]
        for node in [node for block, _ in with_blocks(graph) for node in block.nodes]:
            # Numbers may follow from the sizes, so the outline is matched without them.
            binding = (matcher := Matcher(exact=False)).match(outline, node, {})
            with context.attempt(node):
                if not binding:
                    _decline_near_miss(pattern, matcher)
                elif is_transformed(graph):
                    raise Decline(
                        f"the pattern {pattern.name} does not apply under forward mode or torch.func"
                    )
                else:
                    _replace(
                        pattern, node, [binding[x] for x in outline.find_nodes(op="placeholder")], context
                    )


def _decline_near_miss(pattern: Pattern, matcher: Matcher) -> None:
    """If at least half of its calls agree."""
    calls = sum(node.op.startswith("call") for node in pattern.outlines[0].nodes)
    if matcher.furthest and 2 * matcher.furthest[0] >= calls:
        _, own, other = matcher.furthest
        difference = f"it has {_shown(own)} where the model has {_shown(other)}"
        raise Decline(f"the pattern {pattern.name} nearly matches: {difference}")


def _shown(value: Any) -> str:
    def short(x: Any) -> str:
        return "..." if isinstance(x, Node) else repr(x)

    if not isinstance(value, Node):
        return repr(value)
    arguments = [*map(short, value.args), *(f"{name}={short(x)}" for name, x in value.kwargs.items())]
    return f"{nodes.op_name(value)}({', '.join(arguments)})" if value.op.startswith("call") else "an input"


def _replace(pattern: Pattern, last: Node, arguments: list[Any], context: Context) -> None:
    inputs, given = [x for x in arguments if isinstance(x, Node)], map_arg(arguments, example)
    examples = list(map(example, inputs))
    try:
        with examples[0].fake_mode, torch.no_grad():
            search, replacement = (
                record(on_tensors(side, given), examples) for side in (pattern.search, pattern.replace)
            )
    except (RuntimeError, ValueError, IndexError):
        return  # the pattern is not about tensors of these shapes
    known = dict(zip(search.find_nodes(op="placeholder"), inputs))
    if not (binding := (matcher := Matcher(exact=True)).match(search, last, known)):
        return _decline_near_miss(pattern, matcher)
    calls, roots = (
        sorted({x for own, x in binding.items() if own not in known}),
        [binding[x] for x in results_of(search)],
    )
    for old, new in zip(*(map(example, results_of(side)) for side in (search, replacement))):
        if old.dtype != new.dtype or not nodes.same_shape(old.shape, new.shape):
            raise Decline(f"the sides of the pattern {pattern.name} differ in shape or type for these inputs")
    _check_nothing_changes(pattern, calls, inputs)
    if _shared_results(search) or len(set(roots)) < len(roots):
        raise Decline(
            f"the pattern {pattern.name} gives a view of an input or a result, and a replacement would not"
        )
    # The replacement makes all its results at once.
    place = min([calls[-1], *(x for root in roots for x in root.users if x not in calls)])
    if not all(x < place for x in inputs):
        raise Decline(f"a result of the pattern {pattern.name} is used before one of its inputs is made")
    with real_tensors():
        if doubt := pattern.doubt_about(given):
            raise Decline(f"the pattern {pattern.name} {doubt}")
    context.rewrote(last, pattern.name, f"a registered pattern, {pattern.evidence}")
    shared = _shared_results(replacement)
    for root, own, result in zip(roots, results_of(replacement), _insert(replacement, inputs, place, last)):
        if own in shared or not nodes.same_shape(example(own).stride(), example(root).stride()):
            result = _copied_like(result, root, place)
        result.meta["example_value"] = example(root)
        root.replace_all_uses_with(result, lambda user: user not in calls or not user < place)
    for node in reversed(calls):
        if not node.users:
            node.graph.erase_node(node)
    last.graph.owning_module.recompile()


def _check_nothing_changes(pattern: Pattern, calls: list[Node], inputs: list[Node]) -> None:
    step, between = calls[0], []
    while step is not calls[-1]:
        if _changes_state(step := step.next):
            raise Decline(f"{step.name} changes state in the middle of the pattern {pattern.name}")
        between += [] if step in calls else [step]
    if writer := writes.first_write(between, [*inputs, *calls]):
        raise Decline(f"{writer.name} may change a tensor in the middle of the pattern {pattern.name}")


def _shared_results(side: Graph) -> list[Node]:
    """Those whose memory is also an input's, or another result's."""
    everything = [*side.find_nodes(op="placeholder"), *results_of(side)]
    counts = Counter(memory for node in everything for memory in writes.storages(example(node)))
    return [x for x in results_of(side) if any(counts[memory] > 1 for memory in writes.storages(example(x)))]


def _copied_like(result: Node, root: Node, place: Node) -> Node:
    """Later code may view a result or change it in place. Inductor drops a copy that is not needed."""
    order = nodes.memory_order(example(root))
    steps = [("permute", (order,), {}), ("clone", (), _CONTIGUOUS), ("permute", (inverse(order),), {})]
    with root.graph.inserting_before(place):
        for name, args, kwargs in steps:
            value = getattr(example(result), name)(*args, **kwargs)
            result = root.graph.call_method(name, (result, *args), kwargs)
            result.meta = root.meta | {"example_value": value}
    return result


def _changes_state(node: Node) -> bool:
    name = nodes.op_name(node)
    is_in_place = (
        name in _IN_PLACE or (name.endswith("_") and not name.endswith("__")) or node.kwargs.get("inplace")
    )
    return node.op.startswith("call") and bool(is_in_place or "out" in node.kwargs or example(node) is None)


def _insert(replacement: Graph, inputs: list[Node], before: Node, like: Node) -> list[Node]:
    graph, copies = before.graph, dict(zip(replacement.find_nodes(op="placeholder"), inputs))

    def translated(value: Any) -> Any:
        if not isinstance(value, torch.SymInt):
            return copies[value] if isinstance(value, Node) else value
        for source in inputs:
            for dim, size in enumerate(example(source).shape):
                if nodes.same(size, value):
                    return graph.call_method("size", (source, dim))
        raise Decline("the replacement needs a changing size that none of its inputs has")

    with graph.inserting_before(before):
        for node in (node for node in replacement.nodes if node.op.startswith("call")):
            args, kwargs = map_aggregate((node.args, node.kwargs), translated)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs)
            copies[node].meta = like.meta | node.meta
    return [copies[x] for x in results_of(replacement)]
