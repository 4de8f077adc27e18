"""A stand-in for fla's gated delta rule, whose Triton kernels need a GPU.

It has fla's decorators, arguments, results and saved tensors. Its kernels start as Triton's do, write through
addresses, and so cannot run on fake tensors.
"""

import ctypes
import functools

import torch
from triton.runtime.jit import KernelInterface


class Kernel(KernelInterface):
    """`kernel[grid](*inputs, out=[...])` stores what the function returns, and bumps no version counter."""

    def __init__(self, function):
        self.function = function

    def run(self, *inputs, out, grid, warmup):
        assert all(type(x) is torch.Tensor and x.is_contiguous() for x in map(torch.Tensor.detach, out))
        with torch.autocast("cpu", enabled=False):
            values = self.function(*(x.detach().float() if torch.is_tensor(x) else x for x in inputs))
        for target, value in zip(out, values, strict=True):
            value = value.to(target.dtype).contiguous()
            if target.is_cpu:
                ctypes.memmove(target.data_ptr(), value.data_ptr(), value.nbytes)
            else:
                target.data.copy_(value)


def recurrence(q, k, v, g, beta, scale):
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    state, rows = q.new_zeros(*v.shape[::2], q.shape[3], v.shape[3]), []
    for query, key, value, decay, rate in zip(*(x.unbind(1) for x in (q, k, v, g, beta))):
        state = state * decay.exp()[..., None, None]
        change = (value - (state * key[..., None]).sum(-2)) * rate[..., None]
        state = state + key[..., None] * change[..., None, :]
        rows.append((state * query[..., None]).sum(-2) * scale)
    return torch.stack(rows, 1), state


@Kernel
def normalise(x):
    scale = (x.square().sum(-1) + 1e-6).rsqrt()
    return x * scale[..., None], scale


@Kernel
def scan(*inputs):
    return recurrence(*inputs)


@Kernel
def scan_backward(q, k, v, g, beta, scale, q_scale, k_scale, do):
    with torch.enable_grad():
        inputs = [x.requires_grad_() for x in (q, k, v, g, beta)]
        dq, dk, *rest = torch.autograd.grad(recurrence(*inputs, scale)[0], inputs, do)
    normed = (dq, q.detach(), q_scale), (dk, k.detach(), k_scale)
    return *((d - y * (d * y).sum(-1, keepdim=True)) * r[..., None] for d, y, r in normed), *rest


def input_guard(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*(x.contiguous() if torch.is_tensor(x) else x for x in args))

    return wrapper


def dispatch(function):
    return torch.compiler.disable(
        functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))
    )


@functools.cache
def block_size(device):
    return 64


class DeltaRule(torch.autograd.Function):
    @staticmethod
    @input_guard
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, q, k, v, g, beta, scale, output_final_state):
        batch, length, heads, _ = v.shape
        grid, normed = (-(length // -block_size(q.device)), batch * heads), []
        for x in (q, k):
            normed += [torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)]
            normalise[grid](x, out=normed[-2:])
        o, state = torch.empty_like(v), g.new_empty(batch, heads, q.shape[3], v.shape[3])
        scan[grid](normed[0], normed[2], v, g, beta, scale, out=[o, state])
        ctx.save_for_backward(*normed, v, g.clone(), beta, beta, None)
        ctx.scale, ctx.grid = scale, grid
        return o.to(q.dtype), state if output_final_state else None

    @staticmethod
    @input_guard
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, do, dstate):
        q, q_scale, k, k_scale, v, g, _, beta, _ = ctx.saved_tensors
        gradients = list(map(torch.empty_like, (q, k, v, g, beta)))
        scan_backward[ctx.grid](q, k, v, g, beta, ctx.scale, q_scale, k_scale, do, out=gradients)
        return *gradients, None, None


@torch.compiler.disable
@dispatch
def chunk_gated_delta_rule(
    q,
    k,
    v,
    g,
    beta,
    scale=None,
    initial_state=None,
    output_final_state=False,
    use_qk_l2norm_in_kernel=False,
    cu_seqlens=None,
    **kwargs,
):
    if initial_state is not None or cu_seqlens is not None or not use_qk_l2norm_in_kernel:
        raise NotImplementedError
    return DeltaRule.apply(q, k, v, g, beta, scale or k.shape[-1] ** -0.5, output_final_state)
