"""A prepared model's hidden states lack their dead rows until something reads one."""

import copy
import functools
import weakref

import pytest
import torch
import torch.nn.functional as F
from agreement import Errors, in_float32, options_for, randomized, recording, results, rules
from language_models import causal_model, padded, tokens
from torch.utils.checkpoint import checkpoint

import coda_compile
from coda_compile.api.training.calls import ROLE
from coda_compile.packing import layout
from coda_compile.packing.deferred import Deferred

pytestmark = pytest.mark.usefixtures("without_codegen")


@pytest.fixture(params=["whole", "checkpointed"])
def models(request):
    eager = randomized(causal_model("Llama", attn_implementation="sdpa")).train()
    if request.param == "checkpointed":
        eager.gradient_checkpointing_enable({"use_reentrant": False})
    return eager, coda_compile.prepare(copy.deepcopy(eager), in_float32())


def reads_all(model):
    return getattr(model, ROLE).compiler.habit.reads_all


def agree(models, loss, sizes=((3, 40), (4, 33))):
    with recording() as report:
        for size in sizes:
            batch = padded(tokens(*size))
            expected, actual = (results(x, lambda x=x, b=batch: loss(x, dict(b)), []) for x in models)
            torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert "padding" in rules(report)
    return report


def hidden(model, batch):
    return model.model(batch["input_ids"], batch["attention_mask"]).last_hidden_state


def labelled_rows(model, batch):
    labels = batch["labels"][:, 1:]
    picked = hidden(model, batch)[:, :-1].to(labels.device)[labels != -100]
    return F.cross_entropy(model.lm_head(picked), labels[labels != -100])


def test_a_lookup_of_live_rows_computes_no_other(models, monkeypatch):
    surveys, original = [], layout.further_inputs
    monkeypatch.setattr(layout, "further_inputs", lambda *x: surveys.append(x) or original(*x))
    report = agree(models, labelled_rows)
    assert not reads_all(models[1]) and "masks" not in rules(report) and len(surveys) <= 4
    assert type(hidden(models[1], padded(tokens(3, 40)))) is Deferred


def test_the_models_own_head_takes_packed_rows(models):
    report = agree(models, lambda model, batch: model(**batch).loss)
    assert not reads_all(models[1]) and "masks" not in rules(report)
    assert any("labelled rows" in x.detail for x in report.rewrites)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, gradient: 2 * gradient)


def test_any_other_reader_gets_all_rows(models):
    def loss(model, batch):
        states = hidden(model, batch)
        tail, live = states[:, 1:], states[batch["attention_mask"].bool()]
        return live.sin().mean() + tail[batch["attention_mask"][:, 1:] == 0].mean() + states.amax(1).mean()

    agree(models, loss)
    assert reads_all(models[1])


def hooked_late(model, batch):
    states = hidden(model, batch)
    loss = states[batch["attention_mask"].bool()].sin().mean()
    states.register_hook(lambda gradient: gradient * 0.1 + 1e-3)
    return loss


def written_past_torch_function(model, batch):
    states = hidden(model, batch)
    with torch._C.DisableTorchFunctionSubclass():  # as in TorchScript
        states[:, 1:].mul_(3)
    return states.sin().mean()


READERS = {
    "vmap": lambda model, batch: torch.vmap(torch.sin)(hidden(model, batch)).mean(),
    "as_tensor": lambda model, batch: torch.as_tensor(hidden(model, batch), dtype=torch.float64).sin().mean(),
    "a write past __torch_function__": written_past_torch_function,
    "a hook after the lookup": hooked_late,
    "a custom function": lambda model, batch: Doubled.apply(hidden(model, batch)).sin().mean(),
    "a checkpoint": lambda model, batch: checkpoint(
        lambda x: model.lm_head(x).sin().mean(), hidden(model, batch)[:, 1:], use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_readers_that_autograd_must_follow(name, models):
    agree(models, READERS[name], [(3, 40)])


def test_an_extension_that_asks_for_the_address_is_told_why_not(models):
    states = hidden(models[1], padded(tokens(3, 40)))
    with pytest.raises(RuntimeError, match="lacks its padded rows"), torch._C.DisableTorchFunctionSubclass():
        states.data_ptr()


@pytest.mark.parametrize("models", ["whole"], indirect=True)
def test_views_under_inference_mode(models):
    batch, found = padded(tokens(3, 40)), []
    for model in models:
        states = hidden(model, batch)
        with torch.inference_mode():
            found.append([states.detach()[batch["attention_mask"].bool()], states[:, 1:].sin()])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("models", ["whole"], indirect=True)
def test_the_gradient_of_a_hidden_state_after_a_lookup(models):
    batch, found = padded(tokens(3, 40)), []
    for model in models:
        states, seen = hidden(model, batch), []
        loss = states[batch["attention_mask"].bool()].sin().sum()
        states.grad_fn.register_prehook(seen.extend)
        asked = torch.autograd.grad(loss, states, retain_graph=True)
        loss.backward()
        found.append([asked, seen[0]])
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)


def test_nothing_is_kept_for_dead_rows_that_nobody_can_read(models):
    model, batch = models[1], padded(tokens(3, 40))
    embedded = model.model.embed_tokens(batch["input_ids"])
    states = model.model(inputs_embeds=embedded, attention_mask=batch["attention_mask"]).last_hidden_state
    loss, memory = states[batch["attention_mask"].bool()].sum(), weakref.ref(embedded.untyped_storage())
    del embedded, states
    assert memory() is None
    loss.backward()


def step_by_hand(model):
    for weight in model.parameters():
        weight.data -= 1e-3 * (weight.grad if weight.grad is not None else 0)


def diverge(model):
    model.model.norm.weight.data.fill_(torch.nan)


@pytest.mark.parametrize(
    "step", [lambda model: torch.optim.SGD(model.parameters(), fused=True).step(), step_by_hand, diverge]
)
def test_dead_rows_cannot_be_read_after_a_step(models, step):
    model, batch = models[1], padded(tokens(3, 40))
    states, is_token = hidden(model, batch), batch["attention_mask"].bool()
    states[is_token].sum().backward()
    step(model)
    assert states.detach()[is_token].isfinite().all()
    with pytest.raises(RuntimeError, match="after the weights or inputs have changed"):
        states.sum()


def test_dead_rows_can_be_read_after_a_backward_pass_with_dropout():
    model = randomized(causal_model("GPT2", attn_implementation="sdpa", resid_pdrop=0.3, attn_pdrop=0.0))
    model, batch = coda_compile.prepare(model.train(), in_float32()), padded(tokens(3, 40))
    states = model.transformer(batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)[0]
    live = states[batch["attention_mask"].bool()]
    live.sum().backward()
    assert type(states) is Deferred and states.isfinite().all()
    assert torch.equal(states[batch["attention_mask"].bool()], live)


@pytest.mark.parametrize("models", ["checkpointed"], indirect=True)
def test_the_models_own_head_on_labelled_padding(models):
    agree(models, lambda model, batch: model(**batch | {"labels": batch["input_ids"]}).loss, [(3, 40)])
    assert reads_all(models[1])


def test_a_hook_that_keeps_a_layers_input():
    model, kept = causal_model("Llama", attn_implementation="sdpa").train(), {}
    model.gradient_checkpointing_enable({"use_reentrant": False})
    models = model, coda_compile.prepare(copy.deepcopy(model), in_float32())
    for own in models:
        own.model.layers[1].register_forward_pre_hook(lambda _, given: kept.update(input=given[0]))
    agree(models, lambda model, batch: model(**batch).loss + kept["input"].square().mean(), [(3, 40)])


@pytest.mark.gpu
@pytest.mark.parametrize("head", ["its own", "a lookup"])
def test_checkpointed_layers_on_the_real_kernels(head):
    eager = randomized(causal_model("Qwen3", attn_implementation="sdpa")).train().cuda().bfloat16()
    eager.gradient_checkpointing_enable({"use_reentrant": False})
    wide, ours = copy.deepcopy(eager).float(), coda_compile.prepare(copy.deepcopy(eager), options_for("cuda"))
    loss, errors = labelled_rows if head == "a lookup" else lambda model, batch: model(**batch).loss, Errors()
    for size in ((3, 140), (4, 33), (2, 300)):
        batch = {name: x.cuda() for name, x in padded(tokens(*size)).items()}
        errors.add(*(results(x, functools.partial(loss, x, batch), []) for x in (ours, eager, wide)))
    errors.assert_close_enough()
    assert not reads_all(ours) and type(hidden(ours, batch)) is Deferred
