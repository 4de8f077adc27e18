"""Experts whose count of tokens comes from `.item()`, as after an all-to-all."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import Errors, Function, cast, fusions, options_for, recording, results, rules
from torch._inductor.utils import run_and_get_code

import coda_compile

EXPERTS, WIDTH, HIDDEN = 4, 64, 128


def experts(gate, up, down, received, scores, counts):
    offsets = counts.cumsum(0, dtype=torch.int32)
    count = offsets[-1].item()
    torch._check(count >= 0)
    torch._check(count <= len(received))
    x = received[:count] * 2
    hidden = F.silu(torch._grouped_mm(x, gate.mT, offsets)) * torch._grouped_mm(x, up.mT, offsets)
    return (torch._grouped_mm(hidden, down.mT, offsets) * scores[:count, None]).float().sin().sum(0)


def sorted_here(gate, up, down, received, scores, counts):
    """Rows arrive by sender, and are sorted by expert and back. Gate and up are one weight."""
    offsets = counts.cumsum(0, dtype=torch.int32)
    count = offsets[-1].item()
    torch._check(count >= 0)
    torch._check(count <= len(received))
    order = (torch.arange(count, device=counts.device) % 7).argsort(stable=True)
    first, second = torch._grouped_mm(received[order], torch.cat([gate, up], 1).mT, offsets).chunk(2, -1)
    y = torch._grouped_mm(F.silu(first) * second, down.mT, offsets) * scores[order, None]
    return y.new_zeros(y.shape).index_put((order,), y).float().sin().sum(0)


@pytest.mark.parametrize(("function", "min_rows"), [(experts, 0), (experts, 1024), (sorted_here, 1024)])
def test_any_count_of_tokens(function, min_rows, device):
    shapes = (HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)
    model = Function(function, *(torch.randn(EXPERTS, *x) / 10 for x in shapes)).to(device, torch.bfloat16)
    wide, errors = copy.deepcopy(model).float(), Errors()
    compiled = torch.compile(
        model, backend="coda", options=options_for(device, min_rows=min_rows), fullgraph=True
    )
    with (
        recording() as report,
        torch._dynamo.config.patch(capture_scalar_outputs=True, error_on_recompile=True),
    ):
        for counts in ([40, 0, 90, 7], [0, 0, 0, 0], [0, 1, 0, 0], [50] * 4):
            drawn = torch.randn(200, WIDTH, requires_grad=True), torch.rand(200, requires_grad=True)
            inputs = cast([*drawn, torch.tensor(counts)], device, torch.bfloat16)
            if counts[0] == 40:
                _, code = run_and_get_code(results, model, compiled, inputs)
            exact = results(wide, wide, cast(inputs, device, torch.float32))
            errors.add(results(model, compiled, inputs), results(model, model, inputs), exact)
    errors.assert_close_enough()
    assert (
        "experts" in rules(report)
        and fusions(report, "forward", "exp")
        and fusions(report, "backward", "mul")
    )
    assert any(x.bytes for x in report.leftovers) and all(" >= 2 else " in x for x in code)


def test_under_fp8_they_stay_in_bfloat16():
    weights = [torch.randn(EXPERTS, 128, 128, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    inputs = torch.randn(200, 128).bfloat16(), torch.rand(200).bfloat16(), torch.tensor([50] * 4)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        report = coda_compile.explain(experts, options_for("cpu", precision="fp8"))(*weights, *inputs)
    assert report.fusions and not any(x.program.scaling for x in report.fusions)
