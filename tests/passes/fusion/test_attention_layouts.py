"""cuDNN's attention gets the layouts that its cached backward plans were made for."""

import pytest
import torch
from agreement import check, fusions
from rotations import attention, by_halves, causal, half_split, inputs

aten = torch.ops.aten


@pytest.fixture
def backward_strides():
    """Runs cuDNN's operators on the CPU, and collects the strides of each backward call's tensors."""
    seen = []

    def forward(q, k, v, *settings):
        result, statistic = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
        seed = torch.zeros((), dtype=torch.int64)
        laid_out = torch.empty_like(q).copy_(result), statistic.contiguous()[..., None]
        return *laid_out, None, None, q.shape[2], k.shape[2], seed, seed.clone(), None

    def backward(gradient, q, k, v, result, statistic, *settings):
        strides = {"gradient": gradient.stride(), "q": q.stride(), "result": result.stride()}
        seen.append(strides | {"dropout": str(settings[7])})
        gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            gradient, q, k, v, result, statistic[..., 0], 0.0, True
        )
        return tuple(torch.empty_like(x).copy_(dx) for x, dx in zip((q, k, v), gradients))

    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_cudnn_attention", forward, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention_backward", backward, "CPU")
        yield seen


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_result_that_the_caller_gets_in_another_layout(backward_strides, dynamic):
    def cudnn(q, k, v):
        return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.0, True)[0]

    report = check(attention(by_halves, attend=cudnn), *inputs(), compile={"dynamic": dynamic or None})
    assert fusions(report, "forward", "cat")
    *_, eager, ours = backward_strides
    assert ours["q"] != eager["q"]
    assert ours["result"] == ours["gradient"] == ours["q"]
    assert (eager["dropout"], ours["dropout"]) == ("0.0", "-0.0")


@pytest.mark.gpu
def test_two_layouts_of_the_same_sizes_in_one_process():
    for rotate in (half_split, by_halves, half_split):
        torch.compiler.reset()  # cuDNN keeps its plans; the repeat would otherwise report nothing.
        assert fusions(check(attention(rotate), *inputs(), device="cuda"), "forward", "cat")


@pytest.mark.gpu
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_plan_that_eager_made_for_another_gradient_is_not_ours(is_transposed):
    """Eager's `by_halves` has a head-major q, and so meets no plan of `half_split`. Ours has not."""

    def transposed(q, k, v):
        return causal(q, k, v).transpose(1, 2).contiguous()

    earlier, later = (causal, transposed) if is_transposed else (transposed, causal)
    given = inputs(length=56 + 16 * is_transposed)
    check(attention(half_split, attend=earlier), *given, device="cuda")
    torch.compiler.reset()
    assert fusions(check(attention(by_halves, attend=later), *given, device="cuda"), "forward", "cat")
