"""`coda::combine`: the sum over each token's experts, which Inductor lowers to a pointwise kernel of its own.

Its threads then read along the rows. In a reduction, be it this sum or the next norm's, they reach a
fifth of memory's speed.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.library import define
from coda_compile.ops.pin import pin
from coda_compile.torch_internals import inductor_config, lowerings, register_lowering


def _sum(rows: Tensor, dtype: torch.dtype) -> Tensor:
    """From [T, k, N] to [T, N]."""
    return rows.sum(1).to(dtype)


combine = define("combine(Tensor rows, ScalarType dtype) -> Tensor", _sum)


@register_lowering(combine, type_promotion_kind=None)
def _lower(rows: Any, dtype: torch.dtype) -> Any:
    with inductor_config.patch(split_reductions=False, unroll_reductions_threshold=sys.maxsize):
        total = lowerings[torch.ops.aten.sum.dim_IntList](rows, [1])
    return lowerings[pin](lowerings[torch.ops.prims.convert_element_type.default](total, dtype))
