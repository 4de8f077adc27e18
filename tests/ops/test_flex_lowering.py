"""Inductor can write the code for masked attention on CUDA. The tensors are fake, and nothing is run."""

import torch
from fake_cuda import code_of
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from coda_compile.ops.masked_attention import masked_attention, masked_attention_backward
from coda_compile.passes.analysis.masks import kernel_form
from coda_compile.passes.rules.attention import block_lists


def step(padding, q, k, v, gradient):
    positions = torch.arange(q.shape[2], device=q.device)
    # This one has no formula, and reads no tensor.
    patched = torch.ones(q.shape[2], dtype=torch.bool, device=q.device).slice_scatter(
        positions[:1] > 0, 0, 1, 2
    )
    seen = (positions <= positions.unsqueeze(1)) & padding.unsqueeze(1).unsqueeze(1) & patched
    formula, tables = kernel_form.read(get_proxy_slot(seen, get_proxy_mode().tracer).proxy.node)
    whole = [padding if x.node.op == "placeholder" else patched for x in tables]
    sizes = *q.shape[:3], k.shape[2]
    own = block_lists.tables_and_lists(formula, tables, sizes, whole, q.device)
    masking = own[: len(tables)], own[len(tables) :], formula.to_json(), 0.125
    result, totals = masked_attention(q, k, v, *masking)
    rescaled = result * totals.sigmoid()[..., None]  # in float32, as under sinks
    return result, *masked_attention_backward(q, k, v, *masking, rescaled, totals, gradient)


def test_both_passes_become_flex_attention_for_any_batch_and_length():
    sizes = ShapeEnv()
    mode = FakeTensorMode(shape_env=sizes, static_shapes=False)
    batch, length = mode.from_tensor(torch.empty(3, 200)).shape
    with mode:
        padding = torch.empty(batch, length, dtype=torch.bool, device="cuda:0")
        heads = [padding.new_empty(batch, length, n, 64, dtype=torch.bfloat16) for n in (4, 2, 2, 4)]
        inputs = [padding, *(x.transpose(1, 2) for x in heads)]
    code = code_of(step, inputs, mode)
    assert code.count("@triton_heuristics.template") == 2
    assert "128, 128)" not in code.split("def call(")[1], "no buffer holds the mask"
    # A list that the backward graph gets in another type would be misread.
    assert all(f"'arg_{name}': '*i32'" in code for name in ("KV_NUM_BLKS", "FULL_Q_NUM_BLKS", "Q_IDX"))
    assert "'*i64', 'arg_" not in code
    assert "torch.ops.coda" not in code.split("def call(")[1]
    # No guard keeps the code from a length that is shorter than a block.
    shorter = {batch.node.expr: 3, length.node.expr: 50}
    assert all(guard.expr.subs(shorter) for guard in sizes.guards)
