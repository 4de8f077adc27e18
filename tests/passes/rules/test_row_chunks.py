"""`coda.low_memory_loss` on a mean or a sum: chunks of rows, whose gradients the forward pass makes."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    assert_close_enough,
    check,
    in_float32,
    options_for,
    recording,
    results,
    rules,
    trained,
    weight,
)
from language_models import Loss, causal_model, padded, tokens
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, VOCABULARY = 75, 64, 1003


def head(loss):
    def function(gain, projection, bias, scalar, x, labels):
        return loss(F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), projection), labels, bias, scalar)

    weights = torch.ones(WIDTH), weight(VOCABULARY, WIDTH) * 3, torch.zeros(VOCABULARY), torch.tensor(0.8)
    return Function(function, *weights)


def inputs(rows=ROWS):
    labels = torch.randint(VOCABULARY, (rows,))
    labels[::4] = -100
    return torch.randn(rows, WIDTH, requires_grad=True), labels


def cross_entropy(z, labels, *unused):
    return F.cross_entropy(z.float(), labels)


def each_row(z, labels):
    return F.cross_entropy(z.float(), labels, reduction="none")


def chunks(report):
    details = [rewrite.detail for rewrite in report.rewrites if "chunks" in rewrite.detail]
    return {"rows" if "of rows" in detail else "vocabulary" for detail in details}


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e-3, 1e-3)


MEANS = {
    "cross-entropy": cross_entropy,
    "a softcap": lambda z, y, b, s: cross_entropy(torch.tanh(z / 30) * 30, y),
    "smoothing and a bias": lambda z, y, b, s: F.cross_entropy((z + b).float(), y, label_smoothing=0.1),
    "a learned temperature": lambda z, y, b, s: cross_entropy(z * s, y),
    "focal": lambda z, y, b, s: ((1 - (-each_row(z, y)).exp()).square() * each_row(z, y)).sum(),
    "weights by sample": lambda z, y, b, s: (each_row(z, y).view(3, -1)[:, 1:] * y[1:4, None].sin()).mean(),
}
OTHERS = {
    "a function of each sample's sum": lambda z, y, b, s: F.logsigmoid(
        each_row(z, y).view(3, -1).mean(1)
    ).sum(),
    "a function of the mean": lambda z, y, b, s: cross_entropy(z, y).square(),
    "two results": lambda z, y, b, s: (cross_entropy(z, y), z.float().logsumexp(-1).mean()),
    "a clipped gradient": lambda z, y, b, s: ClipGradient.apply(each_row(z, y)).sum(),
}


@pytest.mark.parametrize("name", MEANS)
@pytest.mark.usefixtures("without_codegen")
def test_means_and_sums(name):
    given = inputs()
    states = {"trained": trained(head(cross_entropy), *given, rate=0.1)}
    report = check(head(MEANS[name]), *given, draws=32, states=states, low_memory_loss=True, min_rows=1)
    assert chunks(report) == {"rows"}


@pytest.mark.parametrize("name", MEANS | OTHERS)
@pytest.mark.usefixtures("without_codegen")
def test_exact_in_float32(name):
    model, given = head((MEANS | OTHERS)[name]), inputs()
    compiled = torch.compile(model, backend="coda", options=in_float32(low_memory_loss=True))
    with recording() as report:
        actual = results(model, compiled, given)
    torch.testing.assert_close(actual, results(model, model, given), rtol=1e-4, atol=1e-4)
    assert chunks(report) == {"rows" if name in MEANS else "vocabulary"}


def with_a_reference(z, reference, labels):
    ratio = (each_row(reference, labels) - each_row(z, labels)).exp()
    return torch.minimum(ratio, ratio.clamp(0.8, 1.2)).mean()


def beside_raw_logits(z, reference, labels):
    return cross_entropy(z, labels) + (z - reference).square().sum() / 1e4


@pytest.mark.parametrize("loss", [with_a_reference, beside_raw_logits])
@pytest.mark.usefixtures("without_codegen")
def test_a_second_head_and_square_shapes(loss):
    def function(gain, w, other, x, labels):
        z = F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), w)
        return loss(z, F.linear(x, other).detach(), labels)

    model = Function(function, torch.ones(WIDTH), weight(WIDTH, WIDTH), weight(WIDTH, WIDTH))
    given = torch.randn(WIDTH, WIDTH, requires_grad=True), torch.randint(WIDTH, (WIDTH,))
    compiled = torch.compile(model, backend="coda", options=in_float32(low_memory_loss=True))
    with recording() as report:
        torch.testing.assert_close(results(model, compiled, given), results(model, model, given))
    assert chunks(report) == {"rows"}


def test_each_product_runs_once_and_one_chunk_is_alive(device):
    model = head(cross_entropy).to(device, torch.bfloat16)
    x, labels = (x.to(device) for x in inputs(128))
    compiled = torch.compile(model, backend="coda", options=options_for(device, low_memory_loss=True))
    with recording() as report:
        _, (forward, backward) = run_and_get_code(lambda: compiled(x.bfloat16(), labels).backward())
    assert [fusion.phase for fusion in report.fusions] == ["forward"] * 3 * 4
    assert {"exponent", "skip"} <= set(rules(report))
    assert str(VOCABULARY) + "), (" not in backward
    alive, most = set(), 0
    for line in forward.split("def call(")[1].splitlines():
        alive |= set(re.findall(rf"(buf\d+) = empty_strided_\w+\(\(\d+, {VOCABULARY}\)", line))
        for new, old in re.findall(r"(buf\d+) = (?:reinterpret_tensor\()?(buf\d+)\b.*# reuse", line):
            alive |= {new} if old in alive else set()
        alive -= set(re.findall(r"del (buf\d+)", line))
        most = max(most, len(alive))
    assert most == 1
    types = re.findall(rf"empty_strided_\w+\(\({VOCABULARY}, {WIDTH}\), .*torch\.(\w+)", forward)
    assert types == ["float32", "bfloat16"], "the weight's gradient is summed in place, and rounded once"


@pytest.mark.parametrize(("hidden", "count"), [(8, 16), (600, 4)])
def test_there_are_more_chunks_where_they_decide_the_peak(hidden, count, without_codegen):
    def function(up, down, projection, x, labels):
        return cross_entropy(F.linear(x + F.linear(F.linear(x, up).tanh(), down), projection), labels)

    model = Function(function, weight(hidden, WIDTH), weight(WIDTH, hidden), weight(VOCABULARY, WIDTH) * 3)
    report = check(model, *inputs(16384), low_memory_loss=True)
    assert len([fusion for fusion in report.fusions if "exp" in fusion.ops]) == count


def test_any_batch_size_and_a_label_far_below_its_row(device):
    model = head(cross_entropy).to(device, torch.bfloat16)
    compiled = torch.compile(
        model, backend="coda", options=options_for(device, low_memory_loss=True), dynamic=True
    )
    with recording() as report:
        for number, rows in enumerate((300, 431, 1001)):
            x, labels = (x.to(device) for x in inputs(rows))
            model.weights[1].data *= 4
            with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
                actual = results(model, compiled, (x.bfloat16(), labels))
            wide = head(cross_entropy).to(device)
            wide.load_state_dict(model.state_dict())
            exact = results(wide, wide, (x.bfloat16().float(), labels))
            assert_close_enough(actual, results(model, model, (x.bfloat16(), labels)), exact)
    assert chunks(report) == {"rows"}


@pytest.mark.parametrize("tangent", [math.inf, math.nan])
@pytest.mark.usefixtures("without_codegen")
def test_a_gradient_that_is_not_finite(tangent):
    model = head(lambda z, y, b, s: F.cross_entropy(z, y, reduction="sum"))
    compiled = torch.compile(model, backend="coda", options=in_float32(low_memory_loss=True))
    x, labels = inputs()
    for own, is_finite in ((labels, False), (torch.full_like(labels, -100), True)):
        (gradient,) = torch.autograd.grad(compiled(x, own), model.weights[1], torch.tensor(tangent))
        assert (gradient == 0).all() if is_finite else not gradient.isfinite().any()


@pytest.mark.usefixtures("without_codegen")
def test_float16_keeps_its_loss_scale():
    report = check(head(cross_entropy), *inputs(), dtype=torch.float16, low_memory_loss=True)
    assert chunks(report) == {"vocabulary"}


@pytest.mark.usefixtures("without_codegen")
def test_a_checkpointed_loss():
    model = head(lambda z, y, b, s: checkpoint(cross_entropy, z, y, use_reentrant=False))
    assert chunks(check(model, *inputs(), low_memory_loss=True)) == {"vocabulary"}


@pytest.mark.parametrize("parts", ["chunks of rows", "a loop over samples", "both"])
def test_shares_of_a_weight_gradient_that_nearly_cancel(parts, device):
    """Two samples of much the same tokens have opposite advantages."""

    def function(w, x, labels):
        logits = F.linear(x, w)
        if parts == "chunks of rows":
            return (each_row(logits.flatten(0, 1), labels.flatten()).view(2, -1).mean(1) * signs).sum()
        return each_row(logits[0], labels[0]).mean() - each_row(logits[1], labels[1]).mean()

    signs, labels = torch.tensor([1, -1], device=device), (torch.rand(2, 1024) ** 4 * 200).long()
    x = torch.randn(2, 1024, WIDTH) * 0.3 + torch.randn(WIDTH)
    model = Function(function, weight(200, WIDTH) / 4)
    report = check(model, x, labels[[0, 0]], device=device, low_memory_loss=parts != "a loop over samples")
    assert chunks(report) == (set() if parts == "a loop over samples" else {"rows"})
    assert any("rows are sliced" in x.detail for x in report.rewrites) == (parts != "chunks of rows")


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.usefixtures("without_codegen")
def test_a_language_model_with_tied_weights_and_padding(autocast, device):
    model = causal_model("Llama", num_hidden_layers=1, tie_word_embeddings=True)
    batch = padded(tokens(3, 50))
    report = check(
        Loss(model),
        lambda: {k: x.to(device) for k, x in batch.items()},
        device=device,
        autocast=autocast,
        low_memory_loss=True,
    )
    assert chunks(report) == {"rows"}
