"""Faults of Inductor that our graphs would meet. The tensors are fake, and nothing is run."""

import re

import pytest
import torch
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
