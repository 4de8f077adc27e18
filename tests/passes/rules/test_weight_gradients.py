"""The gradients of embedding tables, and of sibling projections."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, rules, weight

from coda_compile.passes import cost

ENTRIES, WIDTH = 400, 64


def head(table, hidden):
    return F.linear(hidden.tanh(), table).tanh()


LOOKUPS = {
    "plain": lambda table, other, ids: head(other, F.embedding(ids, table)),
    "tied": lambda table, other, ids: head(table, F.embedding(ids, table)),
    "padding": lambda table, other, ids: head(table, F.embedding(ids, table, padding_idx=3)),
    "by frequency": lambda table, other, ids: head(other, F.embedding(ids, table, scale_grad_by_freq=True)),
    "twice": lambda table, other, ids: head(table, F.embedding(ids, table) * F.embedding(ids // 2, table)),
}


def model_of(lookup):
    return Function(lookup, weight(ENTRIES, WIDTH) * 8, weight(ENTRIES, WIDTH))


def ids_with_repeats(*shape):
    """Half are one token, whose sum would lose its later terms in bfloat16."""
    return torch.where(torch.rand(shape) < 0.5, 7, torch.randint(ENTRIES, shape)).index_fill(
        -1, torch.tensor(0), 3
    )


@pytest.mark.parametrize("name", LOOKUPS)
def test_a_table_is_summed_by_token(name, device):
    report = check(model_of(LOOKUPS[name]), ids_with_repeats(4, 500), device=device)
    assert rules(report).count("embedding") == (2 if name == "twice" else 1)


# Ways to index a widened table, and whether the gradient is a plain sum of rows by token.
INDEXINGS = {
    "negative indices": (lambda wide, ids: wide[ids - ENTRIES * (torch.arange(len(ids)) % 2)], True),
    "columns": (lambda wide, ids: wide[:, ids[:WIDTH] % WIDTH], False),
    "elements": (lambda wide, ids: wide[ids[:, None], torch.arange(WIDTH).flip(0)], False),
    "pairs of rows": (lambda wide, ids: wide.unflatten(0, (-1, 2))[ids // 2], False),
    "used whole too": (lambda wide, ids: wide[ids] + wide.mean(0), False),
}


@pytest.mark.parametrize("name", INDEXINGS)
def test_indexing_that_looks_like_an_embedding(name, without_codegen):
    index, fires = INDEXINGS[name]
    model = model_of(lambda table, other, ids: head(other, index(table.float(), ids).to(table.dtype)))
    assert ("embedding" in rules(check(model, ids_with_repeats(200)))) == fires


def test_any_number_of_tokens(device):
    lengths = iter([30, 77])
    model, compile = model_of(LOOKUPS["tied"]), {"dynamic": True}
    report = check(model, lambda: ids_with_repeats(3, next(lengths)), device=device, draws=2, compile=compile)
    assert rules(report).count("embedding") == 1


@pytest.mark.parametrize(
    ("tokens", "settings", "fires"),
    [
        (ENTRIES // 2, {"min_rows": 1}, True),
        (ENTRIES, {"min_rows": 1}, False),
        (50, {"autocast": True}, False),
        (50, {"disable": ["embedding"]}, False),
    ],
)
def test_only_a_narrow_table_much_longer_than_the_batch_gains(tokens, settings, fires, without_codegen):
    report = check(model_of(LOOKUPS["tied"]), ids_with_repeats(tokens), **settings)
    assert ("embedding" in rules(report)) == fires


@pytest.mark.parametrize(
    ("outputs", "autocast", "shared"),
    [((2048, 1024, 1024), False, True), ((2048, 2048), True, True), ((2048, 1024), False, False)],
)
def test_small_sibling_gradients_share_a_launch(outputs, autocast, shared, device, monkeypatch):
    monkeypatch.setattr(cost, "_FEWEST_TOKENS_TO_TRANSPOSE", 1)

    def function(*arguments):
        *weights, x = arguments
        return [F.linear(x, each).tanh() for each in weights]

    model = Function(function, *(weight(size, 1024) for size in outputs))
    report = check(model, torch.randn(200, 1024), device=device, autocast=autocast, min_rows=1)
    launches = [len(fusion.program.sections) for fusion in report.fusions if fusion.phase == "backward"]
    assert launches == ([len(outputs)] if shared else [])
