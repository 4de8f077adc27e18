"""`coda::pin`: a value that is computed and rounded once, so that all its readers see the same bits.

An epilogue rounds it whether it stores it or not, so that no result depends on what is saved.
Inductor writes it to memory in a kernel of its own.
"""

from typing import Any

import torch

from coda_compile.ops.library import define
from coda_compile.torch_internals import V, lowerings, register_lowering

pin = define("pin(Tensor value) -> Tensor", torch.clone, tags=[torch.Tag.pointwise])


@register_lowering(pin, type_promotion_kind=None)
def _lower(value: Any) -> Any:
    copy = lowerings[torch.ops.aten.clone.default](value)
    copy.realize()
    # A reader in the same kernel would get the value from before its rounding.
    V.graph.no_fuse_buffer_names.add(copy.get_name())
    return copy
