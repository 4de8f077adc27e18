"""FP8 on pretrained weights, and how the benchmarks judge it."""

import copy
import functools
import re
from pydoc_data.topics import topics
from unittest import mock

import numpy as np
import pretrained
import pytest
import torch
from agreement import Errors, assert_close_enough, options_for, recording, results, rules
from language_models import Loss, causal_model, tokens

from benchmarks.harness.fp8_yardstick import Fp8Matmuls, Yardstick
from benchmarks.harness.tables import render_table
from benchmarks.harness.trainer import Trainer
from benchmarks.harness.training import check_samples
from benchmarks.workloads.models import WORKLOADS, build_problem


@torch.no_grad()
def rescale_channels(llama):
    """The same function, in which each operand of a projection is rounded anew."""

    def move(source, *readers, heads=1):
        factors = (torch.rand(len(source), device=source.device) / 2 - 0.25).exp2()
        source.view(len(source), -1).mul_(factors[:, None])
        for reader in readers:
            reader.weight.view(len(reader.weight), heads, -1, len(source) // heads).div_(
                factors.view(heads, 1, -1)
            )

    for layer in llama.model.layers:
        attention, mlp = layer.self_attn, layer.mlp
        move(layer.input_layernorm.weight, attention.q_proj, attention.k_proj, attention.v_proj)
        move(attention.v_proj.weight, attention.o_proj, heads=llama.config.num_key_value_heads)
        move(layer.post_attention_layernorm.weight, mlp.gate_proj, mlp.up_proj)
        move(mlp.up_proj.weight, mlp.down_proj)


def test_rescaled_channels_give_the_same_function():
    model, ids = causal_model("Llama"), tokens()
    logits, weight = model(ids).logits, model.model.layers[0].self_attn.o_proj.weight.clone()
    rescale_channels(model)
    torch.testing.assert_close(model(ids).logits, logits, atol=1e-4, rtol=0)
    assert not torch.allclose(model.model.layers[0].self_attn.o_proj.weight, weight, rtol=0.05)


def chats(tokenizer, count, length):
    """They start as in the model's training. Among other first tokens, any rounding can decide which becomes
    attention's sink, and one such sequence then outweighs all the rest, for the yardstick as for us.
    """
    paragraphs = [" ".join(x.split()) for x in "\n\n".join(topics.values()).split("\n\n")]
    prose = [x for x in paragraphs if re.fullmatch(r"[A-Z][\w ,.;:\u2019()-]{100,}", x)]
    picks = torch.randint(len(prose), (count, length // 8)).tolist()
    turns = [[{"role": "user", "content": "\n".join(prose[index] for index in row)}] for row in picks]
    texts = tokenizer.apply_chat_template(turns, tokenize=False)
    return tokenizer(texts, truncation=True, max_length=length, return_tensors="pt").input_ids


def assert_layers_in_fp8(report, forward):
    layers = {(x.gemm, x.dtype) for x in report.precisions if "lm_head" not in x.module}
    assert layers == {("forward", forward), ("dgrad", "fp8"), ("wgrad", "fp8")}
    assert {"scale", "adjoint"} <= set(rules(report))


def check_default_recipe(device, sizes):
    stock, tokenizer = pretrained.load(device)
    model, batches = Loss(stock), list(pretrained.padded_texts(tokenizer, sizes, device))
    compiled = torch.compile(model, backend="coda", options=options_for(device, precision="fp8"))
    with Fp8Matmuls(stock.config.vocab_size):
        rounded = pretrained.accumulated(model, model, batches)
    with recording() as report:
        ours = pretrained.accumulated(model, compiled, batches)
    assert_layers_in_fp8(report, "bfloat16")
    assert_close_enough(ours, rounded, pretrained.accumulated(model, model, batches, is_narrow=False))


@pytest.mark.download
@pytest.mark.gpu
def test_a_pretrained_model_with_every_layer_in_fp8():
    check_default_recipe("cuda", [(16, 256)] * 4)


@pytest.mark.download
@pytest.mark.gpu
def test_a_pretrained_model_with_its_forward_pass_in_fp8_too():
    """Each sequence's first token has one huge channel, which can hold over 90% of a norm weight's error.

    With fixed weights that error repeats in every batch, so it is a single random number however many are
    added, and the yardstick misses the bound against itself. Each draw therefore rounds the weights anew.
    """
    stock, tokenizer = pretrained.load("cuda", attn_implementation="unmasked")
    model, errors, weights = Loss(stock), Errors(), copy.deepcopy(stock.state_dict())
    # Attention is never FP8, so flash-attn-4 need not be built.
    options = options_for("cuda", precision="fp8", fp8_forward=True, disable=["flash"])
    compiled = torch.compile(model, backend="coda", options=options)
    with recording() as report:
        for _ in range(96):
            stock.load_state_dict(weights)
            rescale_channels(stock)
            ids = [chats(tokenizer, 8, 256).cuda()]
            with Fp8Matmuls(stock.config.vocab_size):
                rounded = results(model, model, ids, torch.bfloat16)
            errors.add(results(model, compiled, ids, torch.bfloat16), rounded, results(model, model, ids))
    assert_layers_in_fp8(report, "fp8")
    assert "repeats" in rules(report)
    errors.assert_close_enough()


def drawn_with_noise(gradient, share, seed):
    """As large as `gradient`, and about `share` of its size away from it."""
    cosine, noise = 1 - share**2 / 2, np.random.default_rng(seed).normal(size=gradient.shape)
    return cosine * gradient + (1 - cosine**2) ** 0.5 * noise


@pytest.mark.parametrize(
    ("name", "share", "factor", "mismatch"),
    [
        ("noisy", 0.65, 1, False),
        ("quiet", 0.25, 1, False),
        ("quiet", 0.4, 1, True),
        ("noisy", 1.41, 1, True),
        *(("noisy", 0.6, factor, True) for factor in (0, 0.5, 2, -1, np.nan)),
    ],
)
def test_the_step_benchmark_allows_each_gradient_the_yardsticks_noise(name, share, factor, mismatch):
    gradient, loss = np.random.default_rng(0).normal(size=4096), {"output 0": np.array([6.0])}

    def run(seed):
        return loss | {
            x: drawn_with_noise(gradient, y, seed) for x, y in {"noisy": 0.6, "quiet": 0.2}.items()
        }

    ours = run(1) | {name: factor * drawn_with_noise(gradient, share, 1)}
    right = loss | {"noisy": gradient, "quiet": gradient}
    entries = {"inductor": {}, "coda": {}, "coda-fp8": {}}
    check_samples({"inductor": right, "coda": ours, "coda-fp8": ours}, entries, yardstick=run(2))
    assert entries["coda-fp8"]["mismatch"] is mismatch
    assert entries["coda-fp8"]["worst_gradient"] == (name if mismatch else "noisy")
    assert entries["coda"]["mismatch"]


def test_the_step_benchmark_holds_fp8_against_a_run_of_the_yardstick(device, without_codegen, one_process):
    build, lock = functools.partial(build_problem, WORKLOADS["tiny"]), mock.Mock()
    entries = {"eager": {}, "coda-fp8-forward": {}}
    samples = {x: Trainer(build, x, device, {"coda.min_rows": 0}, lock).first_step()[1] for x in entries}
    check_samples(samples, entries, Yardstick(build, device, lock).first_step()[1])
    ours = entries["coda-fp8-forward"]
    assert not ours["mismatch"]
    assert 0.5 < ours["gradient_error"] / ours["yardstick_error"] < 1.5


def test_final_losses_are_compared_seed_by_seed():
    pairs = [(1.0, 1.01), (2.0, 2.06)]
    cases = {
        str(x): {"inductor": {"final_losses": [x]}, "coda-fp8": {"final_losses": [x, 2 * y - x]}}
        for x, y in pairs
    }
    environment = {"device": "CPU", "versions": {}}
    table = render_table({"benchmark": "fp8_training", "environment": environment, "cases": cases})
    for row in ("above bfloat16's | 0.00% | 2.00%", "error | 0.00% | 1.00%", "worst seed | 0.00% | 3.00%"):
        assert row in table
