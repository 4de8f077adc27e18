"""Our fusions hold around attention kernels that the user chose. The CPU runs stand-ins for them."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, rules, weight
from rotations import BATCH, HEAD, HEADS, WIDTH, attention, causal, half_split, inputs
from torch import Tensor
from torch.nn.attention import flex_attention, varlen

pytestmark = pytest.mark.usefixtures("without_codegen", "without_flash")
# No other test has these sizes. cuDNN would reuse its backward plan, whatever the gradient's layout.
SEQUENCE = 40


def assert_fused_around(attend, device):
    """`attend` is causal attention on [B, H, S, D]. It is compared with torch's own in eager."""
    inner = attention(
        half_split, attend=lambda *x: attend(*x) if torch.compiler.is_compiling() else causal(*x)
    )

    def block(o, *rest):
        heads, x = inner.function(*rest), rest[-3]
        return x + F.linear(heads.transpose(1, 2).flatten(2), o)

    report = check(
        Function(block, weight(WIDTH, HEADS[0] * HEAD), *inner.weights),
        *inputs(length=SEQUENCE),
        device=device,
    )
    (projections,) = fusions(report, "forward", "cat")
    assert len(projections.program.sections) == 3
    assert len(fusions(report, "forward", "add")) == 2  # RoPE's sum, and the residual
    assert {"scale", "adjoint", "rotation"} <= set(rules(report))
    # Beside RoPE's own backward pass, nothing copies what attention reads or writes.
    assert not [x.ops for x in report.leftovers if not x.kernel and {"cat", "clone", "empty"} & set(x.ops)]
    assert len([x for x in report.leftovers if x.phase == "backward" and x.kernel]) == 1


def weights_of(q, k):
    """From [B, S, H, D] to [B, H, S, S]."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), for_each_query_head(k)) * HEAD**-0.5
    return scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf).softmax(-1)


def for_each_query_head(x):
    return x.float().repeat_interleave(HEADS[0] // HEADS[1], 2)


def plain_forward(q, k, v):
    return torch.empty_like(q).copy_(
        torch.einsum("bhqk,bkhd->bqhd", weights_of(q, k), for_each_query_head(v))
    )


def plain_backward(gradient, q, k, v):
    weights = weights_of(q, k)
    of_weights = torch.einsum("bqhd,bkhd->bhqk", gradient.float(), for_each_query_head(v))
    of_scores = weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True)) * HEAD**-0.5
    of_q = torch.einsum("bhqk,bkhd->bqhd", of_scores, for_each_query_head(k))
    repeated = (
        torch.einsum("bhqk,bqhd->bkhd", x, y.float()) for x, y in ((of_scores, q), (weights, gradient))
    )
    found = of_q, *(x.unflatten(2, (HEADS[1], -1)).sum(3) for x in repeated)
    return tuple(torch.empty_like(x).copy_(dx) for x, dx in zip((q, k, v), found))


def test_flex_attention(device, monkeypatch):
    # Only Inductor lacks a backward pass for the CPU.
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *tensors: None)
    blocks = flex_attention.create_block_mask(lambda b, h, q, k: k <= q, 1, 1, SEQUENCE, SEQUENCE, device)
    assert_fused_around(
        lambda q, k, v: flex_attention.flex_attention(q, k, v, block_mask=blocks, enable_gqa=True), device
    )


@pytest.fixture
def varlen_on_the_cpu():
    def by_document(*tensors):
        return (x.unflatten(0, (BATCH, SEQUENCE)) for x in tensors)

    def forward(q, k, v, *settings):
        unused = q.new_zeros(q.shape[1::-1], dtype=torch.float32), torch.zeros(2, dtype=torch.uint64)
        return plain_forward(*by_document(q, k, v)).flatten(0, 1), *unused

    def backward(*arguments):
        return tuple(x.flatten(0, 1) for x in plain_backward(*by_document(*arguments[:4])))

    with torch.library._scoped_library("torch_attn", "IMPL") as library:
        library.impl("_varlen_attn", forward, "CPU")
        library.impl("_varlen_attn_backward", backward, "CPU")
        yield


def test_varlen_attention(device, varlen_on_the_cpu):
    starts = torch.arange(BATCH + 1, dtype=torch.int32, device=device) * SEQUENCE
    groups = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}

    def attend(*heads):
        rows = [x.transpose(1, 2).flatten(0, 1) for x in heads]
        result = varlen.varlen_attn(*rows, starts, starts, SEQUENCE, SEQUENCE, window_size=(-1, 0), **groups)
        return result.unflatten(0, (BATCH, SEQUENCE)).transpose(1, 2)

    assert_fused_around(attend, device)


@torch.library.custom_op("tests::_flash_attn_forward", mutates_args=())
def flash_forward(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return plain_forward(q, k, v)


@torch.library.custom_op("tests::_flash_attn_backward", mutates_args=("dq", "dk", "dv"))
def flash_backward(
    gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, result: Tensor, dq: Tensor, dk: Tensor, dv: Tensor
) -> Tensor:
    torch._foreach_copy_([dq, dk, dv], plain_backward(gradient, q, k, v))
    return (gradient.float() * result).sum(-1).contiguous()


flash_forward.register_fake(lambda q, k, v: torch.empty_like(q))
flash_backward.register_fake(lambda gradient, *others: gradient.new_empty(gradient.shape[:3]).float())


class LikeFlashAttn(torch.autograd.Function):
    """As in flash-attn, the backward operator writes into tensors that its caller has allocated."""

    @staticmethod
    def forward(ctx, q, k, v):
        result = flash_forward(q, k, v)
        ctx.save_for_backward(q, k, v, result)
        return result

    @staticmethod
    def backward(ctx, gradient):
        gradients = [torch.empty_like(x) for x in ctx.saved_tensors[:3]]
        flash_backward(gradient, *ctx.saved_tensors, *gradients)
        return tuple(dx[..., :HEAD] for dx in gradients)


def sequence_major(attend, **settings):
    return lambda *heads: attend(*(x.transpose(1, 2) for x in heads), **settings).transpose(1, 2)


def test_operators_like_flash_attns(device):
    assert_fused_around(sequence_major(lambda q, k, v: LikeFlashAttn.apply(q, k, v)), device)


@pytest.mark.gpu
def test_flash_attn():
    attend = getattr(pytest.importorskip("flash_attn"), "flash_attn_func", None)
    if attend is None:
        pytest.skip("this is flash-attn-4, which has no operators of that name")
    assert_fused_around(sequence_major(attend, causal=True), "cuda")
