"""Random blocks of GEMMs, norms, activations and near misses of each rule, against eager.

They run in float32 on the reference target, where any wrong rewrite stands far out of the rounding.
`CODA_RANDOM_GRAPHS` sets how many.
"""

import copy
import os

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, options_for, recording, results, rules
from torch.utils.checkpoint import checkpoint

pytest.importorskip("hypothesis")
from hypothesis import HealthCheck, Phase, event, given, settings, strategies

WIDTH = 32
CASES = int(os.environ.get("CODA_RANDOM_GRAPHS", "30"))


def inverse_rms(x, dim=-1):
    return torch.rsqrt(x.square().mean(dim, keepdim=True) + 1e-3)


def heads(x):
    return x.unflatten(-1, (-1, 16))


def rotated(x, table):
    first, second = heads(x).chunk(2, -1)
    return (
        heads(x) * table[..., None, :16] + torch.cat((-second, first), -1) * table[..., None, 16:]
    ).flatten(-2)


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
    "steeper": lambda x, y, w, g, b: Steeper.apply(F.linear(x, w)) + b,
    "one detached": lambda x, y, w, g, b: F.linear(x, w).tanh() * F.linear(x.detach(), w.T, b),
    "scaled bias": lambda x, y, w, g, b: torch.add(F.linear(x, w) * g, b, alpha=2),
    "stacked": lambda x, y, w, g, b: torch.cat((F.linear(x, w[:16]), F.linear(y, w[16:])), -1),
    "part unused": lambda x, y, w, g, b: F.linear(x, torch.cat((w.T, w, w)))[..., WIDTH:-WIDTH].sin(),
    "merged": lambda x, y, w, g, b: torch.mul(
        *F.linear(x, torch.cat((w, w.T)), torch.cat((g, b))).chunk(2, -1)
    ),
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
    "column sums": lambda x, y, labels: (x * y).sum(tuple(range(x.dim() - 1))),
}
SETUPS = ("thrifty", "checkpointed", "changing rows", "frozen", "updated vectors", "low memory")


def pick(table):
    return strategies.sampled_from(list(table))


layers = strategies.tuples(
    pick(NORMS), pick(GEMMS), strategies.lists(pick(OTHERS), max_size=2), strategies.integers(0, 9)
)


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


@pytest.mark.timeout(30 * CASES)
@settings(
    max_examples=CASES,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # each case takes a second, which makes shrinking slow
    suppress_health_check=list(HealthCheck),
)
@given(
    strategies.lists(layers, min_size=1, max_size=3),
    pick(ENDS),
    strategies.sampled_from([(32,), (2, 16), (4, 16)]),
    strategies.sets(pick(SETUPS), max_size=3),
)
def test_random_blocks_agree_with_eager(without_codegen, blocks, end, rows, setups):
    torch.compiler.reset()
    torch.manual_seed(0)
    model = stack_of(blocks, end, setups)
    options = options_for("cpu", min_rows=int("thrifty" in setups), low_memory_loss="low memory" in setups)
    compiled = torch.compile(model, backend="coda", options=options)

    def call(x, labels, state):
        for tensor in (x, labels) if "changing rows" in setups else ():
            torch._dynamo.maybe_mark_dynamic(tensor, len(rows) - 1)
        return compiled(x, labels, state)

    with recording() as report:
        for factor in (1, 3) if "changing rows" in setups else (1,):
            x = torch.randn(*rows[:-1], rows[-1] * factor, WIDTH, requires_grad=True)
            assert_agrees(model, call, x, torch.randint(WIDTH, x.shape[:-1]))
    event("fused" if any(fusion.ops for fusion in report.fusions) else "nothing fused")
    for rule in set(rules(report)):
        event(rule)
