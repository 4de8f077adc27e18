"""GEMMs with epilogues that between them use every primitive, as plain PyTorch functions."""

import dataclasses
import functools
import math

import torch
import torch.nn.functional as F

from benchmarks.harness import standalone
from coda_compile.ir import fp8
from coda_compile.ir.gemm import Side, Tokens
from coda_compile.ir.kinds import SAMPLE_ALIGNMENT
from coda_compile.ir.program import Problem
from coda_compile.ir.sections import Op, Output, Section
from coda_compile.kernels.sm90 import tiling

HEAD = 64


def draw(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype)


def linear(m, n, k, dtype=torch.bfloat16):
    return draw(m, k, dtype=dtype), (draw(n, k, dtype=dtype) * k**-0.5).T


def plain(m, n, k):
    return torch.mm, linear(m, n, k)


def transposed(m, n, k):
    return torch.mm, (draw(k, m, dtype=torch.float16).T, draw(k, n, dtype=torch.float16) * k**-0.5)


def left_transposed(m, n, k):
    return torch.mm, (draw(k, m).T, linear(m, n, k)[1])


def residual_rms(m, n, k):
    def function(x, w, residual, gain):
        hidden = x @ w + residual
        return hidden, hidden * gain, hidden.float().square().mean(1)

    return function, (*linear(m, n, k), draw(m, n), draw(n))


def swiglu(m, n, k):
    def function(x, gate_weight, up_weight, scale):
        gate, up = (((x @ w).float() * scale).to(x.dtype) for w in (gate_weight, up_weight))
        return gate, up, F.silu(gate) * up

    return function, (*linear(m, n, k), linear(m, n, k)[1], draw(m, 1, dtype=torch.float32))


def geglu_with_row_major_weights(m, n, k):
    def function(x, gate_weight, up_weight, bias):
        return F.gelu(x @ gate_weight + bias) * (x @ up_weight)

    return function, (draw(m, k), draw(k, n) * k**-0.5, draw(k, n) * k**-0.5, draw(n))


def cross_entropy(m, n, k):
    def function(x, w, labels):
        logits = torch.tanh((x @ w).float() / 5) * 5 - 30
        return logits.logsumexp(1), logits.gather(1, labels)

    return function, (*linear(m, n, k), torch.randint(n, (m, 1)))


def entropy(m, n, k):
    def function(x, w):
        logits = (x @ w).float() * 3
        gaps = logits - logits.amax(1, keepdim=True)
        powers = gaps.exp()
        return powers.sum(1), (powers * gaps).sum(1)

    return function, linear(m, n, k)


def best_column(m, n, k):
    def function(x, w, scores):
        return whole_scores(x, w, scores).argmax(1)

    return function, (*linear(m, n, k), draw(m, n))


def whole_scores(x, w, scores):
    """No rounding decides between them, and many tie."""
    return ((x @ w).float() * 0 + scores.float().floor()).bfloat16()


def best_of_groups(m, n, k):
    def function(*operands):
        return tuple(whole_scores(*operands).unflatten(1, (-1, 96)).max(2))

    return function, (*linear(m, n + -n % 96, k), draw(m, n + -n % 96))


def best_of_samples(m, n, k):
    def function(*operands):
        return tuple(whole_scores(*operands).unflatten(0, (2, -1)).max(1))

    return function, (*linear(m + m % 2, n, k), draw(m + m % 2, n))


def in_fp8(m, n, k):
    def function(x, w, scores):
        # Exact, with many ties between two FP8 numbers.
        return ((x @ w).float() * 0 + scores.float() * 64).clamp(-448, 448).to(torch.float8_e4m3fn)

    return function, (*linear(m, n, k), draw(m, n))


def swiglu_backward(m, n, k):
    def function(gradient, w, gate, up):
        upstream = gradient @ w
        to_gate, to_up = torch.ops.aten.silu_backward(upstream * up, gate), upstream * F.silu(gate)
        return to_gate, to_up, (to_gate.float() * gate + to_up.float() * up).sum(1)

    return function, (draw(m, k), draw(k, n) * k**-0.5, draw(m, n), draw(m, n))


def norm_backward(m, n, k):
    def function(first, first_weight, second, second_weight, hidden, carried, gain, slope):
        gradient = (first @ first_weight + second @ second_weight).float()
        return (gradient * gain + hidden * slope + carried).to(hidden.dtype), (gradient * hidden).sum(0)

    terms = draw(m, k), draw(k, n) * k**-0.5, draw(m, 40), draw(40, n) * 0.1
    return function, (*terms, draw(m, n), draw(m, n), draw(n), draw(m, 1, dtype=torch.float32))


def column_sums(m, n, k):
    def function(x, first_weight, second_weight, other):
        first, second = (x @ first_weight).float(), (x @ second_weight).float()
        return first.abs().sum(0).bfloat16(), (first * other).sum(0).half(), second.square().sum(0)

    return function, (*linear(m, n, k), linear(m, n + 8, k)[1], draw(m, n))


def modulation(m, n, k):
    def function(x, w, residual, gate):
        by_sample = (x @ w).unflatten(0, (2, -1))
        return residual + gate * by_sample, (by_sample.float() * residual).sum(1)

    return function, (*linear(m, n, k), draw(2, m // 2, n), draw(2, 1, n))


def aligned_modulation(m, n, k):
    return modulation(m + -m % (2 * SAMPLE_ALIGNMENT), n, k)


def qk_norm_rope(m, n, k):
    def function(x, q_weight, v_weight, gain, cos, sin):
        heads = (x @ q_weight).unflatten(1, (-1, HEAD)).float()
        scale = torch.rsqrt(heads.square().mean(2, keepdim=True) + 1e-6)
        first, second = (normed := heads * scale * gain).chunk(2, 2)
        return (normed * cos + torch.cat((-second, first), 2) * sin).to(x.dtype), scale, x @ v_weight

    return function, (
        *linear(m, 3 * HEAD, k),
        linear(m, n, k)[1],
        draw(HEAD),
        draw(m, 1, HEAD),
        draw(m, 1, HEAD),
    )


def interleaved_rope(m, n, k):
    def function(x, w, cos, sin, per_head):
        heads = (x @ w).unflatten(1, (-1, HEAD)) * per_head
        even, odd = heads[..., ::2], heads[..., 1::2]
        return torch.stack((even * cos - odd * sin, odd * cos + even * sin), 3).flatten(1)

    tables = draw(m, 1, HEAD // 2), draw(m, 1, HEAD // 2), draw(m, 3, 1, dtype=torch.float32)
    return function, (*linear(m, 3 * HEAD, k), *tables)


def mixed_types(m, n, k):
    def function(x, w, wide, mask, scalar):
        result = torch.where(mask, (x @ w).float() * scalar, wide)
        return result, result.half(), (wide > 0) & ~mask | (result > 100)

    return function, (*linear(m, n, k), draw(m, n, dtype=torch.float32), draw(m, n) > 0, torch.tensor(0.7))


def many_maps(m, n, k):
    def function(x, w):
        z = (x @ w).float()
        size = z.abs() + 1
        waves = (z.sin() + (z * 9).cos() + torch.erf(z)).minimum(z.expm1())
        return (
            waves
            + size.log() * size.sqrt()
            + z.abs().log1p().maximum(size.rsqrt())
            + (z * 1e-9 + 0.5).floor()
        )

    return function, linear(m, n, k)


def rounded_band(m, n, k):
    def function(x, w, scores):
        # These are exact, so no rounding decides which whole number is nearest, and many are halves.
        steps = scores.float() * 16
        return (x @ w).float().tril(1) + steps.round().clamp(-8, 7) + steps.ceil() - steps.trunc()

    return function, (*linear(m, n, k), draw(m, n))


CASES = (
    *(plain, transposed, left_transposed, residual_rms, swiglu, geglu_with_row_major_weights, cross_entropy),
    *(swiglu_backward, norm_backward, column_sums, qk_norm_rope, interleaved_rope, mixed_types, many_maps),
    *(modulation, aligned_modulation, entropy, best_column, best_of_groups, best_of_samples),
    *(rounded_band, in_fp8),
)


@functools.cache
def program_of(case):
    function, examples = case(48, 80, 32)
    return standalone.fuse(function, *examples).program


def with_fp8_outputs(program, *forms):
    """Each of its tile outputs is stored in these forms instead."""

    def converted(output):
        own = [x for name in forms for x in Output.in_fp8(fp8.FORMS[name], output.value)]
        return dict.fromkeys(own) if output.kind == "tile" else [output]

    sections = [
        dataclasses.replace(section, outputs=tuple(x for old in section.outputs for x in converted(old)))
        for section in program.sections
    ]
    return dataclasses.replace(program, sections=tuple(sections))


def with_fp8_inputs(program):
    (section,) = program.sections
    inputs = [dataclasses.replace(x, dtype=fp8.BYTES) if x.kind == "tile" else x for x in section.inputs]
    return dataclasses.replace(program, sections=(dataclasses.replace(section, inputs=tuple(inputs)),))


def with_fp8_operands(program, scaling="rows"):
    return dataclasses.replace(
        program, left=program.left._replace(format=f"fp8-{scaling}"), weight=Side("fp8-blocks")
    )


def skipping(program, axis):
    return dataclasses.replace(program, tokens=Tokens("live", axis) if axis else Tokens())


def fp8_programs():
    """Each scaling, each form and each way to skip, on GEMMs and on a memory pass."""
    both = "rows", "transposed"
    bare, wgrad = (with_fp8_operands(program_of(plain), scaling) for scaling in ("rows", "blocks"))
    dgrad = with_fp8_outputs(with_fp8_operands(program_of(norm_backward)), *both)
    gate_gradients = with_fp8_outputs(with_fp8_operands(program_of(swiglu_backward)), *both)
    return {
        "bare": bare,
        "wgrad": wgrad,
        "skipping-wgrad": skipping(wgrad, "depth"),
        "skipping-dgrad": skipping(dgrad, "rows"),
        "residual": with_fp8_outputs(with_fp8_operands(program_of(residual_rms)), "rows"),
        "swiglu": with_fp8_outputs(with_fp8_operands(program_of(swiglu)), "rows"),
        "swiglu-backward": gate_gradients,
        "saved-swiglu-backward": with_fp8_inputs(gate_gradients),
        "rope": with_fp8_operands(program_of(qk_norm_rope)),
        "bfloat16-gemm": with_fp8_outputs(program_of(plain), *both),
        "pass": with_fp8_outputs(program_of(plain).without_gemm(), *fp8.FORMS),
        "gathering-pass": with_fp8_outputs(program_of(plain).without_gemm(), "transposed").gathering("input"),
        "expert-wgrad": with_fp8_operands(expert_wgrad(), "blocks"),
        "pass-by-rows": with_fp8_outputs(program_of(plain).without_gemm(), "rows"),
    }


def by_expert(program, gathers=""):
    """Its column inputs become one vector for each expert, and it loses its sums over rows."""

    def converted(section):
        inputs = [
            dataclasses.replace(x, kind="expert") if x.kind == "column" and not x.period else x
            for x in section.inputs
        ]
        outputs = [x for x in section.outputs if x.kind not in ("column_sum", "block_sum")]
        return dataclasses.replace(section, inputs=tuple(inputs), outputs=tuple(outputs))

    return dataclasses.replace(
        program, sections=tuple(map(converted, program.sections)), tokens=Tokens("grouped")
    ).gathering(gathers)


def expert_wgrad(gathers="", case=plain):
    return dataclasses.replace(
        program_of(case), left=Side("mn-major"), weight=Side("mn-major"), tokens=Tokens("grouped", "depth")
    ).gathering(gathers)


def adding(program):
    """As the accumulate rule makes it of a wgrad."""
    return dataclasses.replace(program, sections=(program.sections[0].adding_to_result(),))


def fp8_by_expert(gathers=""):
    return by_expert(with_fp8_outputs(with_fp8_operands(program_of(swiglu)), "rows"), gathers)


def alternate_columns():
    """An epilogue that packs two values and takes one out again, and stores its even columns."""
    ops = Op("accumulator", (), (0,)), Op("tanh", (0,)), Op("pair", (0, 1)), Op("half", (2,), (1,))
    outputs = Output("even_columns", 3, "bfloat16", 2), Output("tile", 0, "bfloat16")
    return by_expert(dataclasses.replace(program_of(plain), sections=(Section(1, (), ops, outputs),)))


EXPERT_CASES = (
    *(plain, swiglu, geglu_with_row_major_weights, swiglu_backward, norm_backward),
    *(qk_norm_rope, mixed_types, cross_entropy),
)


def problem_for(program, rows, width, depth, experts=40):
    """Each section gets about this width, as far as its period allows."""
    # An FP8 block may be cut short.
    plain = [
        dataclasses.replace(x, outputs=tuple(set(x.outputs) - set(x.fp8_outputs))) for x in program.sections
    ]
    grain = 8 if program.gathers == "input" else 1
    widths = tuple(width + -width % math.lcm(section.period, grain) for section in plain)
    depths, experts = (depth, 40)[: program.terms], experts * bool(program.by_expert)
    if program.by_expert == "depth":
        # The rows are its tokens, and the depth is each expert's share of the result.
        return Problem(experts * depth, widths, (rows,), True, bool(program.scaling), experts, is_wgrad=True)
    if program.gathers and program.scaling:
        depths = (depth + -depth % 16,)
    return Problem(rows, widths, depths, is_fp8=bool(program.scaling), experts=experts)


def tilings_of(program, problem):
    return [
        dataclasses.replace(program, tiling=chosen) for chosen in tiling.candidates(program.sections, problem)
    ]
