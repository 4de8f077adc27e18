"""`@gemm_epilogue`: an epilogue written as plain PyTorch, which takes the compiler's own path."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from coda_compile import backend
from coda_compile.api import explaining
from coda_compile.kernels.sm90.machine import why_no_hopper
from coda_compile.report.entries import Fusion
from coda_compile.report.report import Report
from coda_compile.torch_internals import tree_leaves

Example = Callable[[int, int, int], Sequence[Any]]
Weights = Tensor | Sequence[Tensor]
_is_plain = contextvars.ContextVar("coda_plain_epilogues", default=False)


class EpilogueError(ValueError):
    """A function cannot run as one fused kernel."""


class GemmEpilogue:
    """Call it as `(a, b, *operands)`. With a pair of matrices for `b`, the function gets both products."""

    def __init__(self, function: Callable[..., Any], example: Example | None) -> None:
        functools.update_wrapper(self, function)
        self.function, self.example = function, example
        self._compiled: dict[Any, Callable[..., Any]] = {}

    def unfused(self, a: Tensor, b: Weights, /, *operands: Any, **named: Any) -> Any:
        """The same result from plain PyTorch."""
        weights = [b] if isinstance(b, Tensor) else b
        return self.function(*[(a @ weight).float() for weight in weights], *operands, **named)

    def __call__(self, a: Tensor, b: Weights, /, *operands: Any, **named: Any) -> Any:
        if torch.compiler.is_compiling() or _is_plain.get():
            return self.unfused(a, b, *operands, **named)
        weights = [b] if isinstance(b, Tensor) else b
        leaves = tree_leaves((a, b, operands, named))
        # Only the rows may become dynamic, so each size of weight has a compile of its own.
        kind = tuple(
            (x.dtype, x.device, x.dim(), x.requires_grad) if isinstance(x, Tensor) else x
            for x in (*leaves, *named, *(weight.shape for weight in weights))
        )
        if kind not in self._compiled:
            self.plan(a, b, *operands, **named)
            own = explaining.in_a_new_frame(self.unfused)
            self._compiled[kind] = torch.compile(
                own, backend=backend.compile_graph, options=_options(a), fullgraph=True
            )
        return self._compiled[kind](a, b, *operands, **named)

    def plan(self, a: Tensor, b: Weights, /, *operands: Any, **named: Any) -> Fusion:
        """The forward launch for these arguments. Raises `EpilogueError` if it would not be the only one."""
        explain = explaining.explain_without_running(self.unfused, _options(a))
        report, name = explain(a, b, *operands, **named), self.function.__name__
        if _obstacles(report):
            # What is made only for the backward pass, such as a maximum's ties, is not the function's work.
            with torch.no_grad():
                if obstacles := _obstacles(explain(a, b, *operands, **named)):
                    raise EpilogueError(f"{name} cannot {obstacles[0]}")
        launches = [fusion for fusion in report.fusions if fusion.phase == "forward"]
        if len(launches) != 1:
            raise EpilogueError(f"{name} needs {len(launches)} launches; an epilogue follows one GEMM")
        return launches[0]


def _obstacles(report: Report) -> list[str]:
    return [f"be fused: {x.reason}" for x in report.declined if x.phase == "forward"] + [
        f"fuse {x.stopped_at} at {x.source}: {x.reason}" for x in report.leftovers if x.phase == "forward"
    ]


def with_plain_epilogues(function: Callable[..., Any]) -> Callable[..., Any]:
    """Within it an epilogue makes its calls to torch, as it does in a compiled model."""

    def call(*arguments: Any) -> Any:
        token = _is_plain.set(True)
        try:
            return function(*arguments)
        finally:
            _is_plain.reset(token)

    return call


def _options(a: Tensor) -> dict[str, Any]:
    has_kernels = a.is_cuda and not why_no_hopper([a.device])
    target = "sm90" if has_kernels else "reference-float32"
    return {"coda.target": target, "coda.min_rows": 0, "coda.strict": True}


@overload
def gemm_epilogue(function: Callable[..., Any], /) -> GemmEpilogue: ...
@overload
def gemm_epilogue(*, example: Example) -> Callable[[Callable[..., Any]], GemmEpilogue]: ...
def gemm_epilogue(function: Callable[..., Any] | None = None, /, *, example: Example | None = None) -> Any:
    """Turn `f(accumulator, *operands)` into one kernel on `(a, b, *operands)`.

    The accumulator is `a @ b` in float32. `example(m, n, k)` makes arguments for the `check` command,
    of which the last may be a dict of those that go by keyword.
    """
    return GemmEpilogue(function, example) if function else functools.partial(GemmEpilogue, example=example)
