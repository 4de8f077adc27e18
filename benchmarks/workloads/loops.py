"""Steps as training frameworks take them."""

from __future__ import annotations

import os
import tempfile
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import coda_compile
from benchmarks.harness.compilers import Function
from benchmarks.harness.trainer import Problem
from benchmarks.workloads.batches import Batch
from coda_compile.api.training import structure
from coda_compile.api.training.calls import ROLE


class TrainerStep(Problem):
    """One optimizer step of transformers' `Trainer` with `bf16=True`, accumulated over the batches."""

    def __init__(self, model: Any, batches: list[Batch], device: str, is_prepared: bool) -> None:
        from transformers import Trainer, TrainingArguments

        self._is_prepared = is_prepared and bool(coda_compile.prepare(model))
        self._folder = tempfile.TemporaryDirectory()
        arguments = TrainingArguments(
            self._folder.name,
            use_cpu=device == "cpu",
            bf16=True,
            gradient_accumulation_steps=len(batches),
        )
        self._trainer, self._batches = Trainer(model, arguments), batches
        self._trainer.current_gradient_accumulation_steps = len(batches)
        prepared, self._optimizer = self._trainer.accelerator.prepare(model, self._trainer.create_optimizer())
        super().__init__(model, prepared, ())

    def prepare(self, backend: Function | None) -> None:
        """What `torch_compile=True` or `prepare` does, with a backend that waits for its turn."""
        if self._is_prepared:
            getattr(self.model, ROLE).compiler.arguments = {"backend": backend}
        elif backend:
            self.forward = torch.compile(self.forward, backend=backend)

    def step(self) -> tuple[torch.Tensor, ...]:
        trainer = self._trainer
        batches, labelled = trainer.get_batch_samples(
            iter(self._batches), len(self._batches), trainer.args.device
        )
        loss = torch.stack([trainer.training_step(self.forward, batch, labelled) for batch in batches]).sum()
        trainer.accelerator.clip_grad_norm_(self.model.parameters(), trainer.args.max_grad_norm)
        self._optimizer.step()
        return (loss,)

    def release(self) -> None:
        self._optimizer.state.clear()


class PreparedStep(Problem):
    """A plain step of a model under `coda_compile.prepare`, with a backend that waits for its turn."""

    def prepare(self, backend: Function | None) -> None:
        model = structure.without_proxies(coda_compile.prepare(self.model))
        getattr(model, ROLE).compiler.arguments = {"backend": backend}


class ShardedStep(Problem):
    """The FSDP2 recipe of the docs on one rank, with any backend."""

    keeps_weights = True

    def prepare(self, backend: Function | None) -> None:
        device = self.inputs[0].device.type
        os.environ.update(NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
        collectives = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(collectives, store=dist.HashStore(), rank=0, world_size=1)
        mesh = init_device_mesh(device, (1,))
        coda_compile.drop_logits(self.model)
        if backend:
            coda_compile.compile_layers(self.model, backend=backend, dynamic=False)
        for module in (*self.blocks, self.model):
            fully_shard(module, mesh=mesh)
