"""Faults of Inductor that our graphs would meet."""

import re

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, in_float32, results, weight
from fake_cuda import code_of
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from coda_compile.torch_repairs import mend_reshapes

aten = torch.ops.aten


@pytest.mark.quick
def test_a_saved_reshape_has_the_pitch_of_its_buffer():
    def step(x):
        peaks = aten.view(aten.view(aten.amax(x, [1], True).select(1, 0), [64, 1, 2042]), [64, 2042])
        return peaks, peaks.square().mean()

    with FakeTensorMode(shape_env=ShapeEnv()) as mode:
        x = torch.empty(64, 16, 2042, device="cuda:0")
    mend_reshapes()
    code = code_of(step, [x], mode, visible=[1])
    (allocated,) = re.findall(r"buf0 = empty_strided_cuda\(\(64, 1, 2042\), \((\d+)", code)
    assert re.findall(r"return \(reinterpret_tensor\(buf0, \(64, 2042\), \((\d+)", code) == [allocated]


@pytest.mark.quick
def test_a_tensor_that_is_saved_twice_is_not_overwritten():
    """Sizes that are formulas make the partitioner save a norm's scale, and also our reshape of it."""

    def function(inner, projection, gain, x):
        x = x.repeat(1, 2, 1)
        x = x + x @ inner
        normed = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6) * gain
        return F.linear(normed[:, 0:], projection).square().sum(-1)

    model, x = Function(function, weight(64, 64), weight(640, 64), torch.randn(64)), torch.randn(1, 16, 64)
    compiled = torch.compile(model, backend="coda", options=in_float32())
    with torch._dynamo.config.patch(assume_static_by_default=False):
        actual = results(model, compiled, [x])
    for name, exact in results(model, model, [x]).items():
        assert (actual[name] - exact).norm() <= 1e-5 * exact.norm(), name
