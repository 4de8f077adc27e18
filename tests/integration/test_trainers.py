"""The recipes for Trainer, accelerate and Lightning."""

import copy
from unittest import mock

import pytest
import torch
import transformers
from agreement import assert_close_enough, fusions, options_for, randomized, recording, rules
from documentation import run_code
from language_models import causal_model, padded, tokens
from torch.optim.optimizer import register_optimizer_step_post_hook

import coda_compile

pytestmark = pytest.mark.usefixtures("without_codegen", "trainer_state")


def gradients(model):
    return {name: x.grad.clone() for name, x in model.named_parameters()}


def at_the_first_update(model, run):
    found = []
    with register_optimizer_step_post_hook(lambda *unused: found.append(gradients(model))):
        run()
    return found[0]


def with_trainer(model, batch, device, folder, **settings):
    rows = [{name: values[row] for name, values in batch.items()} for row in range(4)]
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device == "cpu",
        bf16=True,
        max_steps=2,
        per_device_train_batch_size=4,
        max_grad_norm=0,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    trainer = transformers.Trainer(coda_compile.prepare(model), arguments, train_dataset=rows)
    found = at_the_first_update(model, trainer.train)
    with torch.compiler.set_stance("default" if arguments.torch_compile else "fail_on_recompile"):
        assert trainer.predict(rows).predictions.shape == (4, 24, 1000)
    return found


def with_accelerate(model, batch, device, folder):
    batch = {name: x.to(device) for name, x in batch.items()}
    with mock.patch.dict("os.environ", ACCELERATE_USE_CPU=str(device == "cpu")):
        run_code("recipes.md", "accelerate", model=model, batch=batch)
    return gradients(model)


def with_lightning(model, batch, device, folder):
    lightning = pytest.importorskip("lightning")
    tuner = run_code("recipes.md", "Lightning", torch=torch)["FineTuner"](model)
    trainer = lightning.Trainer(accelerator=device, precision="bf16-mixed", max_steps=2, barebones=True)
    found = at_the_first_update(
        model, lambda: trainer.fit(tuner, torch.utils.data.DataLoader([batch] * 2, None))
    )
    trainer.save_checkpoint(folder / "saved")
    return found


LOOPS = {
    "Trainer": with_trainer,
    "Trainer, checkpointing": lambda *given: with_trainer(*given, gradient_checkpointing=True),
    "Trainer, which also compiles": lambda *given: with_trainer(*given, torch_compile=True),
    "accelerate": with_accelerate,
    "Lightning": with_lightning,
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_prepared_model_trains_as_eager_does(loop, device, tmp_path, monkeypatch):
    sizes = {"num_hidden_layers": 1, "attn_implementation": "sdpa", "use_cache": True}
    model, batch = randomized(causal_model("Llama", **sizes)).train(), padded(tokens(4, 24))
    expected = []
    for is_narrow in (True, False):
        twin = copy.deepcopy(model).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=is_narrow):
            loss = twin(**{name: x.to(device) for name, x in batch.items()}).loss
        loss.backward()
        expected.append(gradients(twin))
    prepare = coda_compile.prepare
    monkeypatch.setattr(coda_compile, "prepare", lambda x: prepare(x, options_for(device, min_rows=1)))
    with recording() as report:
        assert_close_enough(LOOPS[loop](model, batch, device, tmp_path), *expected)
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 1
    assert {"scale", "padding", "exponent"} <= set(rules(report))
