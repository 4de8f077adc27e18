"""`prepare` in one process. `test_trainers.py`, `test_trl.py` and `test_distributed.py` have its set-ups."""

import copy
import inspect
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import (
    Errors,
    fusions,
    in_float32,
    options_for,
    randomized,
    recording,
    results,
    rules,
)
from language_models import VOCABULARY, Loss, causal_model, padded, tokens
from torch import nn
from torch._dynamo.utils import counters

import coda_compile
from coda_compile.api.training import structure
from coda_compile.api.training.calls import compiling_with
from coda_compile.cli import trials, workloads

pytestmark = pytest.mark.usefixtures("without_codegen")
SIZES = [(2, 24), (3, 40), (4, 33)]


def llama(layers=2, **changes):
    settings = {"num_hidden_layers": layers, "attn_implementation": "sdpa", "use_cache": True} | changes
    return randomized(causal_model("Llama", **settings)).train()


def step(model, batch):
    return results(model, lambda: model(**batch).loss, [])


def graphs():
    return counters["stats"]["unique_graphs"]


def assert_head_is_fused(report):
    """The exponent rule applies only where no logits leave the graph."""
    assert fusions(report, "forward", "amax")
    assert "exponent" in rules(report)


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return model


def with_adapters(model):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(model, config, autocast_adapter_dtype=False)


def text(batch, length):
    return padded(tokens(batch, length))


def whisper():
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 128}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in halves.items()}
    special = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 0)
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY, d_model=64, max_source_positions=16, **sizes, **special
    )
    return transformers.WhisperForConditionalGeneration(config).train()


def speech(batch, length):
    return {"input_features": torch.randn(batch, 80, 32), "labels": tokens(batch, length)}


def qwen3_vl():
    sizes = {"hidden_size": 64, "intermediate_size": 128}
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 4, 4]}
    language = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    vision = {
        "depth": 1,
        "num_heads": 2,
        "patch_size": 4,
        "out_hidden_size": 64,
        "num_position_embeddings": 16,
    }
    config = transformers.Qwen3VLConfig(
        text_config={**sizes, **language, "vocab_size": VOCABULARY + 8, "rope_parameters": rope},
        vision_config={**sizes, **vision, "deepstack_visual_indexes": [0]},
        image_token_id=VOCABULARY,
    )
    return transformers.Qwen3VLForConditionalGeneration(config).train()


def pictures(batch, length):
    ids = tokens(batch, length).index_fill(1, torch.arange(1, 5), VOCABULARY)
    images = {
        "pixel_values": torch.randn(16 * batch, 96),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * batch),
    }
    return {
        "input_ids": ids,
        "labels": tokens(batch, length),
        "mm_token_type_ids": (ids == VOCABULARY).int(),
        **images,
    }


MODELS = {
    "whole": (llama, text),
    "deep": (lambda: llama(5), text),
    "peft": (lambda: with_adapters(llama()), text),
    "checkpointing": (lambda: checkpointed(llama()), text),
    "peft with checkpointing": (lambda: with_adapters(checkpointed(llama())), text),
    "Whisper": (whisper, speech),
    "Qwen3-VL": (qwen3_vl, pictures),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_first_compile_serves_any_size_and_fuses_the_loss(name, device):
    make, draw = MODELS[name]
    model = make().to(device)
    eager, exact = copy.deepcopy(model), copy.deepcopy(model)
    coda_compile.prepare(model, options_for(device, min_rows=int(name != "deep")))
    counts, errors = [], Errors()
    with recording() as report:
        for size in SIZES:
            batch = {key: x.to(device) for key, x in draw(*size).items()}
            runs = [
                results(x, lambda x=x, batch=batch: x(**batch).loss, [], torch.bfloat16)
                for x in (model, eager)
            ]
            errors.add(*runs, step(exact, batch))
            counts.append(graphs())
    errors.assert_close_enough()
    assert counts[0] == counts[-1] or name == "Qwen3-VL"  # whose own code reads sizes from tensors
    assert_head_is_fused(report)
    assert len(fusions(report, "forward", "add")) >= 2
    assert "repeats" in rules(report) or name != "deep"


def test_the_count_of_graphs_does_not_follow_the_depth():
    counts = []
    for layers in (2, 5):
        torch.compiler.reset()
        model, before = checkpointed(coda_compile.prepare(llama(layers), in_float32())), graphs()
        with compiling_with(lambda arguments: {"backend": "eager"}):
            for size in SIZES:
                step(model, text(*size))
        counts.append(graphs() - before)
    assert counts[0] == counts[1] <= 3  # a layer, the last norm, and the head


def test_a_training_step_has_no_logits_and_no_cache_and_the_rest_compiles_nothing(capsys):
    model, batch = llama(), text(2, 24)
    eager, signature = copy.deepcopy(model), inspect.signature(model.forward)
    assert coda_compile.prepare(model, in_float32()) is model
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("coda: LlamaForCausalLM") and "2 layers" in line
    assert inspect.signature(model.forward) == signature
    assert list(model(**batch)) == ["loss"]
    with torch.compiler.set_stance("fail_on_recompile"):
        for mode in (True, False):
            made = [
                x.train(mode).generate(batch["input_ids"][:1], max_new_tokens=5, do_sample=False)
                for x in (model, eager)
            ]
            assert torch.equal(*made)
        with torch.no_grad():
            assert torch.equal(model(**batch).logits, eager(**batch).logits)
            assert model(**batch).past_key_values is not None


def replica_of(model):
    """As `torch.nn.parallel.replicate` makes them, which needs a GPU for each."""
    copies = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, own in copies.items():
        own._modules.update({name: copies[child] for name, child in module._modules.items()})
        own._parameters.update(
            {
                name: x if x is None else nn.Parameter(x.detach().clone())
                for name, x in module._parameters.items()
            }
        )
    return copies[model]


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), replica_of])
def test_a_copy_is_prepared_and_runs_its_own_weights(duplicate, is_split):
    model, batch = llama(1), text(2, 24)
    expected = step(model, batch)
    coda_compile.prepare(model, in_float32())
    if is_split:  # a hook that Dynamo cannot trace
        model.model.layers[0].register_forward_pre_hook(untraceable)
    with compiling_with(lambda arguments: {"backend": "eager"}):
        step(model, batch)
        model.zero_grad()
        twin = duplicate(model)
        torch.testing.assert_close(step(twin, batch), expected)
        assert list(twin(**batch)) == ["loss"]
    assert all(x.grad is None for x in model.parameters())


def untraceable(*unused):
    torch._dynamo.graph_break()


def test_a_saved_model_is_the_stock_one(tmp_path):
    model = coda_compile.prepare(llama(1))
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(loaded) is transformers.LlamaForCausalLM
    assert loaded.config.architectures == ["LlamaForCausalLM"] and loaded.config.use_cache
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_hidden_states_and_a_wrapper_with_its_own_loss():
    class Distilling(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = checkpointed(llama())

        def forward(self, ids):
            output = self.student(ids, labels=ids, output_hidden_states=True, use_cache=False)
            return (
                output.loss
                + output.logits.square().mean()
                + sum(x.square().mean() for x in output.hidden_states)
            )

    model, ids = Distilling(), tokens(2, 24)
    expected = results(model, model, [ids])
    coda_compile.prepare(model, in_float32())
    with recording() as report:
        torch.testing.assert_close(results(model, model, [ids]), expected, rtol=1e-4, atol=1e-5)
    assert fusions(report, "forward", module="lm_head")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(32), nn.Linear(32, 64), nn.Linear(64, 32)

    def forward(self, h):
        return h + self.down(F.gelu(self.up(self.norm(h))))


STACKS = {
    "a list": lambda blocks: nn.ModuleList(blocks),
    "nested lists": lambda blocks: nn.ModuleList([nn.ModuleList(blocks[:1]), nn.ModuleList(blocks[1:])]),
    "a dict": lambda blocks: nn.ModuleDict({str(i): x for i, x in enumerate(blocks)}),
    "a sequence": lambda blocks: nn.Sequential(*blocks),
    "a list in a dict": lambda blocks: nn.ModuleDict({"drop": nn.Dropout(0), "h": nn.ModuleList(blocks)}),
}


class Counting(nn.Module):
    """Its forward has side effects and Python's random numbers, and loops over the layers itself."""

    def __init__(self, stack):
        super().__init__()
        self.table, self.stack, self.head = (
            nn.Embedding(200, 32),
            stack([Block(), Block()]),
            nn.Linear(32, 200),
        )
        self.calls = []

    def forward(self, ids):
        self.calls.append(share := random.betavariate(0.4, 0.4))
        h = self.table(ids) * share
        for block in self.stack.modules():
            h = block(h) if isinstance(block, Block) else h
        return F.cross_entropy(self.head(h).flatten(0, 1), ids.flatten())


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.parametrize("apply", [coda_compile.prepare, coda_compile.compile_layers])
def test_layers_are_found_and_forward_runs_once(stack, apply):
    model, ids, found = Counting(STACKS[stack]), tokens(2, 16, 200), []
    assert [type(x) for x in structure.layers_of(model)] == [Block, Block]
    eager = copy.deepcopy(model)
    apply(model, in_float32())
    with recording() as report:
        for owner in (model, eager):
            random.seed(0)
            found.append(results(owner, owner, [ids]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)
    assert model.calls == eager.calls
    assert fusions(report, "forward", "erf")


@pytest.mark.parametrize("apply", [coda_compile.prepare, coda_compile.compile_layers])
def test_a_hook_on_one_layer_runs(apply):
    model, ids, found = Counting(STACKS["a list"]), tokens(2, 16, 200), []
    model.stack[1].register_full_backward_hook(lambda module, given, unused: (2 * given[0],))
    for owner in (copy.deepcopy(model), apply(model, in_float32())):
        random.seed(0)
        found.append(results(owner, owner, [ids]))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_a_backward_hook_on_the_body_runs():
    class Scoring(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = nn.Sequential(Block(), Block()), nn.Linear(32, 16)

        def forward(self, x):
            return self.head(self.body(x)).square().mean()

    model, x = Scoring(), torch.randn(2, 16, 32, requires_grad=True)
    model.body.register_full_backward_pre_hook(lambda module, gradients: (gradients[0] / 4,))
    expected = results(model, model, [x])
    coda_compile.prepare(model, in_float32())
    torch.testing.assert_close(results(model, model, [x]), expected, rtol=1e-4, atol=1e-5)


def test_explain_and_compare_see_a_prepared_model():
    model, batch = coda_compile.prepare(checkpointed(llama(3)).bfloat16(), options_for("cpu")), text(2, 24)
    with recording() as compiled:
        report = coda_compile.explain(Loss(model))(batch)
    assert_head_is_fused(report)
    assert fusions(report, "forward", module="up_proj")
    assert len(report.saved) == 3 + 2
    assert not report.graph_breaks and not report.advice
    assert len(compiled.fusions) == len(report.fusions)
    work = trials.step_of(workloads.Workload(model, (), batch))
    with recording() as compiled:
        measured, _ = trials.measure(work, {}, 0, ["eager"])
        assert not compiled.fusions
        measured |= trials.measure(work, {}, 0, ["coda"])[0]
    assert_head_is_fused(compiled)
    assert 0 < measured["coda"].gradient_error < 1.5 * measured["eager"].gradient_error


def test_bad_input_names_its_cause_and_changes_nothing():
    model = llama(1)
    with pytest.raises(ValueError, match=r"unknown option 'coda\.fast'"):
        coda_compile.prepare(model, {"coda.fast": True})
    with pytest.raises(TypeError, match="on the model itself"):
        coda_compile.prepare(torch.compile(model))
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        coda_compile.prepare(model.forward)
    model.model.compile()
    with pytest.raises(ValueError, match="already compiled"):
        coda_compile.prepare(model)
    assert type(model) is transformers.LlamaForCausalLM
    with pytest.raises(ValueError, match="already applied"):
        coda_compile.prepare(coda_compile.prepare(llama(1)))


def test_a_bad_batch_raises_and_the_next_is_still_one_graph():
    model, batch = coda_compile.prepare(llama(1)), text(2, 24)
    with compiling_with(lambda arguments: {"backend": "eager"}):
        with pytest.raises((RuntimeError, ValueError)):
            model(input_ids=batch["input_ids"], labels=batch["labels"][:, :5])
        before = graphs()
        model(**batch)
    assert graphs() == before + 1
