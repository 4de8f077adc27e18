"""Calls that mix rows but read only some: a loss with ignored labels, a mask's product, and a pick."""

import dataclasses
import functools
import operator
import re
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node, map_arg

from coda_compile.passes import cost
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.nodes import arg, op_name
from coda_compile.passes.padding import flat
from coda_compile.passes.padding.rows import Grid, Rows, is_torchs

_HEAVY = re.compile(r"linear|matmul|\w*mm|mv|tensordot|einsum|conv\w+|embedding")


@dataclasses.dataclass
class Reader:
    """`select(*given)` is true where the call reads its operand, or for a pick, is that index."""

    operand: Node
    rows: Rows
    kind: str  # "loss", "mask" or "pick"
    given: tuple[Any, ...]
    select: Callable[..., Any]


class Early:
    """Tells which values can be computed ahead of the graph, and come out the same again within it."""

    def __init__(self, ordered: list[Node]) -> None:
        self.first_like: dict[Node, Node] = {}  # as where each layer builds the same mask
        by_recipe: dict[str, Node] = {}
        for node in ordered:
            takes_gradient = any(x.requires_grad for x in flat.tensors_of(node))
            is_repeatable = node.op == "placeholder" or flat.is_size(node) or _is_repeatable(node)
            if is_repeatable and not takes_gradient and self(flat.operands(node)):
                self.first_like[node] = by_recipe.setdefault(self._recipe(node), node)

    def __call__(self, *arguments: Any) -> bool:
        found: list[Node] = []
        map_arg(arguments, found.append)
        return all(x in self.first_like for x in found)

    def _recipe(self, node: Node) -> str:
        if flat.is_size(node):
            return repr(example(node))
        operands = map_arg((node.args, node.kwargs), lambda x: f"%{self.first_like.get(x, x).name}")
        return repr((node.op, node.target, operands, [x.dtype for x in flat.tensors_of(node)]))


def _is_repeatable(call: Node) -> bool:
    name = op_name(call)
    if not call.op.startswith("call") or not is_torchs(call) or _HEAVY.fullmatch(name) or "empty" in name:
        return False
    is_plain = call.op == "call_method" or call.target in (getattr, getattr(operator, name, None))
    is_random = _is_random(name)
    return is_plain if is_random is None else not is_random


@functools.cache
def _is_random(name: str) -> bool | None:
    """None if ATen has no operator of this name."""
    packet = getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, x) for x in packet.overloads()] if hasattr(packet, "overloads") else None  # type: ignore[union-attr]
    return overloads and any(torch.Tag.nondeterministic_seeded in x.tags for x in overloads)  # type: ignore[return-value]


def partial_reader(call: Node, operand: Node, rows: Rows, grid: Grid, is_early: Early) -> Reader | None:
    uses: list[Node] = []
    map_arg((call.args, call.kwargs), uses.append)
    if not (call.op.startswith("call") and is_torchs(call) and rows.is_plain and uses.count(operand) == 1):
        return None
    if not torch.is_tensor(example(operand)) or not torch.is_tensor(example(call)):
        return None
    found = _loss(call, operand, rows) or _mask(call, operand, rows) or _pick(call, operand, rows, grid)
    return found if found and is_early(found.given) else None


def ignored_label(loss: Node) -> Any:
    return arg(loss, 4, "ignore_index", -100)


def _loss(call: Node, operand: Node, rows: Rows) -> Reader | None:
    if call.target not in (F.cross_entropy, F.nll_loss) or arg(call, 0, "input") is not operand:
        return None
    labels, sizes = arg(call, 1, "target"), example(operand).shape
    others = [size for dim, size in enumerate(sizes) if dim != 1 and dim not in rows.dims]
    is_by_row = (rows.dims, len(sizes)) in (((0,), 2), ((0, 2), 3), ((2,), 3)) and all(
        nodes.same(x, 1) for x in others
    )
    if not is_by_row or example(labels).dtype != torch.int64:
        return None
    return Reader(operand, rows, "loss", (labels, ignored_label(call)), operator.ne)


def _mask(call: Node, operand: Node, rows: Rows) -> Reader | None:
    name, args = op_name(call), call.args
    if call.kwargs or not nodes.same_shape(example(call).shape, example(operand).shape):
        return None
    if name in ("mul", "mul_", "imul") and len(args) == 2:
        mask, select = args[args[0] is operand], lambda x: x != 0
    elif name in ("masked_fill", "masked_fill_") and args[0] is operand:
        mask, select = args[1], torch.logical_not
    elif call.target is torch.where and len(args) == 3 and args[0] is not operand:
        mask, select = args[0], (lambda x: x != 0) if args[1] is operand else torch.logical_not
    else:
        return None
    value = example(mask) if isinstance(mask, Node) else None
    along = rows.dim - example(operand).dim()
    is_by_row = torch.is_tensor(value) and value.dim() >= -along and not nodes.same(value.shape[along], 1)
    return Reader(operand, rows, "mask", (mask,), select) if is_by_row else None


def _pick(call: Node, operand: Node, rows: Rows, grid: Grid) -> Reader | None:
    index = arg(call, 1) if nodes.is_getitem(call) and call.args[0] is operand else None
    if not isinstance(index, tuple) or len(index) < 2 or rows.dims != grid.at(1).dims:
        return None
    values = [example(x) if isinstance(x, Node) else x for x in index[:2]]
    is_plain = all(
        x.dtype in (torch.int32, torch.int64) if torch.is_tensor(x) else type(x) in (int, slice, torch.SymInt)
        for x in values
    )
    # Of two slices, only one that counts from the end leaves out enough.
    if all(isinstance(x, slice) for x in values) and not cost.is_smaller(
        map_arg(values[1].start or 0, example), 0
    ):
        return None
    is_first = nodes.same(example(operand).shape[0], grid.batch)
    return Reader(operand, rows, "pick", index[:2], lambda *given: given) if is_plain and is_first else None
