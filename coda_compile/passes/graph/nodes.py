"""Questions about FX nodes and their sizes. None of them adds a guard."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from coda_compile.ops.wide_product import wide_product
from coda_compile.passes import cost
from coda_compile.torch_internals import OpOverload, PlainAOTInput, PlainAOTOutput, inductor_prims

aten, prims = torch.ops.aten, torch.ops.prims
Size = Any  # an int or a SymInt

CAST = prims.convert_element_type.default
FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
COPIES = (aten.clone, aten.alias, aten.detach)
RESHAPES = (aten.view, aten.reshape, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
VIEWS = (*RESHAPES, aten.alias, aten.permute, aten.expand, aten.slice, aten.select)
JOINS = (aten.cat, aten.slice_scatter, aten.select_scatter)
REDUCTIONS = (aten.sum, aten.mean, aten.amax, aten.amin, aten.var_mean, aten.var)
CONSTANTS = (aten.full, aten.scalar_tensor)
WIDE_PRODUCT = wide_product.overloadpacket
GEMMS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten._grouped_mm, WIDE_PRODUCT)
# Inductor makes these inside their users' loops, so they may never be in memory.
GENERATED = (*CONSTANTS, prims.iota, inductor_prims.random.overloadpacket, aten.constant_pad_nd)
COMPARISONS = (aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge)
SIZE_READERS = (aten.sym_size, aten.sym_numel, aten.sym_stride)
STRIDE_READERS = (aten.as_strided, aten.as_strided_scatter)


def is_op(node: Any, *packets: Any) -> bool:
    if not isinstance(node, Node) or not isinstance(node.target, OpOverload):
        return False
    return node.target.overloadpacket in packets and node.target is not aten.view.dtype


def op_name(node: Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return getattr(target, "__name__", str(target))


def arg(node: Node, index: int, name: str = "", default: Any = None) -> Any:
    return node.args[index] if index < len(node.args) else node.kwargs.get(name, default)


def fake(node: Node) -> torch.Tensor:
    return node.meta["val"]


def is_tensor(node: Any) -> bool:
    value = node.meta.get("val") if isinstance(node, Node) else None
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def tensor_inputs(node: Node) -> list[Node]:
    return list(filter(is_tensor, node.all_input_nodes))


def tensor_arguments(node: Node) -> list[Node]:
    """Like `tensor_inputs`, but a tensor that is passed twice is listed twice."""
    return [x for x in node.args if isinstance(x, Node) and is_tensor(x)]


def shape(node: Node) -> tuple[Size, ...]:
    return tuple(fake(node).shape)


def numel(node: Node) -> Size:
    return math.prod(shape(node))


def same(a: Size, b: Size) -> bool:
    """Whether two sizes are equal in every call."""
    return statically_known_true(a == b)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same, a, b))


def static(size: Size) -> int | None:
    """The size, if it is the same in every call."""
    if isinstance(size, torch.SymInt):
        return int(size.node.expr) if size.node.expr.is_number else None
    return size if isinstance(size, int) else None


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The dimensions, outermost first."""
    return cost.largest_first(tensor.stride())


def is_dense(node: Node) -> bool:
    """Whether a tensor's elements fill its memory, so that a copy of it has the same strides."""
    value, expected = fake(node), 1
    for dim in reversed(memory_order(value)):
        if not (same(value.shape[dim], 1) or same(value.stride(dim), expected)):
            return False
        expected *= value.shape[dim]
    return True


def is_plain(node: Node) -> bool:
    """Whether a tensor is contiguous from the start of its memory."""
    return fake(node).is_contiguous() and same(fake(node).storage_offset(), 0)


def is_data_dependent(node: Node) -> bool:
    return bool(free_unbacked_symbols(fake(node)))


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_tangent(node: Node) -> bool:
    """Whether a node is the gradient that arrives for one of the graph's outputs."""
    return node.op == "placeholder" and node.name.startswith("tangents")


def is_pointwise(node: Node) -> bool:
    if node.target is CAST or is_op(node, aten.clone):
        return True
    return (
        isinstance(node.target, OpOverload)
        and torch.Tag.pointwise in node.target.tags
        and not is_impure(node)
    )


def is_impure(node: Node) -> bool:
    return node.op == "call_function" and node.is_impure()


def is_mutation(node: Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_attention(node: Node) -> bool:
    # Under checkpointing it is the argument of an operator that keeps the random state.
    wrapped = [str(argument) for argument in node.args[:2] if isinstance(argument, OpOverload)]
    names = " ".join((op_name(node), *wrapped))
    return node.op == "call_function" and ("attention" in names or "attn" in names)


def is_light(node: Node) -> bool:
    """Whether Inductor can compute this node inside a neighbour's loop."""
    return is_pointwise(node) or is_op(node, *VIEWS, *JOINS)


def is_float_cast(node: Node) -> bool:
    return node.target is CAST and fake(node).dtype in FLOATS and fake(arg(node, 0)).dtype in FLOATS


def is_float_arithmetic(node: Node, *packets: Any) -> bool:
    """Whether a node is one of these operators, on real numbers: booleans saturate, and integers wrap."""
    return is_op(node, *packets) and not node.kwargs and fake(node).dtype in FLOATS


def is_widening(node: Node) -> bool:
    return is_float_cast(node) and fake(node).dtype == torch.float32


def is_getitem(node: Node) -> bool:
    return node.target is operator.getitem


def constant_of(node: Any) -> float | None:
    """The number in every element, if there is one."""
    node = strip(node, lambda x: is_op(x, *VIEWS, *COPIES))
    if is_op(node, *CONSTANTS):
        node = arg(node, 1 if is_op(node, aten.full) else 0)
    return float(node) if isinstance(node, (bool, int, float)) else None


def is_transparent(node: Node) -> bool:
    """Whether a node is a copy, a cast between floats, or a reshape that keeps the last dimension."""
    if is_op(node, *RESHAPES):
        return same_shape(shape(node)[-1:], shape(arg(node, 0))[-1:])
    return is_op(node, *COPIES) or is_float_cast(node)


def is_elementwise(node: Node) -> bool:
    """Whether each element follows from those in the same row and column of the operands."""
    return is_pointwise(node) or is_transparent(node)


def strip(node: Node, is_step: Callable[[Node], bool]) -> Node:
    """Follow first operands for as long as they are such steps."""
    while is_step(node):
        node = arg(node, 0)
    return node


def reach(starts: Iterable[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    """The starts, their neighbours, theirs, and so on."""
    pending = list(starts)
    seen = set(pending)
    while pending:
        fresh = [x for x in dict.fromkeys(neighbours(pending.pop())) if x not in seen]
        seen.update(fresh)
        pending += fresh
    return seen


def followed(starts: Iterable[Node], is_step: Callable[[Node], bool]) -> set[Node]:
    """The starts, and the users that such steps lead to."""
    return reach(starts, lambda node: filter(is_step, node.users))


def is_view(node: Any) -> bool:
    return is_op(node, *VIEWS)


def is_counting(node: Any) -> bool:
    """Match `arange(n)`."""
    is_plain = is_op(node, prims.iota) and (node.kwargs["start"], node.kwargs["step"]) == (0, 1)
    return is_plain and fake(node).dtype in INDICES


def origin(node: Node) -> Node:
    """Strip copies, casts and such reshapes."""
    return strip(node, is_transparent)


def without_reshapes(node: Node) -> Node:
    """Strip copies, casts and all reshapes."""
    return strip(node, lambda x: is_transparent(x) or is_op(x, *RESHAPES))


def narrowest(node: Node) -> Node:
    """Strip copies, casts and reshapes, but only back to the smallest type: the form that is stored."""
    best = node
    while is_transparent(node):
        node = arg(node, 0)
        if fake(node).element_size() <= fake(best).element_size():
            best = node
    return best


def without_views(node: Node) -> Node:
    return strip(node, is_view)


def users_through(
    node: Node, transparent: Callable[[Node], bool], passed: set[Node] | None = None
) -> Iterator[Node]:
    """Follow users while `transparent` holds, and yield those where it stops. The others go into `passed`."""
    seen, pending = set(), list(node.users)
    while pending:
        user = pending.pop()
        if user not in seen:
            seen.add(user)
            if transparent(user):
                pending += user.users
                if passed is not None:
                    passed.add(user)
            elif not is_op(user, *SIZE_READERS):
                yield user


def only_user(node: Node) -> Node | None:
    """The user of a node and of its copies, casts and such reshapes, if there is just one."""
    users = list(users_through(node, is_transparent))
    return users[0] if len(users) == 1 else None


def consumers(node: Node) -> list[Node]:
    """The users of a node and of its views."""
    return list(users_through(node, is_view))


def reduced_dims(node: Node) -> set[int]:
    rank, dims = len(shape(arg(node, 0))), arg(node, 1, "dim")
    return {dim % rank for dim in dims} if dims and rank else set(range(rank))


def reduces_last(node: Node, *packets: Any) -> bool:
    return is_op(node, *packets) and reduced_dims(node) == {len(shape(arg(node, 0))) - 1}


def is_row_argmax(node: Node) -> bool:
    return is_op(node, aten.argmax) and arg(node, 1, "dim") in (-1, len(shape(arg(node, 0))) - 1)


def picks_columns(node: Node) -> bool:
    """Whether a gather or scatter names some columns in each row."""
    sizes = shape(arg(node, 0))
    return arg(node, 1) % len(sizes) == len(sizes) - 1 and same_shape(shape(arg(node, 2))[:-1], sizes[:-1])


def picks_one_column(node: Node) -> bool:
    return picks_columns(node) and same(shape(arg(node, 2))[-1], 1)


def find(graph: Graph, *targets: Any) -> list[Node]:
    return sorted(node for target in targets for node in graph.find_nodes(op="call_function", target=target))


def copy_nodes(source: Graph, target: Graph) -> None:
    copies: dict[Node, Node] = {}
    for node in source.nodes:
        copies[node] = target.node_copy(node, copies.__getitem__)
        copies[node].name = node.name


def input_positions(joint: Graph) -> dict[str, int]:
    """By name, each input's place among those of Dynamo's graph."""
    roles = {node.name: node.meta.get("desc") for node in joint.find_nodes(op="placeholder")}
    return {name: role.idx for name, role in roles.items() if isinstance(role, PlainAOTInput)}


def output_positions(joint: Graph) -> dict[int, int]:
    """By its own place, each result's among those of Dynamo's graph."""
    roles = enumerate(joint.output_node().meta.get("desc", ()))
    return {place: role.idx for place, role in roles if isinstance(role, PlainAOTOutput)}


def storage(node: Node) -> StorageWeakRef:
    return StorageWeakRef(fake(node).untyped_storage())


def returned_storages(graph: Graph) -> set[StorageWeakRef]:
    return {storage(node) for node in tensor_inputs(graph.output_node())}


def ancestors_after(nodes: Iterable[Node], start: Node) -> set[Node]:
    """The nodes and their ancestors, as far as they come no earlier than `start`."""
    return reach(
        (x for x in nodes if not x < start), lambda x: (y for y in x.all_input_nodes if not y < start)
    )


def light_ancestors(node: Node) -> set[Node]:
    """A node and its inputs, followed through elementwise steps and views back to tensors in memory."""
    return reach([node], lambda x: tensor_inputs(x) if is_light(x) else ())


@dataclass(frozen=True)
class LatestFirst:
    """Makes a heap give the latest node first."""

    node: Node

    def __lt__(self, other: LatestFirst) -> bool:
        return other.node < self.node


def descendants_before(sources: Iterable[Node], point: Node) -> set[Node]:
    users = (user for source in sources for user in source.users if user < point)
    return followed(users, lambda user: user < point)


def delay_users(sources: Iterable[Node], point: Node) -> None:
    """Move whatever uses these nodes before `point` to just after it, in the same order."""
    for node in sorted(descendants_before(sources, point), reverse=True):
        point.append(node)
