"""Types' sizes, and the arithmetic of tiles. Sizes may be symbolic."""

from __future__ import annotations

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
