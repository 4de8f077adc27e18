"""A prepared model's hidden states lack their dead rows until something reads one."""

import copy
import functools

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
    states.register_hook(lambda gradient: gradient * 0.1)
    return loss


READERS = {
    "a hook after the lookup": hooked_late,
    "a custom function": lambda model, batch: Doubled.apply(hidden(model, batch)).sin().mean(),
    "a checkpoint": lambda model, batch: checkpoint(
        lambda x: model.lm_head(x).sin().mean(), hidden(model, batch)[:, 1:], use_reentrant=False
    ),
}


@pytest.mark.parametrize("name", READERS)
def test_readers_that_autograd_must_follow(name, models):
    agree(models, READERS[name], [(3, 40)])


def test_a_reader_behind_torchs_back_gets_nan_for_a_dead_row(models):
    batch = padded(tokens(3, 40))
    expected, actual = (torch.vmap(torch.sin)(hidden(model, batch)) for model in models)
    expected = expected.masked_fill(batch["attention_mask"][..., None] == 0, torch.nan)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4, equal_nan=True)


def test_dead_rows_cannot_be_read_after_a_step(models):
    model, batch = models[1], padded(tokens(3, 40))
    states, is_token = hidden(model, batch), batch["attention_mask"].bool()
    states[is_token].sum().backward()
    torch.optim.SGD(model.parameters(), fused=True).step()
    assert states.detach()[is_token].isfinite().all()
    with pytest.raises(RuntimeError, match="after the weights or inputs have changed"):
        states.sum()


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
