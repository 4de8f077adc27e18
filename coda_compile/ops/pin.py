"""`coda::pin`: a value that is computed and rounded once, so that all its readers see the same bits.

An epilogue rounds it whether it stores it or not, so that no result depends on what is saved.
Inductor writes it to memory in a kernel of its own.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from coda_compile.torch_internals import V, lowerings, register_lowering

_library = torch.library.Library("coda", "FRAGMENT")
_library.define("pin(Tensor value) -> Tensor", tags=[torch.Tag.pointwise])
pin = torch.ops.coda.pin.default


@torch.library.register_fake("coda::pin", lib=_library)
def _copy(value: Tensor) -> Tensor:
    return value.clone()


_library.impl("pin", _copy, "CompositeExplicitAutograd")


@register_lowering(pin, type_promotion_kind=None)
def _lower(value: Any) -> Any:
    copy = lowerings[torch.ops.aten.clone.default](value)
    copy.realize()
    # A reader in the same kernel would get the value from before its rounding.
    V.graph.no_fuse_buffer_names.add(copy.get_name())
    return copy
