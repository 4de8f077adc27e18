"""One training step under eager, Inductor and coda: its time, its peak memory and its error."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from coda_compile import backend
from coda_compile.api.training.calls import compiling_with
from coda_compile.cli.loading import UsageError
from coda_compile.cli.workloads import Workload
from coda_compile.passes import hooks
from coda_compile.report.formats import aligned, format_bytes
from coda_compile.torch_internals import is_compiled, tree_leaves, tree_map

Values = dict[str, Tensor]  # the output, and each gradient by its parameter's name
COMPILERS = ("eager", "Inductor", "coda")
_OUTPUT = ""


@dataclass(frozen=True)
class Result:
    """Errors are relative, in L2 norm. What was not measured is None."""

    milliseconds: float | None = None
    peak_bytes: int | None = None
    output_error: float | None = None
    gradient_error: float | None = None
    worst_gradient: tuple[float, str] | None = None


@dataclass(frozen=True)
class Step:
    model: nn.Module
    inputs: tuple[tuple[Any, ...], Mapping[str, Any]]
    autocast: bool

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def run(self, call: Callable[..., Any]) -> list[Tensor]:
        self.model.zero_grad()
        args, kwargs = tree_map(_as_new_leaf, self.inputs)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            outputs = _to_differentiate(call(*args, **kwargs))
        # With no loss, as if it were half the sum of squares.
        torch.autograd.backward(outputs, [x.detach() if x.dim() else None for x in outputs])
        return [output.detach() for output in outputs]

    def values(self, call: Callable[..., Any]) -> Values:
        """On the CPU, where they add nothing to a later peak."""
        with _as_it_was(self.model):
            output = torch.cat([x.flatten().cpu() for x in self.run(call)])
            return {_OUTPUT: output} | {
                name: x.grad.to_dense().cpu()
                for name, x in self.model.named_parameters()
                if x.grad is not None
            }

    def timed(self, call: Callable[..., Any], steps: int) -> tuple[float, int | None]:
        """The median of `steps`, after as many untimed ones, since a GPU's clock follows its load."""
        is_cuda, times = self.device.type == "cuda", []
        with _as_it_was(self.model):
            for index in range(2 * steps):
                if is_cuda and index == steps:
                    self.model.zero_grad()
                    torch.cuda.reset_peak_memory_stats(self.device)
                started = time.perf_counter()
                self.run(call)
                if is_cuda:
                    torch.cuda.synchronize(self.device)
                times.append((time.perf_counter() - started) * 1e3)
        return statistics.median(times[steps:]), torch.cuda.max_memory_allocated(
            self.device
        ) if is_cuda else None

    def is_random(self) -> bool:
        def states() -> list[Tensor]:
            return [torch.get_rng_state(), *map(torch.cuda.get_rng_state, _gpus(self.model))]

        with _as_it_was(self.model):
            before = states()
            self.run(self.model)
            return not all(map(torch.equal, before, states()))

    def in_float32(self) -> Step:
        wide = tree_map(
            lambda x: x.float() if torch.is_tensor(x) and x.is_floating_point() else x, self.inputs
        )
        return Step(copy.deepcopy(self.model).float(), wide, autocast=False)


def step_of(work: Workload, autocast: bool = False) -> Step:
    if not isinstance(work.model, nn.Module) or not any(x.requires_grad for x in work.model.parameters()):
        raise UsageError("the model must be an nn.Module with parameters to train")
    if any(map(is_compiled, work.model.modules())):
        raise UsageError("the model, or a part of it, is already compiled; return it as it was before")
    return Step(work.model, (work.args, work.kwargs), autocast)


def _as_new_leaf(x: Any) -> Any:
    return x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x


def _to_differentiate(output: Any) -> list[Tensor]:
    """The loss, which is the first scalar; without one, every output."""
    tensors = [x for x in tree_leaves(output) if torch.is_tensor(x) and x.requires_grad]
    if not tensors:
        raise UsageError("the model returns no tensor that takes a gradient")
    return [x for x in tensors if not x.dim()][:1] or tensors


def _gpus(model: nn.Module) -> set[torch.device]:
    return {x.device for x in model.parameters() if x.is_cuda}


@contextlib.contextmanager
def _as_it_was(model: nn.Module) -> Iterator[None]:
    """Puts back gradients, buffers and the random state."""
    gradients = [(x, x.grad) for x in model.parameters()]
    buffers = [(x, x.detach().to("cpu", copy=True)) for x in model.buffers()]
    try:
        with torch.random.fork_rng(list(_gpus(model))):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient
        for buffer, value in buffers:
            buffer.data.copy_(value)


@contextlib.contextmanager
def _evaluating(model: nn.Module, is_on: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    if is_on:
        model.eval()
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


def measure(
    step: Step, options: dict[str, Any], steps: int, names: Sequence[str] = COMPILERS
) -> tuple[dict[str, Result], list[str]]:
    """Each compiler's result, and notes on how to read them. With no `steps`, nothing is timed."""
    with compiling_with(lambda arguments: None):
        exact, is_random, notes = _float32_values(step)
    results = dict.fromkeys(names, Result())
    for name in names:
        torch.compiler.reset()
        gc.collect()  # nothing of an earlier run may count in this one's peak
        call = _compiled(step.model, name, options)
        try:
            with compiling_with(functools.partial(_arguments_for, name, options)):
                if steps:
                    results[name] = Result(*step.timed(call, steps))
                with _evaluating(step.model, is_random):
                    results[name] = (
                        _with_errors(results[name], step.values(call), exact) if exact else results[name]
                    )
        except torch.OutOfMemoryError:
            notes.append(f"The step does not fit in memory under {name}.")
    return results, notes


def _arguments_for(name: str, options: dict[str, Any], own: dict[str, Any]) -> dict[str, Any] | None:
    """Of `torch.compile`. A prepared model has some of its `own`."""
    options = (own.get("options") or {}) | options
    if name == "Inductor":
        return own | {"backend": "inductor", "options": hooks.without_ours(backend.parse_options(options)[1])}
    return own | {"backend": backend.compile_graph, "options": options} if name == "coda" else None


def _compiled(model: nn.Module, name: str, options: dict[str, Any]) -> Callable[..., Any]:
    arguments = _arguments_for(name, options, {})
    return torch.compile(model, **arguments) if arguments else model


def _float32_values(step: Step) -> tuple[Values | None, bool, list[str]]:
    """Also whether they are those of eval mode, since each compiler draws other random numbers, and notes."""
    try:
        with _evaluating(step.model, is_random := step.is_random()):
            if is_random and step.is_random():
                return (
                    None,
                    True,
                    ["The step draws random numbers even in eval mode, so errors are not measured."],
                )
            wide = step.in_float32()
            notes = ["The step draws random numbers, so errors are those of eval mode."] * is_random
            return wide.values(wide.model), is_random, notes
    except torch.OutOfMemoryError:
        return None, False, ["A float32 run does not fit in memory, so errors are not measured."]


def _with_errors(result: Result, actual: Values, exact: Values) -> Result:
    """A gradient that is missing counts as zero."""
    misses = {name: (actual.get(name, 0) - x).norm().item() for name, x in exact.items()}
    sizes = {name: x.norm().item() for name, x in exact.items()}
    output_error = misses.pop(_OUTPUT) / (sizes.pop(_OUTPUT) or 1)
    total = math.hypot(*sizes.values()) or 1
    # A gradient that is zero but for rounding, as of a key's bias, has no relative error.
    each = [(misses[name] / size, name) for name, size in sizes.items() if size > 1e-4 * total]
    return dataclasses.replace(
        result,
        output_error=output_error,
        gradient_error=math.hypot(*misses.values()) / total,
        worst_gradient=max(each, default=None),
    )


def table(results: dict[str, Result], shows_speed: bool) -> str:
    """A column in which nothing was measured is left out."""
    baseline = results["Inductor"].milliseconds if shows_speed else None
    columns: dict[str, tuple[str, Callable[[Any], str]]] = {
        "step": ("milliseconds", "{:.1f} ms".format),
        "speed": ("milliseconds", lambda x: f"{baseline / x:.2f}x"),
        "peak memory": ("peak_bytes", format_bytes),
        "output error": ("output_error", "{:.1e}".format),
        "gradient error": ("gradient_error", "{:.1e}".format),
        "worst gradient": ("worst_gradient", lambda x: f"{x[0]:.1e} ({x[1]})"),
    }
    if not baseline:
        del columns["speed"]
    cells = [["", *results]]
    for heading, (field, show) in columns.items():
        values = [getattr(result, field) for result in results.values()]
        if any(value is not None for value in values):
            cells.append([heading, *("-" if value is None else show(value) for value in values)])
    return "\n".join(aligned(list(zip(*cells))))
