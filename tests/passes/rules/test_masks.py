"""Stock models with the masks that people give them."""

import copy
import functools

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
from graph_parts import with_sinks
from language_models import (
    LAYERS,
    VOCABULARY,
    Loss,
    builds_masks_that_hide_nothing,
    causal_model,
    packed,
    padded,
    predictable_tokens,
    tokens,
)
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from coda_compile import backend
from coda_compile.api.explaining import explain_without_running
from coda_compile.ops import flex_lowering
from coda_compile.torch_internals import InductorError

pytestmark = pytest.mark.usefixtures("without_flash")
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


def assert_fused_around_attention(report):
    assert skipping(report) == LAYERS
    assert not [entry.reason for entry in report.declined if "mask" in entry.reason]
    assert rules(report).count("rotation") >= LAYERS
    assert len(fusions(report, "forward", "cat", module="q_proj")) == LAYERS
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
    model = stock(num_hidden_layers=1)
    report = check(model, lambda: BATCHES[kind](tokens(*next(sizes))), device=device, draws=5)
    # Once for the first sizes, and once for all others.
    assert skipping(report) == 2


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


def padded_attention(w, x, mask):
    heads = F.linear(x, w).unflatten(2, (2, 32)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None])


def padded_inputs(device="cpu"):
    x = torch.randn(2, 40, 64, device=device).bfloat16()
    return x, x[..., 0] > 0


def operators_of(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        step()
    return [event.name for event in profiler.events()]


@pytest.mark.parametrize("saves_attention", [False, True])
def test_a_selective_policy_that_names_torchs_attention(saves_attention, without_codegen):
    saved = [torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default] * saves_attention
    contexts = functools.partial(create_selective_checkpoint_contexts, saved)

    def function(*arguments):
        return checkpoint(padded_attention, *arguments, use_reentrant=False, context_fn=contexts).square()

    model = Function(function, weight(64, 64))
    assert skipping(check(model, *padded_inputs())) == 1
    result = torch.compile(model, backend="coda", options=options_for("cpu"))(*padded_inputs())
    assert ("coda::masked_attention" in operators_of(result.sum().backward)) != saves_attention


def test_a_length_that_is_rounded_up(without_codegen):
    def function(w, x):
        x = F.pad(x, (0, 0, 0, 8 - x.shape[1] % 8))
        return padded_attention(w, x, x[..., 0] > 0)

    lengths = iter([43, 150])
    model, settings = Function(function, weight(64, 64)), {"dynamic": True}
    report = check(model, lambda: torch.randn(3, next(lengths), 64), draws=2, compile=settings)
    assert skipping(report) == 1


def flattened(count, size):
    documents = [{"input_ids": ids} for ids in tokens(count, size).tolist()]
    return dict(transformers.DataCollatorWithFlattening()(documents))


def test_one_long_row_is_planned_without_its_dense_mask():
    model = stock(num_hidden_layers=1).bfloat16()
    report = explain_without_running(model, options_for("cpu"))(flattened(256, 512))
    assert skipping(report) == 1
    assert not [entry.reason for entry in report.declined if "mask" in entry.reason]
    assert max(leftover.bytes for leftover in report.leftovers) < 2**17 * 2**17 / 8


def test_a_vision_transformer_takes_no_mask(device, without_codegen):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.ViTModel(transformers.ViTConfig(**sizes, image_size=32, patch_size=8), False)
    report = check(model, torch.randn(4, 3, 32, 32), device=device, draws=3)
    assert (
        sum("hides nothing" in rewrite.detail for rewrite in report.rewrites)
        == builds_masks_that_hide_nothing()
    )


def bert():
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
    }
    plain = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0, "vocab_size": VOCABULARY}
    return Loss(transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **plain)).train())


@pytest.mark.parametrize("is_padded", [False, True])
def test_an_encoder(is_padded, device, without_codegen):
    batch = padded if is_padded else lambda ids: ids
    report = check(bert(), lambda: batch(tokens(2, LENGTH)), device=device, draws=4, min_rows=1)
    assert rules(report).count("masks") == LAYERS * (is_padded or builds_masks_that_hide_nothing())
    assert skipping(report) == LAYERS * is_padded


@pytest.mark.parametrize(
    ("widths", "settings", "reason"),
    [((32, 32), {"dropout_p": 0.1}, "has dropout"), ((8, 8), {}, "16 to 256"), ((32, 64), {}, "are wider")],
)
def test_attention_that_the_kernels_cannot_take(widths, settings, reason):
    def function(q, v, mask):
        return F.scaled_dot_product_attention(q, q, v, mask, **settings)

    heads = [torch.randn(2, 2, 40, width).bfloat16() for width in widths]
    report = explain_without_running(function, options_for("cpu"))(*heads, torch.rand(40, 40) < 0.9)
    assert not skipping(report)
    assert sum(reason in entry.reason for entry in report.declined) == 1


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
    model = Function(padded_attention, weight(64, 64)).to(device, torch.bfloat16)
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    x, gradients = torch.randn(2, 40, 64, device=device).bfloat16(), []
    with recording() as report:
        for overwrites in (False, True):
            result = compiled(x, mask := x[..., 0] > 0)
            mask.data.logical_xor_(torch.full_like(mask, overwrites))
            gradients += torch.autograd.grad(result.square().sum(), model.weights[0])
    assert skipping(report) == 1
    assert torch.equal(*gradients)


def with_written_out_sinks(w, x, mask):
    q = (x @ w)[:, None]
    return with_sinks((q @ q.mT / 8).masked_fill(~mask[:, None, None], -torch.inf), w[0, :1]) @ q


@pytest.mark.parametrize("attend", [padded_attention, with_written_out_sinks])
@pytest.mark.parametrize("broken", ["masked_attention", "masked_attention_backward"])
def test_a_kernel_that_fails_to_build_gives_a_warning(broken, attend, without_codegen, monkeypatch):
    interpret = backend.compile_fx_inner

    def build(graph, inputs, **settings):
        calls = graph.graph.find_nodes(op="call_function", target=getattr(torch.ops.coda, broken).default)
        if calls and flex_lowering._is_on.get():
            raise InductorError(RuntimeError("out of shared memory"), None)
        return interpret(graph, inputs, **settings)

    monkeypatch.setattr(backend, "compile_fx_inner", build)
    with pytest.warns(UserWarning, match="block-sparse attention failed|runs slowly"):
        report = check(Function(attend, weight(64, 64)), *padded_inputs(), strict=False)
    assert sum("out of shared memory" in entry.reason for entry in report.declined) == 1


def test_the_rule_can_be_turned_off(without_codegen):
    assert "masks" not in rules(
        check(Function(padded_attention, weight(64, 64)), *padded_inputs(), disable=["masks"])
    )


@pytest.mark.gpu
def test_cuda_graphs_replay_on_new_lengths_with_no_wait_for_the_host():
    model = stock().to("cuda", torch.bfloat16)
    # Or Inductor tunes the order of each graph's sums.
    options = options_for("cuda") | {"deterministic": True}
    plain = torch.compile(model, backend="coda", options=options)
    graphed = torch.compile(model, backend="coda", options=options | {"triton.cudagraphs": True})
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
    (batch,) = cast([flattened(length // size, size)], "cuda", None)
    ids = batch["input_ids"].view(-1, size)
    eager = results(model, model, [ids])
    wide = copy.deepcopy(model).float()
    exact = results(wide, wide, [ids])
    compiled = torch.compile(model, backend="coda", options=options_for("cuda"))
    torch.cuda.reset_peak_memory_stats()
    assert_close_enough(results(model, compiled, [batch]), eager, exact)
    assert torch.cuda.max_memory_allocated() < length**2 / 4
