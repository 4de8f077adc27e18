"""Programs run in plain PyTorch, with the kernels' tiles, partials and rounding points."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from coda_compile.program import Input, Op, Output, Program, Section, ceil_div

ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name)
    for name in (
        *("add", "sub", "mul", "neg", "abs", "reciprocal", "maximum", "minimum", "floor", "where"),
        *("exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "tanh", "erf", "sin", "cos"),
        *("lt", "le", "gt", "ge", "eq", "ne", "logical_and", "logical_or", "logical_not"),
    )
} | {"to_float": Tensor.float, "precise_tanh": torch.tanh}


def run(program: Program, operands: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Fill `outputs`, which have the program's output layouts."""
    if program.is_conditional and not operands[-1].any():
        return
    rows, widths = program.extents([operand.shape for operand in operands])
    left, shares = program.split(operands, outputs)
    device = operands[0].device
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        results = []
        for section, share, width in zip(program.sections, shares, widths):
            accumulators = [
                torch.stack([a.float() @ b.float() for a, b in zip(left, lane)]).sum(0)
                for lane in share.weights
            ]
            values = evaluate(section, accumulators, share.inputs, (rows, width))
            results += [
                _collect(program, section, output, values[output.value]) for output in section.outputs
            ]
        # Written last, since an output may be an input's buffer.
        for output, result in zip(outputs, results):
            if program.is_conditional and not program.terms:
                is_wanted = _cut(operands[-1][None], 16, False).any(2).repeat_interleave(16)[:rows]
                result = torch.where(is_wanted[:, None], result, output)
            output.copy_(result)


def evaluate(
    section: Section, accumulators: Sequence[Tensor], inputs: Sequence[Tensor], shape: tuple[int, int]
) -> list[Tensor]:
    """The value of every op at every element."""
    device = (*accumulators, *inputs)[0].device
    columns = torch.arange(shape[1], device=device)
    values: list[Tensor] = []
    for op in section.ops:
        if op.name == "accumulator":
            value = accumulators[op.attrs[0]]
        elif op.name == "load":
            value = _load(section.inputs[op.attrs[0]], inputs[op.attrs[0]], columns)
        elif op.name == "constant":
            value = torch.tensor(op.attrs[0], dtype=torch.float32, device=device)
        else:
            value = _apply(op, [values[index] for index in op.args], columns)
        values.append(value.expand(shape))
    return values


def _load(operand: Input, tensor: Tensor, columns: Tensor) -> Tensor:
    if tensor.is_floating_point():
        tensor = tensor.float()
    if operand.kind == "row":
        return tensor[:, None]
    if operand.kind == "group":
        return tensor[:, columns // operand.period]
    return tensor[..., columns % operand.period] if operand.period else tensor


def _apply(op: Op, args: list[Tensor], columns: Tensor) -> Tensor:
    x = args[0]
    if op.name == "round":
        return x.to(getattr(torch, op.attrs[0])).float()
    if op.name == "is_column":
        return x == columns
    if op.name == "swap":
        return x[:, columns ^ 1]
    if op.name == "shift":
        return x.unflatten(1, (-1, op.period)).roll(-op.attrs[0], 2).flatten(1)
    if op.name == "merge":
        bits = torch.tensor([bool(op.attrs[0] >> bit & 1) for bit in range(op.period)], device=x.device)
        return torch.where(bits[columns % op.period], x, args[1])
    if op.name == "group_sum":
        # Equal terms add up exactly, as in the kernels.
        return x.unflatten(1, (-1, op.period)).double().sum(2).float()[:, columns // op.period]
    return ELEMENTWISE[op.name](*args)


def _collect(program: Program, section: Section, output: Output, value: Tensor) -> Tensor:
    if output.kind == "tile":
        return value
    if output.kind == "group":
        return value[:, :: output.period]
    if output.kind == "full_column_sum":
        return _collect(program, section, Output("column_sum", output.value), value).sum(0)
    if output.kind == "column_sum":
        # A warp holds 16 rows out of each 64 of its warpgroup's share.
        tiling = program.tiling
        tiles = _cut(value.T, tiling.rows, 0.0).unflatten(2, (tiling.warps // 4, -1, 4, 16))
        return tiles.sum((3, 5)).flatten(1).T
    width = program.section_columns(section)
    if output.kind == "row_sum":
        return _cut(value, width, 0.0).sum(2).T
    tiles = _cut(value, width, -torch.inf)
    peak = tiles.amax(2, keepdim=True)
    if output.kind == "row_max":
        return peak.squeeze(2).T
    return (tiles - peak.clamp(min=torch.finfo(torch.float32).min)).exp().sum(2).T


def _cut(value: Tensor, width: int, fill: float) -> Tensor:
    count = ceil_div(value.shape[1], width)
    return F.pad(value, (0, count * width - value.shape[1]), value=fill).unflatten(1, (count, width))
