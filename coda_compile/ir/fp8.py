"""FP8 matrices: e4m3 numbers, stored as bytes, with a float32 scale for each 1 x 128 or 128 x 128 part.

A scale takes its part's largest element to 448. So that one is not rounded, which matters where a trained
model puts a few huge elements into its stream. A part with an infinity or a NaN reads back as all NaN.

As in `primitives`, the meanings use only tensor methods.
"""

import math
from typing import Any, NamedTuple

BLOCK = 128
BYTES = "uint8"
LARGEST, LEAST_SCALE = 448.0, 2.0**-126
_LEAST_NORMAL, _NAN = 2.0**-6, 0x7F


class Form(NamedTuple):
    """One way to store a matrix [M, N], as two kinds of output."""

    data: str
    scales: str  # [N / 128, M / height]
    height: int  # the rows that share a scale
    contiguous_axis: int  # a GEMM can sum over this axis only


FORMS = {
    "rows": Form("fp8_rows", "row_scales", 1, 1),
    "blocks": Form("fp8_blocks", "block_scales", BLOCK, 1),
    "transposed": Form("fp8_transposed", "block_scales", BLOCK, 0),
}


def scales_of(x: Any, height: int) -> Any:
    """For [M, N], which is first rounded to bfloat16: [N / 128, M / height]."""
    rows, width = x.shape
    padded = x.bfloat16().new_zeros(rows + -rows % height, width + -width % BLOCK)
    padded[:rows, :width] = x.abs()
    peaks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, height)).amax((1, 3)).T.float()
    return (peaks * (1 / LARGEST)).clamp(min=LEAST_SCALE)


def spread(scales: Any, height: int, rows: int, width: int) -> Any:
    """The scale of each element of [M, N]."""
    return scales.T.repeat_interleave(height, 0)[:rows].repeat_interleave(BLOCK, 1)[:, :width]


def bytes_of(x: Any, height: int) -> Any:
    scales = scales_of(x, height)
    inverses = scales.reciprocal().where(scales.isfinite(), math.nan)
    scaled = x.bfloat16().float() * spread(inverses, height, *x.shape)
    size = scaled.abs()
    exponent = size.clamp(min=_LEAST_NORMAL).frexp().exponent
    # Sixteenths of 2^exponent. A count of 16 carries into the exponent's bits, as it should.
    code = (exponent + 5) * 8 + (size * (4.0 - exponent).exp2()).round() + 128 * scaled.signbit()
    return code.nan_to_num(_NAN).byte()
