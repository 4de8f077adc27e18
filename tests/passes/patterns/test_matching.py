"""Models that a pattern must not change wrongly, and spellings that it must still find."""

import pytest
import torch
import torch.nn.functional as F
from agreement import fusions, in_float32, recording, rules

import coda_compile
from coda_compile.passes.patterns import registry

pytestmark = pytest.mark.usefixtures("without_codegen")


@pytest.fixture(autouse=True)
def no_patterns_left():
    yield
    registry.registered.clear()


def register(search, replace, *examples):
    inputs = [torch.randn(x) if isinstance(x, tuple) else x for x in examples or [(3, 5)]]
    coda_compile.register_pattern(search, replace, inputs, name="mine")


def outcome(model, *calls, **settings):
    """Asserts eager's values and gradients. Returns how often the pattern applied, and why else not."""

    def run(function, arguments):
        torch.manual_seed(0)
        inputs = [torch.randn(x, requires_grad=True) if isinstance(x, tuple) else x for x in arguments]
        outputs = torch.utils._pytree.tree_leaves(function(*inputs))
        sum((x * torch.randn(x.shape)).sum() for x in outputs).backward()
        return outputs, [x.grad for x in inputs if torch.is_tensor(x)]

    compiled = torch.compile(model, backend="coda", options=in_float32(), fullgraph=True, **settings)
    with recording() as report:
        for arguments in calls or [[(6, 20)]]:
            torch.testing.assert_close(run(compiled, arguments), run(model, arguments), rtol=1e-4, atol=1e-4)
    return rules(report).count("mine"), " ".join(x.reason for x in report.declined if "mine" in x.reason)


def test_a_result_that_is_also_an_input():
    register(lambda x, y: (x.sin(), y.cos()), lambda x, y: (x.sin() * 1, y.cos() * 1), (3,), (3,))
    for model in (lambda x: x.sin().cos(), lambda x: x.sin().exp().cos()):
        count, reasons = outcome(model)
        assert count == 0
        assert "before one of its inputs" in reasons


def test_three_results_of_one_input_in_any_order():
    def apart(x, q, k, v):
        return x @ q, x @ k, x @ v

    def together(x, q, k, v):
        return (x @ torch.cat((q, k, v), 1)).split([q.shape[1], k.shape[1], v.shape[1]], -1)

    def model(x, q, k, v):
        first = (x @ v).tanh()
        return first + (x @ q).view(-1).view(6, 8) * (x @ k)

    register(apart, together, (3, 4), (4, 2), (4, 2), (4, 2))
    assert outcome(model, [(6, 16), *[(16, 8)] * 3])[0] == 1


def test_each_layer_pairs_its_own_results():
    register(lambda q, k, t: (q * t, k / t), lambda q, k, t: (t * q, k * t.reciprocal()), (3,), (3,), (3,))

    def model(x, table):
        table = table.exp()
        for _ in range(3):
            q, k = x.sin(), x.cos()
            x = (k / table).tanh() + q * table
        return x

    assert outcome(model, [(6, 20), (20,)])[0] == 3


def test_operands_that_commute_are_tried_in_both_orders():
    register(lambda x, b: (x + b).relu(), lambda x, b: (x + b[None, :]).relu(), (3, 5), (5,))
    assert outcome(lambda x, b: (b + x).relu(), [(6, 20), (20,)])[0] == 1


def test_a_result_that_views_a_step_which_is_used_elsewhere():
    def model(x):
        negated = x.neg()
        negated.flatten().mul_(3)
        return negated

    register(lambda x: x.neg().flatten(), lambda x: x.flatten().neg())
    count, reasons = outcome(model)
    assert count == 0
    assert "view" in reasons


def hyperbolic(x):
    return (2 * x).sigmoid() * 2 - 1


@pytest.mark.parametrize("written", ["input", "result"])
def test_a_later_write_to_what_only_the_replacement_saves(written):
    def model(x):
        own = x * 0.5
        result = hyperbolic(own)
        (own[1:] if written == "input" else result).mul_(3)
        return own + result

    register(hyperbolic, (lambda x: x.sinh() / x.cosh()) if written == "input" else torch.tanh)
    assert outcome(model)[0] == 1


def test_a_number_has_one_value_in_a_match():
    register(lambda x, n: x * n + n, lambda x, n: (x + 1) * n, (3,), 2.0)
    count, reasons = outcome(lambda x: (x * 3.0 + 4.0) * (x * 5.0 + 5.0))
    assert count == 1
    assert "it has mul(..., 4.0) where the model has mul(..., 3.0)" in reasons


FALSE_FOR_THE_MODEL = {
    "a high bound": (lambda x, n: x.clamp(max=n), lambda x, n: x.clamp(max=1000), 1000, 500),
    "a count of columns": (lambda x, n: x[:, :n].sum(1), lambda x, n: x[:, :8].sum(1), 8, 16),
    "a small eps": (
        lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=eps),
        lambda x, eps: F.rms_norm(x, x.shape[-1:], eps=1e-14),
        1e-14,
        2e-14,
    ),
    "a branch on a size": (lambda x, n: x * n, lambda x, n: x * n if x.shape[1] < 18 else x * n * 2, 3, 3),
}


@pytest.mark.parametrize("name", FALSE_FOR_THE_MODEL)
def test_a_difference_that_small_inputs_would_hide(name):
    search, replace, example, used = FALSE_FOR_THE_MODEL[name]
    register(search, replace, (3, 10), example)
    count, reasons = outcome(lambda x: search(x, used))
    assert count == 0
    assert "does not hold" in reasons


def test_rows_that_may_grow_past_a_number():
    register(lambda x: x.sum(0), lambda x: x[:64].sum(0))
    assert outcome(lambda x: x.sum(0), [(6, 20)], [(100, 20)], dynamic=True)[0] == 0


def scaled(x, n):
    return (x * n).tanh()


@pytest.mark.parametrize("numbers", [(0.5, 0.25, 0.125), (2, 3, 4)])
def test_a_number_that_changes_between_calls(numbers):
    register(scaled, lambda x, n: hyperbolic(x * n), (3,), 0.5)
    assert outcome(scaled, *([(6, 20), n] for n in numbers)) == (2, "")


def test_a_changing_number_must_not_be_taken_for_its_first_value():
    register(scaled, lambda x, n: (x + x).tanh(), (3,), 2.0)
    count, reasons = outcome(scaled, [(6, 20), 2.0], [(6, 20), 3.0], dynamic=True)
    assert count == 0
    assert "does not hold" in reasons


def test_a_replacement_that_computes_with_changing_sizes():
    def flat(x):
        return (x.reshape(x.shape[0] * x.shape[1], -1).sum(0) * x.shape[0] ** -1.0) / x.shape[1]

    register(lambda x: x.mean((0, 1)), flat, (2, 3, 4))
    assert outcome(lambda x: x.mean((0, 1)), [(6, 20, 8)], [(7, 9, 5)], dynamic=True) == (1, "")


def test_an_autocast_within_the_model_is_seen():
    def model(x, w):
        with torch.autocast("cpu", torch.bfloat16):
            return (x @ w).neg()

    register(lambda x, w: (x @ w).neg(), lambda x, w: (x @ w).float().neg(), (3, 4), (4, 5))
    compiled = torch.compile(model, backend="coda", options=in_float32())
    assert compiled(torch.randn(6, 8), torch.randn(8, 8)).dtype == torch.bfloat16
    register(lambda x, w: (x @ w).neg(), lambda x, w: x.neg() @ w, (3, 4), (4, 5))
    report = coda_compile.explain(model, in_float32())(torch.randn(6, 8).bfloat16(), torch.randn(8, 8))
    assert "mine" in rules(report)


def test_where_as_a_method():
    register(lambda c, x, y: torch.where(c, x, y), lambda c, x, y: c & x | ~c & y, *torch.randn(3, 9) > 0)
    assert outcome(lambda x: x * (x > 0).where(x > 1, x < -1)) == (1, "")


class Through(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@torch.library.custom_op("tests::doubled_into", mutates_args=("out",))
def doubled_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(x * 2)


def filled(x):
    doubled_into(out := torch.zeros_like(x), x.detach())
    return out


def written(x):
    F.relu(own := x.neg(), inplace=True)
    return own


def straight_through(x):
    return x + (x.round() - x).detach()


HIDDEN = {
    "a custom backward": (straight_through, Through.apply),
    "a custom backward to search for": (Through.apply, straight_through),
    "no_grad": (lambda x: x * x.detach().exp(), lambda x: x * torch.no_grad()(torch.exp)(x)),
    "an operator that writes": (lambda x: x.detach() * 2, filled),
    "inplace": (written, lambda x: x.neg().relu()),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_a_side_that_does_more_than_its_calls_show_is_refused(name):
    with pytest.raises(coda_compile.PatternError, match=r"in place|its calls"):
        register(*HIDDEN[name])


def llama_norm(x, gain, eps):
    wide = x.to(torch.float32)
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def test_a_cast_that_does_nothing_for_the_examples():
    def added(x, residual, gain, eps):
        stream = x + residual
        return llama_norm(stream, gain, eps), stream

    def functional(x, residual, gain, eps):
        return F.rms_norm(stream := x + residual, x.shape[-1:], gain, eps), stream

    register(added, functional, (2, 3), (2, 3), (3,), 1e-6)
    calls = [[(rows, 20), (rows, 20), (20,), eps] for rows, eps in ((6, 0.5), (7, 0.25), (9, 2.0))]
    count, reasons = outcome(added, *calls)
    assert count >= 3
    assert not reasons


def test_a_layer_rewrites_to_an_epilogue_with_indices_and_keywords():
    @coda_compile.gemm_epilogue
    def lower(acc, *, slope):
        rows, columns = (torch.arange(size, device=acc.device) for size in acc.shape)
        return torch.where(rows[:, None] >= columns, acc * slope, 0)

    def model(x, w, v):
        return F.linear(x, w, None).tril() * 0.25 @ v

    register(
        lambda x, w, n: F.linear(x, w).tril() * n, lambda x, w, n: lower(x, w.T, slope=n), (4, 3), (5, 3), 2.0
    )
    with recording() as report:
        assert outcome(model, *([(rows, 16), (24, 16), (24, 8)] for rows in (20, 30, 40))) == (2, "")
    assert all(fusions(report, phase, "where", "mul") for phase in ("forward", "backward"))


def spelled(
    first=torch.Tensor.pow,
    mean=lambda x: x.mean(-1, keepdim=True),
    cast=lambda y, x: y.to(x.dtype),
    last=torch.mul,
):
    def model(x, gain):
        wide = x.to(torch.float32)
        return last(gain, cast(wide * torch.rsqrt(mean(first(wide, 2)) + 1e-5), x))

    return model


NEAR_MISSES = {
    "the last call": (spelled(last=torch.add), "mul(..., ...) where the model has add(..., ...)"),
    "a late call": (spelled(cast=torch.Tensor.type_as), "where the model has type_as(..., ...)"),
    "a keyword": (spelled(mean=lambda x: x.mean(dim=-1, keepdim=True)), "has mean(..., dim=-1"),
    "one call more": (spelled(first=lambda x, n: x.pow(n).abs()), "pow(..., 2) where the model has abs(...)"),
    "one call less": (spelled(cast=lambda y, x: y), "it has to(..., torch.float32) where the model has mul"),
    "the first of two": (spelled(lambda x, n: x.square(), last=torch.add), "where the model has square(...)"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_reported_once(name):
    model, difference = NEAR_MISSES[name]
    register(llama_norm, lambda x, gain, eps: F.rms_norm(x, x.shape[-1:], gain, eps), (2, 3), (3,), 1e-6)
    count, reasons = outcome(lambda x, gain: model(llama_norm(x, gain, 1e-6), gain), [(6, 20), (20,)])
    assert (count, reasons.count("nearly matches")) == (1, 1)
    assert difference in reasons
