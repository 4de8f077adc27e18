"""Inputs and outputs that are overwritten between the forward and the backward pass."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    assert_close_enough,
    fusions,
    in_float32,
    options_for,
    recording,
    results,
    rules,
    weight,
)
from torch._inductor.utils import run_and_get_code

ROWS, WIDTH = 48, 64


def normed(x):
    """On a GPU, eager's `F.rms_norm` would keep its input, and nobody may overwrite that."""
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


# Eager keeps nothing of `state`, so a model may update it. Each with the rule that reads it in backward.
READERS = {
    "bias": ("adjoint", lambda w, v, x, state: F.silu(F.linear(normed(x @ v), w, state[0]))),
    "norm's bias": ("shift", lambda w, v, x, state: F.gelu((F.layer_norm(x @ v, (WIDTH,)) + state[0]) @ w)),
    "activation": ("recompute", lambda w, v, x, state: (state * 2).tanh() @ w + x @ v),
    "head's bias": (
        "loss",
        lambda w, v, x, state: F.cross_entropy(F.linear(x @ v, w, state[0]), torch.arange(ROWS)),
    ),
}


@pytest.mark.parametrize(
    ("name", "needs_gradient"), [*((name, False) for name in READERS), ("activation", True)]
)
def test_an_input_that_the_forward_pass_overwrites(name, needs_gradient):
    rule, read = READERS[name]

    def function(w, v, x, state):
        result = read(w, v, x, state)
        state.mul_(-3)
        return result

    model = Function(function, weight(WIDTH, WIDTH), weight(WIDTH, WIDTH))
    inputs = [torch.randn(ROWS, WIDTH, requires_grad=wanted) for wanted in (True, needs_gradient)]

    def run(call):
        return results(model, lambda x, state: (call(x, state := state.clone()), state), inputs)

    compiled = torch.compile(model, backend="coda", options=in_float32(low_memory_loss=True))
    with recording() as report:
        torch.testing.assert_close(run(compiled), run(model), rtol=1e-4, atol=1e-4)
    assert rule in rules(report)


@torch.library.custom_op("tests::negate", mutates_args=("value",))
def negate(value: torch.Tensor) -> None:
    value.data.neg_()


WRITES = {
    "in place": lambda x: x.detach().mul_(-3),
    "through data": lambda x: x.data.mul_(-3),
    "foreach": lambda x: torch._foreach_mul_([x.data], -3),
    "a library operator": lambda x: negate(x.data),
}


@pytest.mark.parametrize("name", READERS)
def test_an_input_that_is_overwritten_before_the_backward_pass(name):
    rule, read = READERS[name]
    model = Function(read, weight(WIDTH, WIDTH), weight(WIDTH, WIDTH))
    inputs = [torch.randn(ROWS, WIDTH, requires_grad=True), torch.randn(ROWS, WIDTH)]
    compiled = torch.compile(model, backend="coda", options=in_float32(low_memory_loss=True))

    def then_write(x, state, write):
        result = compiled(x, state := state.clone())
        write(state)
        return result

    with recording() as report:
        for write in WRITES.values():
            actual = results(model, lambda *xs, write=write: then_write(*xs, write), inputs)
            torch.testing.assert_close(actual, results(model, model, inputs), rtol=1e-4, atol=1e-4)
    assert rule in rules(report)


def test_saved_biases_are_copied_by_one_kernel(device):
    def function(w, v, first, second, x, y):
        return F.silu(F.linear(normed(x), w, first)) + F.silu(F.linear(normed(y), v, second))

    model = Function(function, weight(WIDTH, WIDTH), weight(WIDTH, WIDTH), *torch.randn(2, WIDTH))
    inputs = [torch.randn(ROWS, WIDTH).to(device, torch.bfloat16).requires_grad_() for _ in range(2)]
    compiled = torch.compile(model.to(device, torch.bfloat16), backend="coda", options=options_for(device))
    with recording():
        output, (code,) = run_and_get_code(compiled, *inputs)
    biases = [x for x in output.grad_fn.saved_tensors if x.numel() == WIDTH and x.is_floating_point()]
    assert len(biases) == 2
    assert not {bias.data_ptr() for bias in biases} & {bias.data_ptr() for bias in model.weights}
    assert device == "cpu" or len(re.findall(r"triton_for_fused\w*\.run", code)) == 1


def pre_activation(w, v, x):
    z = F.linear(x, w)
    return F.linear(z.relu(), v), z


def logits(w, v, x):
    z = F.linear(normed(x), w)
    return F.cross_entropy(z.float().flatten(0, 1), torch.arange(ROWS, device=x.device)), z


def stream(w, v, x):
    hidden = x + F.linear(x, w)
    return F.linear(normed(hidden), v).tanh(), hidden.transpose(0, 1)


def keys(w, v, x):
    q, k = (F.linear(x, each).unflatten(2, (-1, 32)).transpose(1, 2) for each in (w, v[:32]))
    repeated = k[:, :, None].expand(2, 1, 2, ROWS // 2, 32).reshape(q.shape)
    mask = torch.ones(ROWS // 2, ROWS // 2, dtype=torch.bool, device=x.device).tril()
    return F.scaled_dot_product_attention(q, repeated.contiguous(), repeated.contiguous(), mask), k


@pytest.mark.parametrize("function", [pre_activation, logits, stream, keys])
def test_an_output_that_the_caller_overwrites(function, device):
    model = Function(function, weight(WIDTH, WIDTH), weight(WIDTH, WIDTH)).to(device, torch.bfloat16)
    x = torch.randn(2, ROWS // 2, WIDTH).to(device, torch.bfloat16).requires_grad_()
    compiled = torch.compile(model, backend="coda", options=options_for(device))

    def then_write(x):
        kept, changed = compiled(x)
        changed.data.sub_(1)
        return kept

    wide = copy.deepcopy(model).float()
    with recording() as report:
        actual = results(model, then_write, [x])
    eager, exact = (results(m, lambda x, m=m: m(x)[0], [x.to(m.weights[0])]) for m in (model, wide))
    assert_close_enough(actual, eager, exact)
    assert fusions(report, "forward")
