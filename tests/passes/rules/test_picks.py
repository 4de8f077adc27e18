"""The maxima rule, where it must leave a scatter alone."""

import pytest
import torch
from agreement import Function, check, options_for, rules, weight

pytestmark = pytest.mark.usefixtures("without_codegen")


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
def test_a_maximum_over_rows_that_a_mask_picks():
    def function(w, x, mask):
        rows = (x @ w).tanh()[mask]
        torch._check(rows.shape[0] > 1)
        return rows.max(0).values

    report = check(Function(function, weight(64, 64)), torch.randn(128, 64), torch.rand(128) > 0.5)
    assert report.fusions and "maxima" not in rules(report)


def test_the_largest_of_some_indices_may_be_out_of_range():
    def function(x, w, indices):
        y = (x @ w).tanh()
        return torch.zeros_like(y).scatter(1, indices.max(1, True).values, y[:, :1])

    compiled = torch.compile(function, backend="coda", options=options_for("cpu"))
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(torch.randn(128, 64).bfloat16(), weight(64, 64).bfloat16(), torch.full((128, 64), 99))
