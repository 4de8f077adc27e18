"""Unlabelled and padded rows. The reference target skips all that a kernel may, so a wrong flag shows."""

import copy
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import (
    Errors,
    Function,
    cast,
    check,
    in_float32,
    options_for,
    planned,
    recording,
    results,
    trained,
    weight,
)
from language_models import LAYERS, Loss, causal_model, padded, predictable_tokens, tokens

import coda_compile
from coda_compile.api.explaining import explain_without_running
from coda_compile.ir.program import LIVE_BLOCK
from coda_compile.kernels import reference
from coda_compile.kernels.target import Reference
from coda_compile.passes.analysis.zero_rows import ZeroRows
from coda_compile.passes.fusion import fuse
from coda_compile.passes.rules.loss import unlabelled

pytestmark = pytest.mark.usefixtures("without_flash")
ROWS, WIDTH, VOCABULARY = 4 * LIVE_BLOCK + 8, 64, 200


@pytest.fixture
def flags(monkeypatch):
    """The live flags of each launch on the reference target, in order."""
    seen, run = [], reference.run

    def spy(program, tensors):
        seen.extend(x.tolist() for x in program.group(tensors).live if not program.is_conditional)
        run(program, tensors)

    monkeypatch.setattr(reference, "run", spy)
    return seen


def skips(report, phase):
    return [fusion.program.skips for fusion in report.fusions if fusion.phase == phase]


def head(loss, returns_logits=False):
    def function(gain, projection, x, labels):
        logits = F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), projection)
        value = loss(logits.float(), labels)
        return (value, logits) if returns_logits else value

    return Function(function, torch.ones(WIDTH), weight(VOCABULARY, WIDTH) * 3)


def inputs(rows=ROWS):
    """The second and fourth block have no labels, and the third has one, in its last row."""
    labels = torch.randint(VOCABULARY, (rows,))
    labels[LIVE_BLOCK : 3 * LIVE_BLOCK - 1] = labels[3 * LIVE_BLOCK : 4 * LIVE_BLOCK] = -100
    return torch.randn(rows, WIDTH, requires_grad=True), labels


def picked(logits, labels):
    return logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[:, None])[:, 0]


MASKED_LOSSES = {
    "ignore_index": F.cross_entropy,
    "smoothed": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "softcap": lambda z, y: F.cross_entropy(torch.tanh(z / 15) * 15, y),
    "product": lambda z, y: -(picked(z, y) * (y >= 0)).sum(),
    "masked_fill": lambda z, y: -picked(z, y).masked_fill(y < 0, 0).sum(),
}


@pytest.mark.parametrize("loss", MASKED_LOSSES)
@pytest.mark.usefixtures("without_codegen")
@pytest.mark.quick
def test_the_head_skips_unlabelled_rows_in_both_passes(loss, device, flags):
    report = check(head(MASKED_LOSSES[loss]), *inputs(), device=device)
    assert (skips(report, "forward"), skips(report, "backward")) == (["rows"], ["rows", "depth"])
    assert flags == [[True, False, True, False, True]] * (3 if device == "cpu" else 0)


@pytest.mark.usefixtures("without_codegen")
def test_a_head_without_a_norm_on_trained_weights(device):
    model = Function(
        lambda w, bias, x, y: F.cross_entropy(F.linear(x, w, bias).float(), y),
        weight(VOCABULARY, WIDTH),
        torch.zeros(VOCABULARY),
    )
    x, labels = inputs()
    report = check(model, x, labels, device=device, states={"trained": trained(model, x, labels, rate=0.1)})
    assert skips(report, "forward") == ["rows"]


@pytest.mark.parametrize(
    ("loss", "returns_logits"),
    [
        (F.cross_entropy, True),
        (lambda z, y: F.cross_entropy(z, y) + 1e-2 * z.logsumexp(-1).square().mean(), False),
        (lambda z, y: F.cross_entropy(z, y) + z.mean(0).square().sum(), False),
        (lambda z, y: F.cross_entropy(z, y) + (z.square().sum(-1).log() * (y >= 0)).mean(), False),
    ],
    ids=["returned", "z-loss of all rows", "mean over rows", "infinite on a cleared row"],
)
@pytest.mark.usefixtures("without_codegen")
def test_logits_that_something_else_reads_are_computed(loss, returns_logits, device):
    report = check(head(loss, returns_logits), *inputs(), device=device)
    assert skips(report, "forward") == [""]
    assert any("unlabelled rows are computed too" in entry.reason for entry in report.declined)


@pytest.mark.usefixtures("without_codegen")
def test_returned_logits_with_no_gradient_leave_the_backward_pass_free_to_skip(flags):
    model = head(F.cross_entropy, returns_logits=True).bfloat16()
    x, labels = inputs()
    with recording():
        torch.compile(model, backend="coda", options=options_for("cpu"))(x.bfloat16(), labels)[0].backward()
    assert flags == [[True, False, True, False, True]] * 2


def test_one_graph_serves_any_rows_and_labels(device):
    model = head(lambda z, y: F.cross_entropy(z, y, reduction="sum")).to(device, torch.bfloat16)
    compiled = torch.compile(model, backend="coda", options=options_for(device), dynamic=True)
    exact, errors = copy.deepcopy(model).float(), Errors()
    for index, rows in enumerate((ROWS, 6 * LIVE_BLOCK, LIVE_BLOCK + 1, 3 * LIVE_BLOCK + 1, 2 * LIVE_BLOCK)):
        x, labels = inputs(rows)
        given = x.to(device, torch.bfloat16), (labels.fill_(-100) if index == 4 else labels).to(device)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            actual = results(model, compiled, given)
        errors.add(
            actual, results(model, model, given), results(exact, exact, cast(given, device, torch.float32))
        )
        errors.assert_close_enough()


@pytest.mark.usefixtures("without_codegen")
def test_a_nan_shows_in_a_labelled_row_and_with_the_rule_off():
    model = head(F.cross_entropy)

    def is_finite(row, **options):
        x, labels = inputs()
        x.data[row, 0] = torch.nan
        compiled = torch.compile(model, backend="coda", options=in_float32(**options))
        return bool(results(model, compiled, (x, labels))["weights.1"].isfinite().all())

    assert is_finite(LIVE_BLOCK + 1)
    assert not is_finite(0)
    assert not is_finite(LIVE_BLOCK + 1, disable=["skip"])


@pytest.mark.parametrize(
    ("family", "where"), [("Llama", "right"), ("Llama", "left"), ("Gemma3Text", "right")]
)
@pytest.mark.usefixtures("without_codegen")
def test_padded_rows_are_skipped_in_every_layer(family, where, device, flags):
    model = Loss(causal_model(family, attn_implementation="sdpa"))
    batch = padded(tokens(3, 200), where)
    batch["labels"][0, :150] = -100  # a prompt, whose keys and values do get a gradient
    report = check(model, batch, device=device)
    assert skips(report, "backward").count("depth") == 7 * LAYERS + 1
    assert "" not in skips(report, "backward")
    if device == "cpu":
        assert not any(map(all, flags)) and not flags[0][0] and flags[-1][0]


@pytest.mark.usefixtures("without_codegen")
def test_a_trained_model_with_padding(device):
    model, batch = Loss(causal_model("Qwen3", attn_implementation="sdpa")), padded(predictable_tokens(2, 160))
    states = {"trained": trained(model, batch, until=0.01)}
    assert "" not in skips(check(model, batch, device=device, states=states, draws=2), "backward")


@pytest.mark.usefixtures("without_codegen")
def test_padding_that_the_loss_counts_is_not_skipped(flags):
    model, batch = Loss(causal_model("Llama", attn_implementation="sdpa")), padded(tokens(2, 200))
    check(model, batch | {"labels": batch["input_ids"]})
    # Only the padded keys and values, which no query sees, have no gradient.
    assert sum(not all(x) for x in flags) == 2 * LAYERS


@pytest.mark.usefixtures("without_codegen")
def test_a_layer_compiled_alone_scans_its_incoming_gradient(device, flags):
    def layer(gain, qkv, out, x, mask):
        q, k, v = (
            F.linear(F.rms_norm(x, (WIDTH,), gain), qkv).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, mask[:, None, None])
        return x + F.linear(mixed.transpose(1, 2).flatten(2), out)

    model = Function(layer, torch.ones(WIDTH), weight(3 * WIDTH, WIDTH), weight(WIDTH, WIDTH))
    model.to(device, torch.bfloat16)
    mask = (torch.arange(4 * LIVE_BLOCK) < 100)[None].to(device)
    x = torch.randn(1, 4 * LIVE_BLOCK, WIDTH).to(device, torch.bfloat16).requires_grad_()
    found = []
    for disable in ([], ["skip"]):
        compiled = torch.compile(model, backend="coda", options=options_for(device, disable=disable))
        with recording() as report:
            found.append(results(model, lambda *given, f=compiled: f(*given) * mask[..., None], (x, mask)))
        assert ("" in skips(report, "backward")) == bool(disable)
    torch.testing.assert_close(*found)
    assert device == "cuda" or {tuple(x) for x in flags} == {(True, True, False, False)}


def test_a_padded_encoder_skips_in_every_layer():
    config = transformers.BertConfig(
        hidden_size=WIDTH, num_hidden_layers=2, num_attention_heads=2, intermediate_size=256, vocab_size=1000
    )
    model = Loss(transformers.BertForMaskedLM(config)).bfloat16().eval()
    report = coda_compile.explain(model, options_for("cpu"))(padded(tokens(2, 200)))
    assert "" not in skips(report, "backward") and skips(report, "forward")[-1] == "rows"


def test_by_default_only_weight_gradients_that_fill_the_gpu_leave_cublas():
    def function(narrow, wide, x, mask):
        return (F.linear(F.linear(x, narrow), wide) * mask).sum()

    model = Function(function, torch.empty(1024, 1024), torch.empty(4096, 1024)).bfloat16()
    given = torch.empty(1024, 1024, dtype=torch.bfloat16), torch.ones(1024, 1, dtype=torch.bool)
    report = explain_without_running(model, {"coda.target": "reference"})(*given)
    assert skips(report, "backward").count("depth") == 1


STEPS = {
    "rows": lambda x, m: x * m[..., None],
    "columns": lambda x, m: x * m.flatten(),
    "samples": lambda x, m: x * m[:, :1, None],
    "where": lambda x, m: torch.where(m[..., None], x, 0),
    "inverted": lambda x, m: x.masked_fill(m[..., None], 0),
    "filled": lambda x, m: torch.where(m[..., None], x, 1),
    "sum": lambda x, m: x + x.roll(1, 1),
    "offset": lambda x, m: x - 1,
    "centre": lambda x, m: x - x.mean(-1, keepdim=True),
    "centre rows": lambda x, m: x - x.mean(1, keepdim=True),
    "norm": lambda x, m: F.rms_norm(x, x.shape[-1:], eps=0.1),
    "transpose": lambda x, m: x.flatten(0, 1).T.reshape(x.shape),
    "swap samples": lambda x, m: x.transpose(0, 1).reshape(x.shape),
    "swap halves": lambda x, m: torch.cat(x.chunk(2, -1)[::-1], -1),
    "swap rows": lambda x, m: torch.cat(x.chunk(2, 1)[::-1], 1),
    "divide": lambda x, m: x / (m[..., None] + 1),
    "sigmoid": lambda x, m: x.sigmoid(),
    "silu": lambda x, m: F.silu(x),
}


@pytest.mark.usefixtures("without_codegen")
def test_random_steps_between_masks_and_gemms(flags):
    """Rows and columns are equally many, so that a mask of the one can pass for a mask of the other."""
    generator, side = random.Random(0), 4 * LIVE_BLOCK
    mask = torch.tensor([True, False, False, True]).repeat_interleave(LIVE_BLOCK).view(2, -1)
    for name in STEPS:
        before, after = ([name, generator.choice(list(STEPS))] for _ in range(2))
        steps = ["rows", *before, None, *after[::-1], "rows"]

        def function(first, second, x, mask, steps=steps):
            x = x @ first
            for step in steps:
                x = STEPS[step](x, mask) if step else x @ second
            return x

        torch.compiler.reset()
        model = Function(function, weight(side, side), weight(side, side))
        given = torch.randn(2, side // 2, side, requires_grad=True), mask
        actual = results(model, torch.compile(model, backend="coda", options=in_float32()), given)
        for key, exact in results(model, model, given).items():
            assert (actual[key] - exact).norm() <= 1e-4 * exact.norm(), (steps, key)
    assert sum(not all(x) for x in flags) >= len(STEPS)


def test_tuning_knows_which_gemms_skip(monkeypatch):
    """Here cuBLAS wins whenever the tuner may offer it."""

    def tune(target, program, problem, device, may_unfuse):
        return None if may_unfuse and not program.skips else program

    model = head(F.cross_entropy).bfloat16()
    expected = explain_without_running(model, options_for("cpu"))(*cast(inputs(), "cpu", torch.bfloat16))
    monkeypatch.setattr(fuse._Fuser, "_tunes", lambda fuser: True)
    monkeypatch.setattr(Reference, "tune", tune)
    tuned = explain_without_running(model, options_for("cpu"))(*cast(inputs(), "cpu", torch.bfloat16))
    assert skips(tuned, "backward") == skips(expected, "backward") == ["rows", "depth"]
    assert skips(tuned, "forward") == ["rows"]


def test_many_routers_share_one_sweep_over_the_graph(monkeypatch):
    def function(w, x):
        for _ in range(6):
            x = x + F.linear(x, w).float().softmax(-1).to(x.dtype)
        return x

    visits = Counter()
    monkeypatch.setattr(
        unlabelled,
        "ZeroRows",
        type("Counting", (ZeroRows,), {"visit": lambda self, node: visits.update([node])}),
    )
    planned(Function(function, weight(WIDTH, WIDTH)).bfloat16(), torch.randn(ROWS, WIDTH).bfloat16())
    assert set(visits.values()) == {1}
