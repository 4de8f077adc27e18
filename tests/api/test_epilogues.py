"""Epilogues written as plain PyTorch."""

import pytest
import torch
from agreement import Function, assert_close_enough, fusions, options_for, recording, results

import coda_compile
from coda_compile.api.epilogues import GemmEpilogue
from coda_compile.cli import check
from examples import paper_kernels

pytestmark = pytest.mark.quick

NAMES = [name for name, value in vars(paper_kernels).items() if isinstance(value, GemmEpilogue)]


@pytest.mark.parametrize("name", NAMES)
def test_the_papers_kernels_are_one_launch_and_differentiable(name, device, without_codegen):
    epilogue = getattr(paper_kernels, name)
    with torch.device(device):
        a, b, *operands = epilogue.example(200, 192, 72)

    def run(call, dtype):
        model = Function(
            lambda *xs: call(xs[len(b)], xs[: len(b)], *xs[len(b) + 1 :]), *(x.to(dtype) for x in b)
        )
        inputs = [x.to(dtype) if x.dtype == torch.bfloat16 else x for x in (a, *operands)]
        return results(model, model, [inputs[0].detach().requires_grad_(), *inputs[1:]])

    epilogue._compiled.clear()
    with recording() as report:
        actual = run(epilogue, torch.bfloat16)
    assert_close_enough(actual, run(epilogue.unfused, torch.bfloat16), run(epilogue.unfused, torch.float32))
    assert len({fusion.kernel for fusion in fusions(report, "forward")}) == 1


def test_it_stays_fused_at_other_sizes(without_codegen):
    epilogue = coda_compile.gemm_epilogue(lambda acc: acc.relu())
    with recording() as report:
        for rows, width in ((40, 64), (48, 72), (56, 72)):
            a, b = torch.randn(rows, 64), torch.randn(64, width)
            torch.testing.assert_close(epilogue(a, b), (a @ b).relu())
    assert fusions(report, "forward", "relu")
    assert not report.declined


def test_inside_a_compiled_model_it_is_the_same_kernel():
    arguments = paper_kernels.scale_swiglu.example(200, 192, 72)
    report = coda_compile.explain(lambda *xs: paper_kernels.scale_swiglu(*xs), options_for("cpu"))(*arguments)
    assert [fusion.program for fusion in report.fusions] == [
        paper_kernels.scale_swiglu.plan(*arguments).program
    ]


def test_what_cannot_fuse_is_named_with_its_line():
    @coda_compile.gemm_epilogue
    def running_total(acc):
        return acc.relu().cumsum(1)

    line = running_total.function.__code__.co_firstlineno + 2
    with pytest.raises(coda_compile.EpilogueError, match=f"cumsum at test_epilogues.py:{line}"):
        running_total(*torch.randn(2, 64, 64).bfloat16())


def test_a_result_that_needs_a_whole_row_cannot_fuse():
    with pytest.raises(coda_compile.EpilogueError, match="whole of the GEMM's result"):
        coda_compile.gemm_epilogue(lambda acc: acc.softmax(1))(*torch.randn(2, 64, 64).bfloat16())


@pytest.mark.gpu
def test_check_times_it_beside_inductor():
    findings = check.measure(paper_kernels.residual_rms)
    assert findings["agrees"]
    assert findings["spilled_bytes"] == 0
    assert min(findings["ms"], findings["inductor_ms"]) > 0


def test_a_rows_maximum_has_a_gradient(device, without_codegen):
    peak = coda_compile.gemm_epilogue(lambda acc: acc.amax(1))
    # Small integers have exact products, so that each run has the same ties.
    w, a = torch.randint(-2, 3, (2, 64, 64), device=device).bfloat16()
    model = Function(lambda w, a: peak(a, w), w)
    with recording() as report:
        actual = results(model, model, [a.requires_grad_()])
    torch.testing.assert_close(actual, results(model, lambda a: peak.unfused(a, model.weights[0]), [a]))
    assert fusions(report, "forward", "amax")
