"""Compiled kernels, and what is known about them, on disk.

An entry ends with the SHA-256 of its key and contents, and is published by an atomic rename.
Anything that fails that check is made again.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    if chosen := os.environ.get("CODA_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "coda_compile"


def why_untrusted(path: Path) -> str | None:
    """The cache holds code, so nobody else may be able to write to it."""
    try:
        status = path.stat()
    except OSError:
        return None
    if status.st_uid not in (os.getuid(), 0):
        return f"{path} belongs to another user"
    return f"other users can write to {path}" if status.st_mode & 0o022 else None


def path_for(key: str, suffix: str) -> Path:
    return folder() / (hashlib.sha256(key.encode()).hexdigest() + suffix)


def recall(question: str) -> str | None:
    """What `remember` stored, unless it is stale or damaged."""
    answer = read(path_for(question, ".txt"))
    return None if answer is None else answer.decode()


def remember(question: str, answer: str) -> None:
    with contextlib.suppress(OSError):
        publish(path_for(question, ".txt"), answer.encode())


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def read(path: Path) -> bytes | None:
    """An entry's contents, if it is there, trusted and whole."""
    if why_untrusted(path.parent) or why_untrusted(path):
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code, seal = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return code if seal == _seal(path, code) else None


def publish(path: Path, code: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if problem := why_untrusted(path.parent):
        raise PermissionError(problem)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".part")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(code + _seal(path, code))
        os.replace(draft, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(draft)
