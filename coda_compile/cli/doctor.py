"""`doctor`: whether this machine can run the kernels, and what to fix."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from coda_compile.api import standalone
from coda_compile.ir import target
from coda_compile.kernels import cache
from coda_compile.kernels.sm90 import machine


def _backend() -> str | None:
    return (
        None if "coda" in torch.compiler.list_backends() else "it is not registered; pip install this package"
    )


def _cache() -> str | None:
    existing = next(folder for folder in (cache.folder(), *cache.folder().parents) if folder.exists())
    cure = "; set CODA_CACHE_DIR to a folder of your own"
    problem = cache.why_untrusted(cache.folder()) or (
        None if os.access(existing, os.W_OK) else f"{existing} is read-only"
    )
    return problem and problem + cure


def _kernel() -> str | None:
    if machine.why_no_compiler():
        return "it needs CuTeDSL"
    device = "cpu" if machine.why_no_hopper() else "cuda"
    a, b = torch.randn(2, 256, 256, device=device, dtype=torch.bfloat16)
    fused = standalone.fuse(lambda a, b: (a @ b).relu(), a, b)
    try:
        cache.request(fused.program).result()
    except target.KernelError as error:
        return str(error)
    return (
        None if torch.allclose(fused(a, b), (a @ b).relu(), rtol=0.02, atol=0.02) else "its result is wrong"
    )


_CHECKS: dict[str, Callable[[], str | None]] = {
    'backend="coda"': _backend,
    "CuTeDSL": machine.why_no_compiler,
    "kernel cache": _cache,
    "a test kernel": _kernel,
    "Hopper GPU": machine.why_no_hopper,
}


def run() -> bool:
    print(f"torch {torch.__version__}, kernel cache in {cache.folder()}")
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
