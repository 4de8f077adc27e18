"""Warnings that users get once."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"coda: {message}", stacklevel=1)
