"""Tensors that others may overwrite between the forward and the backward pass: inputs and outputs.

The rules have the backward pass read tensors that eager's does not, such as a bias or the logits. Version
counters miss many writes, so it reads private copies instead. Inductor drops each copy that is not saved.
"""

import operator
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import grouped, nodes, saving, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, refresh_views, replace
from coda_compile.passes.graph.nodes import arg, aten, fake, is_backward, is_op

COPIED = "the backward pass reads an input that eager's does not, so it gets a copy"


@dataclass(frozen=True)
class ReadByEager:
    """What the backward pass reads before any rule has run. Changing that breaks eager's gradients too."""

    inputs: frozenset[str]  # by name
    outputs: frozenset[int]  # by position


def note_eager_reads(graph: Graph, context: Context) -> None:
    if not (grouped.has_our_gemms(graph, context) or any(map(nodes.is_attention, graph.nodes))):
        return
    read = {
        tensor
        for node in graph.nodes
        if is_backward(node) or saving.is_recomputed(node)
        if not is_op(node, *nodes.SIZE_READERS)
        for tensor in nodes.tensor_inputs(node)
        if not _is_copied_by_attention(tensor, node)
    }
    storages = set(map(nodes.storage, read))
    outputs = [
        i for i, x in enumerate(_results(graph)) if nodes.is_tensor(x) and nodes.storage(x) in storages
    ]
    # Where eager keeps a cast of an input, Inductor keeps the input itself, and so do we.
    inputs = frozenset(_before_casts(tensor).name for tensor in read)
    if private := context.boundary:  # nobody else can write to these
        inputs |= {name for name, place in nodes.input_positions(graph).items() if place in private.inputs}
        outputs += [own for own, place in nodes.output_positions(graph).items() if place in private.outputs]
    graph.output_node().meta[tags.READ_BY_EAGER] = ReadByEager(inputs, frozenset(outputs))


def protect_from_writes(graph: Graph, context: Context) -> None:
    notes = graph.output_node().meta
    read = notes.pop(tags.READ_BY_EAGER, None)
    if any(map(is_backward, graph.nodes)):
        # Under a budget, Inductor too recomputes from any input.
        _copy_inputs(graph, read.inputs if read and tags.ORIGINAL_GRAPH not in notes else None)
        if read:
            _copy_outputs(graph, read.outputs)


def _is_copied_by_attention(tensor: Node, reader: Node) -> bool:
    """Whether this may be a mask that eager's attention converts, or a key or value that it repeats."""
    if not nodes.is_attention(reader) or fake(tensor).dim() != 4:
        return False
    return fake(tensor).dtype == torch.bool or not nodes.same(
        nodes.shape(tensor)[1], nodes.shape(nodes.tensor_inputs(reader)[0])[1]
    )


def _before_casts(node: Node) -> Node:
    return nodes.strip(node, lambda x: is_op(x, *nodes.VIEWS, aten.detach) or nodes.is_float_cast(x))


def _results(graph: Graph) -> list[Node]:
    return list(arg(graph.output_node(), 0))


def _copy_inputs(graph: Graph, exempt: frozenset[str] | None) -> None:
    """Readers get a copy of each input that is not exempt. With None, only of those that the graph writes."""
    writes = nodes.find(graph, aten.copy_.default)
    written = {arg(write, 0) for write in writes if not is_backward(write)}
    # An input that needs a gradient is overwritten after the graph, with one of its outputs.
    later = [getattr(role, "mutated_input", None) for role in graph.output_node().meta.get("desc", ())]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for source in filter(nodes.is_tensor, graph.find_nodes(op="placeholder")):
        is_exposed = exempt is not None and source.name not in exempt and _may_be_read_again(source)
        if is_exposed or source in written or source.meta.get("desc", source) in later:
            readers = {user for user in source.users if user.op != "output" and user not in writes}
            copy = _copy(Emitter(first, source), source)
            source.replace_all_uses_with(copy, readers.__contains__)
            refresh_views([copy])


def _copy(emit: Emitter, source: Node) -> Node:
    """Of each element once, however the input is expanded."""
    distinct = source
    for dim, (size, stride) in enumerate(zip(nodes.shape(source), fake(source).stride())):
        if nodes.same(stride, 0) and not nodes.same(size, 1):
            distinct = emit.slice(distinct, dim, 0, 1)
    copy = emit(aten.clone.default, distinct)
    copy.meta |= saving.SAVED | {tags.REASON: COPIED}
    return emit.expand(copy, nodes.shape(source))


def _may_be_read_again(source: Node) -> bool:
    ends = [] if nodes.is_tangent(source) else list(nodes.users_through(source, _may_run_again))
    # A copy closes the gaps between an input's elements.
    if not nodes.is_dense(source) and any(is_op(x, *nodes.STRIDE_READERS) for x in ends):
        return False
    # A copy must not come between an input and a view of it that the caller gets.
    return any(map(is_backward, ends)) and all(user.op != "output" for user in nodes.consumers(source))


def _copy_outputs(graph: Graph, exempt: frozenset[int]) -> None:
    """The caller gets a copy of each result, so that it shares no memory with what is saved."""
    results, copies = _results(graph), dict[Node, Node]()

    def copied(node: Node) -> Node:
        if node not in copies:
            emit = Emitter(node.next, node)
            saving.forget(emit.tags)
            if nodes.is_view(node):
                copies[node] = emit(node.target, copied(arg(node, 0)), *node.args[1:], **node.kwargs)
            else:
                copies[node] = emit(aten.clone.default, node)
        return copies[node]

    for position, result in enumerate(results):
        if position not in exempt and nodes.is_tensor(result) and not is_backward(result):
            source = nodes.without_views(result)
            if source.op == "call_function" and nodes.is_dense(source) and _may_be_saved(source):
                results[position] = copied(result)
    graph.output_node().update_arg(0, type(arg(graph.output_node(), 0))(results))


def _may_be_saved(source: Node) -> bool:
    return any(map(is_backward, nodes.users_through(source, _may_run_again)))


def _may_run_again(node: Node) -> bool:
    """Whether the backward pass may recompute a forward node, and so read its inputs."""
    is_repeated_lookup = saving.is_recomputed(node) and is_op(node, aten.index, aten.gather)
    return (nodes.is_light(node) or is_repeated_lookup) and not is_backward(node)


def copy_vectors_together(graph: Graph, context: Context) -> None:
    """In the forward graph: one kernel copies all the biases that are saved, instead of one for each."""
    groups = defaultdict(list)
    for copy in nodes.find(graph, aten.clone.default):
        source, value = arg(copy, 0), fake(copy)
        is_saved = source.op == "placeholder" and graph.output_node() in nodes.consumers(copy)
        if is_saved and value.dim() == 1 and value.is_floating_point() and fake(source).is_contiguous():
            groups[value.device, value.dtype].append(copy)
    for copies in (group for group in groups.values() if len(group) > 1):
        emit = Emitter(copies[0]).as_glue()
        together = emit(aten._foreach_mul.Scalar, [arg(copy, 0) for copy in copies], 1)
        for index, copy in reversed(list(enumerate(copies))):
            replace(copy, emit(operator.getitem, together, index))
