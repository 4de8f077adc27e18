"""What replaces a call of attention behaves as that call does, in more than its values."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, in_float32, options_for, recording, rules, weight
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

pytestmark = pytest.mark.usefixtures("without_flash")
attend = F.scaled_dot_product_attention
interpreted = pytest.mark.usefixtures("without_codegen")
LENGTH = 40


def heads(*sizes):
    return torch.randn(*sizes or (2, 2, LENGTH, 16))


def real_tokens(*lengths, length=LENGTH):
    return torch.arange(length) < torch.tensor(lengths)[:, None]


def causal(x):
    positions = torch.arange(x.shape[-2], device=x.device)
    return positions[:, None] >= positions


def padded_and_causal(x, real):
    return attend(x, x, x, real[:, None, None]) + attend(x, x, x, causal(x))


def in_forward_mode(x, real):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(padded_and_causal(forward_ad.make_dual(x, x.cos()), real)).tangent


TRANSFORMS = {
    "dual tensors": in_forward_mode,
    "jvp": lambda x, real: torch.func.jvp(lambda x: padded_and_causal(x, real), (x,), (x.cos(),)),
    "grad": torch.func.grad(lambda x, real: padded_and_causal(x, real).square().sum()),
    "vmap": lambda x, real: torch.func.vmap(padded_and_causal)(x[:, None], real[:, None]),
}


@interpreted
@pytest.mark.parametrize("name", TRANSFORMS)
def test_forward_mode_and_torch_func(name):
    inputs = heads(), real_tokens(LENGTH, 9)
    with sdpa_kernel(SDPBackend.MATH), recording() as report:
        compiled = torch.compile(TRANSFORMS[name], backend="coda", options=in_float32())
        torch.testing.assert_close(compiled(*inputs), TRANSFORMS[name](*inputs), rtol=1e-5, atol=1e-5)
    assert sum("forward mode or torch.func" in entry.reason for entry in report.declined) == 2


@pytest.fixture(autouse=True)
def order_of_kernels():
    """`sdpa_kernel` does not put all of it back."""
    order = torch._C._get_sdp_priority_order()
    yield
    torch._C._set_sdp_priority_order(order)


CHOICES = {
    "math": ([SDPBackend.MATH], False, False),
    "math first": ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], True, False),
    "flash among others": ([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], False, True),
}


@interpreted
@pytest.mark.parametrize("name", CHOICES)
@pytest.mark.parametrize("is_inside", [False, True])
def test_the_users_choice_of_kernel(name, is_inside):
    kernels, set_priority, skips_blocks = CHOICES[name]

    def function(w, x, real):
        x = x @ w
        if is_inside:
            with sdpa_kernel(kernels, set_priority=set_priority):
                x = attend(x, x, x, real[:, None, None])
        return attend(x, x, x, real[:, None, None])

    everywhere = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH] if is_inside else kernels
    with sdpa_kernel(everywhere, set_priority=set_priority):
        report = check(Function(function, weight(16, 16)), heads(), real_tokens(LENGTH, 9))
    assert rules(report).count("masks") == skips_blocks + is_inside
    assert any("sdpa_kernel" in entry.reason for entry in report.declined) != skips_blocks


@interpreted
def test_a_compile_leaves_the_order_of_kernels_as_it_was():
    order = torch._C._get_sdp_priority_order()
    with sdpa_kernel(SDPBackend.MATH):
        report = check(Function(lambda w, x: attend(x @ w, x, x, causal(x)), weight(16, 16)), heads())
    assert "causal" in rules(report)
    assert torch._C._get_sdp_priority_order() == order


def test_a_cached_graph_does_not_outlive_the_choice_of_kernel():
    def function(x, real):
        return attend(x, x, x, real[:, None, None])

    for kernel in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        torch.compiler.reset()
        compiled, inputs = (
            torch.compile(function, backend="coda", options=in_float32()),
            (heads(), real_tokens(7, 9)),
        )
        with sdpa_kernel(kernel):
            compiled(*inputs)
            with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
                compiled(*inputs)
        assert any(x.name == "coda::masked_attention" for x in profiler.events()) == (
            kernel != SDPBackend.MATH
        )


@interpreted
@pytest.mark.parametrize("rule", ["masks", "causal"])
def test_a_view_that_counts_on_the_results_strides(rule, device):
    def function(w, x, real):
        q, k, v = (x @ w).chunk(3, -1)
        return attend(q, k, v, real[:, None, None] if rule == "masks" else causal(q)).view(4, LENGTH, 16)

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        report = check(Function(function, weight(16, 48)), heads(), real_tokens(LENGTH, 9), device=device)
    assert rule in rules(report)


@interpreted
def test_a_mask_that_the_model_changes_between_layers(device):
    def function(w, x, real, kept):
        mask, x = real[:, None, None].clone(), x @ w
        x = attend(x, x, x, mask)
        mask &= kept[:, None, None]
        return attend(x, x, x, mask)

    masks = real_tokens(LENGTH, 20), real_tokens(9, LENGTH)
    assert (
        rules(check(Function(function, weight(16, 16)), heads(), *masks, device=device)).count("masks") == 2
    )


PARTS_OF_A_BUFFER = {
    "whole": lambda buffer: buffer[:2, 0],
    "with gaps": lambda buffer: buffer[::2, 0],
    "expanded": lambda buffer: buffer[:1, 0].expand(2, -1),
}


@pytest.mark.parametrize("part", PARTS_OF_A_BUFFER)
def test_a_mask_that_the_caller_overwrites_before_the_backward_pass(part, device):
    x = heads().to(device, torch.bfloat16).requires_grad_()

    def function(real):
        return attend(x, x, x, real[:, None, None])

    def gradient(call):
        buffer = real_tokens(30, 9, 20, 5)[:, None].to(device)
        result = call(PARTS_OF_A_BUFFER[part](buffer))
        buffer.fill_(True)
        return torch.autograd.grad(result.float().square().sum(), x)[0].float()

    with recording() as report:
        ours = gradient(torch.compile(function, backend="coda", options=options_for(device)))
    assert (ours - gradient(function)).norm() < 0.02 * ours.norm()
    assert "masks" in rules(report)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.dropout, self.scale = nn.Linear(16, 32), 0.0, 0.3

    def forward(self, x, real):
        x = self.project(x).unflatten(-1, (2, 16)).transpose(1, 2)
        return attend(x, x, x, real[:, None, None], dropout_p=self.dropout, scale=self.scale)


@interpreted
def test_floats_under_dynamic_shapes():
    report = check(Attention(), heads(3, LENGTH, 16), real_tokens(LENGTH, 9, 5), compile={"dynamic": True})
    assert "masks" in rules(report)
    assert not [entry.reason for entry in report.declined if "mask" in entry.reason]


EXPANDED_QUERIES = {
    "over the batch": lambda w, x: w[None, :, :8].expand(len(x), -1, -1, -1),
    "over the heads": lambda w, x: x[:, :1].expand(-1, 2, -1, -1),
    "over the length": lambda w, x: x[:, :, :1].expand(-1, -1, x.shape[2], -1),
}


@interpreted
@pytest.mark.parametrize("name", EXPANDED_QUERIES)
def test_an_expanded_query_at_three_sizes(name, device):
    def function(w, batch):
        x, real = batch
        return attend(EXPANDED_QUERIES[name](w, x), x, x, real[:, None, None])

    sizes = iter([(2, 40), (3, 150), (5, 56)])

    def batch():
        count, length = next(sizes)
        return heads(count, 2, length, 16).requires_grad_(), real_tokens(*range(9, 9 + count), length=length)

    assert (
        rules(check(Function(function, heads(2, 16, 16)), batch, device=device, draws=3)).count("masks") == 2
    )


def test_one_head_of_keys_that_is_saved_for_all_at_three_sizes(device):
    def function(w, batch):
        x, real = batch
        q, k = (y.unflatten(2, (2, 16)).transpose(1, 2) for y in (x @ w, F.linear(x, w)))
        k = k[:, :1, None].expand(-1, 1, 2, -1, -1).flatten(1, 2)
        return attend(q, k, k.cos(), real[:, None, None])

    sizes = iter([(2, 40), (3, 150), (5, 56)])

    def batch():
        count, length = next(sizes)
        return heads(count, length, 32).requires_grad_(), real_tokens(*range(9, 9 + count), length=length)

    assert "masks" in rules(check(Function(function, weight(32, 32)), batch, device=device, draws=3))


def with_repeated_heads(wq, wk, wv, x):
    def repeated(y):
        return y[:, :, None].expand(-1, -1, 4, -1, -1).reshape(len(y), 8, *y.shape[2:])

    q, k, v = ((x @ w).unflatten(2, (count, -1)).transpose(1, 2) for w, count in ((wq, 8), (wk, 2), (wv, 2)))
    return attend(q, repeated(k), repeated(v), causal(q))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kernels", "key_size"),
    [
        ([SDPBackend.EFFICIENT_ATTENTION], 64),
        ([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH], 96),
    ],
)
def test_heads_stay_repeated_where_no_enabled_kernel_takes_groups(kernels, key_size):
    model = Function(with_repeated_heads, *(weight(n, 64).T for n in (8 * key_size, 2 * key_size, 2 * 64)))
    with sdpa_kernel(kernels):
        report = check(model, torch.randn(2, 256, 64), device="cuda")
    assert "causal" in rules(report)
    assert not any("plain" in entry.reason or "batched" in entry.reason for entry in report.declined)


@pytest.mark.parametrize(
    "size", [32, pytest.param(128, marks=pytest.mark.gpu), pytest.param(256, marks=pytest.mark.gpu)]
)
def test_a_mask_of_several_integer_tables(size, without_codegen):
    """No kernel could hold a tile of each in shared memory."""
    device = "cuda" if size > 32 else "cpu"

    def function(w, x, ranks):
        keys, x = torch.arange(300, device=x.device), x @ w
        gaps = keys[:, None] - keys
        return attend(x, x, x, (gaps % 7 < 3) | ((gaps % 4 != 1) & (ranks > keys[:, None] // 4)))

    inputs = heads(2, 2, 300, size), torch.randint(75, (300, 300))
    report = check(Function(function, weight(size, size)), *inputs, device=device)
    assert "masks" in rules(report)
    assert sum("read from memory" in entry.reason for entry in report.declined) == 1
