"""A new buffer that is filled slice by slice becomes a concatenation, which the other passes know."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from coda_compile.passes.analysis import writes
from coda_compile.passes.graph import dynamo_graphs, nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import arg, same, static
from coda_compile.torch_internals import FakeTensor

_MAKERS = (torch.empty, torch.empty_like, "new_empty", torch.zeros, torch.zeros_like, "new_zeros")


class _Write(NamedTuple):
    call: Node
    source: Node
    dim: int
    taken: range


def as_concatenations(graph: Graph, context: Context | None = None) -> None:
    for buffer, _ in list(dynamo_graphs.in_order(graph)):
        is_new = buffer.op.startswith("call") and buffer.target in _MAKERS and "out" not in buffer.kwargs
        if not is_new or type(example(buffer)) is not FakeTensor:
            continue
        # The CPU's autocast refuses to concatenate the other 16-bit type.
        is_ours = not context or context.target.device_type in (None, example(buffer).device.type)
        if is_ours and (found := _writes_that_fill(buffer)):
            _concatenate(buffer, found)


def _as_write(user: Node, buffer: Node) -> _Write | None:
    """Match `buffer[..., a:b] = source` or `buffer[..., a:b].copy_(source)`."""
    call = next(iter(user.users), user) if nodes.is_getitem(user) and len(user.users) == 1 else user
    is_copy = call.target == "copy_" and arg(call, 0) is user and len(call.args) == 2
    if not (is_copy or (call is user and call.target is operator.setitem)) or call.users or call.kwargs:
        return None
    source, index, sizes = call.args[-1], arg(user, 1), example(buffer).shape
    parts = list(index) if isinstance(index, tuple) else [index]
    if arg(user, 0) is not buffer or not all(x is ... or isinstance(x, slice) for x in parts):
        return None
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * (len(sizes) - len(parts) + (... in parts))
    cut = [(dim, x) for dim, x in enumerate(parts) if x != slice(None)]
    if len(cut) != 1 or not isinstance(source, Node):
        return None
    ((dim, bounds),) = cut
    extent = static(sizes[dim])
    if extent is None or any(isinstance(x, Node) for x in (bounds.start, bounds.stop, bounds.step)):
        return None
    return _Write(call, source, dim, range(extent)[bounds])


def _writes_that_fill(buffer: Node) -> list[_Write]:
    """In the order of their slices: each element is written once, and none is read before the last."""
    found = {user: _as_write(user, buffer) for user in buffer.users}
    own = sorted(filter(None, found.values()), key=lambda write: write.taken.start)
    if len(own) < 2 or len({write.dim for write in own}) > 1:
        return []
    if [x for write in own for x in write.taken] != list(range(fixed(example(buffer).shape[own[0].dim]))):
        return []
    calls = [write.call for write in own]
    between = [x for x in buffer.graph.nodes if buffer < x < max(calls) and x not in calls]
    is_read_early = any(not write and user in between and not _is_size(user) for user, write in found.items())
    # A call without a result may be a write, or may turn autograd off.
    if is_read_early or any(example(x) is None for x in between):
        return []
    # A later `unsqueeze_` has already changed its source's example.
    later = [x for write in own for x in write.source.users if max(calls) < x]
    if writes.first_write([*between, *later], [write.source for write in own]):
        return []
    return own if all(_expansion(write, buffer) for write in own) else []


def _is_size(node: Node) -> bool:
    return isinstance(example(node), (int, torch.SymInt, torch.Size))


def _expansion(write: _Write, buffer: Node) -> list[Any]:
    """The arguments of `expand` that give a source its slice's shape, if there are any."""
    source, whole = example(write.source), example(buffer)
    if type(source) is not FakeTensor or (source.dim(), source.device) != (whole.dim(), whole.device):
        return []
    sizes = [len(write.taken) if dim == write.dim else size for dim, size in enumerate(whole.shape)]
    found = [-1 if same(own, size) else static(size) for own, size in zip(source.shape, sizes)]
    return [] if None in found or write.source is buffer else found


def _concatenate(buffer: Node, found: list[_Write]) -> None:
    graph, whole, last = buffer.graph, example(buffer), max(write.call for write in found)
    with whole.fake_mode:
        parts = [example(x.source).to(whole.dtype).expand(_expansion(x, buffer)) for x in found]
        if not nodes.same_shape(torch.cat(parts, found[0].dim).stride(), whole.stride()):
            return

    def emit(target: Any, *args: Any) -> Node:
        with graph.inserting_before(last):
            node = (graph.call_method if isinstance(target, str) else graph.call_function)(target, args)
        with whole.fake_mode:
            value = dynamo_graphs.callable_of(node)(*torch.fx.map_arg(args, example))
        node.meta = last.meta | {"example_value": value}
        return node

    def as_part(write: _Write) -> Node:
        part, sizes = emit("to", write.source, whole.dtype), _expansion(write, buffer)
        return part if set(sizes) == {-1} else emit("expand", part, sizes)

    joined = emit(torch.cat, list(map(as_part, found)), found[0].dim)
    joined.meta["example_value"] = whole  # whose memory the examples of later views share
    buffer.replace_all_uses_with(joined, lambda user: last < user)
    for write in found:
        target = arg(write.call, 0)
        graph.erase_node(write.call)
        if target is not buffer:
            graph.erase_node(target)
    if not buffer.users:
        graph.erase_node(buffer)
    if graph.owning_module:
        graph.owning_module.recompile()
