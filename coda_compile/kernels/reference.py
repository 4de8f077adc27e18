"""Programs run in plain PyTorch, with the kernels' partial results and rounding points."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coda_compile.ir import fp8
from coda_compile.ir.evaluation import evaluate
from coda_compile.ir.kinds import in_tiles
from coda_compile.ir.program import LIVE_BLOCK, Grouped, Program

_FLAGGED_ROWS = 16  # that a conditional memory pass runs or skips together


def run(program: Program, tensors: Sequence[Tensor]) -> None:
    """Fill the outputs among `tensors`, which are in the order of `program.arguments`."""
    given, problem = program.group(tensors), program.problem([tensor.shape for tensor in tensors])
    if given.flags and not given.flags[0].any():
        return
    results = []
    with torch.no_grad(), torch.autocast(tensors[0].device.type, enabled=False):
        if program.by_expert == "rows":
            _pick_vectors(program, given)
        if program.gathers:
            _gather(program, given)
        if program.scaling:
            _dequantize_operands(given, fp8.FORMS[program.scaling].height)
        for section, own, width in zip(program.sections, given.sections, problem.widths):
            accumulators = [_accumulator(program, given, weights) for weights in own.weights]
            inputs = [_numbers(x) if x.dtype == torch.uint8 else x for x in own.inputs]
            values = evaluate(section, accumulators, inputs, (problem.rows, width))
            for spec, output in zip(section.outputs, own.outputs):
                result = spec.traits.collect(values[spec.value], spec.period, program.tile_width(section))
                is_cast = spec.traits.is_matrix and spec.dtype == fp8.BYTES
                results.append((output, _bytes(result) if is_cast else result))
        # Written last, since an output may be an input's buffer.
        for output, result in results:
            if given.flags and not program.terms:
                blocks = in_tiles(given.flags[0][None], _FLAGGED_ROWS, False).any(2)
                result = torch.where(
                    blocks.repeat_interleave(_FLAGGED_ROWS, 0)[: problem.rows], result, output
                )
            output.copy_(result)


def dequantized(data: Tensor, scales: Tensor, height: int) -> Tensor:
    """The float32 values of FP8 bytes [M, N] with scales [N / 128, M / height]."""
    return _numbers(data) * fp8.spread(scales, height, *data.shape)


def dequantized_weights(data: Tensor, scales: Tensor) -> Tensor:
    """Likewise of [K, N] with scales [K / 128, N / 128], or of a stack of them."""
    spread = scales.repeat_interleave(fp8.BLOCK, -2).repeat_interleave(fp8.BLOCK, -1)
    return _numbers(data) * spread[..., : data.shape[-2], : data.shape[-1]]


def _numbers(data: Tensor) -> Tensor:
    return torch.arange(256, device=data.device).byte().view(torch.float8_e4m3fn).float()[data.int()]


def _bytes(numbers: Tensor) -> Tensor:
    return numbers.clamp(-fp8.LARGEST, fp8.LARGEST).to(torch.float8_e4m3fn).view(torch.uint8)


def _dequantize_operands(given: Grouped[Tensor], height: int) -> None:
    given.lefts = [dequantized(*pair, height) for pair in zip(given.lefts, given.left_scales)]
    for own in given.sections:
        own.weights = [
            list(map(dequantized_weights, *terms)) for terms in zip(own.weights, own.weight_scales)
        ]


def _pick_vectors(program: Program, given: Grouped[Tensor]) -> None:
    """Rows past the last offset get the last expert's."""
    rows = torch.arange(len((given.indices or given.lefts)[0]), device=given.lefts[0].device)
    experts = torch.bucketize(rows, given.offsets[0][:-1].contiguous(), right=True)
    for section, own in zip(program.sections, given.sections):
        own.inputs = [
            x[experts] if spec.kind == "expert" else x for spec, x in zip(section.inputs, own.inputs)
        ]


def _gather(program: Program, given: Grouped[Tensor]) -> None:
    owner = given.list_of(next(x for x in program.operands if x.role == program.gathers))
    axis, (indices,) = int(program.gathers == "left" and program.by_expert == "depth"), given.indices
    is_outside = (indices < 0) | (indices >= owner[0].shape[axis])
    picked = owner[0].index_select(axis, indices.masked_fill(is_outside, 0))
    owner[0] = picked.masked_fill(is_outside.unsqueeze(1 - axis), 0)


def _depth_by_expert(left: Tensor, right: Tensor, offsets: Tensor) -> Tensor:
    ends = offsets.tolist()
    return torch.cat([*map(torch.mm, left.tensor_split(ends, 1)[:-1], right.tensor_split(ends))])


def _rows_by_expert(left: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    *runs, rest = left.tensor_split(offsets.tolist())
    return torch.cat([*map(torch.mm, runs, weights), rest.new_zeros(len(rest), weights.shape[2])])


def _accumulator(program: Program, given: Grouped[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """Leaves out all that a kernel may, so that a wrong flag shows."""
    terms, live = [(left.float(), weight.float()) for left, weight in zip(given.lefts, weights)], given.live
    if program.by_expert == "rows":
        return torch.stack([_rows_by_expert(*term, given.offsets[0]) for term in terms]).sum(0)
    if program.by_expert:
        return _depth_by_expert(*terms[0], given.offsets[0] & -(fp8.BLOCK if program.scaling else 1))
    if program.skips == "depth":
        ((left, weight),) = terms
        is_dead = _dead_rows(live[0], weight)
        return left.masked_fill(is_dead.T, 0) @ weight.masked_fill(is_dead, 0)
    total = torch.stack([left @ weight for left, weight in terms]).sum(0)
    return total.masked_fill(_dead_rows(live[0], total), 0) if program.skips else total


def _dead_rows(live: Tensor, matrix: Tensor) -> Tensor:
    return ~live.repeat_interleave(LIVE_BLOCK)[: len(matrix), None]
