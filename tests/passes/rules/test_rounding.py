"""One value, one rounding: what meets a statistic of itself reads the same to everyone."""

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    BF16_ROUNDING,
    Function,
    check,
    fusions,
    options_for,
    recording,
    results,
    rules,
    trained,
    weight,
)
from language_models import Loss, causal_model, predictable_tokens
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, VOCABULARY = 48, 64, 200

EXTREMES = {
    "rows": lambda z: z().amax(1),
    "columns": lambda z: z().amax(0),
    "activated": lambda z: (z().tanh() * 0.3).T.amin(0),
    "magnitude": lambda z: torch.linalg.vector_norm(z(), torch.inf, 1),
    "checkpointed": lambda z: checkpoint(lambda: z().amax(1), use_reentrant=False),
    "hard choice": lambda z: ((y := z()) * (y == y.amax(1, keepdim=True))).sum(1),
}


@pytest.mark.parametrize("name", EXTREMES)
def test_a_value_that_is_compared_with_its_own_maximum(name, device):
    def function(w, bias, x):
        return EXTREMES[name](lambda: F.linear(x, w, bias))

    # One element of each row and column stands out, so that no rounding decides which is the extreme.
    x = torch.randn(WIDTH, WIDTH) * 0.02 + torch.eye(WIDTH) * (-1.5 if name == "activated" else 1.5)
    model = Function(function, torch.eye(WIDTH) + weight(WIDTH, WIDTH) * 0.1, torch.zeros(WIDTH))
    report = check(model, x.requires_grad_(), device=device)
    assert fusions(report, "forward", "add")
    assert any("statistic of itself" in declined.reason for declined in report.declined)


def test_the_last_norms_gradient_stays_orthogonal_to_its_input(device):
    """Once labels are learned, nearly all of the head's dgrad points along the input, and must cancel."""
    w, labels = torch.randn(VOCABULARY, 128) * 0.1, torch.randint(VOCABULARY, (256,))
    x = (w[labels] * 10 + torch.randn(256, 128) * 0.1).to(device, torch.bfloat16).requires_grad_()

    def function(gain, w, x, labels):
        return F.cross_entropy(F.linear(F.rms_norm(x, (128,), gain, 1e-9), w).float(), labels)

    model = Function(function, torch.ones(128), w).to(device, torch.bfloat16)
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    with recording() as report:
        gradient = results(model, compiled, [x, labels.to(device)])["input 0"]
    assert {"adjoint", "exponent"} <= set(rules(report))
    assert F.cosine_similarity(gradient.float(), x.float(), eps=0).abs().max() < BF16_ROUNDING


def test_other_comparisons_still_fuse(without_codegen):
    model = Function(lambda w, x: torch.maximum(z := x @ w, z * 0.1), weight(WIDTH, WIDTH))
    assert fusions(check(model, torch.randn(ROWS, WIDTH)), "forward", "maximum")


def at(z, labels):
    return z.gather(1, labels[:, None])[:, 0]


HITS = {
    "at least the maximum": lambda z, y: at(z, y) >= z.amax(1),
    "no gap": lambda z, y: at(z, y) - z.amax(1) == 0,
    "nothing above": lambda z, y: (z > at(z, y)[:, None]).sum(1) == 0,
    "log-probabilities": lambda z, y: at(p := z.log_softmax(1), y) == p.amax(1),
    "the top one": lambda z, y: at(z, y) >= z.topk(1).values[:, 0],
}


@pytest.mark.parametrize("name", HITS)
def test_accuracy_beside_the_loss(name, device):
    x, w = (y.to(device, torch.bfloat16) for y in (torch.randn(1024, WIDTH), weight(VOCABULARY, WIDTH)))
    labels = F.linear(x.float(), w.float()).argmax(-1)

    def function(x, w):
        z = F.linear(x, w).float()
        return F.cross_entropy(z, labels), HITS[name](z, labels)

    with recording() as report:
        hits = torch.compile(function, backend="coda", options=options_for(device))(x.requires_grad_(), w)[1]
    assert hits.all()
    assert fusions(report, "forward", "amax")


@pytest.mark.parametrize("temperature", [None, 0.7])
@pytest.mark.parametrize(
    "options",
    [{}, {"emulate_precision_casts": True}, {"coda.disable": ["exponent"]}, {"coda.low_memory_loss": True}],
)
def test_log_probabilities_are_the_same_without_gradients(temperature, options, device):
    x, w = (y.to(device, torch.bfloat16) for y in (torch.randn(256, WIDTH), weight(520, WIDTH) * 4))
    labels = torch.randint(520, (256,), device=device)
    options = options_for(device) | options

    def function(x):
        z = F.linear(x, w).float()
        return at((z / temperature if temperature else z).log_softmax(-1), labels)

    compiled = torch.compile(function, backend="coda", options=options)
    with recording() as report:
        with_gradients = compiled(x.requires_grad_())
        with torch.no_grad():
            torch.testing.assert_close(compiled(x), with_gradients, rtol=0, atol=1e-4)
    assert len(fusions(report, "forward", "amax")) == 2


class CheckpointedHead(Loss):
    def forward(self, tokens):
        body = self.model.model
        hidden = body.layers[0].mlp(embedded := body.embed_tokens(tokens)) + embedded
        logits = checkpoint(lambda h: self.model.lm_head(body.norm(h)), hidden, use_reentrant=False)
        return F.cross_entropy(logits[:, :-1].float().flatten(0, 1), tokens[:, 1:].flatten())


CONFIDENT = {
    "softcapped logits that are returned": ("Gemma2", lambda model: Loss(model, with_logits=True), {}, 1.0),
    "scaled logits that are returned": ("Granite", lambda model: Loss(model, with_logits=True), {}, 1.0),
    "low memory": ("Llama", Loss, {"low_memory_loss": True}, 1.0),
    "softcap and low memory": ("Gemma2", Loss, {"low_memory_loss": True}, 1.0),
    "softcap in Inductor's backward pass": ("Gemma2", Loss, {"disable": ["adjoint"]}, 1.0),
    "a checkpointed head": ("Llama", CheckpointedHead, {}, 1.0),
    "a memory budget": ("Llama", Loss, {"disable": ["exponent"]}, 0.2),
}


@pytest.mark.parametrize("name", CONFIDENT)
def test_a_model_that_has_learned_its_batch(name, device):
    family, wrap, options, budget = CONFIDENT[name]
    changes = {"logits_scaling": 0.7} if family == "Granite" else {}
    model = wrap(causal_model(family, num_hidden_layers=1, tie_word_embeddings=False, **changes))
    weights = trained(model, predictable_tokens, loss=lambda output: tree_leaves(output)[0], rate=2e-3)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        report = check(
            model, predictable_tokens, device=device, draws=6, states={"trained": weights}, **options
        )
    assert fusions(report, "forward", "mul", module="lm_head")
