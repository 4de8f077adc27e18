"""A dense mask is dropped only if it is fixed and exactly causal."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, rules, weight
from language_models import LAYERS, Loss, causal_model, tokens

pytestmark = pytest.mark.usefixtures("without_codegen")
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
    report = check(*attention(mask))
    assert "causal" not in rules(report)
    assert any(reason in declined.reason for declined in report.declined)
