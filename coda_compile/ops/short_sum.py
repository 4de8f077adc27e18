"""`coda::short_sum`: a sum that Inductor lowers to a single kernel.

It splits a plain sum in two for more parallelism, and merges no second halves. For a short one, that
saves the GPU a few microseconds, and costs the host several times as many.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.library import define
from coda_compile.torch_internals import inductor_config, lowerings, register_lowering


def _sum(terms: Tensor, dims: Sequence[int], keepdim: bool = False) -> Tensor:
    return terms.sum(list(dims), keepdim)


short_sum = define("short_sum(Tensor terms, int[] dims, bool keepdim=False) -> Tensor", _sum)


@register_lowering(short_sum, type_promotion_kind=None)
def _lower(terms: Any, dims: Sequence[int], keepdim: bool = False) -> Any:
    with inductor_config.patch(split_reductions=False):
        return lowerings[torch.ops.aten.sum.dim_IntList](terms, dims, keepdim)
