"""Every kind of input and output of an epilogue, with its shape and its meaning.

As in `primitives`, the meanings use only tensor methods.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from coda_compile.ir import fp8

LOWEST_FLOAT = -3.4028234663852886e38
ROW_BLOCK = 16  # the rows of a block sum, and the fewest that a sample may have
SAMPLE_ALIGNMENT = 128  # of the rows at which aligned samples start
BLOCK_KINDS = ("block_sum", "block_max", "block_argmax")
GROUP_PARTS = (64, 32)  # the columns of one part of a group's maximum
SAMPLE_KINDS = ("sample", "aligned_sample")


class Extents(NamedTuple):
    """What the shape of an input or output can be made of. Any of it may be symbolic."""

    rows: Any  # M
    width: Any  # N
    period: Any  # of this input or output; N if it has none
    groups: Any  # N / period
    tiles: Any  # how many tiles cover N
    samples: Any  # B, where M = B * S
    aligned_samples: Any  # B, where S is a multiple of `SAMPLE_ALIGNMENT`
    blocks: Any  # how many row blocks cover M
    fp8_blocks: Any  # how many blocks of FP8 scales cover M
    experts: Any


@dataclass(frozen=True)
class Kind:
    shape: Callable[[Extents], tuple[Any, ...]]
    is_matrix: bool = False  # it moves tile by tile, so its rows are contiguous
    is_grouped: bool = False  # a tile must not split its period
    contiguous_axis: int | None = None  # it has stride 1, and the other axis an aligned one


@dataclass(frozen=True, kw_only=True)
class InputKind(Kind):
    spread: Callable[[Any, int, int], Any]  # from the tensor, M and N, something that broadcasts to [M, N]


@dataclass(frozen=True, kw_only=True)
class OutputKind(Kind):
    collect: Callable[[Any, int, int], Any]  # from the [M, N] value, the period and a tile's width
    reduces: Literal["rows", "columns"] | None = None
    operator: str = ""  # the ATen reduction that it stands for, and that combines its partial results
    fp8_height: int = 0  # of the bytes or scales of an FP8 matrix: the rows that share a scale


def _repeated(x: Any, rows: int, width: int) -> Any:
    return x.tile(-(-width // x.shape[-1]))[..., :width]


def _by_sample(x: Any, rows: int, width: int) -> Any:
    length, last = rows // len(x), len(x) - 1
    return x[[min(row // length, last) for row in range(rows)]]


def _by_aligned_sample(x: Any, rows: int, width: int) -> Any:
    return _by_sample(x, rows + -rows % (len(x) * SAMPLE_ALIGNMENT), width)[:rows]


INPUT_KINDS = {
    "scalar": InputKind(lambda e: (1,), spread=lambda x, rows, width: x),
    "row": InputKind(lambda e: (e.rows,), spread=lambda x, rows, width: x[:, None]),
    "column": InputKind(lambda e: (e.period,), spread=_repeated),
    "sample": InputKind(lambda e: (e.samples, e.width), spread=_by_sample),
    "aligned_sample": InputKind(lambda e: (e.aligned_samples, e.width), spread=_by_aligned_sample),
    # Its user has already picked each row's vector, since that takes the offsets.
    "expert": InputKind(lambda e: (e.experts, e.width), spread=lambda x, rows, width: x),
    "group": InputKind(
        lambda e: (e.rows, e.groups),
        is_grouped=True,
        spread=lambda x, rows, width: x.repeat_interleave(width // x.shape[1], 1),
    ),
    "tile": InputKind(
        lambda e: (e.rows, e.width), is_matrix=True, contiguous_axis=1, spread=lambda x, rows, width: x
    ),
    "table": InputKind(lambda e: (e.rows, e.period), is_matrix=True, contiguous_axis=1, spread=_repeated),
}


def in_tiles(x: Any, tile_width: int, fill: float) -> Any:
    """[M, N] as [tiles, M, tile_width], with the last tile filled up."""
    padded = x.new_full((x.shape[0], x.shape[1] + -x.shape[1] % tile_width), fill)
    padded[:, : x.shape[1]] = x
    return padded.unflatten(1, (-1, tile_width)).transpose(0, 1)


def _row_reduction(operator: str, identity: float) -> OutputKind:
    """One partial result for each row of each tile."""
    return OutputKind(
        lambda e: (e.tiles, e.rows),
        collect=lambda x, period, tile_width: getattr(in_tiles(x, tile_width, identity), operator)(2),
        reduces="columns",
        operator=operator,
    )


def _by_block(operator: str, identity: float) -> OutputKind:
    """One partial result for each column of each block of rows."""
    return OutputKind(
        lambda e: (e.blocks, e.width),
        collect=lambda x, *sizes: getattr(in_tiles(x.T, ROW_BLOCK, identity), operator)(2),
    )


def _by_period(operator: str) -> OutputKind:
    """One result for each row of each period."""
    return OutputKind(
        lambda e: (e.groups, e.rows),
        is_grouped=True,
        collect=lambda x, period, tile_width: getattr(in_tiles(x, period, -math.inf), operator)(2),
        reduces="columns",
    )


def _below_peak(x: Any, tile_width: int) -> Any:
    tiles = in_tiles(x, tile_width, -math.inf)
    return tiles - tiles.amax(2, keepdim=True).clamp(min=LOWEST_FLOAT)


def _sum_of_exponentials(x: Any, period: int, tile_width: int) -> Any:
    return _below_peak(x, tile_width).exp().sum(2)


def _weighted_sum(x: Any, period: int, tile_width: int) -> Any:
    gaps, is_padding = _below_peak(x, tile_width), in_tiles(x.new_zeros(x.shape), tile_width, 1).bool()
    return (gaps.exp() * gaps).masked_fill(is_padding, 0).sum(2)


def _fp8_kinds(form: fp8.Form) -> dict[str, OutputKind]:
    """Their period is `fp8.BLOCK`."""
    data = OutputKind(
        lambda e: (e.rows, e.width),
        is_grouped=True,
        contiguous_axis=form.contiguous_axis,
        collect=lambda x, *sizes: fp8.bytes_of(x, form.height),
        fp8_height=form.height,
    )
    scales = OutputKind(
        lambda e: (e.groups, e.rows if form.height == 1 else e.fp8_blocks),
        is_grouped=True,
        collect=lambda x, *sizes: fp8.scales_of(x, form.height),
        fp8_height=form.height,
    )
    return {form.data: data, form.scales: scales}


OUTPUT_KINDS = {
    "tile": OutputKind(
        lambda e: (e.rows, e.width), is_matrix=True, contiguous_axis=1, collect=lambda x, *sizes: x
    ),
    "group": OutputKind(
        lambda e: (e.rows, e.groups), is_grouped=True, collect=lambda x, period, tile_width: x[:, ::period]
    ),
    # Its period is 2, and its type has 16 bits.
    "even_columns": OutputKind(
        lambda e: (e.rows, e.groups), is_grouped=True, contiguous_axis=1, collect=lambda x, *sizes: x[:, ::2]
    ),
    "column_sum": OutputKind(
        lambda e: (e.width,), collect=lambda x, *sizes: x.sum(0), reduces="rows", operator="sum"
    ),
    "block_sum": _by_block("sum", 0.0),
    "block_max": _by_block("amax", -math.inf),
    "block_argmax": _by_block("argmax", -math.inf),
    "group_max": _by_period("amax"),
    "group_argmax": _by_period("argmax"),
    "row_sum": _row_reduction("sum", 0.0),
    "row_max": _row_reduction("amax", -math.inf),
    # Within each tile, the first column that holds a row's maximum.
    "row_argmax": OutputKind(
        lambda e: (e.tiles, e.rows),
        collect=lambda x, period, tile_width: in_tiles(x, tile_width, -math.inf).argmax(2),
        reduces="columns",
    ),
    # `sum(exp(x - m))` over each row of each tile, where `m` is that part's maximum.
    "row_sumexp": OutputKind(lambda e: (e.tiles, e.rows), collect=_sum_of_exponentials, reduces="columns"),
    # Likewise `sum(exp(x - m) * (x - m))`, from which an entropy follows with nothing to cancel.
    "row_weighted_sum": OutputKind(lambda e: (e.tiles, e.rows), collect=_weighted_sum, reduces="columns"),
    **{name: kind for form in fp8.FORMS.values() for name, kind in _fp8_kinds(form).items()},
}
