"""`doctor`: whether this machine can run the kernels, and what to fix."""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable

import torch

from coda_compile.ir import target
from coda_compile.kernels import cache
from coda_compile.kernels.sm90 import machine
from coda_compile.kernels.sm90.toolchain import builder

_OLDEST_TORCH = (2, 11)
_OLDEST_CUDA = 12  # the major version that CuTeDSL's kernels need


def _torch_version() -> str | None:
    is_old = tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH
    return "it is too old; pip install 'torch>={}.{}'".format(*_OLDEST_TORCH) if is_old else None


def _torch_for_gpus() -> str | None:
    if not torch.version.cuda:
        return "this torch is not a CUDA build; see https://pytorch.org/get-started"
    return None if importlib.util.find_spec("triton") else "Inductor needs Triton on a GPU; reinstall torch"


def _driver_cuda() -> tuple[int, int] | None:
    """The newest CUDA version that the driver runs."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return (version.value // 1000, version.value % 1000 // 10) if version.value else None


def _driver() -> str | None:
    if not (found := _driver_cuda()):
        return "no NVIDIA driver is installed"
    needed = max(_OLDEST_CUDA, int((torch.version.cuda or "0").partition(".")[0]))
    if found[0] >= needed:
        return None
    other_cure = f", or install a torch built for CUDA {found[0]}" * (found[0] >= _OLDEST_CUDA)
    return f"it runs CUDA {found[0]}.{found[1]}, and CUDA {needed} is needed; update it{other_cure}"


def _backend() -> str | None:
    return (
        None if "coda" in torch.compiler.list_backends() else "it is not registered; pip install this package"
    )


def _cache() -> str | None:
    if sys.platform != "linux":
        return "it needs Linux"
    existing = next(folder for folder in (cache.folder(), *cache.folder().parents) if folder.exists())
    cure = "; set CODA_CACHE_DIR to a folder of your own"
    problem = cache.why_untrusted(cache.folder()) or (
        None if os.access(existing, os.W_OK) else f"{existing} is read-only"
    )
    return problem and problem + cure


def _kernel() -> str | None:
    if machine.why_no_compiler() or _torch_version():
        return "it needs CuTeDSL and a supported torch"
    # An old torch fails on this import.
    from coda_compile.api.epilogues import gemm_epilogue
    from coda_compile.kernels.target import TARGETS

    device, name = ("cpu", "reference") if machine.why_no_hopper() else ("cuda", "sm90")
    a, b, result = torch.randn(3, 256, 256, device=device, dtype=torch.bfloat16)
    program = gemm_epilogue(lambda product: product.relu().bfloat16()).plan(a, b).program
    try:
        builder.request(program).result()
    except target.KernelError as error:
        return str(error)
    TARGETS[name].launcher(program, 1)(a, b, result)
    return None if torch.allclose(result, (a @ b).relu(), rtol=0.02, atol=0.02) else "its result is wrong"


_CHECKS: dict[str, Callable[[], str | None]] = {
    "torch's version": _torch_version,
    'backend="coda"': _backend,
    "CuTeDSL": machine.why_no_compiler,
    "kernel cache": _cache,
    "a test kernel": _kernel,
    "torch for GPUs": _torch_for_gpus,
    "driver": _driver,
    "Hopper GPU": machine.why_no_hopper,
}


def run() -> bool:
    driver = "a driver for CUDA {}.{}".format(*found) if (found := _driver_cuda()) else "no driver"
    print(
        f"torch {torch.__version__} (CUDA {torch.version.cuda}), {driver}, kernel cache in {cache.folder()}"
    )
    problems = []
    for name, check in _CHECKS.items():
        problems.append(check())
        print(
            f"{'FAIL' if problems[-1] else 'ok':5}{name}{f': {problems[-1]}' if problems[-1] else ''}",
            flush=True,
        )
    if any(problems):
        print(
            'The kernels cannot run here. The option coda.target = "reference" runs the same plan anywhere.'
        )
    return not any(problems)
