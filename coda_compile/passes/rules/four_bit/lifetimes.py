"""An unpacked weight lives only as long as the GEMM that reads it."""

from torch.fx import Graph, Node

from coda_compile.ops.unpack import unpack
from coda_compile.passes.graph import nodes, saving, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, erase_if_dead, replace
from coda_compile.passes.graph.nodes import arg, fake


def _forms(weight: Node) -> set[Node]:
    """With its views and casts."""
    return nodes.followed([weight], lambda user: nodes.is_view(user) or nodes.is_transparent(user))


def unpack_in_the_gemms_type(graph: Graph, context: Context) -> None:
    """Autocast would otherwise copy a float32 weight."""
    for weight in nodes.find(graph, unpack):
        casts = list(weight.users) if fake(weight).element_size() == 4 else []
        if len(casts) == 1 and nodes.is_float_cast(casts[0]):
            replace(casts[0], Emitter(weight)(unpack, *weight.args[:-1], arg(casts[0], 1)))


def never_save(graph: Graph, context: Context) -> None:
    for weight in nodes.find(graph, unpack):
        weight.meta[tags.REASON] = "a 4-bit weight is unpacked for its GEMM"
        for node in _forms(weight):
            saving.forget(node.meta)
            saving.recompute(node)


def unpack_for_each_reader(graph: Graph, context: Context) -> None:
    """A recomputed layer reads each weight twice. Only neighbouring readers share a copy."""
    weight_of = {node: weight for weight in nodes.find(graph, unpack) for node in _forms(weight)}
    copies: dict[Node, Node] = {}

    def copied(node: Node) -> Node:
        if node in weight_of and node not in copies:
            copies[node] = graph.node_copy(node, copied)
        return copies.get(node, node)

    for reader in sorted({user for node in weight_of for user in node.users if user not in weight_of}):
        read = [x for x in reader.all_input_nodes if x in weight_of]
        weights = set(map(weight_of.get, read))
        copies = {node: copy for node, copy in copies.items() if weight_of[node] in weights}
        for node in read:
            with graph.inserting_before(reader):
                reader.replace_input_with(node, copied(node))
    for node in sorted(weight_of, reverse=True):
        erase_if_dead(node)
