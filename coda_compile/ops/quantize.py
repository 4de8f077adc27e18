"""`coda::quantize` and `coda::dequantize`: a bfloat16 matrix to and from a form of `ir/fp8.py`.

An FP8 GEMM is `mm(dequantize(...), dequantize(...))` until a launch takes its place, so the graph can run
after every pass. Only where a kernel could not be built do these run, slowly.
"""

import torch
from torch import Tensor

from coda_compile.ir import fp8
from coda_compile.ir.sizes import aligned_strides, ceil_div
from coda_compile.kernels.reference import dequantized, dequantized_weights
from coda_compile.ops.library import define

STACK = "stack"  # one more form to read: the experts' weights [E, K, N], with scales [E, K / 128, N / 128]


def _empty_form(matrix: Tensor, form: str) -> tuple[Tensor, Tensor]:
    (rows, width), axis = matrix.shape, fp8.FORMS[form].contiguous_axis
    strides = aligned_strides(matrix.shape, axis, fp8.BYTES)
    data = matrix.new_empty_strided(matrix.shape, strides, dtype=torch.uint8)
    counts = ceil_div(width, fp8.BLOCK), ceil_div(rows, fp8.FORMS[form].height)
    return data, matrix.new_empty(counts, dtype=torch.float32)


def _empty_matrix(data: Tensor, scales: Tensor, form: str) -> Tensor:
    return data.new_empty(data.shape, dtype=torch.bfloat16)


def _quantize(matrix: Tensor, form: str) -> tuple[Tensor, Tensor]:
    (data, scales), height = _empty_form(matrix, form), fp8.FORMS[form].height
    return data.copy_(fp8.bytes_of(matrix, height)), scales.copy_(fp8.scales_of(matrix, height))


def _dequantize(data: Tensor, scales: Tensor, form: str) -> Tensor:
    if form == STACK:
        return _empty_matrix(data, scales, form).copy_(dequantized_weights(data, scales))
    return _empty_matrix(data, scales, form).copy_(dequantized(data, scales, fp8.FORMS[form].height))


quantize = define("quantize(Tensor matrix, str form) -> (Tensor, Tensor)", _quantize, _empty_form)
dequantize = define("dequantize(Tensor data, Tensor scales, str form) -> Tensor", _dequantize, _empty_matrix)
