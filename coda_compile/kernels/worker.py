"""The compile worker: `python -m coda_compile.kernels.worker FOLDER`."""

import gc
import os
import sys
import threading
from pathlib import Path


def _exit_with_parent() -> None:
    """The parent holds our input open for as long as it wants the result."""
    os.read(0, 1)
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    gc.disable()  # one build is too short to need it
    # tvm_ffi imports torch if it can, which would double the time of a build.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from coda_compile.kernels.sm90.build import build

    build(Path(sys.argv[1]))
