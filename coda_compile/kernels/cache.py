"""Compiled kernels on disk, and the worker processes that make them.

An entry is an object file followed by the SHA-256 of its key and contents, published by an atomic
rename. Anything that fails that check is rebuilt.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import platform
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from coda_compile.fingerprint import source_digest
from coda_compile.ir.program import Program
from coda_compile.ir.target import KernelError
from coda_compile.notices import warn_once

_BUILD_SECONDS = 900
_DIGEST_BYTES = hashlib.sha256().digest_size
_lock = threading.Lock()
_requests: dict[tuple[Path, Program], Future[bytes]] = {}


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


def entry_path(program: Program) -> Path:
    return _path(program.to_json(), ".o")


def _path(key: str, suffix: str) -> Path:
    return folder() / (hashlib.sha256((_toolchain() + key).encode()).hexdigest() + suffix)


def request(program: Program) -> Future[bytes]:
    """The program's object code, which is built in the background unless it is cached."""
    with _lock:
        key = (folder(), program)
        pending = _requests.get(key)
        if pending is None or (pending.done() and pending.exception()):
            pending = _requests[key] = _pool().submit(_obtain, program, entry_path(program))
        return pending


def recall(question: str) -> str | None:
    """What `remember` stored, unless it is stale or damaged."""
    answer = _read(_path(question, ".txt"))
    return None if answer is None else answer.decode()


def remember(question: str, answer: str) -> None:
    with contextlib.suppress(OSError):
        _publish(_path(question, ".txt"), answer.encode())


def build(program: Program, workspace: Path) -> None:
    """Compile in a fresh process: CuTeDSL is not thread-safe, and forking after CUDA starts is unsafe."""
    (workspace / "program.json").write_text(program.to_json())
    # The worker sees the packages that we see, and none of the user's CuTeDSL debug settings.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
    search_path = [str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)]
    environment |= {
        "PYTHONPATH": os.pathsep.join(search_path),
        "CUTE_DSL_ARCH": "sm_90a",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", "coda_compile.kernels.worker", str(workspace)]
    lifeline, held = os.pipe()
    try:
        worker = subprocess.run(
            command,
            cwd=workspace,
            env=environment,
            stdin=lifeline,
            capture_output=True,
            text=True,
            timeout=_BUILD_SECONDS,
        )
    except subprocess.TimeoutExpired as error:
        raise KernelError(f"compiling {program.name} took over {_BUILD_SECONDS} s") from error
    finally:
        os.close(lifeline)
        os.close(held)
    if worker.returncode:
        raise KernelError(f"compiling {program.name} failed ({worker.returncode}):\n{worker.stderr[-4000:]}")


def _obtain(program: Program, path: Path) -> bytes:
    if (code := _read(path)) is not None:
        return code
    try:
        with tempfile.TemporaryDirectory(prefix="coda-build-") as workspace:
            build(program, Path(workspace))
            code = (Path(workspace) / "kernel.o").read_bytes()
    except OSError as error:
        raise KernelError(f"compiling {program.name} failed: {error}") from error
    try:
        _publish(path, code)
    except OSError as error:
        warn_once(f"cannot use the kernel cache ({error}); set CODA_CACHE_DIR to a folder of your own")
    return code


def _seal(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _read(path: Path) -> bytes | None:
    """An entry's contents, if it is there, trusted and whole."""
    if why_untrusted(path.parent) or why_untrusted(path):
        return None
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    code, seal = stored[:-_DIGEST_BYTES], stored[-_DIGEST_BYTES:]
    return code if seal == _seal(path, code) else None


def _publish(path: Path, code: bytes) -> None:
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


@functools.cache
def _toolchain() -> str:
    """All that decides the object code, besides the program."""
    versions = [importlib.metadata.version(name) for name in ("nvidia-cutlass-dsl", "apache-tvm-ffi")]
    sources = source_digest("ir/*.py", "kernels/sm90/**/*.py")
    return " ".join([*versions, _cuda_flavour(), platform.machine(), _cpu_features(), sources])


def _cuda_flavour() -> str:
    """Of its installed builds, such as cu12 and cu13, CuTeDSL picks the newest that the driver runs."""
    names = {distribution.name or "" for distribution in importlib.metadata.distributions()}
    builds = sorted(name for name in names if name.replace("_", "-").startswith("nvidia-cutlass-dsl-libs-cu"))
    driver = ctypes.c_int(0)
    if len(builds) > 1:
        with contextlib.suppress(OSError):
            ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(driver))
    return f"{builds} {driver.value // 1000}"


def _cpu_features() -> str:
    """A kernel's host code uses every instruction of the CPU that built it, and CuTeDSL offers no choice."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line for line in lines if line.startswith(("flags", "Features"))), "")


@functools.cache
def _pool() -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "coda-compile")
    # Python would otherwise run every waiting build before it exits, also after Ctrl-C.
    threading._register_atexit(pool.shutdown, wait=False, cancel_futures=True)  # type: ignore[attr-defined]
    return pool


def _forget_threads() -> None:
    _pool.cache_clear()
    _requests.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget_threads)
