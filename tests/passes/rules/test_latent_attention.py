"""Latent attention: its RoPE, its low-rank norms and its concatenations."""

import pytest
import torch
import torch.nn.functional as F
from agreement import Function, check, fusions, in_float32, planned, recording, results, rules, weight
from language_models import Loss, causal_model, tokens

from coda_compile.kernels.sm90 import binary

TINY = {"kv_lora_rank": 64, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32, "head_dim": 16}
FAMILIES = {
    "interleaved": ("DeepseekV3", {"q_lora_rank": None}),
    "halves": ("DeepseekV3", {"q_lora_rank": 96, "rope_interleave": False}),
    "complex": ("DeepseekV2", {"q_lora_rank": None}),
    "wide values": ("Glm4MoeLite", {"q_lora_rank": 96, "v_head_dim": 48, "mlp_layer_types": ["dense"]}),
}


def stock(name, **changes):
    family, own = FAMILIES[name]
    dense = {"num_hidden_layers": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
    return causal_model(family, **TINY | dense | {"attn_implementation": "sdpa"} | own | changes)


def assert_only_gemms_come_before_attention(report):
    assert fusions(report, "forward", "cat", module="self_attn.q_")
    assert fusions(report, "forward", "cat", "mean", module="kv_a_proj")
    assert fusions(report, "forward", "cat", "mul", module="kv_b_proj")
    left = {op for x in report.leftovers if x.phase == "forward" and "self_attn" in x.module for op in x.ops}
    assert left <= {"clone", "constant_pad_nd"}  # of a weight


@pytest.mark.parametrize("name", FAMILIES)
def test_stock_models(name, device, without_codegen):
    report = check(Loss(stock(name)), lambda: tokens(2, 136), device=device, draws=2, min_rows=1)
    assert_only_gemms_come_before_attention(report)
    assert ("pairs" in rules(report)) == (name in ("interleaved", "wide values"))
    assert "rotation" in rules(report)
    assert any(x.rule == "adjoint" and "input_layernorm" in x.module for x in report.rewrites)


def test_padded_batches_of_changing_lengths(device, without_codegen):
    lengths = iter([136, 150, 171])

    def batch():
        ids = tokens(3, length := next(lengths))
        real = torch.arange(length) < torch.tensor([[length], [9], [100]])
        return {"input_ids": ids, "attention_mask": real.long(), "labels": ids.where(real, -100)}

    report = check(Loss(stock("interleaved")), batch, device=device, draws=3, min_rows=1)
    assert {"padding", "pairs"} <= set(rules(report))
    assert fusions(report, "forward", "cat", module="kv_b_proj")


def test_checkpointed_experts_at_changing_lengths(without_codegen):
    # With every expert chosen, no rounding can change the routing.
    experts = {"n_routed_experts": 8, "num_experts_per_tok": 8, "moe_intermediate_size": 96}
    model = stock("interleaved", first_k_dense_replace=0, n_group=1, topk_group=1, **experts)
    model.gradient_checkpointing_enable()
    lengths = iter([136, 150, 171])
    report = check(Loss(model), lambda: tokens(2, next(lengths)), draws=3, min_rows=1)
    assert any("router" in rewrite.detail for rewrite in report.rewrites)
    for phase in ("forward", "backward"):
        assert fusions(report, phase, "cat", module="kv_b_proj")
        assert fusions(report, phase, "cat", "sub", module="q_proj")


def test_a_cache_keeps_its_order(without_codegen):
    class WithCache(Loss):
        def forward(self, ids):
            output = self.model(input_ids=ids, labels=ids, use_cache=True)
            layer = output.past_key_values.layers[0]
            return output.loss, layer.keys, layer.values

    report = check(WithCache(stock("interleaved")), tokens(2, 136), min_rows=1)
    assert "pairs" in rules(report)


def halves(x, angles):
    even, odd = x[..., ::2], x[..., 1::2]
    return torch.cat([even * angles.cos() - odd * angles.sin(), odd * angles.cos() + even * angles.sin()], -1)


def rotated(x, angles, start=16, stop=32):
    return torch.cat([x[..., :start], halves(x[..., start:stop], angles), x[..., stop:]], -1)


def filled(x, angles, stop=32):
    buffer = x.new_zeros(x.shape)
    buffer[..., 16:] = halves(x[..., 16:], angles)
    buffer[..., : stop - 16] = x[..., :1, : stop - 16]
    return buffer


class Reversed(torch.autograd.Function):
    """Its backward pass reads a gradient whole."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.flip(-1)


NEAR_MISSES = {
    "alike": (rotated, True),
    "filled in": (filled, True),
    "a gradient that is read whole": (lambda k, angles: Reversed.apply(rotated(k, angles)), True),
    "filled in part": (lambda k, angles: filled(k, angles, 24), False),
    "filled twice": (lambda k, angles: filled(k, angles, 40), False),
    "other columns": (lambda k, angles: rotated(k, angles, 0, 16), False),
    "fewer columns": (lambda k, angles: rotated(k, angles[..., :4], 16, 24), False),
    "scaled by column": (lambda k, angles: rotated(k, angles) * torch.arange(32) / 16, False),
    "not rotated": (lambda k, angles: k, False),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_pairs_stay_adjacent_only_where_queries_and_keys_agree(name, without_codegen):
    rotate_keys, is_rewritten = NEAR_MISSES[name]

    def function(wq, wk, x, angles):
        q, k = (F.linear(x, w).unflatten(2, (2, 32)).transpose(1, 2) for w in (wq, wk))
        k = rotate_keys(k, angles)
        # As values, the keys must keep their order.
        return F.scaled_dot_product_attention(rotated(q, angles), k, k, is_causal=True)

    model = Function(function, weight(64, 32), weight(64, 32))
    inputs = torch.randn(2, 12, 32, requires_grad=True), torch.randn(12, 8, requires_grad=True)
    with recording() as report:
        actual = results(model, torch.compile(model, backend="coda", options=in_float32()), inputs)
    torch.testing.assert_close(actual, results(model, model, inputs), rtol=1e-4, atol=1e-4)
    assert ("pairs" in rules(report)) == is_rewritten


def test_no_kernel_spills_at_real_sizes():
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    heads = {"hidden_size": 2048, "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": 64}
    with torch.device("meta"):
        model = stock("interleaved", **sizes, **heads).bfloat16()
    report = planned(Loss(model.to_empty(device="cpu")), tokens(8, 2048))
    assert_only_gemms_come_before_attention(report)
    rotating = {x.program for x in (*report.fusions, *report.leftovers) if x.program and "cat" in x.ops}
    assert len(rotating) == 3
    assert not any(binary.inspect(program).spilled_bytes for program in rotating)


@pytest.mark.parametrize("between", ["nothing", "a read", "a write to the source", "autograd is off"])
def test_what_happens_between_the_writes_to_a_buffer(between, without_codegen):
    def function(w, x):
        y = F.linear(x, w).tanh() * 2
        first, buffer = y[:, :16] * 3, y.new_zeros(y.shape)
        buffer[:, :16] = first
        early = buffer.sum(1, True) if between == "a read" else 0
        if between == "a write to the source":
            first.add_(1)
        with torch.set_grad_enabled(between != "autograd is off"):
            buffer[:, 16:] = y[:1, 16:]
        return buffer + early

    model, inputs = Function(function, weight(32, 32)), [torch.randn(12, 32)]
    actual = results(model, torch.compile(model, backend="coda", options=in_float32()), inputs)
    torch.testing.assert_close(actual, results(model, model, inputs), rtol=1e-4, atol=1e-4)


def assert_agrees_in_float32(function):
    model, inputs = Function(function, weight(64, 32)), [torch.randn(2, 12, 32)]
    actual = results(model, torch.compile(model, backend="coda", options=in_float32()), inputs)
    torch.testing.assert_close(actual, results(model, model, inputs), rtol=1e-4, atol=1e-4)


def heads_of(x, w):
    return F.linear(x, w).unflatten(2, (2, 32)).transpose(1, 2)


def attended(q, k):
    return F.scaled_dot_product_attention(q, k, k, is_causal=True).transpose(1, 2).flatten(2)


def test_queries_that_are_joined_without_autograd_get_no_gradient(without_codegen):
    def function(w, x):
        k = heads_of(x, w)
        parts = k[..., :16].sin(), k[..., 16:].cos()
        with torch.no_grad():
            q = torch.cat(parts, -1)
        return attended(q, k)

    assert_agrees_in_float32(function)


def test_joined_queries_may_be_the_keys_too(without_codegen):
    def function(w, x):
        y = heads_of(x, w)
        q = torch.cat([y[..., :16].sin(), y[..., 16:]], -1)
        return attended(q, q)

    assert_agrees_in_float32(function)


def test_queries_that_are_joined_into_a_buffer_fill_it(without_codegen):
    def function(w, x):
        k = heads_of(x, w)
        y, buffer = k.detach(), torch.zeros(k.shape)
        return attended(torch.cat([y[..., :16].sin(), y[..., 16:]], -1, out=buffer), k), buffer + 1

    assert_agrees_in_float32(function)


def test_a_buffers_source_may_later_change_its_shape(without_codegen):
    def function(w, x):
        y = F.linear(x, w)
        first, buffer = y[..., :16].sin(), y.new_empty(1, *y.shape)
        buffer[..., :16] = first
        buffer[..., 16:] = y[None, ..., 16:]
        return buffer, first.unsqueeze_(0)

    assert_agrees_in_float32(function)


def test_a_float16_buffer_under_the_cpus_autocast(without_codegen):
    def function(x):
        buffer = torch.empty(x.shape, dtype=torch.float16)
        buffer[:, :16] = x[:, 16:]
        buffer[:, 16:] = x[:, :16]
        return buffer

    x = torch.randn(12, 32)
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.compile(function, backend="coda", options={"coda.strict": True})(x).equal(function(x))
