"""Maxima and their places over groups of columns and over samples, and casts to FP8."""

import itertools

import pytest
import torch
from agreement import Function, check, fusions, options_for, recording, weight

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

    w = torch.nn.Parameter(whole(DEPTH, 72), requires_grad=False)
    batches = [(whole(b, s, DEPTH), w) for b, s in [(3, 41), (4, 16), (7, 150), (5, 9)]]
    assert kinds(agrees(function, device, *batches, dynamic=True)) - {"tile"} == {"block_max", "block_argmax"}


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


@pytest.mark.parametrize(("first", "second"), itertools.product(["bsd,hd->bsh", "bsd,hd->sbh"], [0, 1]))
def test_einsum_is_a_gemm(first, second, device, without_codegen):
    def function(gain, up, down, x):
        hidden = torch.einsum(first, torch.rms_norm(x, [64], gain, 1e-6), up).tanh()
        return torch.einsum("bsh,hd->bsd" if second else "bsh,dh->bsd", hidden, down)

    model = Function(function, torch.rand(64) + 0.5, weight(64, 64), weight(64, 64))
    report = check(model, torch.randn(3, 40, 64, requires_grad=True), device=device, draws=2)
    assert fusions(report, "forward", "tanh") and fusions(report, "backward", "mul")
