"""Users' patterns, applied to Dynamo's graph, so that autograd differentiates the replacement."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.multiprocessing.reductions import StorageWeakRef

from coda_compile.passes.analysis import writes
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import example, is_transformed, with_blocks
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.patterns import registry
from coda_compile.passes.patterns.recording import record
from coda_compile.passes.patterns.registry import Pattern
from coda_compile.torch_internals import real_tensors

Binding = dict[Node, Node]  # from a pattern's nodes to the graph's
_SYNONYMS = {"truediv": "div", "true_divide": "div", "multiply": "mul", "subtract": "sub", "negative": "neg"}
_COMMUTATIVE = ("add", "mul")
_CONTIGUOUS: dict[str, Any] = {"memory_format": torch.contiguous_format}
_IN_PLACE = ("setitem", "iadd", "isub", "imul", "itruediv", "ipow", "iand", "ior")


def apply_patterns(graph: Graph, context: Context) -> None:
    for pattern in registry.registered:
        for node in [node for block, _ in with_blocks(graph) for node in block.nodes]:
            # Numbers may follow from the sizes, so the outline is matched without them.
            if binding := next(_bindings(_root(pattern.outlines[0]), node, {}, exact=False), None):
                with context.attempt(node):
                    if is_transformed(graph):
                        raise Decline(
                            f"the pattern {pattern.name} does not apply under forward mode or torch.func"
                        )
                    inputs = [binding[x] for x in pattern.outlines[0].find_nodes(op="placeholder")]
                    _replace(pattern, node, inputs, context)


def _root(outline: Graph) -> Node:
    return outline.output_node().all_input_nodes[0]


def _replace(pattern: Pattern, root: Node, inputs: list[Node], context: Context) -> None:
    examples = list(map(example, inputs))
    try:
        with examples[0].fake_mode, torch.no_grad():
            search, replacement = record(pattern.search, examples), record(pattern.replace, examples)
    except (RuntimeError, ValueError, IndexError):
        return  # the pattern is not about tensors of these shapes
    known = dict(zip(search.find_nodes(op="placeholder"), inputs))
    binding = next(_bindings(_root(search), root, known, exact=True), None)
    if not binding:
        return
    old, new = (example(_root(side)) for side in (search, replacement))
    if old.dtype != new.dtype or not nodes.same_shape(old.shape, new.shape):
        raise Decline(f"the sides of the pattern {pattern.name} differ in shape or type for these inputs")
    step, between = min(node for own, node in binding.items() if own not in known), []
    while step is not root:
        if _changes_state(step := step.next):
            raise Decline(f"{step.name} changes state in the middle of the pattern {pattern.name}")
        between += [] if step in binding.values() else [step]
    if writer := writes.first_write(between, binding.values()):
        raise Decline(f"{writer.name} may change a tensor in the middle of the pattern {pattern.name}")
    if _is_view_of_input(search):
        raise Decline(f"the pattern {pattern.name} gives a view of an input, and a replacement would not")
    with real_tensors():
        if doubt := pattern.doubt_about(examples):
            raise Decline(f"the pattern {pattern.name} {doubt}")
    context.rewrote(root, pattern.name, f"a registered pattern, {pattern.evidence}")
    result = _insert(replacement, inputs, root)
    if _is_view_of_input(replacement) or not nodes.same_shape(new.stride(), example(root).stride()):
        result = _copied_like(result, root)
    result.meta["example_value"] = example(root)
    root.replace_all_uses_with(result)
    for node in sorted({node for own, node in binding.items() if own not in known}, reverse=True):
        if not node.users:
            node.graph.erase_node(node)
    root.graph.owning_module.recompile()


def _is_view_of_input(side: Graph) -> bool:
    result, *inputs = (
        StorageWeakRef(example(node).untyped_storage())
        for node in (_root(side), *side.find_nodes(op="placeholder"))
    )
    return result in inputs


def _copied_like(result: Node, root: Node) -> Node:
    """Later code may view a result or change it in place. Inductor drops a copy that is not needed."""
    order = nodes.memory_order(example(root))
    steps = [("permute", (order,), {}), ("clone", (), _CONTIGUOUS), ("permute", (inverse(order),), {})]
    with root.graph.inserting_before(root):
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


def _insert(replacement: Graph, inputs: list[Node], before: Node) -> Node:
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
            copies[node].meta = before.meta | node.meta
    return copies[_root(replacement)]


def _spelling(node: Node) -> tuple[str, tuple[Any, ...], dict[str, Any]]:
    """The same for `x * y`, `x.mul(y)` and `torch.mul(x, y)`, and with or without default arguments."""
    args, kwargs = node.args, dict(node.kwargs)
    packet = getattr(node.target, "overloadpacket", node.target)
    if qualified := getattr(packet, "_qualified_op_name", None):
        return qualified.removeprefix("aten::"), args, kwargs
    name = nodes.op_name(node)
    if name.startswith("__r") and name not in ("__repr__", "__rshift__"):
        return _SYNONYMS.get(name[3:-2], name[3:-2]), args[::-1], kwargs
    # A function written in Python passes all its arguments on to the recorder, and Dynamo keeps the caller's.
    function = getattr(torch.Tensor, name, None) if node.op == "call_method" else node.target
    if inspect.isfunction(function) and not name.startswith("__"):
        signature = inspect.signature(function)
        bound = signature.bind(*args, **kwargs).arguments
        defaults = {key: parameter.default for key, parameter in signature.parameters.items()}
        args = tuple(value for key, value in bound.items() if defaults[key] is inspect.Parameter.empty)
        kwargs = {key: x for key, x in bound.items() if defaults[key] not in (inspect.Parameter.empty, x)}
    is_torch = node.op == "call_method" or str(getattr(node.target, "__module__", "")).startswith(
        ("torch", "_operator")
    )
    name = name.removeprefix("__").removesuffix("__")
    return _SYNONYMS.get(name, name) if is_torch else f"{name} {id(node.target)}", args, kwargs


def _bindings(own: Any, other: Any, binding: Binding, exact: bool) -> Iterator[Binding]:
    """Each way to extend a binding so that a part of the pattern matches a part of the graph."""
    if isinstance(own, Node):
        yield from _node_bindings(own, other, binding, exact) if isinstance(other, Node) else ()
    elif isinstance(own, slice) and isinstance(other, slice):
        yield from _bindings(
            (own.start, own.stop, own.step), (other.start, other.stop, other.step), binding, exact
        )
    elif isinstance(own, (tuple, list)):
        if isinstance(other, (tuple, list)) and len(own) == len(other):
            for first in _bindings(own[0], other[0], binding, exact) if own else ():
                yield from _bindings(own[1:], other[1:], first, exact)
            yield from () if own else [binding]
    else:
        value = example(other) if isinstance(other, Node) else other
        if not isinstance(value, torch.Tensor) and (not exact or _is_same_literal(own, value)):
            yield binding


def _node_bindings(own: Node, other: Node, binding: Binding, exact: bool) -> Iterator[Binding]:
    if own in binding:
        yield from [binding] if binding[own] is other else ()
    elif own.op == "placeholder":
        yield from [binding | {own: other}] if isinstance(example(other), torch.Tensor) else ()
    elif other.op in ("call_function", "call_method") and not other._erased:
        (name, args, kwargs), (other_name, other_args, other_kwargs) = _spelling(own), _spelling(other)
        if name == other_name and kwargs.keys() == other_kwargs.keys():
            keywords = [[given[key] for key in kwargs] for given in (kwargs, other_kwargs)]
            for order in (args, args[::-1]) if name in _COMMUTATIVE and not kwargs else (args,):
                yield from _bindings(
                    (order, keywords[0]), (other_args, keywords[1]), binding | {own: other}, exact
                )


def _is_same_literal(own: Any, other: Any) -> bool:
    is_symbolic = any(isinstance(x, (torch.SymInt, torch.SymFloat)) for x in (own, other))
    if is_symbolic and all(isinstance(x, (int, float, torch.SymInt, torch.SymFloat)) for x in (own, other)):
        return nodes.same(own, other)
    return not is_symbolic and bool(own == other)
