"""`coda::unpack`: a weight from its 4-bit codes, bit for bit as its library makes it, in one kernel.

Each byte holds two codes, the first in its upper half. An element is its code's level times its block's
scale. `blocks` counts the elements of a scale, and where scales are quantised too, the scales of a factor.

    form            statistics                          a block's scale
    nf4, fp4        scales                              as it is
    nf4, fp4        codes, factors, table, mean         table[code] * factor + mean
    torchao         codes, factors, levels, mean        code / factor + mean, each step in the levels' type
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from coda_compile.ops.library import define
from coda_compile.torch_internals import FloorDiv, V, ir, lowerings, ops, real_tensors, register_lowering

TORCHAO = "torchao"
_FP4 = [x / 12 for x in (0, 0.0625, 8, 12, 4, 6, 2, 3)]
_LEVELS = {
    "fp4": [*_FP4, *(-x for x in _FP4)],
    "nf4": [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
}


@functools.cache
def _levels(form: str, device: torch.device) -> Tensor:
    with real_tensors(), torch.inference_mode(False):
        return torch.tensor(_LEVELS[form], dtype=torch.float32, device=device)


def _unpack(
    packed: Tensor,
    statistics: Sequence[Tensor],
    form: str,
    shape: Sequence[int],
    blocks: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    scales, *nested = statistics
    levels = nested[1] if form == TORCHAO else _levels(form, packed.device)
    if nested:
        factors, table, mean = nested
        factors = factors.repeat_interleave(blocks[1])[: len(scales)]
        scales = (scales / factors if form == TORCHAO else table[scales.int()] * factors) + mean
    codes = torch.stack([packed >> 4, packed & 15], -1).flatten()[: math.prod(shape)]
    return (levels[codes.int()] * scales.repeat_interleave(blocks[0])[: len(codes)]).to(dtype).view(shape)


unpack = define(
    "unpack(Tensor packed, Tensor[] statistics, str form, int[] shape, int[] blocks, ScalarType dtype)"
    " -> Tensor",
    _unpack,
    lambda packed, statistics, form, shape, blocks, dtype: packed.new_empty(shape, dtype=dtype),
)


def _element(vector: Any, index: Any) -> Any:
    return vector.make_loader()([index])


def _entry(table: Any, code: Any) -> Any:
    index = ops.to_dtype(code, torch.int32)
    return _element(table, ops.indirect_indexing(index, table.get_size()[0], check=False, wrap_neg=False))


def _rounded(value: Any, dtype: torch.dtype) -> Any:
    """Inductor's C++ would drop a cast straight back."""
    narrow = ops.to_dtype(value, dtype, use_compute_types=False)
    return ops.to_dtype(ops.to_dtype(narrow, torch.float64), torch.float32)


def _scale(statistics: Sequence[Any], form: str, blocks: Sequence[int], index: Any) -> Any:
    scales, *nested = statistics
    scale = _element(scales, FloorDiv(index, blocks[0]))
    if not nested:
        return scale
    factors, table, mean = nested
    factor, offset = _element(factors, FloorDiv(index, math.prod(blocks))), mean.make_loader()([])
    if form == TORCHAO:
        scale, factor, offset = (ops.to_dtype(x, torch.float32) for x in (scale, factor, offset))
        return _rounded(_rounded(scale / factor, table.get_dtype()) + offset, table.get_dtype())
    # A plain product would be contracted with the sum, and so not be rounded.
    return ops.fma(_entry(table, scale), factor, ops.constant(0.0, torch.float32)) + offset


@register_lowering(unpack, type_promotion_kind=None)
def _lower(
    packed: Any,
    statistics: Sequence[Any],
    form: str,
    shape: Sequence[int],
    blocks: Sequence[int],
    dtype: torch.dtype,
) -> Any:
    device, view = packed.get_device(), lowerings[torch.ops.aten.view.default]
    levels = statistics[2] if form == TORCHAO else V.graph.add_tensor_constant(_levels(form, device))
    packed = view(packed, [-1])

    def element(place: Sequence[Any]) -> Any:
        (index,) = place
        byte = ops.to_dtype(_element(packed, FloorDiv(index, 2)), torch.int32)
        shift = ops.to_dtype(ops.index_expr(4 - 4 * (index % 2), torch.int32), torch.int32)
        code = ops.bitwise_and(ops.bitwise_right_shift(byte, shift), ops.constant(15, torch.int32))
        value = ops.to_dtype(_entry(levels, code), torch.float32) * _scale(statistics, form, blocks, index)
        is_rounded_twice = levels.get_dtype() not in (dtype, torch.float32)
        return ops.to_dtype(_rounded(value, levels.get_dtype()) if is_rounded_twice else value, dtype)

    weight = ir.Pointwise.create(device=device, dtype=dtype, inner_fn=element, ranges=[math.prod(shape)])
    weight.realize()
    # Merged with another weight's kernel, it would run long before its GEMM.
    V.graph.no_fuse_buffer_names.add(weight.get_name())
    return view(weight, list(shape))
