"""`coda::visible_counts`: how many elements of each block of a mask are visible.

It is one operator so that Inductor makes one reduction of it. Given the steps, it may store the whole mask.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.library import define
from coda_compile.ops.mask_formula import BATCH, BLOCK, HEAD, KEY, QUERY, MaskFormula
from coda_compile.torch_internals import lowerings, register_lowering

aten = torch.ops.aten


def _count(
    call: Callable[..., Any],
    tables: Any,
    formula: str,
    sizes: Sequence[Any],
    blocks: Sequence[Any],
    *,
    device: Any,
) -> Any:
    def counting(count: Any, dim: int) -> Any:
        """The dimensions are batch, head, query block, key block, query and key."""
        kind = {"dtype": torch.int32, "device": device, "requires_grad": False}
        values = call(torch.ops.prims.iota.default, count, start=0, step=1, **kind)
        return call(aten.view.default, values, [count if x == dim else 1 for x in range(6)])

    indices, inside = [counting(sizes[axis], axis) for axis in (BATCH, HEAD)], []
    for axis, count in zip((QUERY, KEY), blocks):
        index = call(
            aten.add.Tensor, call(aten.mul.Tensor, counting(count, axis), BLOCK), counting(BLOCK, axis + 2)
        )
        inside.append(call(aten.lt.Scalar, index, sizes[axis]))
        indices.append(call(aten.mul.Tensor, index, inside[-1]))
    visible = MaskFormula.from_json(formula).evaluate(call, indices, tables, device)
    visible = call(aten.logical_and.default, call(aten.logical_and.default, *inside), visible)
    return call(aten.sum.dim_IntList, visible, [4, 5])


def _empty(tables: Any, formula: str, sizes: Sequence[Any], blocks: Sequence[Any], *, device: Any) -> Tensor:
    axes = MaskFormula.from_json(formula).axes
    leading = [sizes[axis] if axis in axes else 1 for axis in (BATCH, HEAD)]
    return torch.empty(*leading, *blocks, dtype=torch.int64, device=device)


def _compute(*arguments: Any, device: Any) -> Tensor:
    return _count(lambda op, *args, **kwargs: op(*args, **kwargs), *arguments, device=device)


# `sizes` are the mask's four, and `blocks` the result's last two. Its first two may be 1.
visible_counts = define(
    "visible_counts(Tensor[] tables, str formula, SymInt[] sizes, SymInt[] blocks, *, Device device)"
    " -> Tensor",
    _compute,
    _empty,
)


@register_lowering(visible_counts, type_promotion_kind=None)
def _lower(*arguments: Any, device: Any) -> Any:
    return _count(lambda op, *args, **kwargs: lowerings[op](*args, **kwargs), *arguments, device=device)
