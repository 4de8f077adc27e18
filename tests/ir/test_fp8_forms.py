"""The FP8 forms, against torch's own e4m3."""

import math

import pytest
import torch

from coda_compile.ir import fp8
from coda_compile.kernels.reference import dequantized

pytestmark = pytest.mark.quick


def round_trip(x, height):
    return dequantized(fp8.bytes_of(x, height), fp8.scales_of(x, height), height)


def test_every_bfloat16_in_range_is_rounded_as_torch_rounds_it():
    values = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    values = values[values.abs() <= fp8.LARGEST]
    rows = torch.stack([values, torch.full_like(values, fp8.LARGEST)], 1)
    assert (fp8.scales_of(rows, 1) == 1).all()
    assert torch.equal(fp8.bytes_of(rows, 1), rows.to(torch.float8_e4m3fn).view(torch.uint8))


@pytest.mark.parametrize("height", [1, fp8.BLOCK])
@pytest.mark.parametrize("size", [1e-34, 1e-8, 1.0, 1e36])
def test_the_error_is_the_same_at_any_size(height, size):
    x = (torch.randn(130, 200) * size).bfloat16().double()
    assert 0.02 < (round_trip(x, height) - x).norm() / x.norm() < 0.03


def test_the_largest_element_is_not_rounded():
    peaks = torch.tensor([[450.0], [-1.0078125], [0.0], [1e-30], [3.3e38]]).bfloat16().float()
    torch.testing.assert_close(round_trip(peaks, 1), peaks, rtol=1e-6, atol=0)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize(("height", "rows"), [(1, slice(129, 130)), (fp8.BLOCK, slice(128, None))])
def test_what_is_not_finite_marks_its_part_and_no_other(value, height, rows):
    x, expected = torch.zeros(140, 200), torch.zeros(140, 200)
    x[129, 3], expected[rows, :128] = value, math.nan
    torch.testing.assert_close(round_trip(x, height), expected, equal_nan=True)
