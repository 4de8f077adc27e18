"""Many training runs of a small Llama on bytes. Its kernels are short, so a GPU replays a step as a graph."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable

import torch

from benchmarks.harness.compilers import Function
from benchmarks.workloads.models import Workload, build_model

_RATE = 5e-4
_JITTER = 1e-6


class Runs:
    """`compile` gets the model and a function of it, and returns what is run in that function's place."""

    def __init__(self, text: bytes, sizes: argparse.Namespace, compile: Callable[..., Function]) -> None:
        config = {"vocab_size": 256, "hidden_size": sizes.width, "intermediate_size": 3 * sizes.width}
        config["num_attention_heads"] = sizes.width // 64
        self._workload = Workload("llama", config, sizes.layers, sizes.batch, sizes.sequence)
        self._steps, model = sizes.steps, build_model(self._workload).to(sizes.device)
        self._windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, sizes.sequence, 1)
        self._loss = compile(model, lambda ids: model(input_ids=ids, labels=ids).loss)
        self._ids = torch.zeros(sizes.batch, sizes.sequence, dtype=torch.int64, device=sizes.device)
        # Small updates vanish in bfloat16, so the optimizer works on float32 copies of the weights.
        self._weights = list(model.parameters())
        self._masters = [weight.detach().float() for weight in self._weights]
        self._gradients = list(map(torch.zeros_like, self._masters))
        for master, gradient in zip(self._masters, self._gradients):
            master.grad = gradient
        self._rate, on_gpu = torch.zeros((), device=sizes.device), sizes.device == "cuda"
        self._optimizer = torch.optim.AdamW(
            self._masters, self._rate, (0.9, 0.95), fused=True, capturable=on_gpu
        )
        self._run_step = _captured(self._step) if on_gpu else self._step

    def _step(self) -> torch.Tensor:
        with torch.no_grad():
            torch._foreach_copy_(self._weights, self._masters)
        loss = self._loss(self._ids)
        torch._foreach_copy_(self._gradients, torch.autograd.grad(loss, self._weights))
        torch.nn.utils.clip_grad_norm_(self._masters, 1.0)
        self._optimizer.step()
        return loss.detach()

    def losses(self, seed: int, repeat: int) -> list[float]:
        """The seed gives the weights and the batches. Repeats differ in the weights' last bits."""
        torch.manual_seed(seed)
        initial = list(build_model(self._workload).parameters())
        batches = self._windows[torch.randint(len(self._windows), (self._steps, len(self._ids)))]
        torch.manual_seed(repeat)
        for master, weight in zip(self._masters, initial, strict=True):
            master.copy_(weight.detach() * (1 + _JITTER * torch.randn(weight.shape)))
            for moment in self._optimizer.state[master].values():
                moment.zero_()
        losses, warm_up = self._rate.new_empty(self._steps), max(self._steps // 10, 1)
        for step, ids in enumerate(batches.to(self._ids.device)):
            decay = (1 + math.cos(math.pi * (step - warm_up) / max(self._steps - warm_up, 1))) / 2
            self._rate.fill_(_RATE * (step / warm_up if step < warm_up else decay))
            self._ids.copy_(ids)
            losses[step] = self._run_step()
        return losses.tolist()


def _captured(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(), step()
    with torch.cuda.graph(graph, stream=stream):
        result = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay
