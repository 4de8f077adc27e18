"""Facts about sizes that a rewrite may count on in every call: each is proved, or gets a guard."""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from coda_compile.passes import cost
from coda_compile.passes.graph.context import Decline
from coda_compile.passes.graph.nodes import Size, static
from coda_compile.torch_internals import has_declared_range


def holds(condition: Any) -> bool:
    """Whether a condition on sizes is true in every call. One that is true now gets a guard to keep it so."""
    if not isinstance(condition, torch.SymBool):
        return bool(condition)
    return statically_known_true(condition) or bool(condition.node.hint and condition)


def fixed(size: Size) -> int:
    """Raises `Decline` unless the size is the same in every call."""
    if (number := static(size)) is None:
        raise Decline("a count of columns changes between calls; fix it with torch._dynamo.mark_static")
    return number


def has_rows(rows: Size, least: int) -> bool:
    """Dynamic rows get a guard, so that no graph, cached or not, serves both small and large batches."""
    if statically_known_true(rows >= least) or statically_known_true(rows < least):
        return statically_known_true(rows >= least)
    # A guard must not narrow a range that the user declared, or leave a dynamic size only the value 2.
    return (
        has_declared_range(rows)
        or (cost.is_smaller(rows, least) and not _is_spread(rows, least))
        or bool(rows >= least)
    )


def _is_spread(rows: torch.SymInt, least: int) -> bool:
    """Whether every symbol can also be 3 while the rows stay under the limit."""
    expression = rows.node.expr
    smallest = dict.fromkeys(expression.free_symbols, 2)
    try:
        return all(expression.subs(smallest | {symbol: 3}) < least for symbol in smallest)
    except ZeroDivisionError:  # the sizes cannot all be so small
        return False


def block_slack(length: Size, block: int) -> int:
    """What to add to a length before dividing it into blocks.

    It leaves a spare block if there may be only one, since torch compiles a size of 1 apart. Adding that
    after the division would not do: Inductor fails to see that two products of sums are the same size.
    """
    return block - 1 + block * (static(length) is None and not statically_known_true(length > block))
