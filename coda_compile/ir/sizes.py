"""Types' sizes, and the arithmetic of tiles. Sizes may be symbolic."""

from collections.abc import Sequence
from typing import Any

ITEM_BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "bool": 1, "uint8": 1, "int32": 4, "int64": 8}
ALIGNMENT = 16  # bytes, of every row of a matrix that a kernel moves tile by tile
_CACHE_LINE = 128


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def ceil_div(size: Any, divisor: Any) -> Any:
    return (size + divisor - 1) // divisor


def aligned_pitch(width: Any, dtype: str) -> Any:
    """The row pitch of a matrix that we allocate. Rows that need padding get whole cache lines."""
    needs_padding = isinstance(width, int) and width * ITEM_BYTES[dtype] % ALIGNMENT
    step = (_CACHE_LINE if needs_padding else ALIGNMENT) // ITEM_BYTES[dtype]
    return ceil_div(width, step) * step


def aligned_strides(shape: Sequence[Any], axis: int, dtype: str) -> tuple[Any, ...]:
    """Of a matrix that we allocate, or of a stack of them, with stride 1 along `axis`."""
    pitch = aligned_pitch(shape[axis], dtype)
    inner = (pitch, 1) if axis == len(shape) - 1 else (1, pitch)
    return (pitch * shape[other_axis(axis, len(shape))],) * (len(shape) - 2) + inner


def other_axis(axis: int, rank: int) -> int:
    """Among the last two."""
    return 2 * rank - 3 - axis
