"""Seeded paddings, labels, masks and near misses, at several sizes and in float32, against eager.

A near miss reads rows across, so that dropping one would change the result.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, in_float32, recording, results, rules, weight
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.usefixtures("without_codegen")
WIDTH, HEADS, CLASSES = 32, 2, 24


def written_in_place(x, w):
    y = F.linear(x, w)
    y += x
    y[..., :4] = 0
    return F.relu(y, inplace=True)


def written_up_to_a_length(x, w):
    y = x.clone()
    y[:, :40, :4] = 0
    return y


ROW_WISE = {
    "mlp": lambda x, w: x + F.gelu(F.linear(F.layer_norm(x, [WIDTH]), w)),
    "flattened": lambda x, w: (x.view(-1, WIDTH) @ w).view_as(x) + x,
    "sequence first": lambda x, w: F.linear(x.transpose(0, 1), w).softmax(-1).transpose(0, 1) + x,
    "by sample": lambda x, w: x * torch.arange(1, len(x) + 1)[:, None, None].sqrt(),
    "by position": lambda x, w: x + w[torch.arange(x.shape[1]) % WIDTH],
    "over the length": lambda x, w: x / x.shape[1] * 30,
    "pairs": lambda x, w: torch.stack(x.unflatten(-1, (-1, 2)).unbind(-1)[::-1], -1).flatten(2),
    "normalised": lambda x, w: F.normalize(torch.cat(x.chunk(2, 2)[::-1], 2), dim=-1) * 4,
    "in place": written_in_place,
    "checkpointed": lambda x, w: checkpoint(lambda y: y + F.linear(y, w).tanh(), x, use_reentrant=False),
}
NEAR_MISSES = {
    "mean of rows": lambda x, w: x - x.mean(1, keepdim=True),
    "mean of samples": lambda x, w: x - x.mean(0),
    "running sum": lambda x, w: x + x.cumsum(1) / 10,
    "rolled": lambda x, w: x + x.roll(1, 1),
    "rolled whole": lambda x, w: x + x.roll(5),
    "shifted": lambda x, w: x + F.pad(x[:, 1:], (0, 0, 0, 1)),
    "convolved": lambda x, w: F.conv1d(x.mT, w[:, None, :3], padding=1, groups=WIDTH).mT,
    "scrambled": lambda x, w: x + x.mT.reshape(x.shape),
    "norm of all": lambda x, w: x * x.square().mean().rsqrt(),
    "softmax of rows": lambda x, w: x + x.softmax(1),
    "gram": lambda x, w: x @ (x.flatten(0, 1).T @ x.flatten(0, 1)) / 300,
    "last row": lambda x, w: x + x[:, -1:],
    "flipped": lambda x, w: x + x.flip(0),
    "written up to a length": written_up_to_a_length,
    "written across": lambda x, w: (y := x.clone(), y[:, 0].add_(y[:, -1]))[0],
}


def shifted_loss(logits, labels, real):
    return F.cross_entropy(logits[:, :-1].reshape(-1, CLASSES), labels[:, 1:].reshape(-1))


def chosen(logits, labels, real):
    picked = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
    return (picked * (labels >= 0)).sum(1)


ENDS = {
    "mean": lambda logits, labels, real: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    "shifted": shifted_loss,
    "by token": lambda logits, labels, real: F.cross_entropy(logits.mT, labels, reduction="none"),
    "chosen": chosen,
    "pooled": lambda logits, labels, real: (logits * real[..., None]).sum(1),
    "first": lambda logits, labels, real: logits[:, 0],
    "last token": lambda logits, labels, real: logits[torch.arange(len(real)), real.cumsum(1).argmax(1)],
    "filled": lambda logits, labels, real: logits.masked_fill(~real[..., None], -9).amax(1),
}
READ_WHOLE = {
    "z-loss": lambda logits, labels, real: shifted_loss(logits, labels, real) + logits.square().mean(),
    "returned": lambda logits, labels, real: logits,
    "detached": lambda logits, labels, real: chosen(logits, labels, real) * logits.detach().std(),
    "inverse mask": lambda logits, labels, real: (logits * ~real[..., None]).sum(1),
}
MASKS = {
    "causal": lambda q, k, real, documents: (k <= q) & real,
    "both ways": lambda q, k, real, documents: real,
    "window": lambda q, k, real, documents: (k <= q) & (k > q - 5) & real,
    "band": lambda q, k, real, documents: ((k - q).abs() < 4) & real,
    "documents": lambda q, k, real, documents: (k <= q) & (documents == documents.mT) & real,
    "added": lambda q, k, real, documents: torch.where((k <= q) & real, 0.0, -torch.inf),
}
ODD_MASKS = {
    "prefix": lambda q, k, real, documents: ((k <= q) | (k < 3)) & real,
    "strictly causal": lambda q, k, real, documents: (k < q) & real,
    "dilated": lambda q, k, real, documents: ((k - q) % 2 == 0) & real,
    "lowest": lambda q, k, real, documents: torch.where((k <= q) & real, 0.0, torch.finfo().min),
    "penalty": lambda q, k, real, documents: torch.where(real, 0.0, -3.0),
}


def model_of(parts, mask, end):
    def function(table, projection, mixer, head, ids, labels, real, documents):
        x, keys = F.embedding(ids, table), torch.arange(ids.shape[1])
        visible = mask(keys[:, None], keys, real[:, None, None], documents[:, None, None])
        for part in parts:
            q, k, v = F.linear(x, projection).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            x = part(x + F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2).flatten(2), mixer)
        return end(F.linear(x, head), labels, real)

    sizes = (CLASSES, 3 * WIDTH, WIDTH, CLASSES)
    return Function(function, *(weight(size, WIDTH) * (1 + 4 * (i == 0)) for i, size in enumerate(sizes)))


def batch_of(pick, size, paddings):
    ids, (batch, length) = torch.randint(CLASSES, size), size
    right = torch.arange(length) < torch.randint(2, length + 1, (batch, 1))
    holes = (torch.rand(size) < 0.7).index_fill(1, torch.tensor([0, 1]), True)
    real = {"right": right, "left": right.flip(1), "holes": holes, "none": right | True}[
        pick.choice(paddings)
    ]
    is_labelled = real & (torch.rand(size) < pick.choice([0.5, 1])) | (real & (real.cumsum(1) == 2))
    is_labelled |= (torch.rand(size) < 0.1) & ("holes" in paddings and pick.random() < 0.3)
    return ids, ids.masked_fill(~is_labelled, -100), real, (torch.rand(size) < 0.15).cumsum(1)


def run(pick, model, paddings):
    compiled = torch.compile(model, backend="coda", options=in_float32(), dynamic=pick.random() < 0.7 or None)
    with recording() as report:
        # The first batch shows whether packing fires. Later ones may need the fallback.
        for size, kinds in (((3, 21), ["right"]), ((pick.choice([1, 4]), 37), paddings), ((5, 12), paddings)):
            for own in (kinds, paddings):
                inputs = batch_of(pick, size, own)
                expected = results(model, model, inputs)
                largest = {name: x.abs().max().item() for name, x in expected.items()}
                for name, actual in results(model, compiled, inputs).items():
                    torch.testing.assert_close(
                        actual, expected[name], rtol=0, atol=1e-4 * largest[name] + 1e-7
                    )
    return report


PADDINGS = ["right", "left", "holes", "none"]
ROUNDS = int(os.environ.get("CODA_RANDOM_PADDINGS", 1))


def nth(table, seed):
    return list(table.values())[seed % len(table)]


@pytest.mark.parametrize("seed", range(len(ENDS) * ROUNDS))
def test_rows_are_dropped(seed):
    pick = random.Random(seed)
    parts = [nth(ROW_WISE, seed), nth(ROW_WISE, seed + len(ENDS) + seed // len(ENDS))]
    report = run(pick, model_of(parts, nth(MASKS, seed), nth(ENDS, seed)), PADDINGS)
    assert "padding" in rules(report), report.declined


@pytest.mark.parametrize("seed", range(len(NEAR_MISSES) * ROUNDS))
def test_a_step_across_rows(seed):
    pick = random.Random(seed)
    end, mask = pick.choice(list(ENDS.values())), pick.choice(list(MASKS.values()))
    run(pick, model_of([nth(NEAR_MISSES, seed)], mask, end), PADDINGS)


@pytest.mark.parametrize("seed", range(len(READ_WHOLE) * ROUNDS))
def test_an_end_that_reads_padding(seed):
    pick = random.Random(seed)
    run(pick, model_of([ROW_WISE["mlp"]], pick.choice(list(MASKS.values())), nth(READ_WHOLE, seed)), PADDINGS)


@pytest.mark.parametrize("seed", range(len(ODD_MASKS) * ROUNDS))
def test_a_mask_that_makes_no_documents(seed):
    pick = random.Random(seed)
    run(pick, model_of([ROW_WISE["mlp"]], nth(ODD_MASKS, seed), pick.choice(list(ENDS.values()))), PADDINGS)


@pytest.mark.parametrize("name", ["two padded factors", "an overflow in a live row"])
def test_a_row_that_a_mask_hides_gets_no_other_rows_values(name):
    def function(w, x, real):
        y = F.scaled_dot_product_attention(*[F.linear(x, w)[:, None]] * 3, real[:, None, None])[:, 0]
        other = (
            (x * 2) * x.abs().sqrt() if "two" in name else ((x * 1e3).exp() * real[..., None]).clamp(max=2)
        )
        return (y * real[..., None]).sum(1), other.sum(1)

    real = torch.arange(20) < torch.tensor([[20], [5], [9]])
    model, inputs = (
        Function(function, weight(WIDTH, WIDTH)),
        (torch.randn(3, 20, WIDTH) * real[..., None], real),
    )
    with recording() as report:
        actual = results(model, torch.compile(model, backend="coda", options=in_float32()), inputs)
    torch.testing.assert_close(actual, results(model, model, inputs), rtol=1e-4, atol=1e-4)
    assert "padding" in rules(report)
