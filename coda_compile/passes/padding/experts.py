"""A lookup of experts sorts all rows' choices, and still each row's result reads only that row.

The sort's indices, and the experts' counts, differ once rows are dropped. So each has a role, and may be
used only in the ways below, which cancel out.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.nodes import arg, op_name
from coda_compile.passes.padding.rows import Rows, Step, is_torchs

_CASTS = {"float", "int", "long"}


def step(call: Node, given: Mapping[Node, Rows]) -> Step | None:
    rows = _rows(call, given) if is_torchs(call) else None
    return Step(rows) if rows else None


def inverse_fill(call: Node) -> Node | None:
    """The `arange` of `inverse[order] = arange(n)`."""
    count = arg(call, 2) if op_name(call) == "setitem" else None
    is_count = isinstance(count, Node) and count.target is torch.arange and len(count.args) == 1
    return count if is_count and "end" not in count.kwargs else None  # type: ignore[union-attr]


def _rows(call: Node, given: Mapping[Node, Rows]) -> Rows | None:
    name, known = op_name(call), list(given.values())
    first, second, third, fourth = (
        given.get(x) if isinstance(x := arg(call, place), Node) else None for place in range(4)
    )
    if not first or any(rows.dims != (0,) for rows in known):
        return None

    def changed(**changes: Any) -> Rows:
        return dataclasses.replace(known[-1], **changes)

    def is_role(rows: Rows | None, role: str) -> bool:
        return rows is not None and rows == changed(role=role)

    unsorted = changed(order=None, role="")
    is_vector = getattr(example(arg(call, 0)), "ndim", 0) == 1
    if (
        name in ("sort", "argsort")
        and is_vector
        and len(call.args) == 1
        and not call.kwargs.get("descending")
    ):
        if first == unsorted:
            return changed(order=call, role="sort" if name == "sort" else "order")
        return changed(role="inverse") if (name, first.role) == ("argsort", "order") else None
    if name == "getitem" and first.role == "sort":
        return changed(role="order" if arg(call, 1) in (1, -1) else "")
    if name == "floordiv" and first.role == "order" and _number(arg(call, 1)) == first.copies:
        return changed(role="tokens")
    if name == "getitem" and second:
        needed = {
            "order": unsorted,
            "tokens": dataclasses.replace(unsorted, copies=1),
            "inverse": changed(role=""),
        }
        if first == needed.get(second.role):
            return unsorted if second.role == "inverse" else changed(role="")
    if name == "histc" and _is_sorted_key(arg(call, 0), first) and arg(call, 2, "min") == 0:
        return changed(role="counts") if _number(arg(call, 3, "max")) else None
    if name == "cumsum" and first.role == "counts":
        return changed(role="offsets")
    if name in ("_grouped_mm", "grouped_mm") and is_role(first, "") and not second and len(known) == 2:
        is_by_rows = example(arg(call, 0)).dim() == 2 and example(arg(call, 1)).dim() == 3
        return first if is_by_rows and is_role(given.get(arg(call, 2, "offs")), "offsets") else None
    if name == "empty_like" and first.role == "order":
        return changed(role="blank")
    if is_role(first, "blank") and is_role(second, "order") and (count := inverse_fill(call)):
        return (
            changed(role="inverse") if nodes.same_shape(example(count).shape, example(call).shape) else None
        )
    if name in ("index_copy", "index_copy_") and arg(call, 1) == 0 and is_role(third, "order"):
        return unsorted if is_role(first, "") and is_role(fourth, "") else None
    return None


def _number(argument: Any) -> Any:
    return nodes.static(example(argument)) if isinstance(argument, Node) else argument


def _is_sorted_key(node: Node, rows: Rows) -> bool:
    """Whether these are the values that the rows are sorted by."""
    while node.op == "call_method" and node.target in _CASTS:
        node = arg(node, 0)
    return nodes.is_getitem(node) and node.args == (rows.order, 0)
