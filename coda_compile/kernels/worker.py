"""The build server: `python -m coda_compile.kernels.worker MODULE`.

It imports the module once. For each folder that arrives on its input, a socket, it forks a process that calls
the module's `build` there. It is a process of its own because compilers are not thread-safe, and because
forking after CUDA has started is unsafe.
"""

import contextlib
import gc
import importlib
import os
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from pathlib import Path

DONE = b"\0built"


def _exit_with_parent() -> None:
    """The parent holds our input open for as long as it wants the result."""
    os.read(0, 1)
    os._exit(1)


def _build(build: Callable[[Path], None], folder: bytes, channel: int) -> None:
    try:
        for stream in range(3):
            os.dup2(channel, stream)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        threading.Thread(target=_exit_with_parent, daemon=True).start()
        os.chdir(folder)
        build(Path.cwd())
        os.write(channel, DONE)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def _serve(module: str) -> None:
    gc.disable()  # one build is too short to need it
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    # tvm_ffi imports torch if it can, which would take longer than a build.
    sys.modules["torch"] = None  # type: ignore[assignment]
    requests = socket.socket(fileno=os.dup(0))
    with contextlib.suppress(Exception):  # each build then fails in the same way, and says why
        importlib.import_module(module)
    while (request := socket.recv_fds(requests, 4096, 1))[0]:
        folder, (channel,) = request[:2]
        if not os.fork():
            requests.close()
            _build(lambda path: importlib.import_module(module).build(path), folder, channel)
        os.close(channel)


if __name__ == "__main__":
    _serve(sys.argv[1])
