"""What the random graphs are drawn from: the forms that the rules match, and near misses of each."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

WIDTH, EXPERTS = 32, 8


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
    q, k, v = (part.reshape(-1, 1, *part.shape[-2:]) for part in merged.chunk(3, -1))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).reshape(*merged.shape[:-1], WIDTH)


def paired(x, w, start):
    """Attention after a RoPE that reads pairs and writes halves. Queries have it from column 16 on."""
    operands = []
    for y, at in ((F.linear(x, w), 16), (x @ w, start)):
        y = y.reshape(-1, 1, *y.shape[-2:])
        even, odd = y[..., at : at + 16 : 2], y[..., at + 1 : at + 16 : 2]
        buffer = y.new_empty(y.shape)
        buffer[..., at : at + 16] = torch.cat((even - odd / 2, odd + even / 2), -1)
        buffer[..., 16 - at : 32 - at] = y[..., 16 - at : 32 - at]
        operands.append(buffer)
    return F.scaled_dot_product_attention(*operands, operands[1], is_causal=True).reshape(x.shape)


def convolved(x, taps, bias, padding):
    samples = x.reshape(-1, *x.shape[-2:]).mT
    return F.conv1d(samples, taps, bias, padding=padding, groups=WIDTH // taps.shape[1]).tanh()


def entropy(logits, labels, **settings):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), **settings)


def picked(scores, labels):
    return scores.gather(-1, labels[..., None]).squeeze(-1)


def focal(losses):
    """NaN if a loss is negative."""
    return ((1 - torch.exp(-losses)) ** 1.5 * losses).mean()


def by_chunks(logits, labels):
    pairs = zip(logits.flatten(0, -2).chunk(2), labels.flatten().chunk(2))
    return torch.cat([picked(own, wanted) - own.logsumexp(-1) for own, wanted in pairs])


def finer(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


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
    "of a scaled stream": lambda x, y, w, g, b: (h := x * b[0]) * inverse_rms(h) * g,
    "scaled after its statistic": lambda x, y, w, g, b: (x * b[0]) * inverse_rms(x) * g,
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
    "masked rows": lambda x, y, w, g, b: x * inverse_rms(x) * g * (torch.arange(x.shape[-2])[:, None] % 3),
    "learned rows": lambda x, y, w, g, b: x * inverse_rms(x) * g * y[..., :1].sin(),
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
    "adapters that share A": lambda x, y, w, g, b: (
        F.silu(F.linear(x, w) + 2 * F.linear(F.linear(x, w[:8]), w[:, :8]))
        * (F.linear(x, w.T) + 2 * F.linear(F.linear(x, w[:8]), w[:, 8:16]))
    ),
    "finer adapter": lambda x, y, w, g, b: (
        (x @ w + finer(x) @ finer(w[:, :8]) @ finer(w[:8])).to(x.dtype).sin()
    ),
    "narrow features": lambda x, y, w, g, b: (x @ w + 0.3 * (y[..., :8].contiguous() @ w[:8])).sin(),
    "large bias": lambda x, y, w, g, b: F.linear(x, w / 256, b - 4).sigmoid() * 16,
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
    "paired": lambda x, y, w, g, b: paired(x, w, 16),
    "paired elsewhere": lambda x, y, w, g, b: paired(x, w, 0),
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
    "band": lambda x, y, w, g, b: x.tril(8) + y.triu(-3),
    "far band": lambda x, y, w, g, b: (
        x
        * (
            torch.arange(x.shape[-2], device=x.device)[:, None] + 2**25 - torch.arange(WIDTH, device=x.device)
            != 2**25 + 1
        )
    ),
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
    "scaled by token": lambda x, y, w, g, b: x * (1 + (y @ w[:, :1]).tanh() / 4) + b / 8,
    "split where the length says": lambda x, y, w, g, b: torch.cat(
        (x[..., (n := x.shape[-2] % 3 * 8) :], x[..., :n]), -1
    ),
    "convolved": lambda x, y, w, g, b: convolved(x, w[:, None, :4], b, 3)[..., :-3].mT.reshape(x.shape),
    "convolved in pairs": lambda x, y, w, g, b: convolved(x, w[:, :6].view(-1, 2, 3), b, 1).mT.reshape(
        x.shape
    ),
    "convolved, then viewed": lambda x, y, w, g, b: (
        convolved(x, w[:, None, :3], b, 1).flatten(1).view(x.shape)
    ),
    "convolved, less its start": lambda x, y, w, g, b: (
        x + convolved(x, w[:, None, :4], b, 3)[..., 3:].mT.reshape(x.shape)
    ),
    "folded heads": lambda x, y, w, g, b: ((h := x.reshape(-1, 16)) * inverse_rms(h) * g[:16]).view(x.shape),
    "folded rows": lambda x, y, w, g, b: ((h := x.reshape(-1, 16)) * inverse_rms(h, 0)).view(x.shape),
    "rolled": lambda x, y, w, g, b: x.roll(1, -2),
}
# Each takes a query's and a key's position, and which tokens are real, as [B, 1, 1, S].
MASKS = {
    "causal": lambda q, k, real: k <= q,
    "one ahead": lambda q, k, real: k <= q + 1,
    "all true": lambda q, k, real: q + k >= 0,
    "window": lambda q, k, real: (k <= q) & (k > q - 17),
    "padded": lambda q, k, real: real,
    "padded and causal": lambda q, k, real: real & (k <= q),
    "documents": lambda q, k, real: (ids := (~real).cumsum(-1)) == ids.mT,
    "dilated": lambda q, k, real: ((q - k) % 3 == 0) | (k // 4 == q // 4),
    "filled": lambda q, k, real: torch.where(real, 0.0, -torch.inf),
    "a bias": lambda q, k, real: (k - q).abs() / -8,
}


def masked_attention(mask, x, w, real):
    length = x.shape[-2]
    q, k = (heads(y).reshape(-1, length, 2, 16).transpose(1, 2) for y in (x @ w, F.linear(x, w)))
    k = k[:, :1][:, :, None].expand(-1, 1, 2, length, 16).reshape(-1, 2, length, 16)
    positions = torch.arange(length)
    seen = mask(positions[:, None], positions, real.reshape(-1, 1, 1, length))
    seen = seen.to(x.dtype) if seen.is_floating_point() else seen
    return x + F.scaled_dot_product_attention(q, k, k.cos(), seen).transpose(1, 2).reshape(x.shape)


def with_sinks(scores, sinks, kept=lambda weights: weights[..., :-1]):
    both = torch.cat((scores, sinks.view(1, -1, 1, 1).expand(*scores.shape[:3], 1)), -1)
    return kept((both - both.max(-1, keepdim=True).values).softmax(-1))


def later(scores):
    positions = torch.arange(scores.shape[-1])
    return positions > positions[:, None]


def hide(scores, fill=-torch.inf):
    return scores.masked_fill(later(scores), fill)


# Each makes attention's weights from its scores, and a number for each head.
SOFTMAXES = {
    "causal": lambda s, sinks: hide(s / 4).softmax(-1),
    "sinks": lambda s, sinks: with_sinks(hide(s / 4), sinks),
    "without the first key": lambda s, sinks: with_sinks(hide(s / 4), sinks, lambda p: p[..., 1:]),
    "over the queries": lambda s, sinks: (s / 4).softmax(2),
    "a mild penalty": lambda s, sinks: hide(s / 4, -2.0).softmax(-1),
}


def written_out_attention(softmax, x, w, sinks):
    q, k = (heads(y).reshape(-1, x.shape[-2], 2, 16).transpose(1, 2) for y in (x @ w, F.linear(x, w)))
    return x + (softmax(q @ k.mT, sinks[:2]) @ k.cos()).transpose(1, 2).reshape(x.shape)


def by_weights(x, w, gates):
    """Each expert writes four columns."""
    return x + ((x @ w).unflatten(-1, (EXPERTS, -1)).tanh() * gates[..., None].to(x.dtype)).flatten(-2)


def by_sorted_tokens(x, w, scores, weighs_last=False):
    weights, chosen = scores.flatten(0, -2).softmax(-1).topk(2)
    order = chosen.flatten().argsort(stable=True)
    offsets = (chosen.flatten()[:, None] == torch.arange(EXPERTS)).sum(0).cumsum(0, dtype=torch.int32)
    stack = torch.stack([w.roll(expert, 0) for expert in range(EXPERTS)])
    rows = F.silu(F.grouped_mm(x.flatten(0, -2)[order // 2], stack.mT, offs=offsets))
    rows = F.grouped_mm(rows, stack, offs=offsets)
    if weighs_last:
        rows = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (-1, 2))
        return x + (rows * weights[..., None]).sum(1).to(x.dtype).view(x.shape)
    rows = rows * weights.flatten()[order, None].to(x.dtype)
    return x.flatten(0, -2).index_add(0, order // 2, rows).view(x.shape)


def routed(router, x, w):
    """Two experts lead by margins that no rounding can close, so that every run makes the same choice."""
    ranks = (torch.arange(x.shape[-2])[:, None] + torch.arange(EXPERTS)) % EXPERTS
    return router(x, w, finer(F.linear(x, w[:EXPERTS])).tanh() / 4 + (2 - ranks).clamp(min=0))


# Each takes the value, a matrix, and a score for each expert.
ROUTERS = {
    "top two": lambda x, w, s: by_weights(
        x, w, torch.zeros_like(s).scatter(-1, *s.softmax(-1).topk(2)[::-1])
    ),
    "top one": lambda x, w, s: by_weights(x, w, s.sigmoid() * (s.argmax(-1, True) == torch.arange(EXPERTS))),
    "threshold": lambda x, w, s: by_weights(x, w, s * (s > 0.5)),
    "sorted tokens": by_sorted_tokens,
    "sorted tokens, weighted last": lambda *given: by_sorted_tokens(*given, weighs_last=True),
}


def without_gradients(block, x, w):
    with torch.no_grad():
        y = block(x, w, 0.5)
    return x + y / 4


def in_autocast(block, x, w):
    with torch.autocast("cpu", torch.bfloat16):  # around arithmetic that it leaves alone
        y = x.sin()
    return block(y, w, 0.5)


# How one block of a stack differs from the rest, which are `block(x, w, 0.5)`. It must not share their graph.
ODD_BLOCKS = {
    "another number": lambda block, x, w: block(x, w, 0.25),
    "an integer": lambda block, x, w: block(x, w, 1),
    "frozen": lambda block, x, w: block(x, w.detach(), 0.5),
    "transposed weight": lambda block, x, w: block(x, w.T, 0.5),
    "no gradient flows in": lambda block, x, w: block(x.detach(), w, 0.5) + x / 2,
    "without gradients": without_gradients,
    "in autocast": in_autocast,
    "checkpointed": lambda block, x, w: checkpoint(block, x, w, 0.5, use_reentrant=False),
    "written in place": lambda block, x, w: block(x, w, 0.5).mul_(0.5),
    "steeper": lambda block, x, w: block(Steeper.apply(x), w, 0.5),
    "a skip across it": lambda block, x, w: block(block(x, w, 0.5), w, 0.5) + x.flip(0),
}
# Each takes values [..., S, N], and a number from 1 to S - 1.
SLICES = {
    "next token": lambda z, n: z[..., :-1, :],
    "completion": lambda z, n: z[..., -n - 1 : -1, :],
    "last rows": lambda z, n: z[..., -n:, :],
    "first rows": lambda z, n: z[..., :n, :],
    "after a prompt": lambda z, n: z[..., n:, :],
    "more than there are": lambda z, n: z[..., -2 * n :, :],
    "a fixed tail": lambda z, n: z[..., -16:, :],
    "sliced twice": lambda z, n: z[..., :-1, :][..., -n:, :],
    "every other row": lambda z, n: z[..., ::2, :],
    "last sample": lambda z, n: z[-1:],
    "two overlapping": lambda z, n: torch.cat((z[..., :n, :], z[..., -n:, :]), -2),
}


def pooled(x, dim):
    return x * x.max(dim, True).values.tanh()


# Each takes a value and a matrix. Those that end in a launch say in which kind of output.
MAXIMA = {
    "of samples": ("block_argmax", lambda x, w: pooled(x @ w, -2)),
    "of all rows": ("block_argmax", lambda x, w: pooled(x.flatten(0, 1) @ w, 0).view_as(x)),
    "of rows, by einsum": ("row_argmax", lambda x, w: pooled(torch.einsum("...d,hd->...h", x, w), -1)),
    "of groups": (
        "group_argmax",
        lambda x, w: pooled((x @ torch.cat([w, w.T], 1)).unflatten(-1, (2, WIDTH)), -1).sum(-2),
    ),
    "of small groups": (None, lambda x, w: pooled(heads(x @ w), -1).flatten(-2)),
    "across groups": (None, lambda x, w: pooled(heads(x @ w), -2).flatten(-2)),
    "across samples": (None, lambda x, w: pooled(x @ w, 0)),
    "of a batched product": (None, lambda x, w: pooled(torch.einsum("bsd,btd->bst", x, x @ w), -1) @ x / 9),
    "least of samples": (None, lambda x, w: x * (x @ w).min(1).values[:, None].tanh()),
    "best two": (None, lambda x, w: x * (x @ w).topk(2, 1).values.sum(1, True).tanh()),
    "picked by another's": (None, lambda x, w: x * (x @ w).gather(1, x.argmax(1, True)).tanh()),
    "scattered over ones": (None, lambda x, w: torch.ones_like(x).scatter(1, *(x @ w).min(1, True)[::-1])),
    "scattered further": (
        None,
        lambda x, w: x + torch.zeros_like(x).scatter(1, *(x @ w)[:, 1:].min(1, True)[::-1]),
    ),
}
NEAR_MAXIMA = ("best two", "picked by another's")  # whose gradients stay scattered
# Each takes the logits, an earlier value, and labels.
ENDS = {
    "value": lambda x, y, labels: x,
    "two values": lambda x, y, labels: (x, y, x.clone()),
    "cross-entropy": lambda x, y, labels: entropy(x, labels),
    "cross-entropy and more": lambda x, y, labels: (entropy(x, labels, label_smoothing=0.1), y),
    "cross-entropy over rows": lambda x, y, labels: entropy(x.flatten(0, -2).T, labels.flatten()[:WIDTH]),
    "ignored labels": lambda x, y, labels: entropy(x, labels % 4, ignore_index=1, reduction="none"),
    "class weights": lambda x, y, labels: entropy(x, labels, weight=torch.arange(1, WIDTH + 1).to(x)),
    "soft labels": lambda x, y, labels: F.cross_entropy(x.flatten(0, -2), y.flatten(0, -2).softmax(-1)),
    "focal": lambda x, y, labels: focal(entropy(x, labels, reduction="none")),
    "focal with a softcap": lambda x, y, labels: focal(
        entropy((x / 30).tanh() * 30, labels, reduction="none")
    ),
    "focal by hand": lambda x, y, labels: focal((x / 0.7).logsumexp(-1) - picked(x / 0.7, labels)),
    "label's probability": lambda x, y, labels: (1 - picked((x / 0.7).softmax(-1), labels)) ** 1.5,
    "in chunks": lambda x, y, labels: by_chunks(x, labels),
    "mean log-probability": lambda x, y, labels: x.log_softmax(-1).mean(-1).mean(),
    "advantages": lambda x, y, labels: (picked(x.log_softmax(-1), labels) * (labels % 3 - 1)).mean(),
    "divergence": lambda x, y, labels: F.kl_div(x.log_softmax(-1), y.softmax(-1), reduction="sum"),
    "several picks": lambda x, y, labels: x.log_softmax(-1).gather(
        -1, torch.stack((labels, labels // 2), -1)
    ),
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
# These take as many rows as there are columns, which makes a row look like a column.
SQUARE = {"transposed", "no keepdim", "cross-entropy over rows"}
