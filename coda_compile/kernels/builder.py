"""Object code for programs, from the cache or from a worker, side by side and in the background."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import ClassVar

from coda_compile.ir.program import Program
from coda_compile.ir.target import KernelError
from coda_compile.kernels import cache, worker
from coda_compile.notices import warn_once

_BUILD_SECONDS = 900


def search_path() -> str:
    """With this PYTHONPATH, another process sees the packages that we see."""
    return os.pathsep.join([str(Path(__file__).parents[2]), *filter(os.path.isabs, sys.path)])


class Builder:
    """`module.build(folder)` turns `program.json` into `kernel.o`. `toolchain()` completes the cache key."""

    builds: ClassVar[list[threading.Event]] = []  # each is set once it is over

    def __init__(
        self, module: str, toolchain: Callable[[], str], environment: Callable[[], Mapping[str, str]]
    ) -> None:
        self._module, self.toolchain, self._environment = module, toolchain, environment
        self.forget()
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        """As in a new process."""
        self._lock = threading.Lock()
        self._requests: dict[tuple[Path, Program], Future[bytes]] = {}
        self._server: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._pool: ThreadPoolExecutor | None = None

    def request(self, program: Program) -> Future[bytes]:
        with self._lock:
            if not self._pool:
                self._pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), 16), "coda-compile")
                # Python would otherwise run every waiting build before it exits, also after Ctrl-C.
                threading._register_atexit(self._pool.shutdown, wait=False, cancel_futures=True)  # type: ignore[attr-defined]
            key = (cache.folder(), program)
            pending = self._requests.get(key)
            if pending is None or (pending.done() and pending.exception()):
                pending = self._requests[key] = self._pool.submit(self._obtain, program, self.entry(program))
            return pending

    def entry(self, program: Program) -> Path:
        return cache.path_for(self.toolchain() + program.to_json(), ".o")

    def build(self, program: Program, workspace: Path) -> None:
        (workspace / "program.json").write_text(program.to_json())
        ours, theirs = socket.socketpair()
        ours.settimeout(_BUILD_SECONDS)
        with ours, ours.makefile("rb") as replies:
            with theirs:
                socket.send_fds(self.connect(), [bytes(workspace)], [theirs.fileno()])
            reply = replies.read()
        if not reply.endswith(worker.DONE):
            cause = reply[-4000:].decode(errors="replace") or "its worker was killed"
            raise KernelError(f"compiling {program.name} failed:\n{cause}")

    def connect(self) -> socket.socket:
        """The server starts in the background."""
        with self._lock:
            if not self._server or self._server[0].poll() is not None:
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                environment = {**self._environment(), "PYTHONPATH": search_path()}
                command, quiet = [sys.executable, "-m", worker.__name__, self._module], subprocess.DEVNULL
                with theirs:
                    process = subprocess.Popen(
                        command, cwd="/", env=environment, stdin=theirs.fileno(), stdout=quiet, stderr=quiet
                    )
                self._server = process, ours
            return self._server[1]

    def _obtain(self, program: Program, path: Path) -> bytes:
        if (code := cache.read(path)) is not None:
            return code
        self.builds.append(is_over := threading.Event())
        try:
            with tempfile.TemporaryDirectory(prefix="coda-build-") as workspace:
                self.build(program, Path(workspace))
                code = (Path(workspace) / "kernel.o").read_bytes()
        except OSError as error:
            raise KernelError(f"compiling {program.name} failed: {error}") from error
        finally:
            is_over.set()
        try:
            cache.publish(path, code)
        except OSError as error:
            warn_once(f"cannot use the kernel cache ({error}); set CODA_CACHE_DIR to a folder of your own")
        return code
