"""The head and its loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, options_for, rules, saved_bytes, trained, weight
from processes import python
from torch._inductor.utils import run_and_get_code

ROWS, WIDTH, VOCABULARY = 72, 64, 1000


def with_z_loss(logits, labels):
    return F.cross_entropy(logits, labels) + 1e-2 * logits.logsumexp(-1).square().mean()


LOSSES = {
    "mean": F.cross_entropy,
    "sum over a count": lambda z, y: F.cross_entropy(z, y, reduction="sum") / (y >= 0).sum(),
    "unreduced": lambda z, y: F.cross_entropy(z, y, reduction="none"),
    "ignoring a real label": lambda z, y: F.cross_entropy(z, y.clamp(min=0), ignore_index=0),
    "smoothed": lambda z, y: F.cross_entropy(z, y, label_smoothing=0.1),
    "softcap": lambda z, y: F.cross_entropy(torch.tanh(z / 15) * 15, y),
    "softcap in bfloat16": lambda z, y: F.cross_entropy((torch.tanh(z.bfloat16() / 30) * 30).float(), y),
    "temperature": lambda z, y: F.cross_entropy(z / 0.7, y),
    "z-loss": with_z_loss,
    "log-probabilities": lambda z, y: z.log_softmax(-1).gather(-1, y.clamp(min=0)[:, None]),
}


def head(loss, vocabulary=VOCABULARY, returns_logits=False):
    def function(gain, projection, x, labels):
        logits = F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), projection)
        value = loss(logits.float(), labels)
        return (value, logits) if returns_logits else value

    return Function(function, torch.ones(WIDTH), weight(vocabulary, WIDTH) * 3)


def inputs(vocabulary=VOCABULARY, ignored=slice(None, None, 4)):
    labels = torch.randint(vocabulary, (ROWS,))
    labels[1] = vocabulary - 1
    labels[ignored] = -100
    x = torch.randn(ROWS, WIDTH)
    x[2, :2] *= 300  # an outlier token
    return x.requires_grad_(), labels


def assert_logits_are_swept_once(report, backward_passes=1, copies=1):
    (launch,) = fusions(report, "forward", "amax", "exp", "sum")
    stored = [output.dtype for output in launch.program.outputs if output.kind == "tile"]
    assert stored in ([], ["bfloat16"] * copies)
    large = [leftover for leftover in report.leftovers if leftover.bytes >= 2 * ROWS * VOCABULARY]
    large = [leftover for leftover in large if leftover.ops != ("cat",)]  # of the weight's gradient
    assert [leftover.phase for leftover in large] == ["backward"] * backward_passes


def other_weights(loss, x, labels):
    """Weights that have learned these labels, and weights that give the logits a few huge columns."""
    learned = "softcap" in loss
    model = head(LOSSES[loss] if learned else F.cross_entropy)
    outliers = copy.deepcopy(model.state_dict())
    outliers["weights.1"][:3] *= 30
    return {"trained": trained(model, x, labels, rate=0.1), "outlier": outliers}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.quick
def test_losses(loss, without_codegen):
    given = inputs()
    report = check(head(LOSSES[loss]), *given, draws=32, states=other_weights(loss, *given))
    is_plain = loss not in ("smoothed", "z-loss")
    assert ("exponent" in rules(report)) == is_plain
    assert_logits_are_swept_once(report, backward_passes=int(not is_plain))


def test_without_the_exponent_rule(device):
    assert_logits_are_swept_once(check(head(F.cross_entropy), *inputs(), device=device, disable=["exponent"]))


def extreme_logits(kind):
    """A head with a bias, so that the bias can move the logits. It is frozen, and needs no gradient."""
    model, (x, labels) = head(F.cross_entropy), inputs()
    bias = torch.zeros(VOCABULARY)
    if kind == "far below zero":
        bias -= 120
    elif kind == "masked":
        bias[500:900], labels = -torch.inf, labels.where(labels < 0, labels % 500)
    elif kind == "one label far below its row":
        bias[labels[1]] = -300
    elif kind == "huge":
        model.weights[1].data *= 60
    elif kind == "confident":
        model.weights[1].data[labels[labels >= 0]] = x[labels >= 0].detach() * 0.25

    def function(gain, projection, x, labels, bias):
        return F.cross_entropy(
            F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), projection, bias).float(), labels
        )

    model.function = function
    return model, x, labels, bias


@pytest.mark.parametrize(
    "kind", ["far below zero", "masked", "one label far below its row", "huge", "confident"]
)
def test_stored_exponentials_hold_for_any_logits(kind, device):
    assert "exponent" in rules(check(*extreme_logits(kind), device=device))


def test_masked_logits_without_the_exponent_rule():
    assert "adjoint" in rules(check(*extreme_logits("masked"), low_memory_loss=True, min_rows=ROWS // 2))
    report = check(*extreme_logits("masked"), disable=["exponent"])
    assert any("too coarse" in declined.reason for declined in report.declined)


@pytest.mark.parametrize("loss", ["mean", "smoothed", "softcap", "z-loss"])
def test_low_memory_loss_with_too_few_rows_to_cut(loss, without_codegen):
    given = inputs()
    states = other_weights(loss, *given)
    report = check(
        head(LOSSES[loss]), *given, draws=32, states=states, low_memory_loss=True, min_rows=ROWS // 2
    )
    assert_logits_are_swept_once(report, backward_passes=0)
    assert not any(output.kind == "tile" for output in fusions(report, "forward")[0].program.outputs)


@pytest.mark.parametrize("low_memory_loss", [False, True])
def test_an_odd_vocabulary(low_memory_loss, device):
    report = check(
        head(F.cross_entropy, 1003),
        *inputs(1003),
        device=device,
        low_memory_loss=low_memory_loss,
        min_rows=ROWS // 2,
    )
    assert_logits_are_swept_once(report, backward_passes=0)


@pytest.mark.parametrize("loss", LOSSES)
def test_losses_beside_returned_logits(loss, without_codegen):
    given = inputs()
    report = check(
        head(LOSSES[loss], returns_logits=True), *given, draws=32, states=other_weights(loss, *given)
    )
    assert_logits_are_swept_once(report, copies=2)


@pytest.mark.parametrize("low_memory_loss", [False, True])
def test_returned_logits_stay_differentiable(low_memory_loss, without_codegen):
    report = check(head(F.cross_entropy, returns_logits=True), *inputs(), low_memory_loss=low_memory_loss)
    assert_logits_are_swept_once(report, copies=2)
    assert any("returned" in declined.reason for declined in report.declined) == low_memory_loss


def test_returned_logits_are_not_overwritten(device):
    model = head(F.cross_entropy, returns_logits=True).to(device, torch.bfloat16)
    x, labels = inputs()
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    loss, logits = compiled(x.to(device, torch.bfloat16), labels.to(device))
    before = logits.clone()
    loss.backward()
    assert torch.equal(logits, before)


def test_the_gradient_takes_the_logits_buffer():
    model = head(F.cross_entropy).bfloat16()
    x, labels = inputs()
    compiled = torch.compile(model, backend="coda", options=options_for("cpu", disable=["exponent"]))
    loss = compiled(x.bfloat16(), labels)
    (logits,) = [saved for saved in loss.grad_fn.saved_tensors if saved.shape == (ROWS, VOCABULARY)]
    assert logits.dtype == torch.bfloat16
    loss.backward()
    assert logits.float().sum(1).abs().max() < 1e-3  # a row of the softmax's gradient sums to zero


def test_logits_that_inductor_still_reads_are_not_overwritten():
    def function(scales, gain, w, x, labels):
        logits = F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), w)
        # No epilogue has atan, and the backward pass computes it again from the saved logits.
        penalty = (logits.detach().float().atan() * (scales + 1)).sum()
        return F.cross_entropy(logits.float(), labels) + penalty

    model = Function(function, torch.ones(VOCABULARY), torch.ones(WIDTH), weight(VOCABULARY, WIDTH))
    report = check(model, *inputs(), disable=["exponent"])
    assert any(leftover.kernel for leftover in report.leftovers if leftover.phase == "backward")


def test_the_label_is_written_into_the_stored_exponentials_in_place():
    model = head(F.cross_entropy, 1003).bfloat16()
    x, labels = inputs(1003)
    compiled = torch.compile(model, backend="coda", options=options_for("cpu"))
    _, codes = run_and_get_code(lambda: compiled(x.bfloat16(), labels).backward())
    assert [code.count(f"empty_strided_cpu(({ROWS}, 1003), ") for code in codes] == [1, 0]


def test_low_memory_loss_saves_no_logits():
    model = head(LOSSES["unreduced"]).bfloat16()
    x, labels = inputs()
    compiled = torch.compile(model, backend="coda", options=options_for("cpu", low_memory_loss=True))
    # The norm's input, the head's operand, and a few numbers for each row.
    assert saved_bytes(model, compiled, x.bfloat16(), labels) <= ROWS * (2 * 2 * WIDTH + 24)


def test_tied_weights():
    def function(table, gain, tokens):
        hidden = F.rms_norm(F.embedding(tokens, table).tanh(), (WIDTH,), gain, 1e-6)
        return F.cross_entropy(F.linear(hidden, table).float(), tokens.roll(1))

    model = Function(function, weight(VOCABULARY, WIDTH), torch.ones(WIDTH))
    assert {"scale", "loss", "embedding"} <= set(rules(check(model, torch.randint(VOCABULARY, (ROWS,)))))


def test_inference_stores_no_logits():
    with torch.no_grad():
        report = check(head(F.cross_entropy), *inputs())
    (launch,) = report.fusions
    assert "gather" in launch.ops
    assert not launch.program.sections[0].matrix_outputs


@pytest.mark.parametrize("shape", [(2, 1, 1), (1, 36, 1), (36, VOCABULARY), (2, 1, VOCABULARY), ()])
def test_logits_plus_an_offset_that_broadcasts(shape, without_codegen):
    def function(projection, x, labels, offset):
        logits = F.linear(x.view(2, -1, WIDTH), projection) + offset
        return F.cross_entropy(logits.float().flatten(0, 1), labels)

    report = check(Function(function, weight(VOCABULARY, WIDTH)), *inputs(), torch.randn(shape))
    assert "exponent" in rules(report)


ONE_HOTS = {
    "booleans are joined": (torch.bool, torch.add),
    "bytes wrap": (torch.uint8, torch.sub),
    "floats add up": (torch.float32, torch.add),
}


@pytest.mark.parametrize("name", ONE_HOTS)
def test_two_one_hots(name, without_codegen):
    dtype, combine = ONE_HOTS[name]

    def loss(z, labels):
        empty, labels = torch.zeros_like(z, dtype=dtype), labels.clamp(min=0)[:, None]
        both = combine(empty.scatter(1, labels, 1), empty.scatter(1, labels // 2 * 2, 1))
        return (z.log_softmax(-1) * both).sum(-1) / (1 + both.sum(-1, dtype=torch.float32))

    assert "loss" in rules(check(head(loss), *inputs()))


BAD_LABEL = """
import sys, torch, torch.nn.functional as F
label, *disable = sys.argv[1:]
x, w = torch.randn(2, 64, 64, device="cuda").bfloat16()
labels = torch.arange(64, device="cuda")
options = {"coda.min_rows": 0, "coda.strict": True, "coda.disable": disable}
loss = torch.compile(lambda x, y: F.cross_entropy(F.linear(x, w).float(), y), backend="coda", options=options)
print("right", loss(x.requires_grad_(), labels).item(), flush=True)
labels[5] = int(label)
print("wrong", loss(x, labels).item())
"""
BAD_LABELS = [(-1, []), (-1, ["exponent"]), (VOCABULARY, [])]


@pytest.mark.parametrize(("label", "disable"), BAD_LABELS)
def test_a_label_outside_the_vocabulary_raises(label, disable):
    model, (x, labels) = head(F.cross_entropy).bfloat16(), inputs()
    # On several threads, a failed check would end the process.
    options = options_for("cpu", disable=disable) | {"cpp.threads": 1}
    compiled = torch.compile(model, backend="coda", options=options)
    assert compiled(x.bfloat16(), labels).isfinite()
    labels[5] = label
    with pytest.raises(RuntimeError, match="out of bounds"):
        compiled(x.bfloat16(), labels)


@pytest.mark.gpu
@pytest.mark.parametrize(("label", "disable"), BAD_LABELS)
def test_a_label_outside_the_vocabulary_raises_on_a_gpu(label, disable):
    """In a process of its own, since a failed check ends all use of the GPU."""
    run = python("-c", BAD_LABEL, label, *disable)
    assert "right" in run.stdout, run.stderr
    assert "wrong" not in run.stdout
    assert "out of bounds" in run.stderr + run.stdout
