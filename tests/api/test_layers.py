"""`compile_layers` in one process. `test_distributed.py` has it under DDP and FSDP2."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import assert_close_enough, fusions, options_for, randomized, recording, results, rules
from language_models import LAYERS, causal_model, padded, tokens
from torch import nn

import coda_compile


def loss_and_gradients(model, batch):
    return results(model, lambda: model(**batch).loss, [])


@pytest.mark.parametrize("drops_first", [True, False])
def test_the_layers_the_head_and_the_loss_fuse(drops_first, device, without_codegen):
    model = randomized(causal_model("Llama", attn_implementation="sdpa")).to(device, torch.bfloat16).train()
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    if drops_first:
        coda_compile.drop_logits(model)
    coda_compile.compile_layers(model, options_for(device, min_rows=1), fullgraph=True)
    coda_compile.drop_logits(model)
    batch = {name: x.to(device) for name, x in padded(tokens(2, 24)).items()}
    with recording() as report:
        assert_close_enough(*(loss_and_gradients(x, batch) for x in (model, eager, exact)))
    assert {"scale", "adjoint", "rotation", "exponent"} <= set(rules(report))
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 1  # the layers share a graph
    assert fusions(report, "backward", module="lm_head")


class Graphs(list):
    """A backend that changes no arithmetic, and keeps the source of each graph."""

    def __call__(self, graph, inputs):
        self.append(graph.code)
        return graph

    def tails(self):
        return [code for code in self if "cross_entropy" in code]


def assert_same_as_eager(model, batch, step=loss_and_gradients):
    eager, graphs = copy.deepcopy(model.train()), Graphs()
    coda_compile.compile_layers(model, backend=graphs)
    found = []
    for owner in model, eager:
        torch.manual_seed(0)
        found.append(step(owner, batch))
    torch.testing.assert_close(*found)
    return graphs


def stock(kind, family, **settings):
    sizes = {"hidden_size": 32, "num_hidden_layers": LAYERS, "num_attention_heads": 2, "vocab_size": 1000}
    config = transformers.AutoConfig.for_model(family, use_cache=False, **sizes, **settings)
    model = getattr(transformers, f"AutoModelFor{kind}").from_config(config)
    model.loss_type = f"For{kind}"
    return model


def with_adapters(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"))


def checkpointed(model):
    model.gradient_checkpointing_enable()
    return model


EXPERTS = {"intermediate_size": 32, "num_key_value_heads": 2, "experts_implementation": "batched_mm"}
MODELS = {
    "a view after the norm": lambda: stock("CausalLM", "gpt2"),
    "a body that is skipped": lambda: stock("CausalLM", "opt", ffn_dim=32, word_embed_proj_dim=32),
    "a router's loss": lambda: stock("CausalLM", "mixtral", output_router_logits=True, **EXPERTS),
    "a norm in the head": lambda: stock("MaskedLM", "bert", intermediate_size=32),
    "peft": lambda: with_adapters(causal_model("Llama")),
    "checkpointing": lambda: checkpointed(causal_model("Llama")),
}


@pytest.mark.parametrize("name", MODELS)
def test_other_models_have_the_head_and_the_loss_in_one_graph(name):
    ids = tokens(2, 8)
    (tail,) = assert_same_as_eager(MODELS[name](), {"input_ids": ids, "labels": ids}).tails()
    assert "linear" in tail


def test_new_sizes_copies_evaluation_and_an_outer_compile():
    model, graphs = causal_model("Llama").train(), Graphs()
    eager = copy.deepcopy(model)
    coda_compile.compile_layers(coda_compile.drop_logits(model), backend=graphs)
    for owner, length in (model, 8), (model, 9), (copy.deepcopy(model), 10), (model, 11):
        batch = padded(tokens(2, length))
        torch.testing.assert_close(loss_and_gradients(owner, batch), loss_and_gradients(eager, batch))
    assert len(graphs.tails()) == 2
    outer = Graphs()
    assert torch.compile(model, backend=outer)(**batch).logits is None
    assert not outer
    torch.testing.assert_close(model.eval()(**batch).logits, eager(**batch).logits)


class Body(nn.Module):
    def __init__(self, after_norm):
        super().__init__()
        self.embedding, self.norm, self.after_norm = nn.Embedding(16, 8), nn.RMSNorm(8), after_norm
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))

    def forward(self, ids):
        stream = self.embedding(ids)
        for layer in self.layers:
            stream = layer(stream)
        return self.after_norm(self.norm(stream))


class Model(nn.Module):
    def __init__(self, after_norm=lambda x: x, call=lambda body, ids: body(ids)):
        super().__init__()
        self.body, self.head, self.call = Body(after_norm), nn.Linear(8, 16), call

    def forward(self, ids):
        return F.cross_entropy(self.head(self.call(self.body, ids)), ids)


class Reverse(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.view_as(x))
    backward = staticmethod(lambda context, gradient: -gradient)


def hooked(x):
    x.register_hook(torch.neg)
    return x


def own_step(model, ids):
    return results(model, model, [ids])


@pytest.mark.parametrize(
    "after_norm", [torch.clone, torch.Tensor.neg_, torch.detach, torch.t, Reverse.apply, hooked]
)
def test_the_last_norms_output_may_be_changed(after_norm):
    (tail,) = assert_same_as_eager(Model(after_norm), torch.arange(8), own_step).tails()
    assert "rms_norm" not in tail


@pytest.mark.parametrize(
    "call",
    [lambda body, ids: body(ids[torch.randperm(8)]), lambda body, ids: body(ids) + body(ids.flip(0))],
    ids=["random work before the body", "the body twice"],
)
def test_forward_may_do_anything_around_its_layers(call):
    (tail,) = assert_same_as_eager(Model(call=call), torch.arange(8), own_step).tails()
    assert "linear" in tail


def test_errors_name_their_cause():
    with pytest.raises(ValueError, match=r"no nn\.ModuleList"):
        coda_compile.compile_layers(nn.Linear(8, 8))
    with pytest.raises(ValueError, match="already"):
        coda_compile.compile_layers(coda_compile.compile_layers(Model()))
