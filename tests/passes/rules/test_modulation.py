"""Norms and residuals that each sample shifts, scales and gates, as in diffusion transformers."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    check,
    fusions,
    in_float32,
    randomized,
    recording,
    results,
    rules,
    trained,
    weight,
)
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from coda_compile.ir.kinds import SAMPLE_KINDS

WIDTH = 64


def block(out, up, bias, down, x, attended, modulation):
    gate, shift, scale = modulation[..., None, :].chunk(3, -1)
    x = x + gate * F.linear(attended, out)
    normed = F.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + scale) + shift
    return x + gate * F.linear(F.gelu(F.linear(normed, up, bias)), down)


def model():
    return Function(block, weight(WIDTH, WIDTH), weight(128, WIDTH), torch.zeros(128), weight(WIDTH, 128))


def inputs(*rows, mean=0):
    x, attended = torch.randn(2, *rows, WIDTH)
    return [y.requires_grad_() for y in (x + mean, attended.clone(), torch.randn(*rows[:-1], 3 * WIDTH) / 2)]


def block_sums(report):
    return sum(output.kind == "block_sum" for fusion in report.fusions for output in fusion.program.outputs)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize(("rows", "sums"), [((3, 32), 3), ((5, 17), 6), ((2, 3, 23), 6), ((1, 40), 0)])
def test_it_fuses_at_any_length(rows, sums, autocast, device, without_codegen):
    report = check(model(), *inputs(*rows), device=device, autocast=autocast, min_rows=1, draws=4)
    assert {"scale", "shift", "adjoint"} <= set(rules(report))
    assert block_sums(report) == sums
    assert not [x for x in report.leftovers if {"LayerNorm", "GELU"} & set(x.idioms)]


@pytest.mark.parametrize(("length", "kind"), [(256, "aligned_sample"), (192, "sample")])
def test_samples_of_whole_tiles_are_read_like_columns(length, kind, device, without_codegen):
    report = check(model(), *inputs(3, length), device=device, min_rows=1, draws=2)
    read = {x.kind for fusion in report.fusions for part in fusion.program.sections for x in part.inputs}
    assert read & set(SAMPLE_KINDS) == {kind}


def test_rows_with_a_large_mean(device):
    given = inputs(3, 21, mean=30 * (torch.rand(3, 21, 1) < 0.3))
    assert "shift" in rules(check(model(), *given, device=device, min_rows=1, draws=4))


def test_trained_weights(device, without_codegen):
    def error(*arguments):
        return (block(*arguments[:-1]).float() - arguments[-1]).square().mean()

    learner, given = Function(error, *model().weights), [*inputs(2, 20), torch.randn(2, 20, WIDTH)]
    states = {"trained": trained(learner, *given)}
    assert "adjoint" in rules(check(learner, *given, device=device, min_rows=1, draws=8, states=states))


def test_lengths_that_change_and_become_too_short(without_codegen):
    plain = randomized(model())
    compiled = torch.compile(plain, backend="coda", options=in_float32(), dynamic=True)
    with recording() as report:
        for rows in (3, 40), (5, 16), (4, 37), (6, 15), (7, 3):
            given = inputs(*rows)
            actual, expected = (results(plain, call, given) for call in (compiled, plain))
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    assert rules(report).count("adjoint") == 1 and block_sums(report) == 6


def test_vectors_for_each_position_are_not_taken_for_a_samples(without_codegen):
    def function(out, up, x, table):
        x = x + F.linear(x, out)
        return F.linear(F.layer_norm(x, (WIDTH,)) * table + table.sin(), up).tanh()

    plain = Function(function, weight(WIDTH, WIDTH), weight(WIDTH, WIDTH))
    given = [torch.randn(*rows, WIDTH, requires_grad=True) for rows in ((20, 20), (1, 20))]
    with recording() as report:
        actual = results(plain, torch.compile(plain, backend="coda", options=in_float32()), given)
    torch.testing.assert_close(actual, results(plain, plain, given), rtol=1e-4, atol=1e-4)
    assert "scale" not in rules(report) and not block_sums(report)


class Denoiser(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).sample


HEADS = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2}


def dit(diffusers):
    sizes = {"in_channels": 4, "sample_size": 10, "patch_size": 2, "num_embeds_ada_norm": 10}
    batch = {"hidden_states": torch.randn(3, 4, 10, 10), "class_labels": torch.arange(3)}
    return diffusers.DiTTransformer2DModel(**HEADS, **sizes).eval(), batch


def flux(diffusers):
    sizes = {"in_channels": 16, "joint_attention_dim": 32, "pooled_projection_dim": 16}
    made = diffusers.FluxTransformer2DModel(**HEADS, **sizes, num_single_layers=1, axes_dims_rope=(8, 12, 12))
    return made, {
        "hidden_states": torch.randn(3, 36, 16),
        "encoder_hidden_states": torch.randn(3, 20, 32),
        "pooled_projections": torch.randn(3, 16),
        "img_ids": torch.randint(6, (36, 3)),
        "txt_ids": torch.zeros(20, 3, dtype=torch.long),
    }


def wan(diffusers):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 128}
    batch = {"hidden_states": torch.randn(3, 4, 2, 6, 6), "encoder_hidden_states": torch.randn(3, 20, 32)}
    return diffusers.WanTransformer3DModel(**HEADS, **sizes, rope_max_seq_len=16), batch


@pytest.mark.parametrize(("build", "up"), [(dit, "ff.net.0"), (flux, "ff.net.0"), (wan, "ffn.net.0")])
def test_diffusers(build, up, device, without_codegen):
    made, batch = build(pytest.importorskip("diffusers"))
    batch["timestep"] = torch.arange(3)
    # Flux's two kinds of block lay out attention's gradient differently, which eager cuDNN gets wrong.
    flash = sdpa_kernel(SDPBackend.FLASH_ATTENTION)(F.scaled_dot_product_attention)
    needs_flash = device == "cuda" and build is flux
    yardstick = mock.patch.object(F, "scaled_dot_product_attention", flash) if needs_flash else None
    report = check(Denoiser(made), batch, device=device, min_rows=16, draws=4, yardstick=yardstick)
    moved = [x for x in report.rewrites if x.rule == "shift" and x.phase == "forward" and up in x.module]
    assert len(moved) == len(fusions(report, "forward", "tanh", module=up)) == HEADS["num_layers"]
    assert sum(x.rule == "adjoint" for x in report.rewrites) >= HEADS["num_layers"]
    assert block_sums(report)
