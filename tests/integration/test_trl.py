"""The recipes for TRL's trainers, run as the docs give them."""

import copy
import functools

import pytest
import tokenizers
import torch
import transformers
from agreement import fusions, randomized, recording, rules
from documentation import SmallOptions, run_code
from language_models import causal_model
from trainers import Gradients

from coda_compile import options

trl, datasets, pyarrow = map(pytest.importorskip, ("trl", "datasets", "pyarrow"))
pytestmark = pytest.mark.usefixtures("without_codegen", "trainer_state")

WORDS = ["<pad>", "<end>", *(f"w{index}" for index in range(254))]
METRICS = ("loss", "entropy", "mean_token_accuracy", "rewards/margins", "reward", "eval_loss")


def text():
    return "".join(f" {WORDS[index]}" for index in torch.randint(2, len(WORDS), (torch.randint(4, 12, ()),)))


def lengths_of_words(completions, **unused):
    return [float(len(completion)) for completion in completions]


# The kind of trainer, the columns of its data, and its settings.
CASES = {
    "SFT, padded": ("SFT", ("prompt", "completion"), {}),
    "SFT, packed": ("SFT", ("prompt", "completion"), {"packing": True, "max_length": 32}),
    "SFT, with logits": ("SFT", ("prompt", "completion"), {"loss_type": "nll"}),
    "DPO": ("DPO", ("prompt", "chosen", "rejected"), {}),
    "GRPO": ("GRPO", ("prompt",), {"num_generations": 2, "max_completion_length": 8}),
}


@pytest.fixture
def train(tmp_path):
    vocabulary = tokenizers.Tokenizer(tokenizers.models.WordLevel({x: i for i, x in enumerate(WORDS)}))
    vocabulary.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=vocabulary, pad_token="<pad>", eos_token="<end>"
    )

    def step(case, model, trainer=None, evaluates=False):
        kind, columns, settings = CASES[case]
        torch.manual_seed(1)
        table = pyarrow.table({column: [text() for _ in range(16)] for column in columns})
        data = datasets.Dataset(table, fingerprint=kind)  # its own hash fails with pyarrow 27
        arguments = getattr(trl, f"{kind}Config")(
            tmp_path,
            use_cpu=True,
            bf16=False,
            max_steps=1,
            logging_steps=1,
            per_device_train_batch_size=4,
            save_strategy="no",
            disable_tqdm=True,
            **settings,
        )
        others = {"DPO": {"ref_model": llama()}, "GRPO": {"reward_funcs": lengths_of_words}}.get(kind, {})
        gradients = Gradients()
        made = (trainer or getattr(trl, f"{kind}Trainer"))(
            model,
            args=arguments,
            train_dataset=data,
            processing_class=tokenizer,
            callbacks=[gradients],
            **others,
        )
        made.train()
        logged = made.state.log_history[0] | (made.evaluate(made.train_dataset) if evaluates else {})
        return gradients.found | {name: torch.tensor(logged[name]) for name in METRICS if name in logged}

    return step


@pytest.fixture(autouse=True)
def in_float32(monkeypatch):
    monkeypatch.setattr(options, "Options", functools.partial(SmallOptions, target="reference-float32"))


def llama():
    sizes = {"num_hidden_layers": 1, "vocab_size": len(WORDS)}
    return randomized(causal_model("Llama", attn_implementation="sdpa", use_cache=True, **sizes))


def assert_same_gradients(actual, expected):
    assert all(x.any() for name, x in expected.items() if name not in METRICS)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("case", CASES)
def test_the_body_fuses_before_trls_head(case, train):
    model = llama()
    expected = train(case, copy.deepcopy(model))
    assert "entropy" in expected
    run_code("recipes.md", "TRL", model=model)
    with recording() as report:
        assert_same_gradients(train(case, model), expected)
    # On the CPU, TRL's head also reads the padded rows, for which a second graph is then compiled.
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 1 + ("packed" not in case)
    assert fusions(report, "backward", module="down_proj")
    assert "padding" in rules(report)


def test_compiling_only_the_body_serves_too(train):
    model = llama()
    expected = train("SFT, padded", copy.deepcopy(model))
    model.get_decoder().compile(backend="coda")
    with recording() as report:
        assert_same_gradients(train("SFT, padded", model), expected)
    assert fusions(report, "forward", "exp", module="up_proj")


@pytest.mark.parametrize("case", ["SFT, padded", "SFT, packed"])
def test_sft_with_our_head(case, train):
    model = llama()
    expected = train(case, copy.deepcopy(model), evaluates=True)
    del expected["entropy"], expected["mean_token_accuracy"]
    trainer = run_code("recipes.md", "SFTTrainer", model=model)["FusedSFTTrainer"]
    with recording() as report:
        assert_same_gradients(train(case, model, trainer, evaluates=True), expected)
    assert fusions(report, "forward", "amax", module="lm_head")
    assert "padding" in rules(report)
    assert "exponent" in rules(report)
