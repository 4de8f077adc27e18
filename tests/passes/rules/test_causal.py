"""A dense mask is dropped only if it is exactly causal whatever the inputs are."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, in_float32, recording, rules, weight
from language_models import LAYERS, Loss, causal_model, tokens

pytestmark = pytest.mark.usefixtures("without_codegen", "without_flash")
LENGTH = 24


def lower():
    return torch.ones(LENGTH, LENGTH, dtype=torch.bool).tril()


def changed_in_place(x):
    mask = lower()
    mask[5, 0] = False
    return mask


def attention(mask):
    def function(w, x):
        heads = F.linear(x, w).unflatten(2, (2, 32)).transpose(1, 2)
        return F.scaled_dot_product_attention(heads, heads, heads, mask(x))

    return Function(function, weight(64, 64)), torch.randn(2, LENGTH, 64)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_mask_that_transformers_builds(checkpointed, device):
    model = causal_model("Llama", attn_implementation="sdpa")
    if checkpointed:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.disable_input_require_grads()
    report = check(Loss(model.train()), tokens(), device=device, min_rows=1)
    assert rules(report).count("causal") == LAYERS
    # The copies of the key and value heads went with the mask.
    assert not any("clone" in leftover.ops for leftover in report.leftovers if not leftover.kernel)


def test_an_additive_mask():
    model, x = attention(
        lambda x: torch.zeros(LENGTH, LENGTH, dtype=x.dtype).masked_fill(~lower(), -torch.inf)
    )
    assert "causal" in rules(check(model, x))


def test_a_mask_without_which_the_result_is_laid_out_otherwise():
    # With three dimensions, it keeps the call from the flash kernel.
    assert "causal" in rules(check(*attention(lambda x: lower()[None])))


def test_the_rule_can_be_turned_off():
    assert "causal" not in rules(check(*attention(lambda x: lower()), disable=["causal"]))


@pytest.mark.parametrize(
    ("mask", "reason"),
    [
        (lambda x: lower().triu(-8), "not exactly causal"),
        (lambda x: lower() & (x[:, None, None, :, 0] > -100), "input's values"),
        (lambda x: lower() & (torch.rand(LENGTH) < 2), "made with rand"),
        (changed_in_place, "changed in place"),
    ],
    ids=["window", "padding", "random", "changed"],
)
def test_any_other_mask_stays(mask, reason):
    report = check(*attention(mask), disable=["masks"])
    assert "causal" not in rules(report)
    assert any(reason in declined.reason for declined in report.declined)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_changing_batches_and_lengths(family, device):
    sizes = iter([(2, 72), (3, 40), (4, 56)])
    model = Loss(causal_model(family, attn_implementation="sdpa"))
    report = check(model, lambda: tokens(*next(sizes)), device=device, draws=3)
    # Once for the first sizes, and once for all others.
    assert rules(report).count("causal") == 2 * LAYERS


def rows(n):
    return torch.arange(n)[:, None]


def ones(n):
    return torch.ones(n, n, dtype=torch.bool)


CAUSAL = {
    "compared": lambda x, n: rows(n) >= torch.arange(n),
    "offset": lambda x, n: torch.arange(5, n + 5)[None] < torch.arange(n).view(n, 1) + 6,
    "transposed": lambda x, n: ones(n).triu().T,
    "negated": lambda x, n: ~x.new_ones(n, n, dtype=torch.bool).triu(1),
    "additive": lambda x, n: torch.full((n, n), -torch.inf).triu(1).repeat(2, 1, 1, 1),
    "scaled": lambda x, n: (1.0 - ones(n).tril().float()) * torch.finfo(torch.float32).min,
    "chosen": lambda x, n: torch.where(ones(n).tril(), torch.tensor(0.0), -torch.inf),
    "cut from a larger one": lambda x, n: ones(n + 8).tril()[3 : n + 3, 3 : n + 3],
    "counted": lambda x, n: torch.ones(n, dtype=torch.long).cumsum(0) <= rows(n) + 1,
}
# All are causal at the length that is compiled, or near misses at any.
NOT_CAUSAL = {
    "long window": lambda x, n: ones(n).tril().triu(-LENGTH),
    "long chunks": lambda x, n: ones(n).tril() & (rows(n) // LENGTH == torch.arange(n) // LENGTH),
    "late restart": lambda x, n: ones(n).tril() & ((part := (rows(n) == LENGTH).cumsum(0)) == part.T),
    "rounded positions": lambda x, n: rows(n).bfloat16() >= torch.arange(n).bfloat16(),
    "narrow positions": lambda x, n: rows(n).to(torch.int8) >= torch.arange(n),
    "positions that wrap": lambda x, n: rows(n).int() * 2**26 >= torch.arange(n).int() * 2**26,
    "long positions that wrap": lambda x, n: rows(n) * 2**58 >= torch.arange(n) * 2**58,
    "one ahead": lambda x, n: ones(n).tril(1),
    "cut off centre": lambda x, n: ones(n + 8).tril()[4 : n + 4, 3 : n + 3],
    "upper": lambda x, n: ones(n).tril().T,
    "prefix": lambda x, n: ones(n).tril() | (torch.arange(n) < 2),
    "one sample sees all": lambda x, n: ones(n).tril() | (torch.arange(2) == 1)[:, None, None, None],
    "finite penalty": lambda x, n: torch.full((n, n), -10.0).triu(1),
    "ones and zeros": lambda x, n: ones(n).tril().float(),
}


@pytest.mark.parametrize("name", [*CAUSAL, *NOT_CAUSAL])
def test_a_mask_is_judged_for_every_length(name):
    model, x = attention(lambda x: (CAUSAL | NOT_CAUSAL)[name](x, x.shape[1]))
    torch._dynamo.mark_dynamic(x, 1)
    compiled = torch.compile(model, backend="coda", options=in_float32())
    with recording() as report, torch.no_grad():
        for inputs in (x, torch.randn(2, 300, 64)):
            torch.testing.assert_close(compiled(inputs), model(inputs), rtol=1e-4, atol=1e-4)
    assert rules(report).count("causal") == (name in CAUSAL)


def test_a_window_that_covers_a_fixed_length():
    model, x = attention(lambda x: lower().triu(1 - LENGTH))
    compiled = torch.compile(model, backend="coda", options=in_float32())
    with recording() as report, torch.inference_mode():
        torch.testing.assert_close(compiled(x), model(x))
    assert "causal" in rules(report)


@torch.library.custom_op("tests::show_all", mutates_args=("mask",))
def show_all(mask: torch.Tensor) -> None:
    mask.fill_(True)


WRITES = {
    "through data": lambda mask: mask.data[:, :8].fill_(True),
    "foreach": lambda mask: torch._foreach_add_([mask], True),
    "a library operator": show_all,
    "an out argument": lambda mask: torch.logical_or(mask, mask.T.clone(), out=mask.data),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_mask_that_is_written_behind_its_version_counter(name):
    def written(x):
        WRITES[name](mask := lower())
        return mask

    assert "causal" not in rules(check(*attention(written)))


def test_one_query_head_against_repeated_keys():
    def function(w, x):
        heads = F.linear(x, w).unflatten(2, (2, 32)).transpose(1, 2)
        k, v = (y[:, :, None].expand(2, 2, 2, LENGTH, 32).reshape(2, 4, LENGTH, 32) for y in (heads, -heads))
        return F.scaled_dot_product_attention(heads[:, :1], k, v, lower())

    assert "causal" in rules(check(Function(function, weight(64, 64)), torch.randn(2, LENGTH, 64)))
