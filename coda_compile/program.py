"""The description of one launch: a GEMM and its epilogue. It is all that passes and kernels share."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

T = TypeVar("T")
Sizes = tuple[Any, ...]

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "bool": 1, "int32": 4, "int64": 8}

InputKind = Literal["scalar", "row", "column", "group", "tile", "table"]
OutputKind = Literal["tile", "group", "row_sum", "row_max", "row_sumexp", "column_sum", "full_column_sum"]


@dataclass(frozen=True)
class Input:
    """An epilogue operand. Element (m, n) of the tile reads, by kind:

    scalar `x[0]`, row `x[m]`, column `x[n]` (`x[n % period]` if it has a period),
    group `x[m, n // period]`, tile `x[m, n]`, table `x[m, n % period]`.
    """

    kind: InputKind
    dtype: str
    period: int = 0


@dataclass(frozen=True)
class Output:
    """A result made from the op numbered `value`. Its shape is, by kind:

    tile `[M, N]`, group `[M, N / period]`, row_* `[column tiles, M]`, column_sum `[row bands, N]`,
    full_column_sum `[N]`. `row_sumexp` holds `sum(exp(x - row_max))` over each column tile.
    """

    kind: OutputKind
    value: int
    dtype: str = "float32"
    period: int = 0


@dataclass(frozen=True)
class Op:
    """One step of an epilogue. `args` number earlier ops; `attrs` are compile-time constants.

    Besides the elementwise maps there are:

    - `accumulator(lane)`, `load(input)`, `constant(number)`;
    - `round(x; dtype)`: x as it reads back from memory;
    - `is_column(index)`: whether this element's column is the row's index;
    - `shift(x; delta, period)`: the element `delta` columns on, wrapping within a period;
    - `swap(x)`: the other element of an even-odd pair of columns;
    - `merge(x, y; mask, period)`: x where bit `n % period` of the mask is set, else y;
    - `group_sum(x; period)`: the sum over the period that holds this element.
    """

    name: str
    args: tuple[int, ...] = ()
    attrs: tuple[Any, ...] = ()

    @property
    def period(self) -> int:
        return self.attrs[-1] if self.name in ("shift", "merge", "group_sum") else 0


@dataclass(frozen=True)
class Section:
    """Output columns that share one epilogue. Each lane is an accumulator with weights of its own."""

    lanes: int
    inputs: tuple[Input, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Output, ...]

    @property
    def period(self) -> int:
        """The number of columns that a tile must not split."""
        parts: list[Input | Output] = [*self.inputs, *self.outputs]
        periods = [op.period for op in self.ops] + [part.period for part in parts if part.kind == "group"]
        return math.lcm(*filter(None, periods))

    @property
    def staged_inputs(self) -> list[Input]:
        return [operand for operand in self.inputs if operand.kind in ("tile", "table")]

    @property
    def staged_outputs(self) -> list[Output]:
        return [output for output in self.outputs if output.kind == "tile"]


@dataclass(frozen=True)
class Tiling:
    """How the work is cut up. `columns` covers all lanes; `box` columns move per epilogue transfer.

    Without `ragged`, every N is a multiple of `box`, and reductions mask boxes instead of elements.
    """

    rows: int
    columns: int
    schedule: Literal["pingpong", "cooperative", "pass"]
    cluster: tuple[int, int] = (1, 1)
    box: int = 32
    stages: int = 0
    load_slots: int = 0
    store_slots: int = 1
    ragged: bool = True

    @property
    def warps(self) -> int:
        """How many warps share one tile."""
        return 8 if self.schedule == "cooperative" else 4


@dataclass(frozen=True)
class SectionArguments(Generic[T]):
    weights: list[list[T]]  # by lane, then term
    inputs: list[T]
    outputs: list[T]


@dataclass(frozen=True)
class Program:
    """Each lane of each section accumulates `sum(a[t] @ b[t] for t in range(terms))`.

    With no terms there is no GEMM, and the program is one memory-bound pass over its tile inputs.
    The operands are every `a`, then for each section its weights and its inputs. A conditional
    GEMM has a flag as its last operand, and leaves its outputs as they are unless that is set. A
    conditional pass has a flag for each row, and runs on each block of 16 rows in which one is set.
    """

    dtype: str
    terms: int
    sections: tuple[Section, ...]
    tiling: Tiling
    a_major: Literal["k", "m"] = "k"
    b_major: Literal["k", "n"] = "k"
    is_conditional: bool = False

    @property
    def outputs(self) -> list[Output]:
        return [output for section in self.sections for output in section.outputs]

    @functools.cached_property
    def full_sums(self) -> list[int]:
        """Which outputs a second kernel finishes."""
        return [slot for slot, output in enumerate(self.outputs) if output.kind == "full_column_sum"]

    @functools.cached_property
    def name(self) -> str:
        """The kernel's name, as a profiler shows it."""
        digest = hashlib.sha256(self.to_json().encode()).hexdigest()
        return f"coda_{'gemm' if self.terms else 'pass'}_{digest[:10]}"

    def split(
        self, operands: Sequence[T], outputs: Sequence[T] = ()
    ) -> tuple[list[T], list[SectionArguments[T]]]:
        """Sort flat argument lists into the left operands and each section's share."""
        remaining_operands, remaining_outputs = iter(operands), iter(outputs)
        left = _take(remaining_operands, self.terms)
        return left, [
            SectionArguments(
                [_take(remaining_operands, self.terms) for _ in range(section.lanes)],
                _take(remaining_operands, len(section.inputs)),
                _take(remaining_outputs, len(section.outputs)),
            )
            for section in self.sections
        ]

    def contiguous_axes(self) -> list[int | None]:
        """For each operand that TMA reads, the axis that must have stride 1."""
        axes: list[int | None] = [int(self.a_major == "k")] * self.terms
        for section in self.sections:
            axes += [int(self.b_major == "n")] * (section.lanes * self.terms)
            axes += [1 if operand in section.staged_inputs else None for operand in section.inputs]
        return axes + [None] * self.is_conditional

    def extents(self, shapes: Sequence[Sequence[T]]) -> tuple[T, list[T]]:
        """M and each section's N, from the operands' shapes."""
        left, shares = self.split(shapes)
        if left:
            return left[0][0], [share.weights[0][0][1] for share in shares]
        tiles = [
            next(shape for shape, operand in zip(share.inputs, section.inputs) if operand.kind == "tile")
            for share, section in zip(shares, self.sections)
        ]
        return tiles[0][0], [shape[1] for shape in tiles]

    def section_columns(self, section: Section) -> int:
        """The width of one tile of a section's outputs."""
        return self.tiling.columns // max(section.lanes, 1)

    def row_bands(self, rows: Any) -> Any:
        """How many partial sums each column has: one from each warp."""
        return ceil_div(rows, self.tiling.rows) * self.tiling.warps

    def output_layouts(self, shapes: Sequence[Sequence[Any]]) -> list[tuple[Sizes, Sizes]]:
        """Each output's shape and strides. Sizes may be symbolic."""
        rows, widths = self.extents(shapes)
        layouts: list[tuple[Sizes, Sizes]] = []
        for section, width in zip(self.sections, widths):
            for output in section.outputs:
                if output.kind == "tile":
                    layouts.append(((rows, width), (aligned_pitch(width, output.dtype), 1)))
                    continue
                if output.kind == "full_column_sum":
                    layouts.append(((width,), (1,)))
                    continue
                if output.kind == "group":
                    shape = (rows, width // output.period)
                elif output.kind == "column_sum":
                    shape = (self.row_bands(rows), width)
                else:
                    shape = (ceil_div(width, self.section_columns(section)), rows)
                layouts.append((shape, (shape[1], 1)))
        return layouts

    def without_gemm(self) -> Program:
        """The same epilogues as a pass, with a tile input for each accumulator. The tiling is stale."""
        sections = []
        for section in self.sections:
            first = len(section.inputs)
            ops = [
                Op("load", (), (first + op.attrs[0],)) if op.name == "accumulator" else op
                for op in section.ops
            ]
            inputs = section.inputs + (Input("tile", self.dtype),) * section.lanes
            sections.append(Section(0, inputs, tuple(ops), section.outputs))
        return dataclasses.replace(self, terms=0, sections=tuple(sections))

    def to_json(self) -> str:
        return json.dumps(dataclasses.astuple(self), separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> Program:
        dtype, terms, sections, tiling, *rest = _as_tuples(json.loads(text))
        parsed = tuple(
            Section(
                lanes,
                tuple(Input(*fields) for fields in inputs),
                tuple(Op(*fields) for fields in ops),
                tuple(Output(*fields) for fields in outputs),
            )
            for lanes, inputs, ops, outputs in sections
        )
        return Program(dtype, terms, parsed, Tiling(*tiling), *rest)


def ceil_div(size: Any, divisor: Any) -> Any:
    return (size + divisor - 1) // divisor


def aligned_pitch(width: Any, dtype: str) -> Any:
    """The row pitch of a buffer of ours. TMA needs 16-byte rows; ragged ones get whole cache lines."""
    if isinstance(width, int) and width * ITEM_BYTES[dtype] % 16:
        line = 128 // ITEM_BYTES[dtype]
    else:
        line = 16 // ITEM_BYTES[dtype]
    return ceil_div(width, line) * line


def _take(items: Iterator[T], count: int) -> list[T]:
    return [item for _, item in zip(range(count), items)]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
