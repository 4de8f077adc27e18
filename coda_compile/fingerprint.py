"""Hashes of our own source, so that no cache outlives the code that filled it."""

import functools
import hashlib
from pathlib import Path

_PACKAGE = Path(__file__).parent


@functools.cache
def source_digest(*patterns: str) -> str:
    digest = hashlib.sha256()
    for pattern in patterns:
        if not (paths := sorted(_PACKAGE.glob(pattern))):
            raise FileNotFoundError(
                f"no source file matches {pattern}, so edits would not reach the cache key"
            )
        for path in paths:
            digest.update(f"{path.relative_to(_PACKAGE)}\0".encode() + path.read_bytes())
    return digest.hexdigest()
