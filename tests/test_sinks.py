"""Reductions that end an epilogue."""

import pytest
import torch

from coda_compile import standalone

# Each way to use two sums of a square result, and how many partial sums the launch then stores.
USES = {
    "rows": (lambda x, y: x.sum(1) + y.sum(1), 1),
    "columns": (lambda x, y: x.sum(0) + y.sum(0), 1),
    "a row and a column": (lambda x, y: x.sum(0) + y.sum(1), 2),
    "broadcast": (lambda x, y: x.sum(1) + y.sum(1, keepdim=True), 2),
    "weighted": (lambda x, y: torch.add(x.sum(1), y.sum(1), alpha=3), 2),
    "a mean": (lambda x, y: x.sum(1) + y.mean(1), 2),
    "used again": (lambda x, y: ((first := x.sum(1)) + y.sum(1)) * first, 2),
}


@pytest.mark.parametrize("name", USES)
def test_only_sums_that_are_just_added_share_an_output(name):
    use, outputs = USES[name]

    def function(a, b):
        product = a @ b
        return use(product.tanh(), product.abs())

    arguments = torch.randn(64, 64), torch.randn(64, 64) / 8
    fused = standalone.fuse(function, *arguments)
    assert sum(output.kind.endswith("sum") for output in fused.program.outputs) == outputs
    torch.testing.assert_close(fused(*arguments), function(*arguments), rtol=1e-5, atol=1e-3)
