"""`check file.py:name`: an epilogue's accuracy, registers, instructions and, on an H100, its speed."""

import functools
import json
import sys
from collections.abc import Sequence
from typing import Any

import torch

from coda_compile.api.epilogues import EpilogueError, GemmEpilogue
from coda_compile.cli.loading import UsageError, load
from coda_compile.ir.program import Program
from coda_compile.kernels.sm90 import binary
from coda_compile.kernels.sm90.machine import why_no_compiler, why_no_hopper
from coda_compile.kernels.sm90.tuning import sustained_ms
from coda_compile.torch_internals import tree_leaves, tree_map

_GPU_SIZE, _CPU_SIZE = (16384, 2048, 2048), (256, 256, 128)


def run(reference: str, size: Sequence[int] | None, as_json: bool) -> bool:
    epilogue = load(reference)
    if not isinstance(epilogue, GemmEpilogue) or not epilogue.example:
        raise UsageError(f"{reference} must be decorated with @coda_compile.gemm_epilogue(example=...)")
    try:
        findings = measure(epilogue, size)
    except EpilogueError as error:
        raise UsageError(str(error)) from error
    print(
        json.dumps(findings) if as_json else "\n".join(f"{key:15}{value}" for key, value in findings.items())
    )
    return bool(findings["agrees"])


def measure(epilogue: GemmEpilogue, size: Sequence[int] | None = None) -> dict[str, Any]:
    assert epilogue.example
    device = "cpu" if why_no_hopper() else "cuda"
    size = size or (_CPU_SIZE if device == "cpu" else _GPU_SIZE)
    with torch.device(device):
        arguments = list(epilogue.example(*size))
    named = arguments.pop() if isinstance(arguments[-1], dict) else {}
    wide, wide_named = tree_map(_widened, (arguments, named))
    program = epilogue.plan(*arguments, **named).program
    exact = tree_leaves(epilogue.unfused(*wide, **wide_named))
    ours, eager = (
        [
            ((x.float() - y.float()).norm() / y.float().norm()).item()
            for x, y in zip(tree_leaves(call(*arguments, **named)), exact)
        ]
        for call in (epilogue, epilogue.unfused)
    )
    built = _built(program)
    findings = {
        "kernel": program.name,
        "size": list(size),
        "error": ours,
        "eager_error": eager,
        "agrees": all(x <= 1.5 * y + 2**-8 for x, y in zip(ours, eager)),
        "registers": built and built.registers,
        "spilled_bytes": built and built.spilled_bytes,
        "instructions": built and round(binary.instructions_per_element(program), 1),
    }
    timed: dict[str, Any] = {"ms": epilogue, "inductor_ms": torch.compile(epilogue.unfused)}
    for key, call in timed.items():
        step = functools.partial(call, *arguments, **named)
        findings[key] = sustained_ms(step, 0.3) if device == "cuda" else None
    return findings


def _widened(argument: Any) -> Any:
    return argument.float() if torch.is_tensor(argument) and argument.is_floating_point() else argument


def _built(program: Program) -> binary.Binary | None:
    if not (obstacle := why_no_compiler()):
        try:
            return binary.inspect(program)
        except FileNotFoundError as error:
            obstacle = str(error)
    print(f"Registers, spills and instructions are unknown: {obstacle}.", file=sys.stderr)
    return None
