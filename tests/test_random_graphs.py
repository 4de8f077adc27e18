"""Random blocks of GEMMs, norms, activations and near misses of each rule, against eager.

They run in float32 on the reference target, where any wrong rewrite stands far out of the rounding.
`CODA_RANDOM_GRAPHS` sets how many.
"""

import os

import torch
import torch.nn.functional as F
from agreement import Function, options_for, recording, results, rules
from hypothesis import HealthCheck, Phase, event, given, settings, strategies

WIDTH = 32


def inverse_rms(x, dim=-1):
    return torch.rsqrt(x.square().mean(dim, keepdim=True) + 1e-3)


def heads(x):
    return x.unflatten(-1, (-1, 16))


def rotated(x, table):
    first, second = heads(x).chunk(2, -1)
    return (
        heads(x) * table[..., None, :16] + torch.cat((-second, first), -1) * table[..., None, 16:]
    ).flatten(-2)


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
    "none": lambda x, y, w, g, b: x,
}
GEMMS = {
    "linear": lambda x, y, w, g, b: F.linear(x, w),
    "bias": lambda x, y, w, g, b: F.linear(x, w, b),
    "untransposed": lambda x, y, w, g, b: x @ w + b,
    "gated": lambda x, y, w, g, b: F.silu(F.linear(x, w)) * F.linear(x, w.T),
    "twice": lambda x, y, w, g, b: F.linear(x, w).tanh() * F.linear(x, w),
    "sum": lambda x, y, w, g, b: F.linear(x, w) + F.linear(y, w.T),
    "merged": lambda x, y, w, g, b: torch.mul(
        *F.linear(x, torch.cat((w, w.T)), torch.cat((g, b))).chunk(2, -1)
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
    "rolled": lambda x, y, w, g, b: x.roll(1, -2),
}
ENDS = {
    "value": lambda x, y, labels: x,
    "two values": lambda x, y, labels: (x, y, x.clone()),
    "cross-entropy": lambda x, y, labels: F.cross_entropy(x.flatten(0, -2), labels),
    "cross-entropy and more": lambda x, y, labels: (
        F.cross_entropy(x.flatten(0, -2), labels, label_smoothing=0.1),
        y,
    ),
    "cross-entropy over rows": lambda x, y, labels: F.cross_entropy(x.flatten(0, -2).T, labels[:WIDTH]),
    "column sums": lambda x, y, labels: (x * y).sum(tuple(range(x.dim() - 1))),
}


def pick(table):
    return strategies.sampled_from(list(table))


layers = strategies.tuples(
    pick(NORMS), pick(GEMMS), strategies.lists(pick(OTHERS), max_size=2), strategies.integers(0, 9)
)


@settings(
    max_examples=int(os.environ.get("CODA_RANDOM_GRAPHS", "30")),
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
    strategies.integers(0, 1),
)
def test_random_blocks_agree_with_eager(without_codegen, blocks, end, rows, min_rows):
    def function(matrices, vectors, x, labels):
        values = [x]
        for index, (norm, gemm, others, earlier) in enumerate(blocks):
            for step in (NORMS[norm], GEMMS[gemm], *(OTHERS[name] for name in others)):
                other = values[earlier % len(values)]
                values.append(step(values[-1], other, matrices[index], *vectors[index]))
        return ENDS[end](values[-1], values[len(values) // 2], labels)

    torch.compiler.reset()
    torch.manual_seed(0)
    model = Function(
        function, torch.randn(3, WIDTH, WIDTH) * WIDTH**-0.5, torch.randn(3, 2, WIDTH) * 0.3 + 0.7
    )
    x = torch.randn(*rows, WIDTH, requires_grad=True)
    inputs = [x, torch.randint(WIDTH, (x.numel() // WIDTH,))]
    with recording() as report:
        actual = results(
            model, torch.compile(model, backend="coda", options=options_for("cpu", min_rows=min_rows)), inputs
        )
    eager = results(model, model, inputs)
    exact = results(model.double(), model, [x.detach().double().requires_grad_(), inputs[1]])
    for name, truth in exact.items():
        ours, theirs = ((run[name] - truth).norm() for run in (actual, eager))
        assert ours <= 20 * theirs + 1e-4 * truth.norm() + 1e-6, name
    event("fused" if any(fusion.ops for fusion in report.fusions) else "nothing fused")
    for rule in set(rules(report)):
        event(rule)
