"""Maxima and their places over groups of columns and over samples, and casts to FP8."""

import functools

import pytest
import torch
from agreement import Function, check, fusions, options_for, recording, rules, saved_bytes, weight
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

DEPTH, WIDTH = 32, 384


def whole(*shape):
    """Products of these are exact in bfloat16, and often tie."""
    return torch.randint(-2, 3, shape).bfloat16()


def agrees(function, device, *batches, dynamic=False):
    compiled = torch.compile(function, backend="coda", options=options_for(device), dynamic=dynamic)
    with recording() as report:
        for batch in batches:
            given = [x.to(device) for x in batch]
            torch.testing.assert_close(compiled(*given), function(*given), rtol=0, atol=0, equal_nan=True)
    return report


def kinds(report):
    return {output.kind for fusion in report.fusions for output in fusion.program.outputs}


def with_edge_values(rows, length):
    """Added to the scores: one sample and one group are all -inf, and NaNs lie at a sample's edges."""
    added = torch.zeros(rows, length, WIDTH)
    added[1], added[..., 192:] = -torch.inf, -torch.inf
    added[0, -1, 5] = added[-1, 0, 7] = added[-1, 3, 7] = added[-1, 3, 70] = torch.nan
    return added.bfloat16()


SPELLINGS = {
    "groups of 32": ("group", lambda z: z.unflatten(2, (-1, 32)).max(3)),
    "groups of 96": ("group", lambda z: z.unflatten(2, (-1, 96)).max(-1, keepdim=True)),
    "groups of 192": ("group", lambda z: z.unflatten(2, (-1, 192)).permute(0, 3, 2, 1).float().max(1)),
    "rows": ("row", lambda z: z.transpose(1, 2).max(1)),
    "samples": ("block", lambda z: z.max(1)),
    "samples last": ("block", lambda z: (z.mT.amax(-1), z.mT.argmax(-1, keepdim=True))),
    "all rows": ("block", lambda z: z.flatten(0, 1).max(0)),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_as_in_eager(name, device, without_codegen):
    kind, reduce = SPELLINGS[name]

    def function(x, w, added):
        return tuple(reduce(x @ w + added))

    batches = [
        (whole(b, s, DEPTH), whole(DEPTH, WIDTH), with_edge_values(b, s)) for b, s in [(3, 48), (5, 37)]
    ]
    assert kinds(agrees(function, device, *batches)) == {f"{kind}_max", f"{kind}_argmax"}


@pytest.mark.quick
def test_samples_of_any_length_through_inductor(device):
    def function(x, w):
        return tuple((x @ w).max(1))

    w = torch.nn.Parameter(whole(DEPTH, 72).to(device), requires_grad=False)  # so that its width is fixed
    batches = [(whole(b, s, DEPTH), w) for b, s in [(3, 41), (4, 16), (7, 150), (5, 9)]]
    assert kinds(agrees(function, device, *batches, dynamic=True)) - {"tile"} == {"block_max", "block_argmax"}


def test_ties_that_rounding_makes(device, without_codegen):
    def places(z):
        return z.argmax(1), z.unflatten(2, (-1, 64)).argmax(3), z.argmax(2)

    def function(x, w):
        z = (x @ w) * 0.01 + 4
        return z, places(z)

    compiled = torch.compile(function, backend="coda", options=options_for(device))
    with recording() as report:
        z, found = compiled(whole(3, 48, DEPTH).to(device), whole(DEPTH, WIDTH).to(device))
    assert kinds(report) >= {"block_argmax", "group_argmax", "row_argmax"}
    torch.testing.assert_close(found, places(z))


def test_maxima_have_eagers_strides(without_codegen):
    def function(x, w):
        return (x @ w).unflatten(1, (-1, 64)).amax(2).as_strided((8, 4), (4, 1)) + 1

    assert kinds(agrees(function, "cpu", (whole(48, DEPTH), whole(DEPTH, WIDTH)))) == {"group_max"}


NEAR_MISSES = {
    "groups of 48": lambda z: z.unflatten(2, (-1, 48)).max(3),
    "every twelfth column": lambda z: z.unflatten(2, (32, -1)).max(2),
    "across samples": lambda z: z.max(0),
    "short samples": lambda z: z.view(-1, 8, WIDTH).max(1),
    "rows and groups": lambda z: [z.unflatten(2, (-1, 32)).amax((1, 3))],
    "half of the columns": lambda z: z[..., :192].unflatten(2, (-1, 32)).max(3),
    "everything": lambda z: [z.argmax()],
    "minima": lambda z: z.min(1),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses(name, without_codegen):
    def function(x, w):
        return tuple(NEAR_MISSES[name](x @ w + 1))

    report = agrees(function, "cpu", (whole(3, 48, DEPTH), whole(DEPTH, WIDTH)))
    assert kinds(report) <= {"tile"}


@pytest.mark.parametrize("transposed", [False, True])
def test_a_cast_to_fp8(transposed, device):
    def function(x, w, scale):
        scaled = ((x @ w).float() * scale).clamp(-448, 448)
        return (scaled.mT if transposed else scaled).to(torch.float8_e4m3fn)

    report = agrees(function, device, (whole(3, 40, DEPTH), whole(DEPTH, 72), 1.5 ** torch.arange(-54, 18)))
    assert [(x.kind, x.dtype) for x in report.fusions[0].program.outputs] == [("tile", "uint8")]


def test_operators_that_mind_strides_after_a_transposed_copy(device, monkeypatch):
    # torch checks the layouts of an FP8 product only for a GPU.
    monkeypatch.setattr(torch._meta_registrations, "device_hint", lambda tensor: "cuda")

    def function(x, w, other, one):
        turned = ((x @ w) / 4).T.contiguous()
        product = torch._scaled_mm(turned.to(torch.float8_e4m3fn), other.T, one, one, out_dtype=torch.float32)
        return product, turned.view(torch.int32) + 1

    batches = [
        (whole(n, DEPTH), whole(DEPTH, 64), whole(32, n).to(torch.float8_e4m3fn)) for n in (48, 80, 32)
    ]
    report = agrees(function, device, *((*batch, torch.ones(())) for batch in batches))
    assert all("uint8" in {x.dtype for x in fusion.program.outputs} for fusion in report.fusions)
    assert report.fusions


class SavesFp8(torch.autograd.Function):
    @staticmethod
    def forward(ctx, z):
        ctx.save_for_backward(z.to(torch.float8_e4m3fn))
        return z.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0].to(gradient.dtype)


@pytest.mark.parametrize("width", [72, 80])
def test_a_hook_gets_no_fp8_with_padded_rows(width, without_codegen):
    def pack(tensor):
        assert tensor.itemsize > 1 or tensor.is_contiguous()
        return tensor

    model = Function(lambda w, x: SavesFp8.apply(x @ w), weight(64, width))
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        report = check(model, torch.randn(40, 64))
    assert ("uint8" in {x.dtype for x in report.fusions[0].program.outputs}) == (width == 80)


@pytest.mark.parametrize("first", ["bsd,hd->bsh", "bsd,hd->sbh"])
@pytest.mark.parametrize("second", [0, 1])
def test_einsum_is_a_gemm(first, second, device, without_codegen):
    def function(gain, up, down, x):
        hidden = torch.einsum(first, torch.rms_norm(x, [64], gain, 1e-6), up).tanh()
        return torch.einsum("bsh,hd->bsd" if second else "bsh,dh->bsd", hidden, down)

    model = Function(function, torch.rand(64) + 0.5, weight(64, 64), weight(64, 64))
    report = check(model, torch.randn(3, 40, 64, requires_grad=True), device=device, draws=2)
    assert fusions(report, "forward", "tanh") and fusions(report, "backward", "mul")
    assert ({"scale", "adjoint"} <= set(rules(report))) == first.endswith("bsh")


def test_einsum_of_nothing(without_codegen):
    def function(x, w):
        return torch.einsum("bsd,hd->bsh", x, w[:0]).sum(2) + (x @ w.T).tanh().sum(2)

    model = Function(lambda w, x: function(x, w), weight(64, 64))
    check(model, torch.randn(3, 40, 64, requires_grad=True), compile={"dynamic": True})


def test_einsum_of_a_slice_whose_length_changes(without_codegen):
    def function(x, w, prompt):
        return torch.einsum("bsd,hd->bsh", x[:, : len(prompt) % 7 + 9].contiguous(), w).relu()

    batches = [(whole(b, s, DEPTH), whole(64, DEPTH), whole(n)) for b, s, n in [(3, 40, 12), (4, 23, 9)]]
    agrees(function, "cpu", *batches, dynamic=True)


def test_einsum_of_rows_that_data_picks(without_codegen):
    def function(x, y):
        return torch.einsum("td,sd->ts", x[x[:, 0] > 0], y).sum(0)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        agrees(function, "cpu", (whole(6, DEPTH), whole(40, DEPTH)), dynamic=True)


def test_selective_checkpointing_saves_no_operand_of_einsum(without_codegen):
    def block(up, down, x):
        return torch.einsum("bsh,dh->bsd", torch.einsum("bsd,hd->bsh", x, up).sin(), down)

    policy = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.bmm.default])
    function = functools.partial(checkpoint, block, use_reentrant=False, context_fn=policy)
    model, x = Function(function, weight(256, 64), weight(64, 256)).bfloat16(), whole(3, 40, 64)
    compiled = torch.compile(model, backend="coda", options=options_for("cpu"))
    assert saved_bytes(model, compiled, x) == 3 * 40 * (64 + 256) * x.itemsize


def test_attention_that_inductors_patterns_leave_out_of_order(without_codegen):
    def function(w, x):
        for _ in range(2):
            q, k = (z.view(1, 32, 2, 16).transpose(1, 2) for z in (x @ w, x @ w.T))
            x = x + ((q @ k.mT * 0.25).softmax(-1) @ k.cos()).transpose(1, 2).reshape(x.shape)
        return x

    model, x = Function(function, weight(32, 32)), torch.randn(1, 32, 32, requires_grad=True)
    check(model, x, min_rows=4096, strict=False)
