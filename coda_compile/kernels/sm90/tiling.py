"""Which tilings can run an epilogue, how they share out shared memory, and which one to prefer."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Literal

from coda_compile.ir import fp8
from coda_compile.ir.kinds import BLOCK_KINDS, SAMPLE_ALIGNMENT
from coda_compile.ir.program import Problem, Program, Tiling
from coda_compile.ir.sections import Input, Output, Section
from coda_compile.ir.sizes import ITEM_BYTES, ceil_div

STAGE_ROW_BYTES = 128  # of K
BOX_ROWS = 16
BOXES = (64, 32)  # the widths in which an epilogue moves its matrices
SHARED_BYTES = 227 * 1024
BARRIER_BYTES = 1024
MAX_LOAD_SLOTS = 12
GATHERING_WARPS = 2
_PASS_SHARED_BYTES = 56 * 1024  # four blocks per multiprocessor
_WIDE_GROUP = 128  # a pass that sums so many columns has registers for only two blocks
_WIDE_GROUP_SHARED_BYTES = 80 * 1024
MULTIPROCESSORS = 132
_SPILLS_ABOVE = 230
_BAND_BYTES = 12 * 2**20

_Shape = tuple[int, int, Literal["pingpong", "cooperative", "pass"], tuple[int, int]]
# Each with its time per multiply-add, relative to the first.
_SHAPES: dict[_Shape, float] = {
    (128, 256, "cooperative", (2, 1)): 1.0,
    (128, 192, "pingpong", (2, 1)): 1.006,
    (256, 128, "cooperative", (1, 2)): 1.014,
    (192, 128, "pingpong", (1, 2)): 1.02,
    (128, 192, "cooperative", (2, 1)): 1.047,
    (128, 128, "pingpong", (2, 1)): 1.054,
    (128, 160, "pingpong", (2, 1)): 1.1,  # for heads of 80
    (128, 128, "cooperative", (2, 1)): 1.15,  # for epilogues that fit nothing else
    (256, 192, "cooperative", (1, 2)): 0.96,  # loads the least for its work
}
_PASS_SHAPES: list[_Shape] = [(64, columns, "pass", (1, 1)) for columns in (256, 128, 192, 160)]
# Not fitted. Beside its accumulators a warpgroup holds one product of 64 x 128, and the two must take turns.
_FP8_SHAPES: dict[_Shape, float] = {
    (128, 256, "cooperative", (2, 1)): 1.0,
    (256, 128, "cooperative", (1, 2)): 1.014,
    (128, 128, "cooperative", (2, 1)): 1.15,
}
_FP8_PASS_SHAPES: list[_Shape] = [(fp8.BLOCK, columns, "pass", (1, 1)) for columns in (128, 256)]
PEAKS_BYTES = 128  # in which the warps of a tile exchange their maxima
EXCHANGED_COLUMNS = 64  # that they transpose at a time; a whole block would cost the mainloop a stage


def load_slot_bytes(sections: Sequence[Section], box: int) -> int:
    """A load slot holds one box of any input."""
    items = [ITEM_BYTES[operand.dtype] for section in sections for operand in section.matrix_inputs]
    return _round_to_kib(BOX_ROWS * box * max(items, default=0))


def box_bytes(dtype: str, box: int) -> int:
    return BOX_ROWS * box * ITEM_BYTES[dtype]


def store_slot_bytes(sections: Sequence[Section], box: int) -> int:
    """A store slot holds one box of every output."""
    return max(
        _round_to_kib(sum(box_bytes(output.dtype, box) for output in section.matrix_outputs))
        for section in sections
    )


def warp_staging_bytes(sections: Sequence[Section], tiling: Tiling) -> int:
    loads = tiling.load_slots * load_slot_bytes(sections, tiling.box)
    return loads + tiling.store_slots * store_slot_bytes(sections, tiling.box)


def column_sum_slots(program: Program) -> list[int]:
    """The positions of the arguments that a second kernel adds up from each warp's partial sums."""
    outputs = [(slot, x.spec) for slot, x in enumerate(program.arguments) if isinstance(x.spec, Output)]
    return [slot for slot, output in outputs if output.traits.reduces == "rows"]


def k_tile(program: Program) -> int:
    """How many steps of K a stage holds."""
    return STAGE_ROW_BYTES // min(ITEM_BYTES[program.operand_dtype], 2)


def stage_bytes(tiling: Tiling) -> int:
    return (tiling.rows + tiling.columns) * STAGE_ROW_BYTES


def exchange_bytes(sections: Sequence[Section]) -> int:
    """What the warps of a tile share to scale and to transpose blocks of FP8."""
    kinds = [output.traits for section in sections for output in section.fp8_outputs]
    transposes = any(kind.contiguous_axis == 0 for kind in kinds)
    return (
        PEAKS_BYTES * any(kind.fp8_height > 1 for kind in kinds) + fp8.BLOCK * EXCHANGED_COLUMNS * transposes
    )


def fit(sections: Sequence[Section], shape: Tiling) -> Tiling | None:
    """`shape` with its buffers sized for these sections, or None if they cannot run on it."""
    if not all(_can_run(section, shape) for section in sections):
        return None
    loads_per_step = max(len(section.matrix_inputs) for section in sections)
    least = dataclasses.replace(shape, load_slots=loads_per_step, store_slots=1)
    if shape.schedule == "pass":
        if max(map(_held_registers, sections)) > _SPILLS_ABOVE:
            return None
        is_wide = max(map(_summed_columns, sections)) >= _WIDE_GROUP
        room = (_WIDE_GROUP_SHARED_BYTES if is_wide else _PASS_SHARED_BYTES) - exchange_bytes(sections)
        return _deepen(sections, least, room // shape.warps)
    room = SHARED_BYTES - BARRIER_BYTES - exchange_bytes(sections)
    # Four stages keep the tensor cores fed; past that, staging depth is worth more.
    wanted = dataclasses.replace(shape, load_slots=2 * loads_per_step, store_slots=1 if loads_per_step else 2)
    most = (room - 8 * warp_staging_bytes(sections, least)) // stage_bytes(shape)
    roomy = (room - 8 * warp_staging_bytes(sections, wanted)) // stage_bytes(shape)
    stages = min(most, shape.stages or min(max(roomy, 4), 6))
    if stages < 3:
        return None
    spare = room - stages * stage_bytes(shape)
    return _deepen(sections, dataclasses.replace(least, stages=stages), spare // 8)


def candidates(sections: Sequence[Section], problem: Problem) -> list[Tiling]:
    """Every tiling worth trying for these sections."""
    is_ragged = {box: not problem.is_fixed or any(width % box for width in problem.widths) for box in BOXES}
    shapes = (
        Tiling(*shape, box, ragged=is_ragged[box]) for shape in _shapes(sections, problem) for box in BOXES
    )
    options = [tiling for shape in shapes if (tiling := fit(sections, shape))]
    kinds = {output.kind for section in sections for output in section.outputs}
    # A head's sums are only rounded to float32, and no later layer spreads their last bit.
    if problem.is_forward and problem.depths and "row_sum" in kinds and "row_max" not in kinds:
        usual = _usual_for_a_norm(sections, problem)
        return [
            x for x in options if usual and (x.columns, x.ragged) == (usual.columns, usual.ragged)
        ] or options
    return options


def _usual_for_a_norm(sections: Sequence[Section], problem: Problem) -> Tiling | None:
    """The tiling of a residual sum and its sum of squares, whatever else these sections store.

    A row sum's last bit depends on where tiles cut the row, so that must not follow from what is saved.
    """
    types = [x.dtype for section in sections for x in section.matrix_inputs if x.kind == "tile"]
    stream = "float32" if "float32" in types else "bfloat16"
    inputs = Input("tile", stream), Input("column", stream)
    outputs = Output("tile", 0, stream), Output("tile", 0, "bfloat16"), Output("row_sum", 0)
    usual = [Section(section.accumulators, inputs, (), outputs) for section in sections]
    return choose(usual, dataclasses.replace(problem, is_forward=False))


def _shapes(sections: Sequence[Section], problem: Problem) -> Iterable[_Shape]:
    if not problem.depths:
        return _FP8_PASS_SHAPES if exchange_bytes(sections) else _PASS_SHAPES
    if not problem.is_fp8:
        return _slowdowns(problem)
    # Each product lies within one block of a weight's scales.
    return [x for x in _slowdowns(problem) if all(x[1] >= fp8.BLOCK * part.accumulators for part in sections)]


def _slowdowns(problem: Problem) -> dict[_Shape, float]:
    shapes = _FP8_SHAPES if problem.is_fp8 else _SHAPES
    if not problem.experts:
        return shapes
    # A cluster shares its rows, so that an expert's last rows waste one tile's height and not two.
    return {
        (rows, columns, schedule, (1, 2)): slowdown
        for (rows, columns, schedule, _), slowdown in shapes.items()
        if (columns % 64 == 0 if problem.is_wgrad else rows == 128)
    }


def choose(sections: Sequence[Section], problem: Problem) -> Tiling | None:
    """The tiling with the least estimated time."""
    options = candidates(sections, problem)
    if not problem.depths:
        if max(map(_summed_columns, sections)) >= _WIDE_GROUP:
            options.sort(key=lambda tiling: tiling.columns)  # the narrowest is the fastest
        return next(iter(options), None)
    return min(options, key=lambda tiling: _cost(sections, tiling, problem), default=None)


def band(program: Program, problem: Problem) -> int:
    """How many clusters wide a band of columns is: its weights should stay in L2 while the rows pass."""
    if not problem.depths:
        return 1
    columns = program.tiling.columns * program.tiling.cluster[1]
    across = ceil_div(
        sum(n * section.accumulators for n, section in zip(problem.widths, program.sections)), columns
    )
    widest = max(_BAND_BYTES // ((1 if problem.is_fp8 else 2) * sum(problem.depths)), 2048)
    return ceil_div(across, ceil_div(across, ceil_div(widest, columns)))


def _cost(sections: Sequence[Section], tiling: Tiling, problem: Problem) -> float:
    """A fit to timings on an H100, in multiply-adds per multiprocessor."""
    across = sum(
        ceil_div(n * section.accumulators, tiling.columns) for n, section in zip(problem.widths, sections)
    )
    cluster_rows, cluster_columns = tiling.cluster
    parts = problem.experts if problem.is_wgrad else 1
    down = parts * ceil_div(problem.rows // parts, tiling.rows * cluster_rows)
    clusters = down * ceil_div(across, cluster_columns)
    waves = clusters / (MULTIPROCESSORS // (cluster_rows * cluster_columns))
    # The card is power-limited, so a wave that is not full runs at a higher clock.
    waves = 0.6 * math.ceil(waves) + 0.4 * waves
    depth = ceil_div(sum(problem.depths), parts)
    slowdown = _slowdowns(problem)[tiling.rows, tiling.columns, tiling.schedule, tiling.cluster]
    if tiling.schedule == "cooperative":
        depth += 64 if tiling.box == 64 else 96  # the epilogue, which no mainloop hides
    if tiling.box == 32 and depth < 1000 and any(section.matrix_inputs for section in sections):
        slowdown *= 1.08  # the mainloop is too short to hide so many transfers
    if tiling.stages < 4:
        slowdown *= 1.01 if tiling.schedule == "cooperative" else 1.15
    if tiling.rows * tiling.columns <= 128 * 128 and depth > 3500:
        slowdown *= 1.07  # small tiles then wait for L2
    moved = max(len(section.matrix_inputs) + len(section.matrix_outputs) for section in sections)
    if tiling.rows * tiling.columns > 128 * 256 and depth < max(4000, 1300 * moved):
        slowdown *= 1.25  # the largest tile wins only where its epilogue is a small part
    if any(_registers(section, tiling) > _SPILLS_ABOVE for section in sections):
        slowdown *= 1.25
    return waves * tiling.rows * tiling.columns * depth * slowdown * (1.005 if tiling.box == 32 else 1)


def _registers(section: Section, tiling: Tiling) -> int:
    """Roughly how many a thread needs, apart from addresses and temporaries."""
    blocks, width = tiling.rows // (BOX_ROWS * tiling.warps), tiling.columns // section.accumulators
    held = {"scalar": 1, "row": 2 * blocks, "column": width // 16, "group": 4 * blocks, "sample": 10 * blocks}
    held["expert"] = held["aligned_sample"] = held["column"]
    total = blocks * tiling.columns // 2
    total += sum(held.get(x.kind) or ITEM_BYTES[x.dtype] * tiling.box // 8 for x in section.inputs)
    total += sum(tiling.box // 2 for output in section.outputs if output.traits.reduces == "rows")
    total += sum(tiling.box // 4 for output in section.outputs if output.kind in BLOCK_KINDS)
    # Each element of a ragged row's reduction is masked.
    total += 24 * (tiling.ragged and any(output.traits.reduces == "columns" for output in section.outputs))
    # Values that wait for their FP8 scale mostly take the place of the accumulators that they came from.
    total += len({output.value for output in section.fp8_outputs}) * tiling.box // 2
    # A group of 32 columns is summed in the accumulator's own registers.
    return total + (_summed_columns(section) // 2 if _summed_columns(section) > 32 else 0)


def _summed_columns(section: Section) -> int:
    return max((op.period for op in section.ops if op.name == "group_sum"), default=0)


def _held_registers(section: Section) -> int:
    """A pass loads the whole group of every input that a group's sum depends on at once."""
    needed: set[int] = set()
    for number, op in reversed(list(enumerate(section.ops))):
        if op.name == "group_sum" or number in needed:
            needed.update(op.args)
    held = [section.inputs[section.ops[x].attrs[0]] for x in needed if section.ops[x].name == "load"]
    item_bytes = sum(ITEM_BYTES[x.dtype] for x in held if x in section.matrix_inputs)
    return item_bytes * _summed_columns(section) // 8


def _can_run(section: Section, shape: Tiling) -> bool:
    columns, remainder = divmod(shape.columns, max(section.accumulators, 1))
    staged: list[Input | Output] = [*section.matrix_inputs, *section.matrix_outputs]
    warp_span = shape.rows // ceil_div(shape.warps, 4)
    return (
        not remainder
        # All of a warp's rows must lie in one aligned sample.
        and not (SAMPLE_ALIGNMENT % warp_span and any(x.kind == "aligned_sample" for x in section.inputs))
        # A block of FP8 is eight warps with one box of rows each.
        and (not exchange_bytes([section]) or shape.rows == BOX_ROWS * shape.warps == fp8.BLOCK)
        and columns % math.lcm(shape.box, section.period) == 0
        # A box's row is one swizzle span, and no box wraps around a table.
        and all(shape.box * ITEM_BYTES[part.dtype] <= 128 and part.period % shape.box == 0 for part in staged)
    )


def _deepen(sections: Sequence[Section], tiling: Tiling, warp_bytes: int) -> Tiling:
    """Spend a warp's shared memory: double-buffer loads, then stores, then prefetch further."""
    loads = tiling.load_slots
    wishes = [("load_slots", count) for count in range(loads + 1, 2 * loads + 1)]
    wishes.append(("store_slots", 2))
    wishes += [("load_slots", count) for count in range(2 * loads + 1, MAX_LOAD_SLOTS + 1) if loads]
    for field, count in wishes:
        deeper = dataclasses.replace(tiling, **{field: count})  # type: ignore[arg-type]
        if count <= MAX_LOAD_SLOTS and warp_staging_bytes(sections, deeper) <= warp_bytes:
            tiling = deeper
    return tiling


def _round_to_kib(size: int) -> int:
    return ceil_div(size, 1024) * 1024
