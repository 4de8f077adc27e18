"""Registered patterns, and their proofs."""

import operator

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, options_for, rules, weight
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import coda_compile
from coda_compile.kernels.target import TARGETS
from coda_compile.options import Options
from coda_compile.passes import hooks
from coda_compile.passes.patterns import registry
from coda_compile.passes.patterns.proofs import proof

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("without_codegen")]


@pytest.fixture(autouse=True)
def no_patterns_left():
    yield
    registry.registered.clear()


def rms_norm(x, gain):
    return F.rms_norm(x, x.shape[-1:], gain, 1e-6)


@torch.library.custom_op("test_patterns::norm", mutates_args=())
def opaque_norm(x: Tensor, gain: Tensor) -> Tensor:
    return rms_norm(x, gain)


opaque_norm.register_fake(lambda x, gain: torch.empty_like(x))
opaque_norm.register_autograd(
    lambda ctx, gradient: torch.func.vjp(rms_norm, *ctx.saved_tensors)[1](gradient),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def mlp(norm):
    model = Function(lambda gain, up, x: F.silu(F.linear(norm(x, gain), up)), torch.ones(64), weight(96, 64))
    return model, torch.randn(2, 20, 64, requires_grad=True)


def open_the_norm():
    examples = [torch.randn(5, 16), torch.randn(16)]
    return coda_compile.register_pattern(
        lambda x, gain: opaque_norm(x, gain), rms_norm, examples, name="my norm"
    )


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_opaque_op_is_opened_to_fusion_at_any_size(dynamic):
    assert open_the_norm().evidence == "tested in float64"
    report = check(*mlp(opaque_norm), compile={"dynamic": dynamic})
    assert {"my norm", "scale", "adjoint"} <= set(rules(report))
    assert "tested in float64" in report.rewrites[0].detail


def test_a_pattern_applies_inside_a_checkpointed_block():
    open_the_norm()
    report = check(*mlp(lambda x, gain: checkpoint(opaque_norm, x, gain, use_reentrant=False)))
    assert {"my norm", "scale"} <= set(rules(report))


def projected(use, *rows):
    return Function(lambda w, x: use(F.linear(x, w)), weight(64, 64)), torch.randn(*rows, 64)


def centred(x):
    return x - x.mean(-1, keepdim=True)


@pytest.mark.parametrize(
    ("replace", "example", "rows"),
    [
        (lambda x: x - x.mean(1, keepdim=True), (3, 5), (2, 20)),
        (lambda x: x - x.sum(-1, keepdim=True) / x.shape[0], (16, 16), (20,)),
        (lambda x: x - x.sum(-1, keepdim=True) / 5, (3, 5), (20,)),
    ],
    ids=["at one rank", "if square", "at one width"],
)
def test_a_pattern_that_holds_only_for_its_examples_is_declined(replace, example, rows):
    coda_compile.register_pattern(centred, replace, [torch.randn(example)])
    report = check(*projected(centred, *rows))
    assert "centred" not in rules(report)
    assert any("does not hold" in declined.reason for declined in report.declined)


def test_a_pattern_with_a_size_written_into_it():
    def search(x):
        return x.unflatten(-1, (2, 32)).flip(-2).flatten(-2)

    coda_compile.register_pattern(search, lambda x: x.roll(32, -1), [torch.randn(3, 64)])
    assert "search" in rules(check(*projected(search, 2, 20)))


@pytest.mark.parametrize(
    ("replace", "use"),
    [
        (lambda x: x.T.contiguous().T, lambda z: z.neg().neg().view(-1)),
        (lambda x: x.view(x.shape), lambda z: z.neg().neg()[1:].mul_(3) + z[1:]),
    ],
    ids=["viewed", "changed in place"],
)
def test_a_replacement_has_the_same_strides_and_memory_of_its_own(replace, use):
    coda_compile.register_pattern(lambda x: x.neg().neg(), replace, [torch.randn(3, 5)], name="twice")
    assert "twice" in rules(check(*projected(use, 20)))


@torch.library.custom_op("tests::accumulate", mutates_args=("total",))
def accumulate(total: Tensor, term: Tensor) -> Tensor:
    return total.add_(term).sum()


accumulate.register_fake(lambda total, term: total.new_empty([]))

WRITES = {
    "aten overload": torch.ops.aten.add_.Tensor,
    "custom op": accumulate,
    "custom op by name": torch.ops.tests.accumulate,
    "operator": lambda x, y: operator.imod(x, 0.5),
    "through data": lambda x, y: x.data.add_(y),
    "foreach": lambda x, y: torch._foreach_add_([x], [y]),
    "special method": lambda x, y: x.__iadd__(y),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_in_the_middle_of_a_match(name):
    def use(z):
        negated = z.neg()
        WRITES[name](negated.detach(), z.detach().cos())
        return negated.neg()

    coda_compile.register_pattern(lambda x: x.neg().neg(), lambda x: x * 1, [torch.randn(3, 5)], name="twice")
    report = check(*projected(use, 20))
    assert "twice" not in rules(report)
    assert any("in its middle" in declined.reason for declined in report.declined)


def test_a_removed_pattern_no_longer_applies_or_keys_the_cache():
    def key():
        return hooks.hooks(Options(), TARGETS["auto"], {})[hooks.FUSE].uuid()

    before, handle = key(), open_the_norm()
    assert key() != before
    handle.remove()
    assert key() == before
    model, x = mlp(opaque_norm)
    with torch.no_grad():
        assert not coda_compile.explain(model.bfloat16(), options_for("cpu"))(x.bfloat16()).rewrites


def hyperbolic(x):
    return torch.sinh(x) / torch.cosh(x) * 3


@pytest.mark.parametrize(
    ("used", "matches"),
    [
        (lambda z: 3 * torch.div(z.sinh(), z.cosh()), True),
        (lambda z: z.sinh() / z.cosh() * 2, False),
        (lambda z: z.sinh() / (z + 1).cosh() * 3, False),
    ],
    ids=["another spelling", "another number", "another operand"],
)
def test_only_the_same_calls_match(used, matches):
    coda_compile.register_pattern(hyperbolic, lambda x: torch.tanh(x) * 3, [torch.randn(4)])
    report = check(*projected(used, 20))
    assert ("hyperbolic" in rules(report)) == matches
    assert bool(fusions(report, "forward", "tanh")) == matches


def test_sympy_proves_what_it_can():
    examples = [torch.randn(10, 1), torch.randn(10, 20), torch.randn(20, 30)]
    handle = coda_compile.register_pattern(lambda r, x, w: (r * x) @ w, lambda r, x, w: r * (x @ w), examples)
    assert handle.evidence == "proved with sympy"


def test_a_proof_that_runs_out_of_time_falls_back():
    pair = (lambda x: (x + 1) ** 2, lambda x: x * x + 2 * x + 1)
    assert proof.prove(*pair, [torch.randn(3)]) == "proved with sympy"
    assert proof.prove(*pair, [torch.randn(3)], seconds=0) == "tested in float64"


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda x: x * torch.sigmoid(1.001 * x), "differ in output 0"),
        (lambda x: x.clamp(max=6) * torch.sigmoid(x), "differ in output 0"),
        (lambda x: x * torch.sigmoid(x).detach(), "differ in the gradient of input 0"),
        (lambda x: F.silu(x).sum(), "different shapes"),
    ],
)
def test_a_false_pattern_is_refused_with_a_counterexample(replace, message):
    with pytest.raises(coda_compile.PatternError, match=message) as caught:
        coda_compile.register_pattern(lambda x: F.silu(x), replace, [torch.randn(4, 4)])
    assert caught.value.counterexample[0].shape == (4, 4)
    assert not registry.registered


@pytest.mark.parametrize(
    ("search", "message"),
    [
        (lambda x, y: x * 2, "each of its inputs"),
        (lambda x, y: x.clone().mul_(y), "in place"),
        (lambda x, y: (x + y, y), "each of its results"),
        (lambda x, y: {"sum": x + y}, "a tuple of tensors"),
    ],
)
def test_a_pattern_that_cannot_be_matched_is_refused(search, message):
    with pytest.raises(coda_compile.PatternError, match=message):
        coda_compile.register_pattern(search, search, [torch.randn(4), torch.randn(4)])


FUNCTIONAL = {
    "silu": (F.silu, lambda x: x * x.sigmoid()),
    "softmax": (lambda x: F.softmax(x, -1), lambda x: x.log_softmax(-1).exp()),
    "layer_norm": (
        lambda x: F.layer_norm(x, x.shape[-1:]),
        lambda x: centred(x) * torch.rsqrt(centred(x).square().mean(-1, True) + 1e-5),
    ),
    "normalize": (lambda x: F.normalize(x, dim=-1), lambda x: x / x.norm(dim=-1, keepdim=True)),
}


@pytest.mark.parametrize("name", FUNCTIONAL)
def test_a_functional_with_default_arguments_matches_itself(name):
    search, replace = FUNCTIONAL[name]
    coda_compile.register_pattern(search, replace, [torch.randn(4, 8)], name="mine")
    assert "mine" in rules(check(*projected(search, 20)))


def test_defaults_match_however_they_are_passed():
    coda_compile.register_pattern(*FUNCTIONAL["softmax"], [torch.randn(4, 8)], name="mine")
    report = check(*projected(lambda z: F.softmax(z, dim=-1, dtype=None) + F.softmax(z, dim=0), 20))
    assert rules(report).count("mine") == 1


def summed_over_count(z, y):
    return F.cross_entropy(z, y, reduction="sum") / (y != -100).sum()


def test_a_true_pattern_with_labels_is_tested_and_not_called_proved():
    examples = [torch.randn(4, 8), torch.arange(4)]
    handle = coda_compile.register_pattern(F.cross_entropy, summed_over_count, examples, name="mine")
    assert handle.evidence == "tested in float64"
    assert "mine" in rules(check(*projected(lambda z: F.cross_entropy(z, torch.arange(20)), 20)))


FALSE_FOR_OTHER_INTEGERS = {
    "an ignored label": (F.cross_entropy, lambda z, y: F.cross_entropy(z, y, reduction="none").mean()),
    "sorted indices": (lambda z, y: z[y], lambda z, y: z[y.sort().values]),
    "a negative index": (lambda z, y: z[y], lambda z, y: z.index_select(0, y)),
    "one value": (lambda z, y: z * (y != 4711)[:, None], lambda z, y: z * (y >= y)[:, None]),
    "a mask": (lambda z, y: z * y.bool()[:, None], lambda z, y: z * y.clamp(max=1)[:, None]),
}


@pytest.mark.parametrize("name", FALSE_FOR_OTHER_INTEGERS)
def test_a_pattern_that_holds_only_for_the_examples_integers_is_refused(name):
    with pytest.raises(coda_compile.PatternError) as caught:
        coda_compile.register_pattern(*FALSE_FOR_OTHER_INTEGERS[name], [torch.randn(4, 8), torch.arange(4)])
    assert not torch.equal(caught.value.counterexample[1], torch.arange(4))


@torch.library.custom_op("tests::narrow_silu", mutates_args=())
def narrow_silu(x: Tensor) -> Tensor:
    if x.dtype != torch.bfloat16:
        raise TypeError("only bfloat16")
    return F.silu(x)


narrow_silu.register_fake(torch.empty_like)


def test_an_operator_that_takes_only_bfloat16():
    examples = [torch.randn(4, 8).bfloat16()]
    with pytest.raises(coda_compile.PatternError, match="differ"):
        coda_compile.register_pattern(narrow_silu, F.gelu, examples)
    with pytest.raises(coda_compile.PatternError, match="only bfloat16"):
        coda_compile.register_pattern(narrow_silu, F.silu, [torch.randn(4, 8)])
    assert coda_compile.register_pattern(narrow_silu, F.silu, examples).evidence == "tested in bfloat16"
    model, x = projected(narrow_silu, 20)
    report = coda_compile.explain(model.bfloat16(), options_for("cpu"))(x.bfloat16())
    assert fusions(report, "forward", "exp")


def add_and_norm(x, residual, gain, eps):
    stream = x + residual
    return F.rms_norm(stream, x.shape[-1:], gain, eps), stream


@torch.library.custom_op("test_patterns::add_and_norm", mutates_args=())
def opaque_add_and_norm(x: Tensor, residual: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return add_and_norm(x, residual, gain, eps)


def _save_for_add_and_norm(ctx, inputs, output):
    ctx.save_for_backward(*inputs[:3])
    ctx.eps = inputs[3]


opaque_add_and_norm.register_fake(lambda x, *others: (torch.empty_like(x), torch.empty_like(x)))
opaque_add_and_norm.register_autograd(
    lambda ctx, *gradients: (
        *torch.func.vjp(lambda *xs: add_and_norm(*xs, ctx.eps), *ctx.saved_tensors)[1](gradients),
        None,
    ),
    setup_context=_save_for_add_and_norm,
)
NORM_EXAMPLES = [*torch.randn(2, 5, 16), torch.randn(16), 1e-6]


@pytest.mark.parametrize("eps", [1e-6, 0.5])
def test_several_results_and_a_number_of_any_value(eps):
    coda_compile.register_pattern(opaque_add_and_norm, add_and_norm, NORM_EXAMPLES, name="mine")

    def block(gain, o, up, x):
        normed, stream = opaque_add_and_norm(F.linear(x, o), x, gain, eps)
        return stream + F.linear(normed, up).tanh()

    report = check(Function(block, torch.ones(64), weight(64, 64), weight(64, 64)), torch.randn(2, 20, 64))
    assert {"mine", "scale"} <= set(rules(report))
    assert fusions(report, "forward", "add", "mean")


def test_a_result_that_the_model_does_not_use():
    coda_compile.register_pattern(opaque_add_and_norm, add_and_norm, NORM_EXAMPLES, name="mine")
    report = check(*mlp(lambda x, gain: opaque_add_and_norm(x, x.sin(), gain, 1e-5)[0]))
    assert {"mine", "scale"} <= set(rules(report))


@pytest.mark.parametrize("is_gain_late", [False, True])
def test_a_result_that_is_used_in_the_middle_of_a_match(is_gain_late):
    coda_compile.register_pattern(add_and_norm, opaque_add_and_norm, NORM_EXAMPLES, name="mine")

    def block(gain, x):
        stream = x.sin() + x
        early = stream.cos()
        return early + F.rms_norm(stream, (64,), gain * early.mean() if is_gain_late else gain, 0.25)

    report = check(Function(block, torch.ones(64)), torch.randn(20, 64, requires_grad=True), draws=3)
    assert ("mine" in rules(report)) != is_gain_late
    assert any("is used before" in x.reason for x in report.declined) == is_gain_late


def test_a_pattern_that_holds_only_for_its_examples_number_is_declined_for_another():
    coda_compile.register_pattern(
        lambda x, n: x.pow(n), lambda x, n: x * x, [torch.randn(3), 2], name="square"
    )
    report = check(Function(lambda w, x: (x @ w).pow(2) + x.pow(3), weight(64, 64)), torch.randn(20, 64))
    assert rules(report).count("square") == 1
    assert sum("does not hold" in x.reason for x in report.declined) == 1


def test_a_pattern_may_rewrite_to_an_epilogue():
    gated = coda_compile.gemm_epilogue(lambda acc, gain: (rms_norm_of_heads(acc) * gain).bfloat16())

    def rms_norm_of_heads(x):
        return F.rms_norm(x.unflatten(-1, (-1, 16)), (16,), eps=1e-6).flatten(-2)

    def search(x, w, gain):
        return opaque_norm((x @ w).unflatten(-1, (-1, 16)), torch.ones_like(gain[:16])).flatten(-2) * gain

    examples = [torch.randn(*sizes).bfloat16() for sizes in ((8, 32), (32, 32), (32,))]
    coda_compile.register_pattern(search, gated, examples, name="mine")
    report = check(
        Function(lambda w, gain, x: search(x, w, gain), weight(64, 64), torch.ones(64)), torch.randn(40, 64)
    )
    assert "mine" in rules(report)
    assert fusions(report, "forward", "rsqrt")


@pytest.mark.parametrize(
    ("model", "difference"),
    [
        (lambda x: (x.sin() * 3).tanh().exp(), "it has cos(...) where the model has sin(...)"),
        (lambda x: (x.cos() * 4).tanh().exp(), "it has mul(..., 3) where the model has mul(..., 4)"),
        (lambda x: x.exp(), None),
    ],
)
def test_a_near_miss_is_reported_with_the_call_that_differs(model, difference):
    def search(x):
        return (x.cos() * 3).tanh().exp()

    coda_compile.register_pattern(search, search, [torch.randn(3)])
    report = coda_compile.explain(model, options_for("cpu"))(torch.randn(8, 8))
    assert [x.reason.partition(": ")[2] for x in report.declined] == [difference] * bool(difference)
