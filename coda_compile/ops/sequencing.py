"""Two identities that bound how much memory a loop over chunks holds.

`coda::after(value, earlier)` keeps whatever reads it from starting before the `earlier` tensors are made.
`coda::donate(value)` lets a launch overwrite the value, which nothing may read later.
"""

from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.library import define
from coda_compile.torch_internals import V, ir, make_fallback, register_lowering


def _copy(value: Tensor, *earlier: Any) -> Tensor:
    return value.clone(memory_format=torch.contiguous_format)


after = define("after(Tensor value, Tensor[] earlier) -> Tensor", _copy, tags=[torch.Tag.flexible_layout])
donate = define("donate(Tensor value) -> Tensor", torch.clone)
make_fallback(after, warn=False)


def donated_buffers() -> set[str]:
    """By name, in the graph that is being lowered."""
    return vars(V.graph).setdefault("coda_donated", set())


@register_lowering(donate, type_promotion_kind=None)
def _lower(value: Any) -> Any:
    stored = ir.ExternKernel.realize_input(value)
    if stored.get_name() not in V.graph.graph_inputs:
        donated_buffers().add(stored.get_name())
    return value
