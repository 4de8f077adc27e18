"""The compile worker: `python -m coda_compile.kernels.worker FOLDER`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # tvm_ffi imports torch if it can, which would double the time of a build.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from coda_compile.kernels.sm90.build import build

    build(Path(sys.argv[1]))
