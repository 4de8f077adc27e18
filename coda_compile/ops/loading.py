"""Getting a launch's kernel ready, and what happens if that fails."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph

from coda_compile.ir.program import Program
from coda_compile.ir.target import KernelError, Target
from coda_compile.kernels.target import TARGETS
from coda_compile.notices import warn_once
from coda_compile.ops.accumulation import add_launch
from coda_compile.ops.launch import rerun, run
from coda_compile.report import failures
from coda_compile.torch_internals import LambdaFuture, get_compile_threads

_raises = contextvars.ContextVar("coda_raises_kernel_errors", default=False)


def start_builds(graph: Graph) -> list[tuple[Any, Target, Program]]:
    """Of every kernel that the graph launches, side by side."""
    found = []
    for op, count in ((run, 1), (rerun, 1), (add_launch, 2)):
        for node in graph.find_nodes(op="call_function", target=op):
            _, *texts, target = node.args[: 2 + count]
            found += [(node, TARGETS[target], Program.from_json(text)) for text in texts]
    for _, target, program in found:
        target.launcher(program, 1)
    return found


def wait_for_kernels(graph: Graph) -> None:
    """Raises `KernelError` unless every kernel that the graph launches can be built and loaded."""
    for node, target, program in start_builds(graph):
        target.check(program, node.args[0][0].meta["val"].device)


@contextlib.contextmanager
def raising_kernel_errors() -> Iterator[None]:
    """For a caller who can compile the graph again without fusion."""
    token = _raises.set(True)
    try:
        yield
    finally:
        _raises.reset(token)


def load(text: str, target: str, band: int, device: str) -> Any:
    """Called by generated wrappers. Inductor waits for the result along with its own kernels."""
    program = Program.from_json(text)
    launch = TARGETS[target].launcher(program, band)

    def checked() -> Any:
        try:
            TARGETS[target].check(program, torch.device(device))
        except KernelError as error:
            if _raises.get():
                raise
            # Only a wrapper that plain Inductor took from its cache gets here.
            warn_once(f"a cached graph runs slowly, in plain PyTorch, until the next start: {error}")
            failures.start_new_generation()
            return TARGETS["reference"].launcher(program, band)
        return launch

    return LambdaFuture(checked) if get_compile_threads() > 1 else checked()
