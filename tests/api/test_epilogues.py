"""Epilogues written as plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    assert_close_enough,
    fusions,
    options_for,
    planned,
    recording,
    results,
    rules,
    weight,
)
from agreement import check as check_model

import coda_compile
from coda_compile.api.epilogues import GemmEpilogue
from coda_compile.cli import check
from examples import paper_kernels, retrieval, siglip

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


def on_whole_numbers(function, device, *operands):
    """Small integers have exact products, so that each run has the same ties. Returns the report."""
    epilogue = coda_compile.gemm_epilogue(function)
    a, w = (torch.randint(-1, 2, sizes, device=device).bfloat16() for sizes in ((200, 64), (64, 136)))
    model, inputs = Function(None, w, *(x.to(device) for x in operands)), [a.requires_grad_()]
    with recording() as report:
        actual, eager = (
            results(model, lambda a, call=call: call(a, *model.weights), inputs)
            for call in (epilogue, epilogue.unfused)
        )
    assert actual.keys() == eager.keys()
    for name, wanted in eager.items():
        assert (actual[name] - wanted).float().norm() <= 2**-8 * wanted.float().norm(), name
    return report


def straight_through(x):
    return x + (x.round() - x).detach()


def gaps(acc):
    rows, columns = (torch.arange(size, device=acc.device) for size in acc.shape)
    return rows[:, None] - columns


# Each has a step that the launch must take over.
IDEAS = {
    "maximum": ("amax", lambda acc, step: acc.amax(1)),
    "maximum of a map": ("amax", lambda acc, step: (acc * step).clamp(max=3).relu().log1p().amax(1)),
    "best of a row": ("argmax", lambda acc, step: (acc * step).max(1).values),
    "best of a column": ("argmax", lambda acc, step: (acc * step).max(0).values),
    "maximum of a column": ("amax", lambda acc, step: (acc * step).amax(0)),
    "clamp": ("clamp_max", lambda acc, step: acc.clamp(-3, 2) + acc.clamp(-step, step)),
    "round": ("round", lambda acc, step: (acc * step).round() * acc),
    "floor": ("floor", lambda acc, step: (acc * step).floor() * acc + (acc / 4).ceil() - (acc / 4).trunc()),
    "fake quantisation": ("round", lambda acc, step: straight_through(acc * step).clamp(0, 3) / step),
    "band": ("where", lambda acc, step: acc.masked_fill(gaps(acc).abs() > 5, 0)),
    "distance": ("sub", lambda acc, step: acc - step * gaps(acc).abs()),
    "triangle": ("where", lambda acc, step: acc.triu(2).sum(1)),
    "diagonal": ("mul", lambda acc, step: acc * (2 * torch.eye(*acc.shape, device=acc.device) - 1)),
}


@pytest.mark.parametrize("name", IDEAS)
def test_an_idea_is_one_launch_with_eagers_gradients(name, device, without_codegen):
    step, function = IDEAS[name]
    report = on_whole_numbers(function, device, torch.randint(1, 5, (136,)) / 8)
    launch = fusions(report, "forward", step)[-1]
    assert all(x.kind != "tile" for section in launch.program.sections for x in section.inputs)


def test_a_straight_through_rounding_is_whole():
    """A fused multiply-add would leave a trace of the product, on either side of a clamp's bound."""
    epilogue = coda_compile.gemm_epilogue(lambda acc, step: straight_through(acc * step))
    (section,) = epilogue.plan(*torch.randn(2, 64, 64), torch.rand(64)).program.sections
    assert section.ops[section.outputs[0].value].name == "nearest"


def test_indices_are_made_again_in_both_passes_at_any_size(device, without_codegen):
    def banded(first, second, x):
        return (x @ first).tril(3).tanh() @ second

    model, sizes = Function(banded, weight(64, 96), weight(96, 64)), iter((40, 72, 136))
    report = check_model(model, lambda: torch.randn(next(sizes), 64), device=device, draws=3)
    for phase in ("forward", "backward"):
        launches = fusions(report, phase, "where")
        assert len(launches) == 2
        assert all("row" in x.formula and "column" in x.formula for x in launches)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda acc, ids: acc * (gaps(acc) + 2**25 == 2**25), "float32 may not hold"),
        (lambda acc, ids: acc * (ids[:, None] - ids).abs(), "gives int64"),
        (lambda acc, ids: acc * (ids[:, None] == ids), "float32 may not hold"),
    ],
)
def test_integers_that_float32_may_round_are_refused(function, reason):
    with pytest.raises(coda_compile.EpilogueError, match=reason):
        coda_compile.gemm_epilogue(function)(*torch.randn(2, 64, 64), torch.arange(64))


def test_any_integer_may_be_compared_with_an_index(without_codegen):
    def shortened(acc, lengths):
        return acc * (torch.arange(64) < lengths)

    a, b = torch.randn(2, 64, 64)
    lengths = torch.tensor([0, 7, 64, 2**24 + 1, -(2**40), 2**62, 63, -1]).repeat(8)[:, None]
    torch.testing.assert_close(
        coda_compile.gemm_epilogue(shortened)(a, b, lengths), shortened(a @ b, lengths)
    )


def test_operands_by_keyword(without_codegen):
    @coda_compile.gemm_epilogue
    def affine(acc, a=1.0, *, b=0.0):
        return acc * a + b

    x, w, vector = *torch.randn(2, 64, 64), torch.randn(64)
    for named in ({"a": vector}, {"b": vector}, {"b": vector, "a": 3.0}, {}):
        torch.testing.assert_close(affine(x, w, **named), affine.function(x @ w, **named))
    assert fusions(planned(lambda x, w: affine(x, w, b=vector), x.bfloat16(), w.bfloat16()), "forward", "add")


def siglip_model(loss):
    def paired(log_scale, bias, texts, images):
        return loss(texts, images, log_scale.float(), bias.float())

    texts = F.normalize(torch.randn(200, 64), dim=1)
    images = F.normalize(texts + 0.1 * torch.randn(200, 64), dim=1)
    model = Function(paired, torch.tensor(2.25), torch.tensor(-6.0))
    return model, texts.requires_grad_(), images.requires_grad_()


def test_siglip_is_fused_from_plain_pytorch(device, without_codegen):
    report = check_model(*siglip_model(siglip.plain_loss), device=device)
    assert fusions(report, "forward", "log1p", "sum")
    assert not [x for x in report.leftovers if x.phase == "forward"]


def test_siglip_as_an_epilogue(device, without_codegen):
    def run(loss, dtype):
        torch.manual_seed(0)
        model, *inputs = siglip_model(loss)
        return results(model.to(device), model, [x.bfloat16().to(device, dtype) for x in inputs])

    siglip.pair_losses._compiled.clear()
    with recording() as report:
        actual = run(siglip.EpilogueLoss.apply, torch.bfloat16)
    assert_close_enough(actual, *(run(siglip.plain_loss, x) for x in (torch.bfloat16, torch.float32)))
    assert fusions(report, "forward", "sigmoid", "log1p", "sum")


def with_a_mask(*tensors):
    """Whole numbers, so that every run picks the same tokens, among many ties."""
    weights = [(x * 1.5).round() / 4 for x in tensors]
    return weights, torch.arange(96) < torch.randint(1, 97, (5, 1))


RETRIEVAL = {
    "max_sim": ("group_argmax", lambda: with_a_mask(torch.randn(6, 32, 16), torch.randn(5, 96, 16))),
    "pooling": (
        "block_argmax",
        lambda: with_a_mask(torch.randn(5, 96, 16), torch.randn(203, 16), torch.randn(203) - 3),
    ),
}


def test_pooling_over_an_odd_vocabulary_through_inductor(device):
    """On a GPU, Inductor pads rows of over 1,024 elements."""
    weights, mask = with_a_mask(torch.randn(5, 96, 16), torch.randn(1202, 16), torch.randn(1202) - 3)

    def loss(*given):
        return retrieval.plain_pooling(*given).float().square().mean()

    def run(function, dtype):
        model = Function(function, *weights).to(device, dtype)
        return results(model, model, [mask.to(device)])

    compiled, graphs = torch.compile(loss, backend="coda", options=options_for(device)), []
    with recording() as report, torch._inductor.config.patch(post_grad_custom_post_pass=graphs.append):
        actual = run(compiled, torch.bfloat16)
    assert_close_enough(actual, run(loss, torch.bfloat16), run(loss, torch.float32))
    assert "maxima" in rules(report) and "scatter" not in str(graphs[-1])
    assert str(graphs[-1]).count("aten.constant_pad_nd") == 1  # for the dgrad and the wgrad together


@pytest.mark.parametrize(
    "view", [lambda y: y.T.as_strided([50], [7]), lambda y: y.view(torch.int32), torch.diagonal]
)
def test_views_of_an_operand_of_odd_width_see_no_padding(view, without_codegen):
    def function(x, w):
        return ((y := -x) @ w).tanh(), view(y)

    given = torch.randn(128, 66).bfloat16(), weight(66, 64).bfloat16()
    with recording() as report:
        _, actual = torch.compile(function, backend="coda", options=options_for("cpu"))(*given)
    _, expected = function(*given)
    assert report.fusions and torch.equal(actual, expected) and actual.stride() == expected.stride()


@pytest.mark.parametrize("name", RETRIEVAL)
@pytest.mark.parametrize("form", ["plain", "epilogue", "compiled epilogue"])
def test_retrieval(name, form, device, without_codegen):
    (kind, draw), plain = RETRIEVAL[name], getattr(retrieval, f"plain_{name}")
    weights, mask = draw()
    own = plain if form == "plain" else getattr(retrieval, name)
    if form != "epilogue":
        own = torch.compile(own, backend="coda", options=options_for(device), fullgraph=True)

    def run(function, dtype):
        model = Function(function, *weights).to(device, dtype)
        return results(model, model, [mask.to(device)])

    for epilogue in (retrieval.best_in_documents, retrieval.best_in_texts):
        epilogue._compiled.clear()
    with recording() as report:
        actual = run(own, torch.bfloat16)
    assert_close_enough(actual, run(plain, torch.bfloat16), run(plain, torch.float32))
    kinds = {output.kind for output in fusions(report, "forward", "argmax")[-1].program.outputs}
    assert kind in kinds and ("tile" in kinds) == (form == "plain" and name == "pooling")
