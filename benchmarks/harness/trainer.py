"""The worker's side of a training benchmark: one problem under one contender."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from benchmarks.harness.compilers import COMPILED, Function, backend_outside_turn
from benchmarks.harness.profiling import profile_step
from benchmarks.harness.turns import GpuLock

Samples = dict[str, np.ndarray]

_SAMPLE_SIZE = 4096
_WARM_S = 0.3  # How long a power-limited card takes to settle on a clock.


@dataclass
class Problem:
    """A step is `forward(*inputs)`, then a backward pass from `output_gradients` or the first output."""

    model: torch.nn.Module
    forward: Callable[..., tuple[torch.Tensor, ...]]
    inputs: tuple[torch.Tensor, ...]
    output_gradients: tuple[torch.Tensor, ...] | None = None
    blocks: tuple[torch.nn.Module, ...] = ()  # to compile one by one, instead of `forward`
    keeps_weights: ClassVar[bool] = False  # between turns, since something else owns their memory

    def prepare(self, backend: Function | None) -> None:
        """Called once the weights are drawn. An eager contender has no backend."""
        if backend:
            owners: tuple[Any, ...] = self.blocks or (self,)
            for owner in owners:
                owner.forward = torch.compile(owner.forward, backend=backend, dynamic=False)

    def step(self) -> tuple[torch.Tensor, ...]:
        outputs = self.forward(*self.inputs)
        torch.autograd.backward(outputs if self.output_gradients else outputs[0], self.output_gradients)
        return outputs

    def release(self) -> None:
        """Free whatever steps keep beside weights and gradients."""


Builder = Callable[[str, str], Problem]  # (contender, device)


def _sample(tensor: torch.Tensor) -> np.ndarray:
    """The same few elements in every process."""
    flat = (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach().reshape(-1)
    if flat.numel() > _SAMPLE_SIZE:
        indices = torch.randint(flat.numel(), (_SAMPLE_SIZE,), generator=torch.Generator().manual_seed(0))
        flat = flat[indices.to(flat.device)]
    return flat.float().cpu().numpy()


class _Draw(NamedTuple):
    shape: torch.Size
    mean: float
    deviation: float

    @staticmethod
    def like(name: str, weight: torch.Tensor) -> _Draw:
        """Norm weights that stay at their initial one or zero would hide a backend that drops them."""
        if weight.dim() == 1 and name.endswith("weight"):
            return _Draw(weight.shape, weight[0].item(), 0.1)
        return _Draw(weight.shape, 0.0, 0.02)


class Trainer:
    """Holds weights only during its turns: many workers' copies would leave no room for activations."""

    def __init__(
        self, build: Builder, contender: str, device: str, coda_options: dict[str, Any], lock: GpuLock
    ) -> None:
        self._build = build
        self._contender = contender
        self._device = device
        self._coda_options = coda_options
        self._lock = lock

    def first_step(self) -> tuple[float, Samples]:
        """Build, compile and run. Returns the seconds after building, and samples of every result."""
        compiled = self._contender in COMPILED
        if not compiled:
            self._lock.acquire()
        torch.manual_seed(0)
        self._problem = problem = self._build(self._contender, self._device)
        self._weights = dict(sorted(problem.model.named_parameters()))
        self._draws = {name: _Draw.like(name, weight) for name, weight in self._weights.items()}
        with self._weights_drawn():
            started = time.perf_counter()
            settings = self._contender, self._device, self._lock, self._coda_options
            problem.prepare(backend_outside_turn(*settings) if compiled else None)
            inputs = ((f"input {index}", tensor) for index, tensor in enumerate(problem.inputs))
            leaves = (*problem.model.named_parameters(), *inputs)
            self._leaves: dict[str, torch.Tensor] = {name: x for name, x in leaves if x.requires_grad}
            outputs = self._step()
            seconds = time.perf_counter() - started
            samples = {f"output {index}": _sample(output) for index, output in enumerate(outputs)}
            for name, leaf in self._leaves.items():
                if leaf.grad is None:
                    raise RuntimeError(f"{name} got no gradient")
                samples[name] = _sample(leaf.grad)
        return seconds, samples

    def time_steps(self, warm_steps: int, timed_steps: int) -> tuple[list[float], int | None]:
        """Returns each step's milliseconds, and the peak of allocated bytes on a GPU."""
        on_gpu = self._device == "cuda"
        with self._warm_turn(warm_steps):
            self._clear_gradients()
            if on_gpu:
                torch.cuda.reset_peak_memory_stats()
            times_ms = []
            for _ in range(timed_steps):
                self._clear_gradients()
                started = time.perf_counter()
                self._step()
                times_ms.append((time.perf_counter() - started) * 1e3)
            return times_ms, torch.cuda.max_memory_allocated() if on_gpu else None

    def profile(self, warm_steps: int) -> dict[str, Any]:
        with self._warm_turn(warm_steps):
            self._clear_gradients()
            return profile_step(self._step, self._device)

    def _step(self) -> tuple[torch.Tensor, ...]:
        outputs = self._problem.step()
        self._synchronize()
        return outputs

    def _synchronize(self) -> None:
        if self._device == "cuda":
            torch.cuda.synchronize()

    def _clear_gradients(self) -> None:
        for leaf in self._leaves.values():
            leaf.grad = None

    @contextmanager
    def _warm_turn(self, warm_steps: int) -> Iterator[None]:
        self._lock.acquire()
        # A recompilation would be timed as if it were a step.
        with self._weights_drawn(), torch.compiler.set_stance("fail_on_recompile"):
            warm_until = time.perf_counter() + _WARM_S
            while warm_steps > 0 or time.perf_counter() < warm_until:
                self._clear_gradients()
                self._step()
                warm_steps -= 1
            yield

    @contextmanager
    def _weights_drawn(self) -> Iterator[None]:
        """Draw the same weights for every turn and contender, which is quicker than copying them back."""
        generator = torch.Generator(self._device).manual_seed(0)
        for name, weight in self._weights.items():
            shape, mean, deviation = self._draws[name]
            weight.data = weight.new_empty(shape).normal_(mean, deviation, generator=generator)
        if self._problem.keeps_weights:
            self._weights = {}  # FSDP replaces them, and they would count towards the peak.
        self._synchronize()
        yield
        self._clear_gradients()
        self._problem.release()
        for weight in self._weights.values():
            weight.data = weight.new_empty(0)
