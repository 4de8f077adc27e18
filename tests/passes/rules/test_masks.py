"""Stock models with the masks that people give them."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import (
    Function,
    assert_close_enough,
    cast,
    check,
    fusions,
    launched_kernels,
    options_for,
    recording,
    results,
    rules,
    trained,
    weight,
)
from language_models import LAYERS, VOCABULARY, Loss, causal_model, packed, padded, predictable_tokens, tokens

LENGTH = 264  # two whole blocks and a part of one
BATCHES = {
    "right": padded,
    "left": lambda ids: padded(ids, "left"),
    "holes": lambda ids: padded(ids, "holes"),
    "all ones": lambda ids: padded(ids, "nowhere"),
    "packed": packed,
}


def stock(family="Llama", **changes):
    return Loss(causal_model(family, attn_implementation="sdpa", **changes).train())


def skipping(report):
    return sum("skips the blocks" in rewrite.detail for rewrite in report.rewrites)


def assert_fused_around_attention(report, compiles=1):
    assert skipping(report) == compiles * LAYERS
    assert not [entry.reason for entry in report.declined if "mask" in entry.reason]
    assert rules(report).count("rotation") >= compiles * LAYERS
    assert len(fusions(report, "forward", "cat", module="q_proj")) == compiles * LAYERS
    # The copies of the key and value heads went with the mask.
    assert not any("clone" in leftover.ops for leftover in report.leftovers if not leftover.kernel)


@pytest.mark.parametrize("kind", BATCHES)
def test_a_decoder_compiles_once_for_any_lengths(kind, device, without_codegen):
    report = check(stock(), lambda: BATCHES[kind](tokens(2, LENGTH)), device=device, draws=3, min_rows=1)
    assert_fused_around_attention(report)


def test_trained_weights_under_autocast(device, without_codegen):
    def batch():
        return padded(predictable_tokens(2, 136))

    model = stock(vocab_size=32)
    states = {"trained": trained(model, lambda: padded(predictable_tokens(4, 48)), rate=2e-3)}
    report = check(model, batch, device=device, autocast=True, draws=6, states=states, min_rows=1)
    assert_fused_around_attention(report)


@pytest.mark.parametrize("kind", ["right", "packed"])
def test_changing_batches_and_lengths(kind, device, without_codegen):
    sizes = iter([(2, 200), (3, 140), (4, 56), (2, 256), (3, 300)])
    report = check(stock(), lambda: BATCHES[kind](tokens(*next(sizes))), device=device, draws=5)
    # Once for the first sizes, and once for all others.
    assert skipping(report) == 2 * LAYERS


@pytest.mark.parametrize("kind", ["none", "left", "packed"])
def test_windows_between_full_layers(kind, device, without_codegen):
    model = stock("Gemma3Text", sliding_window=40, layer_types=["sliding_attention", "full_attention"])
    batch = BATCHES.get(kind, lambda ids: ids)
    report = check(model, lambda: batch(tokens(2, LENGTH)), device=device, draws=3, min_rows=1)
    assert (skipping(report), rules(report).count("causal")) == ((1, 1) if kind == "none" else (2, 0))
    assert not [entry.reason for entry in report.declined if "mask" in entry.reason]


def test_checkpointing(device, without_codegen):
    model = stock()
    model.model.gradient_checkpointing_enable({"use_reentrant": False})
    model.model.disable_input_require_grads()
    assert skipping(check(model, padded(tokens(2, LENGTH)), device=device, min_rows=1)) == LAYERS


def bert(**changes):
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
    }
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "vocab_size": VOCABULARY}
    return Loss(transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **plain | changes)).train())


@pytest.mark.parametrize("is_padded", [False, True])
def test_an_encoder(is_padded, device, without_codegen):
    batch = padded if is_padded else lambda ids: ids
    report = check(bert(), lambda: batch(tokens(2, LENGTH)), device=device, draws=4, min_rows=1)
    assert rules(report).count("masks") == LAYERS
    assert skipping(report) == LAYERS * is_padded


def test_a_mask_stays_under_dropout(without_codegen):
    compiled = torch.compile(
        bert(attention_probs_dropout_prob=0.1).bfloat16(), backend="coda", options=options_for("cpu")
    )
    with recording() as report:
        compiled(padded(tokens()))
    assert sum("attention has dropout" in entry.reason for entry in report.declined) == LAYERS


def test_layers_that_get_the_mask_as_an_input(device):
    model, batch = stock(num_hidden_layers=1).to(device), cast([padded(tokens(2, 136))], device, None)
    exact = results(model, model, batch)
    eager = results(model.bfloat16(), model, batch)
    model.model.model.layers[0].compile(backend="coda", options=options_for(device, min_rows=1))
    with recording() as report:
        assert_close_enough(results(model, model, batch), eager, exact)
    assert skipping(report) == 1
    assert any("is an input, so it is read from memory" in entry.reason for entry in report.declined)


def test_a_mask_may_be_overwritten_before_the_backward_pass(device, without_codegen):
    def function(w, x, mask):
        heads = F.linear(x, w).unflatten(2, (2, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None])

    model = Function(function, weight(64, 64)).to(device, torch.bfloat16)
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    x, gradients = torch.randn(2, 40, 64, device=device).bfloat16(), []
    with recording() as report:
        for overwrites in (False, True):
            result = compiled(x, mask := x[..., 0] > 0)
            mask.data.logical_xor_(torch.full_like(mask, overwrites))
            gradients += torch.autograd.grad(result.square().sum(), model.weights[0])
    assert skipping(report) == 1
    assert torch.equal(*gradients)


def test_the_rule_can_be_turned_off(without_codegen):
    assert "masks" not in rules(check(stock(num_hidden_layers=1), padded(tokens()), disable=["masks"]))


@pytest.mark.gpu
def test_cuda_graphs_replay_on_new_lengths_with_no_wait_for_the_host():
    model = stock().to("cuda", torch.bfloat16)
    plain = torch.compile(model, backend="coda", options=options_for("cuda"))
    graphed = torch.compile(model, backend="coda", options=options_for("cuda") | {"triton.cudagraphs": True})
    for step in range(5):
        (batch,), found = cast([padded(tokens(4, LENGTH))], "cuda", None), []
        for call in (plain, graphed):
            model.zero_grad()
            torch.compiler.cudagraph_mark_step_begin()
            torch.cuda.set_sync_debug_mode("error" if step > 2 else "default")
            try:
                call(batch).backward()
            finally:
                torch.cuda.set_sync_debug_mode("default")
            found.append([x.grad.clone() for x in model.model.model.layers.parameters()])
        torch.testing.assert_close(*found, rtol=0, atol=0)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    assert any("triton_tem" in name for name in launched_kernels(lambda: plain(batch)))


@pytest.mark.gpu
def test_one_long_row_needs_no_dense_mask():
    model, length, size = stock().to("cuda", torch.bfloat16), 2**17, 512
    documents = [{"input_ids": ids} for ids in tokens(length // size, size).tolist()]
    (batch,) = cast([dict(transformers.DataCollatorWithFlattening()(documents))], "cuda", None)
    ids = batch["input_ids"].view(-1, size)
    eager = results(model, model, [ids])
    exact = results(model.float(), model, [ids])
    compiled = torch.compile(model.bfloat16(), backend="coda", options=options_for("cuda"))
    torch.cuda.reset_peak_memory_stats()
    assert_close_enough(results(model, compiled, [batch]), eager, exact)
    assert torch.cuda.max_memory_allocated() < length**2 / 4
