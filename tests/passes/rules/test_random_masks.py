"""Seeded masks of every kind, their combinations and near misses, against eager."""

import functools
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, rules, weight
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usefixtures("without_codegen", "without_flash")
BATCH, HEADS, SIZE = 2, 4, 32

# From queries [Q, 1], keys [K], a number, padding [B, K] and documents [B, K].
PARTS = {
    "causal": lambda q, k, n, pad, docs: k <= q,
    "one ahead": lambda q, k, n, pad, docs: k <= q + 1,
    "strictly causal": lambda q, k, n, pad, docs: torch.ones_like(k < q).tril(-1),
    "window": lambda q, k, n, pad, docs: k > q - n,
    "band": lambda q, k, n, pad, docs: (q - k).abs() <= n,
    "chunks": lambda q, k, n, pad, docs: q // n == k // n,
    "dilated": lambda q, k, n, pad, docs: (q - k) % 3 == 0,
    "prefix": lambda q, k, n, pad, docs: (k <= q) | (k < docs[:, :1, None, None] + n),
    "padded keys": lambda q, k, n, pad, docs: pad[:, None, None, :],
    "padded both ways": lambda q, k, n, pad, docs: pad[:, None, None, :] & pad[:, None, : len(q), None],
    "documents": lambda q, k, n, pad, docs: docs[:, None, : len(q), None] == docs[:, None, None, :],
    "a window for each head": lambda q, k, n, pad, docs: q - k < n * k[1 : HEADS + 1, None, None],
    "transposed": lambda q, k, n, pad, docs: (k[:, None] - n < q[:, 0]).T,
    "cut from a larger one": lambda q, k, n, pad, docs: pad.new_ones(600, 600).tril()[
        9 : 9 + len(q), : len(k)
    ],
    "wrapping": lambda q, k, n, pad, docs: q.to(torch.int8) >= k.to(torch.int8),
    "far apart": lambda q, k, n, pad, docs: (q + 2**31) - k > 2**31 - n,
    "all but one": lambda q, k, n, pad, docs: (q != n) | (k != 0),
}
SPELLINGS = {
    "boolean": lambda seen, x: seen,
    "filled": lambda seen, x: x.new_zeros(seen.shape).masked_fill(~seen, -torch.inf),
    "chosen": lambda seen, x: torch.where(seen, 0.0, -torch.inf).to(x.dtype),
}


def attention(mask, queries, key_heads=HEADS, scale=None):
    def function(wq, wk, wv, x, *tables):
        q, k, v = (F.linear(x, w).unflatten(2, (-1, SIZE)).transpose(1, 2) for w in (wq, wk, wv))
        shape = BATCH, key_heads, HEADS // key_heads, x.shape[1], SIZE
        k, v = (y[:, :, None].expand(shape).reshape(BATCH, HEADS, -1, SIZE) for y in (k, v))
        return F.scaled_dot_product_attention(q[:, :, :queries], k, v, mask(x, *tables), scale=scale)

    return Function(function, weight(HEADS * SIZE, 64), *(weight(key_heads * SIZE, 64) for _ in range(2)))


@pytest.mark.parametrize("seed", range(len(PARTS)))
def test_a_random_mask(seed, device):
    pick = random.Random(seed)
    names = [list(PARTS)[seed], *pick.sample(list(PARTS), pick.randrange(3))]
    if "dilated" in names:  # Inductor then builds the whole mask, and cannot compile 2**31 in an index
        names = [name for name in names if name != "far apart"] if names[0] != "far apart" else names[:1]
    keys, number = pick.choice([100, 256, 300, 385]), pick.randint(5, 90)
    queries, spell = pick.choice([keys, keys, keys - 3]), pick.choice(list(SPELLINGS.values()))
    combine = pick.choice([operator.and_, operator.and_, operator.or_])

    def mask(x, pad, docs):
        k = torch.arange(keys, device=x.device)
        q = torch.arange(queries, device=x.device)[:, None]
        return spell(functools.reduce(combine, [PARTS[name](q, k, number, pad, docs) for name in names]), x)

    def padding():
        start, stop = torch.randint(-keys, keys, (2, BATCH, 1))
        is_kept = torch.rand(BATCH, keys) < pick.choice([0.6, 1, 1])
        return (torch.arange(keys) >= start) & (torch.arange(keys) < keys + stop) & is_kept

    def documents():
        return (torch.rand(BATCH, keys) < 2 / keys).cumsum(1)

    model = attention(mask, queries, pick.choice([1, 2, HEADS]), pick.choice([None, 0.1]))
    x = torch.randn(BATCH, keys, 64, requires_grad=True)
    # Eager then takes the math kernel on a GPU, which is the definition also for a query that sees no key.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        report = check(model, x, padding, documents, device=device, draws=4, disable=["causal"])
    assert rules(report).count("masks") == 1, names


def lowest(seen, x):
    return (1.0 - seen.to(x.dtype)) * torch.finfo(x.dtype).min


def changed(x):
    mask = x.new_zeros(40, 40)
    mask[:, 3] = 1.5
    return mask


ONES = functools.partial(torch.ones, 40, 40, dtype=torch.bool)
VERDICTS = {
    "all true": (lambda x: ONES(), "hides nothing"),
    "all zero": (lambda x: x.new_zeros(BATCH, 1, 1, 40), "hides nothing"),
    "no index is negative": (
        lambda x: (torch.arange(40)[:, None] >= 0).expand(BATCH, 1, 40, 40),
        "hides nothing",
    ),
    "inverted ones": (lambda x: lowest(x.new_ones(BATCH, 40)[:, None, None], x), "hides nothing"),
    "all false": (lambda x: ~ONES(), "skips the blocks"),
    "the lowest number off a window": (lambda x: lowest(ONES().triu(-8), x), "skips the blocks"),
    "the lowest number on padding": (lambda x: lowest(x[:, None, None, :, 0] > 0, x), "could see no key"),
    "a mild penalty": (lambda x: x.new_full((40, 40), -3).triu(1), "do not just hide"),
    "a bias": (lambda x: x[:, None, None, :, 0], "any number"),
    "changed in place": (changed, "changed in place"),
}


@pytest.mark.parametrize("name", VERDICTS)
def test_what_becomes_of_a_mask(name):
    mask, words = VERDICTS[name]
    report = check(attention(mask, 40, 2), torch.randn(BATCH, 40, 64))
    said = [x.detail for x in report.rewrites if x.rule == "masks"] + [x.reason for x in report.declined]
    assert sum(words in text for text in said) == 1, said
