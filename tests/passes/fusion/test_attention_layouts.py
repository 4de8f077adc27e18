"""cuDNN's attention gets the layouts that its cached backward plans were made for."""

import pytest
import torch
import torch.nn.functional as F
from agreement import check, fusions, options_for, recording, weight
from rotations import attention, by_halves, causal, half_split, inputs
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usefixtures("without_flash")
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


def test_under_dropout_both_passes_take_a_key_that_is_not_eagers(backward_strides):
    def cudnn(q, k, v):
        return aten._scaled_dot_product_cudnn_attention(q, k, v, None, True, 0.125, True)[0]

    check(attention(by_halves, attend=cudnn), *inputs())
    *_, eager, ours = backward_strides
    assert ours["gradient"] == ours["q"]
    assert 0 < float(eager["dropout"]) - float(ours["dropout"]) < 1e-8


@pytest.mark.gpu
@pytest.mark.parametrize("dropout", [0.1, 0.125, 0.5])
def test_two_gradient_layouts_under_dropout(dropout):
    """Whatever the mask, attention is linear in its values, so `<dV, V> = <dO, O>` in each head."""

    def function(x, w, first, second):
        q = by_head(F.silu(x @ w))
        results = [
            F.scaled_dot_product_attention(q, q, by_head(v), dropout_p=dropout) for v in (first, second)
        ]
        return results[0].transpose(1, 2).flatten(2), results[1].flatten(0, 1)

    def by_head(x):
        return x.unflatten(-1, (4, 64)).transpose(1, 2)

    x, *values = (torch.randn(2, 384, 256, device="cuda").bfloat16().requires_grad_() for _ in range(3))
    w = weight(256, 256).to("cuda", torch.bfloat16)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), recording() as report:
        outputs = torch.compile(function, backend="coda", options=options_for("cuda"))(x, w, *values)
        torch.autograd.backward(outputs, [y.detach().clone() for y in outputs])
    for v, y in zip(values, (by_head(outputs[0]), outputs[1].unflatten(0, (2, 4)))):
        products = by_head(v.grad.float() * v).sum((2, 3)), y.float().square().sum((2, 3))
        torch.testing.assert_close(*products, rtol=0.02, atol=0)
    assert report.fusions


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
