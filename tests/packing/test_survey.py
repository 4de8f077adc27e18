"""The survey's Triton kernels build for an H100, at sizes that change."""

import re

import pytest
import torch
import torch.nn.functional as F
from agreement import options_for
from fake_cuda import build_triton_kernels, code_of
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from coda_compile.packing import running
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.padding import forms

pytestmark = pytest.mark.usefixtures("without_codegen")


def step(x, real, labels, mask):
    keys = torch.arange(x.shape[1], device=x.device)
    seen = (keys <= keys[:, None]) & real[:, None, None]
    for own in (seen, torch.where(seen, 0, -torch.inf).to(x.dtype), mask):
        x = F.scaled_dot_product_attention(*[x[:, None]] * 3, own)[:, 0]
    return F.cross_entropy(x.flatten(0, 1), labels.flatten()) + x[:, 0].sum() + (x * real[..., None]).sum()


def test_it_builds(monkeypatch):
    plans = []
    monkeypatch.setattr(running._Runner, "run", lambda self, *inputs: plans.append(self._plan) or inputs[-1:])
    x, real = torch.randn(3, 200, 32, dtype=torch.bfloat16, requires_grad=True), torch.ones(3, 200).bool()
    inputs = x, real, real.long(), real[:, None, None].repeat(1, 1, 200, 1)
    for tensor, dims in zip(inputs, ([0, 1], [0, 1], [0, 1], [0, 2, 3])):
        torch._dynamo.mark_dynamic(tensor, dims)
    torch.compile(step, backend="coda", options=options_for("cpu"))(*inputs)
    survey, mode = plans[0].survey, FakeTensorMode(shape_env=ShapeEnv(), static_shapes=False)
    for node in survey.graph.nodes:
        node.kwargs = node.kwargs | ({"device": torch.device("cuda:0")} if "device" in node.kwargs else {})
    survey.recompile()
    own = [forms.form_of(node) for node in survey.graph.find_nodes(op="placeholder")]
    batch, length = mode.from_tensor(real).shape
    sizes = zip(own, map(example, survey.graph.find_nodes(op="placeholder")))
    symbols = {form: batch if x.node.hint == 3 else length for form, x in sizes if not torch.is_tensor(x)}
    with mode:
        given = [
            form._replace(device=torch.device("cuda:0")).make(symbols)
            if isinstance(form, forms.Form)
            else forms.evaluate(form, symbols)
            for form in own
        ]
    code = code_of(survey, given, mode)
    buffers = re.findall(r"empty_strided_cuda\(\((.*?)\), ", code)
    assert buffers and not any(x.count(str(length)) > 1 for x in buffers), "no buffer holds a mask"
    assert "ks0" in code and build_triton_kernels(code)


def test_masks_that_are_built_alike_are_surveyed_once(monkeypatch):
    def layers(x, real):
        for width in (40, 40, 41, 40):
            keys = torch.arange(x.shape[1])
            seen = (keys <= keys[:, None]) & (keys > keys[:, None] - width) & real[:, None, None]
            x = F.scaled_dot_product_attention(*[x[:, None]] * 3, seen)[:, 0]
        return (x * real[..., None]).sum()

    plans = []
    monkeypatch.setattr(running._Runner, "run", lambda self, *inputs: plans.append(self._plan) or inputs[-1:])
    x = torch.randn(3, 200, 32, dtype=torch.bfloat16, requires_grad=True)
    torch.compile(layers, backend="coda", options=options_for("cpu"))(x, torch.ones(3, 200).bool())
    assert plans[0].masks == 2
