"""However cross-entropy is spelled, the head stores exponentials and no pass sweeps the logits."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, in_float32, options_for, recording, results, rules, trained, weight

import coda_compile

BATCH, LENGTH, WIDTH, VOCABULARY = 3, 24, 64, 1000
CLASS_WEIGHTS = torch.linspace(0.2, 2, VOCABULARY)


def flat(z, y, **settings):
    return F.cross_entropy(z.reshape(-1, VOCABULARY).float(), y.reshape(-1), **settings)


def picked(z, y):
    return z.gather(-1, y.clamp(min=0)[..., None]).squeeze(-1)


def by_log_sum_exp(z, y):
    return ((z.logsumexp(-1) - picked(z, y)) * (y >= 0)).mean()


def weighted(z, y):
    return {"weight": CLASS_WEIGHTS.to(z.device)}


SPELLINGS = {
    "shifted": lambda z, y: flat(z[:, :-1], y[:, 1:]),
    "shifted after a cast": lambda z, y: flat(z.float()[..., :-1, :].contiguous(), y[..., 1:]),
    "the last rows": lambda z, y: flat((z.float() / 0.7)[:, -9:-1], y[:, -8:]),
    "sliced after the softmax": lambda z, y: -picked(z.float().log_softmax(-1)[:, :-1], y[:, 1:]).mean(),
    "transposed": lambda z, y: F.cross_entropy(z.float().transpose(1, 2), y),
    "shifted and transposed": lambda z, y: F.cross_entropy(z[:, :-1].permute(0, 2, 1).float(), y[:, 1:]),
    "by sample": lambda z, y: sum(flat(a, b) for a, b in zip(z, y)),
    "shifted, by sample": lambda z, y: sum(flat(z[:, :-1][i], y[i, 1:]) for i in range(len(z))),
    "in chunks": lambda z, y: sum(flat(a, b, reduction="sum") for a, b in zip(z.chunk(2, 1), y.chunk(2, 1))),
    "logsumexp": lambda z, y: by_log_sum_exp(z.float(), y),
    "the label's logit first": lambda z, y: -((picked(z, y) - z.float().logsumexp(-1)) * (y >= 0)).mean(),
    "logsumexp, shifted, at a temperature": lambda z, y: by_log_sum_exp(z[:, :-1].float() / 0.7, y[:, 1:]),
    "class weights": lambda z, y: flat(z, y, **weighted(z, y)),
    "class weights, transposed": lambda z, y: F.cross_entropy(z.float().transpose(1, 2), y, **weighted(z, y)),
    "a temperature for each row": lambda z, y: flat(z.float() / (1 + y[..., None] % 2), y),
}


def head(loss):
    def function(gain, projection, x, labels):
        return loss(F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), projection), labels)

    return Function(function, torch.ones(WIDTH), weight(VOCABULARY, WIDTH) * 3)


def inputs(batch=BATCH, length=LENGTH):
    labels = torch.randint(VOCABULARY, (batch, length))
    labels[:, 2::5] = -100
    return torch.randn(batch, length, WIDTH, requires_grad=True), labels


def sweeps(report):
    """Passes over as many bytes as one sample's logits have, other than over the head's weight."""
    least = 2 * (LENGTH - 1) * VOCABULARY
    return [x for x in report.leftovers if x.bytes >= least and not set(x.ops) <= {"add", "cat"}]


def assert_exact(model, compiled, given):
    actual = results(model, compiled, given)
    for name, exact in results(model, model, given).items():
        assert (actual[name] - exact).norm() <= 1e-5 * exact.norm(), name


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.usefixtures("without_codegen")
def test_spellings(name, device):
    model, given = head(SPELLINGS[name]), inputs()
    report = check(
        model, *given, device=device, draws=16, states={"trained": trained(model, *given, rate=0.1)}
    )
    assert "exponent" in rules(report)
    assert not sweeps(report)


@pytest.mark.parametrize("name", ["shifted", "shifted and transposed", "logsumexp"])
def test_a_changing_batch_and_length(name):
    model = head(SPELLINGS[name])
    compiled = torch.compile(model, backend="coda", options=in_float32(), dynamic=True)
    with recording() as report:
        assert_exact(model, compiled, inputs(4, 40))
    assert "exponent" in rules(report)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_exact(model, compiled, inputs(5, 33))


NEAR_MISSES = {
    "overlapping slices": lambda z, y: flat(z[:, :-1], y[:, 1:]) + flat(z[:, 2:], y[:, 2:]),
    "every other row": lambda z, y: flat(z[:, ::2], y[:, ::2]),
    "a slice beside a penalty on all rows": lambda z, y: flat(z[:, 1:], y[:, 1:]) + z.square().mean(),
    "a softmax over the rows": lambda z, y: z.transpose(1, 2).log_softmax(-1)[..., 0].mean(),
    "a penalty on transposed logits": lambda z, y: (
        (t := z.transpose(1, 2))[:, 0].sum() + F.cross_entropy(t, y)
    ),
    "logsumexp counted twice": lambda z, y: (2 * z.logsumexp(-1) - picked(z, y)).mean(),
    "logsumexp added": lambda z, y: (z.logsumexp(-1) + picked(z, y)).mean(),
    "a bias before the slice": lambda z, y: flat((z + z[0, 0].detach())[:, 1:], y[:, 1:]),
    "a scale for each sample": lambda z, y: flat((z * (1 + y[:, :1, None] % 3))[:, 1:], y[:, 1:]),
    "class weights with smoothing": lambda z, y: flat(z, y, label_smoothing=0.1, **weighted(z, y)),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
@pytest.mark.usefixtures("without_codegen")
def test_near_misses_stay_exact(name):
    model = head(NEAR_MISSES[name])
    with recording() as report:
        assert_exact(model, torch.compile(model, backend="coda", options=in_float32()), inputs())
    assert report.fusions


@pytest.mark.usefixtures("without_codegen")
def test_a_sliced_head_with_a_bias_and_a_transposed_weight():
    def function(projection, bias, x, labels):
        return flat(
            torch.addmm(bias, x.flatten(0, 1), projection).view(*x.shape[:2], -1)[:, 1:], labels[:, 1:]
        )

    model = Function(function, weight(WIDTH, VOCABULARY), torch.randn(VOCABULARY))
    with recording() as report:
        assert_exact(model, torch.compile(model, backend="coda", options=in_float32()), inputs())
    assert any("sliced before" in rewrite.detail for rewrite in report.rewrites)


def test_sliced_logits_that_are_also_returned_say_so():
    model = head(lambda z, y: (flat(z[:, :-1], y[:, 1:]), z)).bfloat16()
    x, labels = inputs()
    report = coda_compile.explain(model, options_for("cpu"))(x.bfloat16(), labels)
    assert any("the caller reads all of them" in entry.reason for entry in report.declined)
