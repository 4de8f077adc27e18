"""Losses that sum over the softmax: entropy, policy gradients, and distillation from a teacher's head."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    check,
    fusions,
    in_float32,
    options_for,
    recording,
    results,
    rules,
    saved_bytes,
    trained,
    weight,
)

ROWS, WIDTH, VOCABULARY = 72, 64, 1000


def log_softmax(z, temperature=1.0):
    return (z.float() / temperature).log_softmax(-1)


def entropy(z):
    log_p = log_softmax(z, 0.7)
    return -(log_p.exp() * log_p).sum(-1)


def policy_gradient(z, teacher, labels):
    chosen = log_softmax(z, 0.7).gather(-1, labels[:, None])[:, 0]
    return (-(chosen - chosen.detach()).exp() * (labels % 3 - 1) - 0.01 * entropy(z)).mean()


def kl(log_q, log_p):
    return F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")


def jensen_shannon(z, teacher, labels):
    student, teacher = log_softmax(z), log_softmax(teacher)
    mixture = ((student.exp() + teacher.exp()) / 2 + 1e-30).log()
    return (kl(mixture, student) + kl(mixture, teacher)) / 2


def top_k(z, teacher, labels):
    log_p, columns = log_softmax(teacher).topk(8, -1)
    return (log_p.exp() * (log_p - log_softmax(z).gather(-1, columns))).sum(-1).mean()


def given_columns(z, teacher, labels):
    """The first two of each row are the same."""
    counts = torch.arange(8, device=z.device)
    picked = log_softmax(z, 2).gather(-1, labels[:, None] * (counts.square() // 3) % VOCABULARY)
    return F.cross_entropy(z.float(), labels) - (picked * counts.float().softmax(0)).sum(-1).mean()


# Each loss, and in how many rounds `low_memory_loss` makes the logits again if the loss is not a mean.
LOSSES = {
    "entropy": (lambda z, teacher, labels: entropy(z), 1),
    "policy gradient": (policy_gradient, 1),
    "forward KL": (lambda z, teacher, labels: kl(log_softmax(z), log_softmax(teacher)), 2),
    "reverse KL": (lambda z, teacher, labels: kl(log_softmax(teacher, 2), log_softmax(z, 2)), 2),
    "Jensen-Shannon": (jensen_shannon, 3),
}


def head(loss):
    def function(gain, projection, x, labels, teacher_stream, teacher_head):
        logits = F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), projection)
        return loss(logits, F.linear(teacher_stream, teacher_head), labels)

    return Function(function, torch.ones(WIDTH), weight(VOCABULARY, WIDTH) * 3)


def inputs():
    x, labels = torch.randn(ROWS, WIDTH, requires_grad=True), torch.randint(VOCABULARY, (ROWS,))
    return x, labels, torch.randn(ROWS, WIDTH), weight(VOCABULARY, WIDTH) * 3


def sweeps(report, phase):
    """Other than over a head's weight: joining its gradient, and copying the teacher's."""
    large = [x for x in report.leftovers if x.bytes >= 2 * ROWS * VOCABULARY and x.phase == phase]
    return [x for x in large if x.ops not in (("cat",), ("clone",))]


def check_on_trained_weights(loss, device, **options):
    given = inputs()
    confident = trained(head(lambda z, teacher, labels: F.cross_entropy(z, labels)), *given, rate=0.1)
    return check(
        head(loss), *given, device=device, draws=8, states={"trained": confident}, min_rows=1, **options
    )


def with_two_results(loss):
    """Then the logits' gradient is no multiple of one number."""
    return lambda *given: loss(*given).reshape(-1, 1).expand(-1, 2)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.usefixtures("without_codegen")
def test_losses(name, device):
    loss, rounds = LOSSES[name]
    report = check_on_trained_weights(loss, device)
    if rounds < 3:
        assert not sweeps(report, "forward")
        (sweep,) = sweeps(report, "backward")
        assert sweep.kernel, "it is a memory pass of ours, which can overwrite the logits"


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.usefixtures("without_codegen")
def test_losses_in_chunks_of_the_vocabulary(name, device):
    loss, rounds = LOSSES[name]
    report = check_on_trained_weights(with_two_results(loss), device, low_memory_loss=True)
    assert sum("made again" in rewrite.detail for rewrite in report.rewrites) == rounds
    assert not sweeps(report, "forward") + sweeps(report, "backward")


@pytest.mark.parametrize(
    "loss",
    [policy_gradient, LOSSES["forward KL"][0], jensen_shannon, top_k, given_columns],
    ids=["policy gradient", "forward KL", "Jensen-Shannon", "top k", "given columns"],
)
@pytest.mark.usefixtures("without_codegen")
def test_means_in_chunks_of_rows(loss, device):
    report = check_on_trained_weights(loss, device, low_memory_loss=True)
    (detail,) = [rewrite.detail for rewrite in report.rewrites if "chunks" in rewrite.detail]
    assert "4 chunks of rows" in detail


@pytest.mark.parametrize("loss", [top_k, given_columns])
@pytest.mark.usefixtures("without_codegen")
def test_picked_columns_are_written_over_the_gradient(loss, device):
    report = check_on_trained_weights(loss, device)
    assert any("written over" in rewrite.detail for rewrite in report.rewrites)
    (sweep,) = sweeps(report, "backward")
    assert sweep.kernel


@pytest.mark.usefixtures("without_codegen")
def test_picking_every_likely_column_of_an_equal_teacher_gives_no_gradient():
    def function(projection, x, teacher_head):
        return top_k(F.linear(x, projection), F.linear(x, teacher_head), None)

    model = Function(function, weight(VOCABULARY, WIDTH) * 100).bfloat16()
    given = torch.randn(ROWS, WIDTH).bfloat16(), model.weights[0].detach().clone()
    with recording() as report:
        found = results(model, torch.compile(model, backend="coda", options=options_for("cpu")), given)
    assert any("written over" in rewrite.detail for rewrite in report.rewrites)
    assert found["weights.0"].abs().max() < 1e-6


@pytest.mark.parametrize("name", ["policy gradient", "reverse KL"])
def test_low_memory_loss_saves_no_logits(name):
    model = head(with_two_results(LOSSES[name][0])).bfloat16()
    x, labels, stream, teacher = inputs()
    compiled = torch.compile(model, backend="coda", options=options_for("cpu", low_memory_loss=True))
    kept = saved_bytes(model, compiled, x.bfloat16(), labels, stream.bfloat16(), teacher.bfloat16())
    # The norm's input, each head's operand, the teacher's weight, and a few numbers for each row.
    assert kept <= ROWS * (3 * 2 * WIDTH + 64) + 2 * VOCABULARY * WIDTH


@pytest.mark.parametrize("low_memory_loss", [False, True])
@pytest.mark.usefixtures("without_codegen")
def test_a_teacher_equal_to_the_student_gives_no_gradient(low_memory_loss):
    def function(projection, x, teacher_stream, teacher_head):
        return kl(log_softmax(F.linear(x, projection)), log_softmax(F.linear(teacher_stream, teacher_head)))

    model = Function(function, weight(VOCABULARY, WIDTH) * 10).bfloat16()
    x = torch.randn(ROWS, WIDTH).bfloat16()
    compiled = torch.compile(
        model, backend="coda", options=options_for("cpu", low_memory_loss=low_memory_loss)
    )
    with recording() as report:
        found = results(model, compiled, (x, x.clone(), model.weights[0].detach().clone()))
    assert fusions(report, "forward", "amax")
    assert found["output 0"].abs() < 1e-6 and found["weights.0"].abs().max() < 1e-6


@pytest.mark.parametrize("low_memory_loss", [False, True])
@pytest.mark.usefixtures("without_codegen")
def test_rows_that_are_mostly_masked(low_memory_loss):
    """The teacher allows few tokens. Both give the others no probability, and the loss leaves them out."""
    banned = torch.arange(VOCABULARY) % 97 > 0

    def loss(z, teacher, labels):
        log_q, log_p = (log_softmax(x.masked_fill(banned, -math.inf)) for x in (z, teacher))
        return (log_p.exp() * (log_p - log_q).masked_fill(banned, 0)).sum(-1).mean()

    model, given = head(loss), inputs()
    compiled = torch.compile(model, backend="coda", options=in_float32(low_memory_loss=low_memory_loss))
    with recording() as report:
        torch.testing.assert_close(results(model, compiled, given), results(model, model, given))
    assert fusions(report, "forward", "amax")


IDLE = {
    "logits that are returned": lambda z, teacher, labels: (F.cross_entropy(z, labels), z),
    "cannot cut sort": lambda z, teacher, labels: (
        F.cross_entropy(z, labels) + z.sort(-1).values[:, -2].mean()
    ),
    "does nothing here": lambda z, teacher, labels: F.cross_entropy(z[::2], labels[::2]),
}


@pytest.mark.parametrize("reason", IDLE)
@pytest.mark.usefixtures("without_codegen")
def test_low_memory_loss_warns_once_where_it_cannot_act(reason):
    model = head(IDLE[reason])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch.compile(
            model, backend="coda", options=in_float32(low_memory_loss=True), dynamic=False
        )
        for rows in (ROWS, ROWS - 8):
            compiled(*(x[:rows] if len(x) == ROWS else x for x in inputs()))
    (message,) = [str(x.message) for x in caught if "low_memory_loss" in str(x.message)]
    assert reason in message


def with_predictions(z, teacher, labels):
    return F.cross_entropy(z.float(), labels), z.argmax(-1)


@pytest.mark.parametrize("low_memory_loss", [False, True])
@pytest.mark.usefixtures("without_codegen")
def test_predictions_need_no_logits(low_memory_loss, device):
    model, given = head(with_predictions), inputs()
    report = check(model, *given, device=device, low_memory_loss=low_memory_loss, min_rows=1)
    assert fusions(report, "forward", "argmax") and "exponent" in rules(report)
    assert not sweeps(report, "forward") + sweeps(report, "backward")


@pytest.mark.parametrize("returns_logits", [False, True])
def test_ties_and_nans_go_to_the_first_column(returns_logits, device):
    def function(x, w, bias):
        logits = F.linear(x, w) + bias
        return logits.argmax(-1), logits if returns_logits else None

    # Whole numbers tie exactly. Returned logits also tie by rounding, since bfloat16 is coarse above 256.
    x, w = (torch.randint(-1, 2, (rows, WIDTH)).to(device, torch.bfloat16) for rows in (ROWS, VOCABULARY))
    bias = torch.full((ROWS, VOCABULARY), 1000.0 * returns_logits).to(x)
    bias[0], bias[1, [700, 301, 300]], bias[2, 999] = -math.inf, math.nan, math.inf
    with recording() as report:
        found, logits = torch.compile(function, backend="coda", options=options_for(device))(x, w, bias)
    assert fusions(report, "forward", "argmax")
    assert torch.equal(found, logits.argmax(-1) if returns_logits else function(x, w, bias)[0])
    assert found[:3].tolist() == [0, 300, 999]


ENTROPIES = {
    "from log-probabilities": entropy,
    "softmax times log-softmax": lambda z: (-z.float().softmax(-1) * z.float().log_softmax(-1)).sum(-1),
    "by log-sum-exp": lambda z: (z := z.float()).logsumexp(-1) - (z.softmax(-1) * z).sum(-1),
}


@pytest.mark.parametrize("name", ENTROPIES)
@pytest.mark.usefixtures("without_codegen")
def test_an_entropy_that_is_only_logged_needs_no_logits(name, device):
    def loss(z, teacher, labels):
        return F.cross_entropy(z.float(), labels), ENTROPIES[name](z.detach())

    model, given = head(loss), inputs()
    confident = trained(model, *given, loss=lambda outputs: outputs[0], rate=0.1)
    report = check(model, *given, device=device, min_rows=1, draws=4, states={"trained": confident})
    assert "exponent" in rules(report)
    assert not sweeps(report, "forward") + sweeps(report, "backward")


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, -60.0])
def test_the_entropy_of_rows_that_are_mostly_masked(fill, device):
    def function(x, w, is_banned):
        log_p = F.linear(x, w).float().masked_fill(is_banned, fill).log_softmax(-1)
        return (log_p.exp() * log_p).sum(-1)

    x, w = (torch.randint(-1, 2, (rows, WIDTH)).to(device, torch.bfloat16) for rows in (ROWS, VOCABULARY + 1))
    is_banned = (
        torch.arange(VOCABULARY + 1, device=device) % 499 > torch.arange(ROWS, device=device)[:, None] ** 2
    )
    with recording() as report:
        actual = torch.compile(function, backend="coda", options=options_for(device))(x, w, is_banned)
    assert "row_weighted_sum" in report.fusions[0].formula
    torch.testing.assert_close(actual, function(x, w, is_banned), equal_nan=True)
