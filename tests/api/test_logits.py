"""`drop_logits`, alone and under transformers' Trainer."""

import copy
import functools
import inspect
from unittest import mock

import pytest
import torch
import transformers
from agreement import assert_close_enough, options_for, randomized, recording, rules
from language_models import causal_model, padded, tokens
from trainers import Gradients

import coda_compile
from coda_compile.notices import warn_once


def llama(**changes):
    return randomized(causal_model("Llama", num_hidden_layers=1, **changes)).train()


def keys(model, ids, **inputs):
    return list(model(input_ids=ids, **({"labels": ids} | inputs)))


def test_only_a_training_step_with_a_loss_loses_its_logits():
    model, other, ids = llama(), llama(), tokens(2, 8)
    loss, signature = model(input_ids=ids, labels=ids).loss, inspect.signature(model.forward)
    assert coda_compile.drop_logits(coda_compile.drop_logits(model)) is model
    assert inspect.signature(model.forward) == signature
    output = model(input_ids=ids, labels=ids)
    assert (output.loss, output[0], output.logits) == (loss, loss, None)
    assert keys(model, ids, output_hidden_states=True) == ["loss", "hidden_states"]
    assert keys(model, ids, labels=None) == ["logits"]
    assert keys(model.eval(), ids) == keys(other, ids) == ["loss", "logits"]


def test_copies_adapters_and_saved_models(tmp_path):
    peft = pytest.importorskip("peft")
    model, ids = coda_compile.drop_logits(llama()), tokens(2, 8)
    twin = copy.deepcopy(model)
    twin(input_ids=ids, labels=ids).loss.backward()
    assert twin.lm_head.weight.grad is not None and model.lm_head.weight.grad is None
    assert keys(twin, ids) == ["loss"]

    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)

    config = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM")
    assert keys(peft.get_peft_model(model, config), ids) == ["loss"]
    assert keys(coda_compile.drop_logits(peft.get_peft_model(llama(), config)), ids) == ["loss"]


def test_an_output_without_names_is_kept_with_a_warning():
    model, ids = coda_compile.drop_logits(llama()), tokens(2, 8)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    warn_once.cache_clear()
    with pytest.warns(UserWarning, match="drop_logits does nothing"):
        assert len(compiled(input_ids=ids, labels=ids, return_dict=False)) == 2


def test_a_compiled_model_is_refused():
    with pytest.raises(TypeError, match="on the model itself"):
        coda_compile.drop_logits(torch.compile(llama(), backend="eager"))


@pytest.fixture
def train(tmp_path, trainer_state):
    """One optimizer step over two padded batches. Returns the Trainer, and the gradients."""
    batch = padded(tokens(4, 24))
    rows = [{name: values[row] for name, values in batch.items()} for row in range(4)]

    def step(model, device="cpu", compute_loss_func=None, **settings):
        arguments = transformers.TrainingArguments(
            tmp_path,
            use_cpu=device == "cpu",
            max_steps=1,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        gradients = Gradients()
        trainer = transformers.Trainer(
            model, arguments, train_dataset=rows, compute_loss_func=compute_loss_func, callbacks=[gradients]
        )
        trainer.train()
        return trainer, gradients.found

    return step


def test_trainer_gets_the_exponent_rule_and_evaluates_with_logits(train, device, without_codegen):
    model = llama(attn_implementation="sdpa")
    _, exact = train(copy.deepcopy(model), device)
    _, eager = train(copy.deepcopy(model), device, bf16=True)
    # `test_docs.py` takes the way through `enable()`, which cannot do without Inductor's C++.
    ours = functools.partial(torch.compile, backend="coda", options=options_for(device, min_rows=1))
    with recording() as report, mock.patch("torch.compile", lambda model, **unused: ours(model)):
        trainer, actual = train(coda_compile.drop_logits(model), device, bf16=True, torch_compile=True)
    assert_close_enough(actual, eager, exact)
    assert rules(report).count("exponent") == 1
    assert trainer.predict(trainer.train_dataset).predictions.shape == (4, 24, 1000)

    ids = tokens(2, 8).to(device)
    for kept in copy.deepcopy(model), trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False):
        assert keys(kept.train(), ids) == ["loss"]


def squared_logits(outputs, labels, num_items_in_batch):
    return outputs.logits.square().mean()


@pytest.mark.parametrize("loss", [{"label_smoothing_factor": 0.1}, {"compute_loss_func": squared_logits}])
def test_trainers_own_losses_still_get_the_logits(train, loss):
    model = llama(attn_implementation="sdpa")
    _, expected = train(copy.deepcopy(model), **loss)
    _, actual = train(coda_compile.drop_logits(model), **loss)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
