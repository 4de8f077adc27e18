"""What eager guarantees of a softmax holds to the last bit, however confident the model is."""

import pytest
import torch
import torch.nn.functional as F
from agreement import fusions, options_for, recording

ROWS, WIDTH, VOCABULARY = 2048, 128, 200


def at(scores, labels):
    return scores.gather(1, labels[:, None])[:, 0]


NEVER_NEGATIVE = {
    "cross-entropy": lambda z, y: F.cross_entropy(z, y, reduction="none"),
    "log-sum-exp less the logit": lambda z, y: z.logsumexp(1) - at(z, y),
    "sample by sample": lambda z, y: (
        torch.cat([own.logsumexp(1) for own in z.view(2, -1, VOCABULARY)]) - at(z, y)
    ),
    "one less the probability": lambda z, y: 1 - at(z.softmax(1), y),
    "entropy": lambda z, y: -(z.softmax(1) * z.log_softmax(1)).sum(1),
}
STEPS = {
    "a factor": lambda z: z * 1.3,
    "plain": lambda z: z,
    "temperature": lambda z: z / 0.7,
    "softcap": lambda z: (z / 50).tanh() * 50,
}


@pytest.mark.parametrize(
    ("name", "steps", "low_memory_loss"),
    [
        *(("cross-entropy", steps, False) for steps in STEPS),
        ("cross-entropy", "temperature", True),
        ("log-sum-exp less the logit", "softcap", False),
        ("one less the probability", "temperature", False),
        ("one less the probability", "softcap", True),
        ("sample by sample", "temperature", False),
        ("sample by sample", "a factor", False),
        ("entropy", "temperature", False),
    ],
)
@pytest.mark.filterwarnings("ignore:coda. coda.low_memory_loss")
def test_a_power_of_it_is_finite(name, steps, low_memory_loss, device):
    w = torch.randn(VOCABULARY, WIDTH, device=device).bfloat16().requires_grad_()
    labels = torch.randint(VOCABULARY, (ROWS,), device=device)
    x = (w[labels] + 0.1 * torch.randn(ROWS, WIDTH, device=device)).bfloat16().detach().requires_grad_()

    def function(x):
        logits = F.linear(F.rms_norm(x, (WIDTH,), eps=1e-6) * 0.3, w)
        values = NEVER_NEGATIVE[name](STEPS[steps](logits.float()), labels)
        return values.detach(), (values**1.5).sum()

    options = options_for(device, low_memory_loss=low_memory_loss)
    options["cpp.enable_floating_point_contract_flag"] = "fast"  # as Triton does
    with recording() as report:
        values, total = torch.compile(function, backend="coda", options=options)(x)
        total.backward()
    assert values.median() < 1e-6, "the model is confident"
    assert values.min() >= 0
    assert all(tensor.isfinite().all() for tensor in (total, x.grad, w.grad))
    assert fusions(report, "forward", *["amax"] * (name != "sample by sample"))


def test_a_certain_label_has_a_probability_of_one_and_no_gradient(without_codegen):
    def function(w, x, labels):
        return at((F.linear(x, w).float() / 0.7).softmax(1), labels)

    x, labels = torch.diag(torch.linspace(30, 90, 64)).bfloat16(), torch.arange(64)
    compiled = torch.compile(function, backend="coda", options=options_for("cpu"))
    w = torch.eye(64).bfloat16().requires_grad_()
    with recording() as report:
        probabilities = compiled(w, x, labels)
        probabilities.sum().backward()
    assert probabilities.eq(1).all() and w.grad.abs().max() < 1e-12
    assert fusions(report, "forward", "amax")


def test_a_maximum_of_rounded_logits_bounds_nothing(without_codegen):
    def function(w, x, labels):
        z = (x @ w).float() / 0.7
        return z.logsumexp(1) - at(z, labels), z.detach().bfloat16().amax(1)

    x, labels = torch.eye(64).bfloat16() * 30, torch.arange(64)
    compiled = torch.compile(function, backend="coda", options=options_for("cpu"))
    with recording() as report:
        assert compiled((torch.eye(64) + torch.rand(64, 64) / 10).bfloat16(), x, labels)[0].max() < 1e-4
    assert fusions(report, "forward", "amax")


def test_a_quotient_of_subnormal_probabilities_is_finite(device):
    x, w = torch.randn(ROWS, WIDTH, device=device).bfloat16(), torch.eye(WIDTH, device=device).bfloat16()
    p = torch.logspace(0, -44, WIDTH, device=device).expand(ROWS, -1).contiguous()

    def function(x, p, q):
        return F.linear(x, w).float().sign() * p / q

    with recording() as report:
        actual = torch.compile(function, backend="coda", options=options_for(device))(x, p, p.clone())
    torch.testing.assert_close(actual, x.float().sign())
    assert fusions(report, "forward", "div")
