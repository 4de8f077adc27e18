"""Random blocks of GEMMs, norms, activations and near misses of each rule, against eager.

They run in float32 on the reference target, where any wrong rewrite stands far out of the rounding.
`CODA_RANDOM_GRAPHS` sets how many. The default number uses every entry of every table.
"""

import copy
import os
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, in_float32, recording, results
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.quick

WIDTH = 32
CASES = int(os.environ.get("CODA_RANDOM_GRAPHS", "30"))


def inverse_rms(x, dim=-1):
    return torch.rsqrt(x.square().mean(dim, keepdim=True) + 1e-3)


def heads(x):
    return x.unflatten(-1, (-1, 16))


def first(x):
    """One row of each sample."""
    return x[..., :1, :]


def rotated(x, table):
    low, high = heads(x).chunk(2, -1)
    return (heads(x) * table[..., None, :16] + torch.cat((-high, low), -1) * table[..., None, 16:]).flatten(
        -2
    )


class Steeper(torch.autograd.Function):
    """Its backward is not its forward's derivative, which no rule may assume."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2 + gradient.roll(1, -1)


def attended(merged):
    q, k, v = (part.reshape(-1, 1, 16, WIDTH) for part in merged.chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).reshape(*merged.shape[:-1], WIDTH)


def entropy(logits, labels, **settings):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **settings)


# Each takes the newest value, an earlier one, a matrix and two vectors. All keep the shape.
NORMS = {
    "rms": lambda x, y, w, g, b: g * (x * inverse_rms(x)),
    "rms functional": lambda x, y, w, g, b: F.rms_norm(x, (WIDTH,), 1 + g, 1e-3),
    "rms divided": lambda x, y, w, g, b: x / (x.square().mean(-1, True) + 1e-3).sqrt() * g,
    "rms with a bias": lambda x, y, w, g, b: x * inverse_rms(x) * g + b,
    "layer": lambda x, y, w, g, b: F.layer_norm(x, (WIDTH,), g, b, 1e-3),
    "layer, bare": lambda x, y, w, g, b: F.layer_norm(x, (WIDTH,), eps=1e-3),
    "layer by hand": lambda x, y, w, g, b: (c := x - x.mean(-1, True)) * inverse_rms(c) * g + b,
    "modulated": lambda x, y, w, g, b: F.layer_norm(x, (WIDTH,), eps=1e-3) * (g + first(y)) + first(y).cos(),
    "modulated rms": lambda x, y, w, g, b: x * inverse_rms(x) * g / (2 + first(y).sin()) + b,
    "over rows": lambda x, y, w, g, b: x * inverse_rms(x, -2) * g,
    "of another value": lambda x, y, w, g, b: x * inverse_rms(y) * g,
    "another's mean": lambda x, y, w, g, b: (
        (x - torch.var_mean(y, -1, correction=0, keepdim=True)[1]) * inverse_rms(x)
    ),
    "detached": lambda x, y, w, g, b: x * inverse_rms(x).detach() * g,
    "signed": lambda x, y, w, g, b: x * x.mean(-1, True) * g,
    "gated": lambda x, y, w, g, b: x * inverse_rms(x) * y,
    "no keepdim": lambda x, y, w, g, b: x * inverse_rms(x).squeeze(-1).flatten()[:WIDTH],
    "per head": lambda x, y, w, g, b: (heads(x) * inverse_rms(heads(x)) * g[:16]).flatten(-2),
    "unit length": lambda x, y, w, g, b: F.normalize(x, dim=-1) * g * WIDTH**0.5,
    "twice scaled": lambda x, y, w, g, b: x * inverse_rms(x) * inverse_rms(y) / (1 + g * g),
    "squared": lambda x, y, w, g, b: (x * inverse_rms(x)).square(),
    "unbiased": lambda x, y, w, g, b: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 1e-3).sqrt() + b,
    "steeper": lambda x, y, w, g, b: Steeper.apply(x * inverse_rms(x) * g),
    "none": lambda x, y, w, g, b: x,
}
GEMMS = {
    "linear": lambda x, y, w, g, b: F.linear(x, w),
    "bias": lambda x, y, w, g, b: F.linear(x, w, b),
    "untransposed": lambda x, y, w, g, b: x @ w + b,
    "gated": lambda x, y, w, g, b: F.silu(F.linear(x, w)) * F.linear(x, w.T),
    "twice": lambda x, y, w, g, b: F.linear(x, w).tanh() * F.linear(x, w),
    "sum": lambda x, y, w, g, b: F.linear(x, w) + F.linear(y, w.T),
    "adapter": lambda x, y, w, g, b: F.linear(x, w.detach(), b) + F.linear(F.linear(x, w[:8]), w[:, :8]),
    "scaled adapter": lambda x, y, w, g, b: (0.3 * (x @ w[:, :8] @ w[:8]) + F.linear(x, w)).sin(),
    "another's adapter": lambda x, y, w, g, b: (F.linear(x, w, b) + y @ w[:, :8] @ w[:8] * 2).sin(),
    "steeper adapter": lambda x, y, w, g, b: (x @ w + Steeper.apply(x @ w[:, :8]) @ w[:8]).sin(),
    "detached adapter": lambda x, y, w, g, b: (x @ w + x.detach() @ w[:, :8] @ w[:8]).sin(),
    "adapter used twice": lambda x, y, w, g, b: (
        (x @ w + (h := x @ w[:, :8]) @ w[:8]).sin() * h.mean(-1, True)
    ),
    "steeper": lambda x, y, w, g, b: Steeper.apply(F.linear(x, w)) + b,
    "one detached": lambda x, y, w, g, b: F.linear(x, w).tanh() * F.linear(x.detach(), w.T, b),
    "scaled bias": lambda x, y, w, g, b: torch.add(F.linear(x, w) * g, b, alpha=2),
    "stacked": lambda x, y, w, g, b: torch.cat((F.linear(x, w[:16]), F.linear(y, w[16:])), -1),
    "part unused": lambda x, y, w, g, b: F.linear(x, torch.cat((w.T, w, w)))[..., WIDTH:-WIDTH].sin(),
    "merged": lambda x, y, w, g, b: torch.mul(
        *F.linear(x, torch.cat((w, w.T)), torch.cat((g, b))).chunk(2, -1)
    ),
    "unbound": lambda x, y, w, g, b: torch.mul(
        *F.linear(x, torch.cat((w, w.T))).unflatten(-1, (2, -1)).unbind(-2)
    ),
    "head by head": lambda x, y, w, g, b: torch.mul(
        *F.linear(x, torch.cat((w, w.T)), torch.cat((g, b))).unflatten(-1, (2, -1)).chunk(2, -1)
    ).flatten(-2),
    "attended": lambda x, y, w, g, b: attended(
        F.linear(x, torch.cat((w, w.T, w.flip(0))), torch.cat((g, b, -g)))
    ),
}
OTHERS = {
    "gelu": lambda x, y, w, g, b: F.gelu(x),
    "softplus": lambda x, y, w, g, b: F.softplus(x),
    "residual": lambda x, y, w, g, b: x + y,
    "scaled residual": lambda x, y, w, g, b: torch.add(y, x, alpha=0.5),
    "product": lambda x, y, w, g, b: x * y.sigmoid(),
    "cast": lambda x, y, w, g, b: x.double().to(x.dtype),
    "rope": lambda x, y, w, g, b: rotated(x, y.detach().cos()),
    "learned rope": lambda x, y, w, g, b: rotated(x, y),
    "swapped halves": lambda x, y, w, g, b: torch.cat(x.chunk(2, -1)[::-1], -1),
    "odd split": lambda x, y, w, g, b: torch.cat((x[..., 3:], x[..., :3]), -1),
    "pairs": lambda x, y, w, g, b: torch.stack((x[..., 1::2], -x[..., ::2]), -1).flatten(-2),
    "transposed": lambda x, y, w, g, b: x.reshape(-1, WIDTH, WIDTH).transpose(1, 2).reshape(x.shape) + x,
    "heads reordered": lambda x, y, w, g, b: heads(x).transpose(-1, -2).flatten(-2),
    "softmax": lambda x, y, w, g, b: x.softmax(-1),
    "less the column mean": lambda x, y, w, g, b: x - x.flatten(0, -2).mean(0),
    "less the total": lambda x, y, w, g, b: x - x.mean(),
    "straight through": lambda x, y, w, g, b: x + (x.tanh() - x).detach(),
    "over its maximum": lambda x, y, w, g, b: x / (x.abs().amax(-1, True) + 1),
    "less the head's mean": lambda x, y, w, g, b: (heads(x) - heads(x).mean(-1, True)).flatten(-2),
    "masked columns": lambda x, y, w, g, b: x.masked_fill(torch.arange(WIDTH) % 3 == 0, 0.5),
    "half in place": lambda x, y, w, g, b: (z := x.clone(), z[..., :16].mul_(2))[0],
    "first sample": lambda x, y, w, g, b: x * y[:1].cos(),
    "gated by sample": lambda x, y, w, g, b: y + first(y).sin() * x,
    "less the sample's sum": lambda x, y, w, g, b: x - x.sum(-2, True) / 8,
    "rolled": lambda x, y, w, g, b: x.roll(1, -2),
}
ENDS = {
    "value": lambda x, y, labels: x,
    "two values": lambda x, y, labels: (x, y, x.clone()),
    "cross-entropy": lambda x, y, labels: entropy(x, labels),
    "cross-entropy and more": lambda x, y, labels: (entropy(x, labels, label_smoothing=0.1), y),
    "cross-entropy over rows": lambda x, y, labels: entropy(x.flatten(0, -2).T, labels.flatten()[:WIDTH]),
    "ignored labels": lambda x, y, labels: entropy(x, labels % 4, ignore_index=1, reduction="none"),
    "class weights": lambda x, y, labels: entropy(x, labels, weight=torch.arange(1, WIDTH + 1).to(x)),
    "soft labels": lambda x, y, labels: F.cross_entropy(x.flatten(0, -2), y.flatten(0, -2).softmax(-1)),
    "next token": lambda x, y, labels: entropy(x[..., :-1, :], labels[..., 1:]),
    "two labels": lambda x, y, labels: entropy(x, labels) + entropy(x, labels // 2),
    "tempered": lambda x, y, labels: entropy(x * y[..., :1].sigmoid(), labels),
    "z-loss": lambda x, y, labels: entropy(x, labels) + x.logsumexp(-1).square().mean(),
    "picked": lambda x, y, labels: x.log_softmax(-1).gather(-1, labels[..., None]),
    "with the accuracy": lambda x, y, labels: (entropy(x, labels), x.detach().amax(-1)),
    "with predictions": lambda x, y, labels: (entropy(x, labels), x.gather(-1, x.argmax(-1, True)).detach()),
    "entropy": lambda x, y, labels: (x.softmax(-1) * x.log_softmax(-1) * y[..., :1]).sum(-1),
    "mean of another": lambda x, y, labels: (x.softmax(-1) * y.log_softmax(-1)).sum(-1),
    "column sums": lambda x, y, labels: (x * y).sum(tuple(range(x.dim() - 1))),
}
SETUPS = ("thrifty", "checkpointed", "changing rows", "frozen", "updated vectors", "low memory")


def dealt(table, count, pick):
    """Names out of a table, which repeat only when all have been used."""
    return [name for _ in range(0, count, len(table)) for name in pick.sample(list(table), len(table))][
        :count
    ]


def draw_cases():
    pick = random.Random(0)
    depths = dealt((1, 2, 3), CASES, pick)
    norms, gemms = (iter(dealt(table, sum(depths), pick)) for table in (NORMS, GEMMS))
    others = iter(dealt(OTHERS, 2 * sum(depths), pick))
    for depth, end, setup in zip(depths, dealt(ENDS, CASES, pick), dealt(SETUPS, CASES, pick)):
        blocks = [
            (next(norms), next(gemms), [next(others) for _ in range(pick.randint(0, 2))], pick.randrange(10))
            for _ in range(depth)
        ]
        setups = {setup, *pick.sample(SETUPS, pick.randint(0, 2))} if pick.random() < 0.8 else set()
        yield blocks, end, pick.choice([(32,), (2, 16), (4, 16)]), setups


DRAWN = list(draw_cases())


def stack_of(blocks, end, setups):
    def block(index, values, matrix, vectors):
        norm, gemm, others, earlier = blocks[index]
        for step in (NORMS[norm], GEMMS[gemm], *(OTHERS[name] for name in others)):
            values = [*values, step(values[-1], values[earlier % len(values)], matrix, *vectors)]
        return values

    def function(matrices, vectors, x, labels, state):
        values = [x]
        for index in range(len(blocks)):
            own = state[index].clone() if "updated vectors" in setups else vectors[index]
            if "checkpointed" in setups and index != 1:
                values = checkpoint(block, index, values, matrices[index], own, use_reentrant=False)
            else:
                values = block(index, values, matrices[index], own)
        if "updated vectors" in setups:
            state.mul_(2)
        return ENDS[end](values[-1], values[len(values) // 2], labels)

    model = Function(function, torch.randn(3, WIDTH, WIDTH) * WIDTH**-0.5, vectors_of_blocks())
    model.weights[0].requires_grad_("frozen" not in setups)
    return model


def vectors_of_blocks():
    return torch.randn(3, 2, WIDTH) * 0.3 + 0.7


def assert_agrees(model, compiled, x, labels):
    state, wide = vectors_of_blocks(), copy.deepcopy(model).double()
    actual, eager = (results(model, call, [x, labels, state.clone()]) for call in (compiled, model))
    for name, truth in results(wide, wide, [x.double(), labels, state.double()]).items():
        ours, theirs = ((run[name] - truth).norm() for run in (actual, eager))
        assert ours <= 20 * theirs + 1e-4 * truth.norm() + 1e-6, name


def test_the_draws_use_every_entry():
    blocks = [block for case in DRAWN for block in case[0]]
    assert {block[0] for block in blocks} == NORMS.keys()
    assert {block[1] for block in blocks} == GEMMS.keys()
    assert {name for block in blocks for name in block[2]} == OTHERS.keys()
    assert {case[1] for case in DRAWN} == ENDS.keys()
    assert set().union(*(case[3] for case in DRAWN)) == set(SETUPS)


@pytest.mark.parametrize("case", range(CASES))
def test_random_blocks_agree_with_eager(case, without_codegen):
    blocks, end, rows, setups = DRAWN[case]
    model = stack_of(blocks, end, setups)
    options = in_float32(min_rows=int("thrifty" in setups), low_memory_loss="low memory" in setups)
    compiled = torch.compile(model, backend="coda", options=options)

    def call(x, labels, state):
        for tensor in (x, labels) if "changing rows" in setups else ():
            torch._dynamo.maybe_mark_dynamic(tensor, len(rows) - 1)
        return compiled(x, labels, state)

    with recording() as report:
        for factor in (1, 3) if "changing rows" in setups else (1,):
            x = torch.randn(*rows[:-1], rows[-1] * factor, WIDTH, requires_grad=True)
            assert_agrees(model, call, x, torch.randint(WIDTH, x.shape[:-1]))
    # With a threshold, a GEMM with nothing to gain stays with cuBLAS, and the report need not say so.
    assert any(fusion.ops for fusion in report.fusions) or ("thrifty" in setups and report.leftovers)
