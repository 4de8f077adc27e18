"""A graph that is compiled at one size is right at every other that it serves."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, in_float32, options_for, recording, results, rules, weight
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError
from torch.nn.attention import SDPBackend, sdpa_kernel

import coda_compile

WIDTH, VOCABULARY = 64, 200
interpreted = pytest.mark.usefixtures("without_codegen")


def normed_head(loss):
    def function(gain, w, x, *rest):
        return loss(F.linear(F.rms_norm(x, (WIDTH,), gain, 1e-6), w).float(), *rest)

    return Function(function, torch.ones(WIDTH), weight(VOCABULARY, WIDTH) * 3)


def cross_entropy(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


def batch(length, labelled=None, samples=2):
    return [
        torch.randn(samples, length, WIDTH, requires_grad=True),
        torch.randint(VOCABULARY, (samples, labelled or length)),
    ]


def assert_agrees_on(batches, model, **settings):
    compiled = torch.compile(model, backend="coda", options=in_float32(), **settings)
    with recording() as report:
        for inputs in batches:
            torch.testing.assert_close(results(model, compiled, inputs), results(model, model, inputs))
    return report


@interpreted
@pytest.mark.parametrize("place", range(3))
def test_a_slice_from_the_end_that_once_starts_at_the_first_row(place):
    sizes = [(20, 12), (40, 16)]
    sizes.insert(place, (24, 23))
    model = normed_head(lambda z, labels: cross_entropy(z[:, -labels.shape[1] - 1 : -1], labels))
    report = assert_agrees_on(itertools.starmap(batch, sizes), model)
    assert sum("rows are sliced" in rewrite.detail for rewrite in report.rewrites) == 2


@interpreted
def test_a_slice_that_is_at_times_longer_than_the_rows():
    model = normed_head(lambda z, labels: cross_entropy(z[:, -16:], labels[:, -16:]))
    assert "exponent" in rules(assert_agrees_on(map(batch, (20, 12, 16, 40)), model))


@interpreted
@pytest.mark.parametrize("rows", [lambda n: slice(n), lambda n: slice(n, None), lambda n: slice(-n, None)])
def test_a_slice_at_a_tensors_value(rows):
    def loss(z, labels, bound):
        count = bound.item()
        torch._check(count >= 2)
        torch._check(count <= 28)
        return cross_entropy(z[:, rows(count)], labels[:, rows(count)])

    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        report = assert_agrees_on(([*batch(32), torch.tensor(n)] for n in (5, 20)), normed_head(loss))
    assert any("depends on tensor values" in entry.reason for entry in report.declined)


@interpreted
def test_a_loop_that_picks_its_logit_before_the_total():
    def function(w, x, labels):
        found = []
        for rows, wanted in zip(x.flatten(0, 1).chunk(2), labels.flatten().chunk(2)):
            logits = F.linear(rows, w)
            found.append(logits.gather(1, wanted[:, None])[:, 0] - logits.logsumexp(1))
        return torch.cat(found)

    model = Function(function, weight(VOCABULARY, WIDTH))
    assert rules(assert_agrees_on(map(batch, (32, 20, 48)), model, dynamic=True)).count("exponent") == 2


@interpreted
def test_columns_that_are_joined_at_a_place_that_changes():
    def function(w, x, marker):
        z = F.linear(x, w)
        return torch.cat(
            (z[:, :16], x.new_ones(len(x), len(marker)), x.new_zeros(len(x), 48 - len(marker))), 1
        )

    batches = ([torch.randn(40, WIDTH), torch.empty(n, dtype=torch.bool)] for n in (8, 16, 24, 40))
    assert assert_agrees_on(batches, Function(function, weight(WIDTH, WIDTH))).fusions


def with_range(inputs, least):
    for tensor in inputs:
        torch._dynamo.mark_dynamic(tensor, 1, min=least, max=1024)
    return inputs


@pytest.mark.parametrize("low_memory_loss", [False, True])
def test_a_declared_range_is_served_by_one_graph(low_memory_loss, device):
    model = normed_head(cross_entropy).to(device, torch.bfloat16)
    compiled = torch.compile(
        model, backend="coda", options=options_for(device, low_memory_loss=low_memory_loss)
    )
    with recording() as report, torch._dynamo.config.patch(error_on_recompile=True):
        for length in (512, 8, 16, 17, 1024):
            x, labels = (tensor.detach().to(device) for tensor in batch(length, samples=4))
            labels[:, 1::3] = -100
            model.zero_grad()
            loss = compiled(*with_range([x.bfloat16(), labels], 8))
            loss.backward()
            ours = model.weights[1].grad.float()
            theirs = results(model, model, [x.bfloat16(), labels])
            torch.testing.assert_close(loss, theirs["output 0"], rtol=0.01, atol=0)
            assert F.cosine_similarity(ours.flatten(), theirs["weights.1"].flatten().float(), 0).abs() > 0.999
    assert "skip" in rules(report)


@interpreted
@pytest.mark.parametrize("options", [{"low_memory_loss": True}, {"precision": "fp8", "fp8_forward": True}])
def test_sizes_that_we_derive_break_no_declared_range(options):
    def function(up, down, head, x, labels):
        return cross_entropy(F.linear(F.linear(F.linear(x, up).relu(), down), head).float(), labels)

    model = Function(function, weight(128, WIDTH), weight(WIDTH, 128), weight(VOCABULARY, WIDTH)).bfloat16()
    compiled = torch.compile(model, backend="coda", options=options_for("cpu", **options))
    with recording() as report:
        for length in (300, 2, 129):
            x, labels = batch(length, samples=1)
            inputs = with_range([x.detach().bfloat16(), labels], 2)
            torch.testing.assert_close(compiled(*inputs), model(*inputs), rtol=0.05, atol=0)
    assert report.fusions


@interpreted
def test_a_range_that_the_model_itself_breaks_still_raises():
    model = normed_head(lambda z, labels: cross_entropy(z, labels) * (2 if z.shape[1] > 100 else 1))
    with pytest.raises(ConstraintViolationError):
        torch.compile(model, backend="coda", options=in_float32())(*with_range(batch(200), 8))


def test_a_declared_range_under_enable_and_from_the_cache():
    model = normed_head(cross_entropy)
    options = coda_compile.inductor_options(in_float32(low_memory_loss=True))
    for _ in range(2):
        torch.compiler.reset()
        inputs = with_range(batch(300, samples=1), 2)
        torch.testing.assert_close(torch.compile(model, options=options)(*inputs), model(*inputs))


@pytest.mark.gpu
def test_a_batch_that_outgrows_the_grid_of_block_sparse_attention(without_flash):
    def function(w, x, real):
        heads = F.linear(x, w)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, real[:, None, None])

    # Without gradients, since eager's own backward pass fails on the last batch.
    compiled, w = torch.compile(function, backend="coda"), torch.eye(16, device="cuda").bfloat16()
    with recording() as report:
        for size in (3000, 4000, 66000):
            x = torch.randn(size, 8, 16, device="cuda").bfloat16()
            real = (torch.arange(8, device="cuda") < 6).repeat(size, 1)
            ours, eager = compiled(w, x, real), function(w, x, real)
            with sdpa_kernel(SDPBackend.MATH):
                exact = function(w.float(), x.float(), real)
            assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()
    assert rules(report).count("masks") == 2
    assert any("batch of more than" in entry.reason for entry in report.declined)


def test_a_saved_tensor_whose_layout_a_fusion_has_changed(device):
    def attend(w, x):
        q = ((x @ w) * 0.5).unflatten(-1, (2, 32)).transpose(1, 2).contiguous()
        return F.scaled_dot_product_attention(q, q, q)

    sizes, model = iter([(2, 24), (3, 40), (4, 56)]), Function(attend, weight(64, 64))
    settings = {"draws": 3, "min_rows": 1, "compile": {"dynamic": True}}
    report = check(model, lambda: torch.randn(*next(sizes), 64), device=device, **settings)
    assert fusions(report, "forward", "mul", "clone")
