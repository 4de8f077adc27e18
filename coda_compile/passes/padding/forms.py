"""A graph's inputs as formulas in its sizes, so that it can be traced again with other symbols."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.torch_internals import evaluate_size

FORM = "form"


class Form(NamedTuple):
    sizes: Sequence[Any]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool = False
    strides: Sequence[Any] | None = None
    offset: Any = 0

    def make(self, symbols: Mapping[sympy.Symbol, Any]) -> torch.Tensor:
        """Under a fake mode."""
        sizes, strides = ([evaluate(x, symbols) for x in own or ()] for own in (self.sizes, self.strides))
        like: Any = {"dtype": self.dtype, "device": self.device}
        made = torch.empty_strided(sizes, strides, **like) if strides else torch.empty(sizes, **like)
        if self.offset != 0:
            offset = evaluate(self.offset, symbols)
            extent = offset + 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides))
            made = torch.empty(extent, **like).as_strided(sizes, strides, offset).detach()
        return made.requires_grad_(self.requires_grad)


def formula(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def evaluate(size: Any, symbols: Mapping[sympy.Symbol, Any]) -> Any:
    """The symbols may stand for symbolic sizes or for proxies."""
    size = sympy.sympify(size)
    return int(size) if size.is_number else evaluate_size(dict(symbols), size)


def form_of(placeholder: Node) -> Form | sympy.Expr:
    if FORM in placeholder.meta:
        return placeholder.meta[FORM]
    if not torch.is_tensor(value := example(placeholder)):
        return formula(value)
    sizes, strides = (list(map(formula, own)) for own in (value.shape, value.stride()))
    return Form(
        sizes, value.dtype, value.device, value.requires_grad, strides, formula(value.storage_offset())
    )
