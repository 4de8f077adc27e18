"""`coda::quantize` and `coda::dequantize`: a bfloat16 matrix to and from a form of `ir/fp8.py`.

An FP8 GEMM is `mm(dequantize(...), dequantize(...))` until a launch takes its place, so the graph can run
after every pass. Only where a kernel could not be built do these run, slowly.
"""

from __future__ import annotations

import torch
from torch import Tensor

from coda_compile.ir import fp8
from coda_compile.ir.sizes import aligned_strides, ceil_div
from coda_compile.kernels.reference import dequantized, dequantized_weights

_library = torch.library.Library("coda", "FRAGMENT")
_library.define("quantize(Tensor matrix, str form) -> (Tensor, Tensor)")
_library.define("dequantize(Tensor data, Tensor scales, str form) -> Tensor")
quantize, dequantize = torch.ops.coda.quantize.default, torch.ops.coda.dequantize.default
STACK = "stack"  # one more form to read: the experts' weights [E, K, N], with scales [E, K / 128, N / 128]


@torch.library.register_fake("coda::quantize", lib=_library)
def _empty_form(matrix: Tensor, form: str) -> tuple[Tensor, Tensor]:
    (rows, width), axis = matrix.shape, fp8.FORMS[form].contiguous_axis
    strides = aligned_strides(matrix.shape, axis, fp8.BYTES)
    data = matrix.new_empty_strided(matrix.shape, strides, dtype=torch.uint8)
    counts = ceil_div(width, fp8.BLOCK), ceil_div(rows, fp8.FORMS[form].height)
    return data, matrix.new_empty(counts, dtype=torch.float32)


@torch.library.register_fake("coda::dequantize", lib=_library)
def _empty_matrix(data: Tensor, scales: Tensor, form: str) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.bfloat16)


def _quantize(matrix: Tensor, form: str) -> tuple[Tensor, Tensor]:
    (data, scales), height = _empty_form(matrix, form), fp8.FORMS[form].height
    return data.copy_(fp8.bytes_of(matrix, height)), scales.copy_(fp8.scales_of(matrix, height))


def _dequantize(data: Tensor, scales: Tensor, form: str) -> Tensor:
    if form == STACK:
        return _empty_matrix(data, scales, form).copy_(dequantized_weights(data, scales))
    return _empty_matrix(data, scales, form).copy_(dequantized(data, scales, fp8.FORMS[form].height))


_library.impl("quantize", _quantize, "CompositeExplicitAutograd")
_library.impl("dequantize", _dequantize, "CompositeExplicitAutograd")
