"""Reductions that end an epilogue."""

import pytest
import torch
from agreement import Function, check, fusions, options_for, weight

from benchmarks.harness import standalone
from coda_compile.ops.short_sum import short_sum

# Each way to use two sums of a square result, and how many partial sums the launch then stores.
USES = {
    "rows": (lambda x, y: x.sum(1) + y.sum(1), 1),
    "columns": (lambda x, y: x.sum(0) + y.sum(0), 1),
    "a row and a column": (lambda x, y: x.sum(0) + y.sum(1), 2),
    "broadcast": (lambda x, y: x.sum(1) + y.sum(1, keepdim=True), 2),
    "weighted": (lambda x, y: torch.add(x.sum(1), y.sum(1), alpha=3), 2),
    "a mean": (lambda x, y: x.sum(1) + y.mean(1), 2),
    "used again": (lambda x, y: ((first := x.sum(1)) + y.sum(1)) * first, 2),
}


@pytest.mark.parametrize("name", USES)
def test_only_sums_that_are_just_added_share_an_output(name):
    use, outputs = USES[name]

    def function(a, b):
        product = a @ b
        return use(product.tanh(), product.abs())

    arguments = torch.randn(64, 64), torch.randn(64, 64) / 8
    fused = standalone.fuse(function, *arguments)
    assert sum(output.traits.operator == "sum" for output in fused.program.outputs) == outputs
    torch.testing.assert_close(fused(*arguments), function(*arguments), rtol=1e-5, atol=1e-3)


BF16, FLOAT = torch.bfloat16, torch.float32
# Each way to end in column sums, the types that the launch then stores, and whether only views follow it.
ENDINGS = {
    "a sum": (lambda x: x.sum(0), [FLOAT], True),
    "a cast": (lambda x: x.sum(0, keepdim=True).view(8, 8).to(BF16), [BF16], True),
    "a narrow sum": (lambda x: x.to(BF16).sum(0), [BF16], True),
    "turned heads": (lambda x: x.view(-1, 4, 16).transpose(1, 2).sum(0), [FLOAT], True),
    "a cast of two": (lambda x: (x.sum(0) + x.abs().sum(0)).to(BF16), [BF16], True),
    "both types": (lambda x: ((total := x.sum(0)), total.to(BF16)), [FLOAT], False),
    "an integer": (lambda x: (x > 0).float().sum(0).long(), [FLOAT], False),
    "a mean": (lambda x: x.mean(0).to(BF16), [FLOAT], False),
    "over heads too": (lambda x: x.view(-1, 4, 16).sum((0, 1)).to(BF16), [FLOAT], False),
}


@pytest.mark.parametrize("name", ENDINGS)
def test_the_launch_finishes_column_sums(name):
    ending, stored, is_all = ENDINGS[name]

    def function(a, b):
        return ending((a @ b).relu())

    # Small integers, whose sums are exact in any order.
    arguments = torch.randint(-1, 2, (300, 16)).float(), torch.randint(-1, 2, (16, 64)).float()
    fused = standalone.fuse(function, *arguments)
    outputs = [(output.kind, getattr(torch, output.dtype)) for output in fused.program.outputs]
    assert outputs == [("column_sum", dtype) for dtype in stored]
    arithmetic = [x for x in fused._graph.graph.nodes if any(k in x.name for k in ("sum", "div", "convert"))]
    assert (not arithmetic) == is_all
    torch.testing.assert_close(fused(*arguments), function(*arguments))


def test_biases_with_equal_gradients_get_memory_of_their_own(device):
    def function(first, second, first_bias, second_bias, x):
        return (x @ first + first_bias + second_bias).tanh() @ second

    # Autograd copies a tensor that it gets twice, but not two views of one.
    model = Function(function, weight(64, 64), weight(64, 64), torch.zeros(64), torch.zeros(1, 64))
    x = torch.randn(96, 64)
    assert fusions(check(model, x, device=device), "backward", "sum")
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    model.zero_grad()
    compiled(x.to(device, BF16)).sum().backward()
    once = model.weights[2].grad.clone()
    compiled(x.to(device, BF16)).sum().backward()
    assert all(torch.equal(bias.grad.flatten(), 2 * once) for bias in model.weights[2:])


@pytest.mark.parametrize(("rows", "width", "is_short"), [(64, 1024, True), (8192, 2**17, False)])
def test_only_our_own_short_sums_are_kept_whole(rows, width, is_short):
    def function(a, b, other):
        return (a @ b).relu().sum(1), other.sum(0)

    graph = standalone.fuse(function, torch.empty(rows, 8), torch.empty(8, width), torch.empty(64, 64))._graph
    sums = [node.target for node in graph.graph.nodes if "sum" in node.name]
    plain = torch.ops.aten.sum.dim_IntList
    assert sums == [short_sum if is_short else plain, plain]
