"""Which functions under `torch.compiler.disable` become operators of a prepared model, and which do not."""

import copy
import dataclasses
import functools
import gc
import itertools
import logging
import os
import sys
import weakref

import numpy as np
import pytest
import torch
from agreement import in_float32, results
from delta_rule import Kernel
from torch import nn
from torch._dynamo.utils import counters

import coda_compile
from coda_compile.ops import opaque

SIZES = [(2, 24), (3, 40), (4, 33)]
sine, times = Kernel(lambda x: [x.sin()]), Kernel(lambda x, y: [x * y])
times_cosine = Kernel(lambda x, y: [x * y.cos()])


def launched(function, *inputs):
    function[(1,)](*inputs, out=[result := torch.empty_like(inputs[0])])
    return result


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x := x.contiguous())
        return launched(sine, x)

    @staticmethod
    def backward(ctx, gradient):
        return launched(times_cosine, gradient.contiguous(), *ctx.saved_tensors)


class SineInScratch(Sine):
    """Its backward leaves its result in the tensor that it saved."""

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        times_cosine[(1,)](gradient.contiguous(), x, out=[x])
        return x


class SineInGradient(Sine):
    @staticmethod
    def backward(ctx, gradient):
        times_cosine[(1,)](gradient, *ctx.saved_tensors, out=[gradient])
        return gradient


class Exponential(torch.autograd.Function):
    """It saves its result."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(y := launched(Kernel(lambda x: [x.exp()]), x))
        return y

    @staticmethod
    def backward(ctx, gradient):
        return launched(times, gradient.contiguous(), *ctx.saved_tensors)


@torch.compiler.disable
def inner_forward(x):
    return launched(sine, x), None, x


@torch.compiler.disable
def inner_backward(gradient, x):
    return launched(times_cosine, gradient, x)


class TracedSine(torch.autograd.Function):
    """As fla's gated norm: Dynamo traces it, and only the launchers refuse."""

    @staticmethod
    def forward(ctx, x):
        y, _, x = inner_forward(x)
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, gradient):
        return inner_backward(gradient.contiguous(), *ctx.saved_tensors)


class FirstIsConstant(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return x + y

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.first, self.second = function, nn.Linear(16, 32), nn.Linear(32, 16)

    def forward(self, x):
        return self.second(self.function(self.first(x) * 0.5) * 2).square().mean()


def prepared(function):
    """The model, and an eager twin."""
    counters.clear()
    model = Model(function)
    return coda_compile.prepare(copy.deepcopy(model), in_float32()), model


def agree(model, eager, sizes=SIZES):
    for size in sizes:
        x = torch.randn(*size, 16)
        torch.testing.assert_close(results(model, model, [x]), results(eager, eager, [x]))


@functools.cache
def table(width):
    return torch.arange(width) / width


disable = torch.compiler.disable
kernel, in_scratch = disable(lambda x: Sine.apply(x)), disable(lambda x: SineInScratch.apply(x))
longer, pair = disable(lambda x: Sine.apply(x.repeat(1, 2, 1))), disable(lambda x: (Sine.apply(x), x.cos()))
KERNELS = {
    "saves its result": disable(lambda x: Exponential.apply(x)),
    "saves a part of its argument": disable(lambda x: Sine.apply(x[0]) + x),
    "has other sizes": lambda x: longer(x).tanh(),
    "has a result that is not used": lambda x: pair(x)[0],
    "gets no gradient": lambda x: FirstIsConstant.apply(kernel(x), x),
    "has one element": lambda x: x * kernel(x.mean().view(1)).sum(),
    "is called twice": lambda x: kernel(x) * kernel(x),
    "overwrites what it saved": in_scratch,
    "is in a traced function": lambda x: TracedSine.apply(x),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_kernel_joins_the_graph(name, without_codegen, caplog):
    with caplog.at_level(logging.INFO, "coda_compile"):
        agree(*prepared(KERNELS[name]), SIZES[1:])
    assert "in parts" not in caplog.text and counters["stats"]["unique_graphs"] == 1


def test_a_kernel_that_is_swapped_for_another(without_codegen):
    model, eager = prepared(kernel)
    agree(model, eager, SIZES[:1])
    model.function = eager.function = KERNELS["saves its result"]
    agree(model, eager, SIZES[:1])


def test_a_backward_that_overwrites_its_gradient_is_noticed_after_a_step_of_zeros(without_codegen):
    in_place = disable(lambda x: SineInGradient.apply(x))
    model, eager = prepared(lambda x: in_place(x) * 3 + in_place(x.cos()) * 3)
    (model(torch.randn(2, 24, 16)) * 0).backward()
    agree(model, eager, SIZES[:1])


def test_inductor_reuses_no_memory_that_a_kernel_needs_and_frees_all():
    other = KERNELS["saves its result"]
    model, eager = prepared(lambda x: other(kernel(x.tanh()) * 0.3).cos() + x)
    gc.collect()
    gc.disable()
    try:
        agree(model, eager)
        loss = model(torch.randn(2, 24, 16))
        assert len(opaque._tapes) == 2
        first = torch.autograd.grad(loss, model.first.weight)
        assert first[0].any() and not opaque._tapes
        model(torch.randn(2, 24, 16))
        assert not opaque._tapes
    finally:
        gc.enable()
    assert counters["stats"]["unique_graphs"] == 1


calls, seen, settings = 0, [], {"scale": 1.0}


def counts(x):
    global calls
    calls += 1
    return Sine.apply(x)


def with_a_helper(x):
    note(x.shape[0])
    return Sine.apply(x)


def note(value):
    seen.append(value)


def overwrites(x):
    return Sine.apply(x.mul_(2))


class Hoarding(Sine):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x
        return launched(sine, x)

    @staticmethod
    def backward(ctx, gradient):
        return launched(times_cosine, gradient.contiguous(), ctx.x)


BREAKS = {
    "reads a tensor's values": lambda x: x * Sine.apply(x[x > 0]).mean(),
    "launches no kernel of its own": eval("lambda x: x.sin()", {}),  # generated code has no module
    "writes to an argument": overwrites,
    "not by save_for_backward": lambda x: Hoarding.apply(x),
    "not among its arguments": lambda x, y=torch.randn(32): Sine.apply(x) * y,  # noqa: B008
    "again for each size": lambda x: Sine.apply(x) / len(range(x.shape[1])),
    "compiled extension": lambda x: Sine.apply(x) * bool(x.data_ptr()),
}


@pytest.mark.parametrize("reason", BREAKS)
def test_any_other_function_stays_a_break(reason, without_codegen, caplog):
    with caplog.at_level(logging.INFO, "coda_compile"):
        agree(*prepared(disable(BREAKS[reason])), SIZES[:1])
    assert reason in caplog.text


half = np.float64(0.5)
of_a_float = disable(lambda x, scale: Sine.apply(x) * (scale if not torch.is_tensor(scale) else 0))
with_a_copy = disable(lambda x: (Sine.apply(x), x.contiguous()))
by_strides = disable(lambda x, step: Sine.apply(x.as_strided([8], [step])))
ARGUMENTS = {
    "told the strides": lambda x: x * by_strides(y := x[0, 0, ::4], y.stride(0)).sum(),
    "or a copy of it": lambda x: x * with_a_copy(x[..., :16])[1].view(-1).mean(),
    "a value of NumPy's": lambda x: of_a_float(x, half),
}


@pytest.mark.parametrize("reason", ARGUMENTS)
def test_an_argument_that_an_operator_would_change_stays_a_break(reason, without_codegen, caplog):
    with caplog.at_level(logging.INFO, "coda_compile"):
        agree(*prepared(ARGUMENTS[reason]), SIZES[:1])
    assert reason in caplog.text


def test_side_effects_happen_once_in_each_step(without_codegen, capsys):
    this, prints = sys.modules[__name__], lambda x: print("called") or Sine.apply(x)
    counting, noting, printing = map(disable, (counts, with_a_helper, prints))
    for function in (lambda x: counting(x) * this.calls, noting, printing):
        model, _ = prepared(function)
        losses = [model(torch.ones(2, 24, 16)) for _ in range(2)]
        assert (losses[0] != losses[1]) == (function not in (noting, printing))
    assert (calls, seen, capsys.readouterr().out) == (2, [2, 2], "called\n" * 2)


@dataclasses.dataclass(slots=True)
class Tally:
    count: int = 0


def test_state_without_a_dictionary_changes_once(without_codegen, capfd):
    tally, array, numbers = Tally(), np.zeros(1), itertools.count()
    gone = [weakref.proxy(nn.Identity())]

    def in_a_slot(x):
        tally.count += 1
        return Sine.apply(x)

    functions = (
        in_a_slot,
        lambda x: array.fill(array[0] + 1) or Sine.apply(x),
        lambda x: Sine.apply(x) * next(numbers),
        lambda x: Sine.apply(x) * os.write(1, b"."),
        lambda x: Sine.apply(x) * len(gone),
    )
    for function in functions:
        prepared(disable(function))[0](torch.ones(2, 24, 16))
    assert (tally.count, array[0], next(numbers), capfd.readouterr().out) == (1, 1, 1, ".")


def test_state_that_the_model_has_just_set_is_seen(without_codegen):
    scaled = disable(lambda x: Sine.apply(x) * settings["scale"])

    def function(x):
        settings["scale"] = 3.0
        y = scaled(x)
        settings["scale"] = 1.0
        return y

    agree(*prepared(function), SIZES[:1])


def test_a_memo_keeps_no_fake_tensor(without_codegen):
    agree(*prepared(disable(lambda x: Sine.apply(x) * table(x.shape[-1]))), SIZES[:2])


copying = torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x)


def test_hooks_that_copy_what_is_saved_and_come_after_the_compile(without_codegen):
    agree(*(models := prepared(kernel)), SIZES[:1])
    with copying:
        agree(*models, SIZES[:1])


def test_such_hooks_within_the_model(without_codegen):
    def doubled(x):
        return kernel(x * 2)

    def function(x):
        with copying:
            return doubled(x)

    agree(*prepared(function), SIZES[:1])


def test_a_kernel_that_overwrites_its_argument_unseen_is_named(without_codegen):
    def in_place(x):
        sine[(1,)](x, out=[x])
        return x * 2

    with pytest.raises(RuntimeError, match=r"in_place wrote to an argument.*`reason`"):
        prepared(disable(in_place))[0](torch.randn(2, 24, 16))
    agree(*prepared(disable(in_place, reason="it works in place")), SIZES[:1])
