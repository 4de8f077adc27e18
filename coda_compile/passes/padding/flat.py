"""Dynamo's graph with its checkpointed blocks inlined and each write made a new value, and the way back."""

import itertools
import operator
from collections import defaultdict
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from coda_compile.passes.analysis import writes
from coda_compile.passes.graph import dynamo_graphs, nodes
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.dynamo_graphs import body_of, example
from coda_compile.passes.rules import filled
from coda_compile.torch_internals import (
    CHECKPOINT_CONTEXTS,
    FakeTensor,
    HigherOrderOperator,
    copy_input_sources,
    is_written,
    set_grad_enabled,
    tree_leaves,
)

BLOCK = "block"  # the call of the checkpointed block that the node is in
WRITES = "writes"  # the node stands for a copy of its first operand, to which the call then writes
HAS_GRAD = "has_grad"  # autograd is on
_FORM_OF_SECOND = {"to", "type_as"}


def is_size(node: Node) -> bool:
    """Such a node is made again from its formula, so it reads no tensor."""
    return node.op != "placeholder" and isinstance(example(node), (int, torch.SymInt, torch.Size))


def operands(node: Node) -> list[Node]:
    """Those whose values it reads."""
    takes_a_shape = nodes.op_name(node) in ("view_as", "reshape_as", "expand_as")
    return [] if is_size(node) else node.all_input_nodes[: 1 if takes_a_shape else None]


def needed(graph: Graph) -> list[Node]:
    """Without dead code."""
    roots = [x for x in graph.nodes if x.op == "placeholder" or _has_effect(x)]
    kept = nodes.reach(roots, operands)
    return [node for node in graph.nodes if node in kept]


def _has_effect(node: Node) -> bool:
    is_library = getattr(node.target, "namespace", "aten") not in ("aten", "coda")
    return example(node) is None or is_library or node.op == "output"


def flatten(module: GraphModule) -> GraphModule:
    """A copy, which is for reading and does not run."""
    graph, copies, has_grad = Graph(), dict[Node, Any](), torch.is_grad_enabled()

    def inline(own: Graph, block: Node | None) -> None:
        nonlocal has_grad
        for node in own.nodes:
            if node in copies or node.op == "get_attr":
                continue
            if body := body_of(node):
                if block or CHECKPOINT_CONTEXTS in body.owning_module.meta:
                    raise Decline("checkpointing is nested or selective")
                copies.update(zip(body.find_nodes(op="placeholder"), map_arg(node.args[1:], copies.get)))
                inline(body, node)
                copies[node] = copies[body.output_node()]
            elif block and node.op == "output":
                copies[node] = map_arg(node.args[0], copies.get)
            elif nodes.is_getitem(node) and isinstance(parts := copies.get(nodes.arg(node, 0)), tuple | list):
                copies[node] = parts[nodes.arg(node, 1)]
            elif isinstance(node.target, HigherOrderOperator) or not all(
                map(copies.get, node.all_input_nodes)
            ):
                raise Decline(f"the rule cannot follow {nodes.op_name(node)}")
            elif node.meta.get("unbacked_bindings"):
                raise Decline("a size depends on a tensor's values")
            else:
                has_grad = nodes.arg(node, 0) if node.target is set_grad_enabled else has_grad
                copies[node] = graph.node_copy(node, copies.__getitem__)
                copies[node].meta.pop("grapharg", None)  # it holds the real tensor
                copies[node].meta |= {BLOCK: block, HAS_GRAD: has_grad}

    inline(module.graph, None)
    copy_input_sources(module.graph, graph)
    filled.as_concatenations(graph)
    _separate_writes(graph)
    for node in list(graph.nodes):
        _drop_form(node)
    return GraphModule(torch.nn.Module(), graph)


def _separate_writes(graph: Graph) -> None:
    holders, memory = defaultdict[Any, list[Node]](list), dict[Node, Any]()
    for node in list(graph.nodes):
        read = [x for x in operands(node) if x in memory and node.op != "output"]
        if written := [x for x in read if writes.first_write([node], [x])]:
            _separate_write(node, written, holders[memory[written[0]]])
        if torch.is_tensor(value := example(node)) and is_written(value):
            (memory[node],) = writes.storages(value)
            holders[memory[node]].append(node)


def _separate_write(write: Node, written: list[Node], holders: list[Node]) -> None:
    target = written[0]
    value = example(target)
    read_later = [x for x in holders if any(write < user and not is_size(user) for user in x.users)]
    is_unseen = value.requires_grad and not write.meta[HAS_GRAD]
    is_plain = written == [write.args[0]] and write.args.count(target) == 1
    if not is_plain or is_unseen or any(example(x) is not value for x in read_later):
        raise Decline(f"{nodes.op_name(write)} writes to memory that other tensors share")
    if example(write) is not None and writes.storages(example(write)) != writes.storages(value):
        raise Decline(f"the rule cannot follow {nodes.op_name(write)}")
    write.meta |= {WRITES: True, "example_value": value}
    for node in read_later:
        node.replace_all_uses_with(write, lambda user: write < user)


def _drop_form(node: Node) -> None:
    """A call that takes only the type and the device of a tensor gets them from an empty one."""
    if node.op != "call_method":
        return
    place = 0 if str(node.target).startswith("new_") else 1 if node.target in _FORM_OF_SECOND else None
    model = nodes.arg(node, place) if place is not None else None
    like = example(model) if isinstance(model, Node) else None
    if isinstance(like, FakeTensor):
        with node.graph.inserting_before(node), like.fake_mode:
            empty = node.graph.call_function(torch.zeros, ((),), {"dtype": like.dtype, "device": like.device})
            value = torch.zeros((), dtype=like.dtype, device=like.device)
        empty.meta = {key: node.meta[key] for key in (BLOCK, HAS_GRAD)} | {"example_value": value}
        node.update_arg(place or 0, empty)


def with_blocks_again(graph: Graph) -> GraphModule:
    """A node outside a block that stands among the block's own moves before it."""
    outer, copies, bodies = Graph(), dict[Node, Node](), dict[str, GraphModule]()
    members = defaultdict[Node, list[Node]](list)
    for node in graph.nodes:
        members[node.meta.get(BLOCK)].append(node)
    for node in graph.nodes:
        if not (block := node.meta.get(BLOCK)):
            copies[node] = outer.node_copy(node, copies.__getitem__)
        elif node is members[block][-1]:
            name = f"wrap_body_{len(bodies)}"
            bodies[name], inputs, outputs = _body(members[block], block, name)
            given = outer.get_attr(name), *map(copies.__getitem__, inputs)
            call = outer.call_function(block.target, given, dict(block.kwargs))
            copies |= {x: outer.call_function(operator.getitem, (call, i)) for i, x in enumerate(outputs)}
            for new in (call, *call.users):
                new.meta = dict(block.meta)
    copy_input_sources(graph, outer)
    return GraphModule(bodies, outer)


def _body(members: list[Node], block: Node, name: str) -> tuple[GraphModule, list[Node], list[Node]]:
    graph, own = Graph(), set(members)
    read = dict.fromkeys(itertools.chain.from_iterable(x.all_input_nodes for x in members))
    inputs, outputs = [x for x in read if x not in own], [x for x in members if not own.issuperset(x.users)]
    copies = {node: graph.placeholder(f"input_{index}") for index, node in enumerate(inputs)}
    for node in members:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.__getitem__, outputs)))
    original: Any = dynamo_graphs.body_of(block)
    body = GraphModule(torch.nn.Module(), graph)
    body.meta, vars(body)["__name__"] = dict(original.owning_module.meta), name
    return body, inputs, outputs


def tensors_of(node: Node) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(example(node))))
