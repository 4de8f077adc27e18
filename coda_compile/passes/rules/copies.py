"""A copy of a transposed copy reads the original, and is dropped if that is already laid out so."""

import torch
from torch.fx import Graph, Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, aten, is_op


def skip_inner_copies(graph: Graph, context: Context) -> None:
    returned = nodes.returned_storages(graph)
    for copy in (x for x in nodes.find(graph, aten.clone.default) if x.users):
        views, source = list[Node](), arg(copy, 0)
        while is_op(source, aten.permute) or _keeps_shape(source):
            views, source = [source] * is_op(source, aten.permute) + views, arg(source, 0)
        is_contiguous = copy.kwargs.get("memory_format") == torch.contiguous_format
        if not (is_contiguous and views and is_op(source, aten.clone)):
            continue
        source = arg(source, 0)
        for view in views:
            source = Emitter(view)(view.target, source, *view.args[1:])
        copy.update_arg(0, source)
        is_private = returned.isdisjoint(map(nodes.storage, (copy, source)))
        if is_private and nodes.is_plain(source) and nodes.without_views(source).op != "placeholder":
            replace(copy, source)


def _keeps_shape(node: Node) -> bool:
    return is_op(node, *nodes.RESHAPES) and nodes.same_shape(nodes.shape(node), nodes.shape(arg(node, 0)))
