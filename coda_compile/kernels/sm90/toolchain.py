"""What builds our Hopper kernels."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.metadata
import os
import platform
from pathlib import Path

from coda_compile.fingerprint import source_digest
from coda_compile.kernels.builder import Builder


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


def _environment() -> dict[str, str]:
    """With none of the user's CuTeDSL debug settings."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("CUTE_DSL_")}
    return kept | {"CUTE_DSL_ARCH": "sm_90a", "CUTE_DSL_DUMP_DIR": ".", "CUDA_VISIBLE_DEVICES": ""}


builder = Builder("coda_compile.kernels.sm90.build", _toolchain, _environment)
