"""One rank of `test_distributed.py`: `python distributed_rank.py DEVICE RANK RANKS STORE`."""

import contextlib
import copy
import functools
import os
import sys
import tempfile
import warnings
from unittest import mock

import accelerate
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from agreement import assert_close_enough, fusions, randomized, recording, rules
from documentation import SmallOptions, run_code
from interpreting import interpret
from language_models import Loss, causal_model, tokens
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.optim.optimizer import register_optimizer_step_pre_hook

import coda_compile
from coda_compile import backend, options


def gradients(model):
    found = {name: x.grad for name, x in model.named_parameters()}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def whole_runs(model, loss):
    """Eager's and float32's gradients, on one rank and on all of the data."""
    copies = copy.deepcopy(model), copy.deepcopy(model).float()
    for owner in copies:
        loss(owner).backward()
    return [gradients(owner) for owner in copies]


def llama(mesh, **changes):
    """With all of the data, and this rank's share."""
    model = randomized(causal_model("Llama", **changes)).to(mesh.device_type, torch.bfloat16).train()
    everything = tokens(4, 24).to(mesh.device_type)
    own = everything.chunk(mesh.size())[mesh.get_rank()]
    expected = whole_runs(model, lambda owner: owner(input_ids=everything, labels=everything).loss)
    return model, everything, {"input_ids": own, "labels": own}, expected


def assert_fused(report, with_last_norm=True):
    assert {"scale", "adjoint", "rotation", "exponent"} <= set(rules(report))
    assert len(fusions(report, "forward", "exp", module="up_proj")) == 1
    assert len(fusions(report, "forward", "exp", module="lm_head")) == 1
    assert (("scale", "lm_head") in [(x.rule, x.module) for x in report.rewrites]) == with_last_norm


def data_parallel(heading, mesh):
    model, _, batch, expected = llama(mesh, tie_word_embeddings=True)
    with recording() as report:
        wrapped = run_code("recipes.md", heading, model=model, mesh=mesh, batch=batch)["model"]
    assert_close_enough(gradients(model), *expected)
    assert_fused(report)
    model.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):
        wrapped(**batch).loss.backward()
    assert_close_enough(gradients(model), *expected)
    return wrapped, batch


def overlapping_ddp(mesh):
    """With buckets so small that Dynamo would cut each layer."""
    with mock.patch.object(DDP, "__init__", functools.partialmethod(DDP.__init__, bucket_cap_mb=0.1)):
        model, batch = data_parallel("DDP", mesh)
    events = []

    def reduce(state, bucket):
        events.append("reduce")
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, reduce)
    model.module.model.layers[0].mlp.up_proj.weight.register_hook(lambda _: events.append("first layer"))
    model(**batch).loss.backward()
    assert events.index("reduce") < events.index("first layer")


def sharded_tail(mesh, units, with_last_norm):
    """The tail's weights are in units of their own, which free them after the forward pass."""
    model, _, batch, expected = llama(mesh)
    coda_compile.compile_layers(coda_compile.drop_logits(model))
    for unit in (*model.model.layers, *units(model), model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    with recording() as report:
        for _ in range(2):
            (model(**batch).loss / 2).backward()
    assert_close_enough(gradients(model), *expected)
    assert_fused(report, with_last_norm)


def sharding_trainer(mesh, tied):
    model, everything, _, expected = llama(mesh, tie_word_embeddings=tied)
    found = {}

    def keep_gradients(*unused):
        assert isinstance(model.lm_head, FSDPModule)
        found.update({name: x.bfloat16() for name, x in gradients(model).items()})

    def arguments(*args, make=transformers.TrainingArguments, **kwargs):
        batches = {"per_device_train_batch_size": 2 // mesh.size(), "gradient_accumulation_steps": 2}
        made = make(*args, use_cpu=mesh.device_type == "cpu", max_grad_norm=0, **batches, **kwargs)
        # accelerate shards only on accelerators, although FSDP2 also runs on the CPU.
        made.distributed_state.distributed_type = accelerate.DistributedType.MULTI_GPU
        return made

    dataset = [{"input_ids": row, "labels": row} for row in everything.cpu()]
    with (
        recording() as report,
        tempfile.TemporaryDirectory() as folder,
        mock.patch("transformers.TrainingArguments", arguments),
        register_optimizer_step_pre_hook(keep_gradients),
    ):
        run_code("recipes.md", "Sharding with Trainer", model=model, dataset=dataset, output_dir=folder)
    assert_close_enough(found, *expected)
    assert_fused(report)


def cut_ddp(mesh):
    model = DDP(Loss(causal_model("Llama")).to(mesh.device_type), bucket_cap_mb=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.compile(model, backend="coda")(tokens(2, 8).to(mesh.device_type)).backward()
    assert sum("optimize_ddp = False" in str(warning.message) for warning in caught) == 1
    assert torch._dynamo.config.optimize_ddp is True


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(*sizes, bias=False) for sizes in ((64, 192), (64, 192), (192, 64))
        )

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.RMSNorm(64, 1e-6), Mlp()

    def forward(self, x):
        return x + self.mlp(self.norm(x))


def tensor_parallel(mesh, shards_sequence):
    """The second norm follows a row-parallel GEMM, whose local result is only a partial sum."""
    model = randomized(nn.Sequential(Block(), Block())).to(mesh.device_type, torch.bfloat16)
    x = torch.randn(2, 24, 64, device=mesh.device_type).bfloat16()
    expected = whole_runs(model, lambda owner: owner(x.to(owner[0].norm.weight)).float().square().sum())
    plan = {"mlp.gate": ColwiseParallel(), "mlp.up": ColwiseParallel(), "mlp.down": RowwiseParallel()}
    if shards_sequence:
        gathered = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=dist.tensor.Replicate())
        plan |= {
            "norm": SequenceParallel(),
            "mlp": gathered,
            "mlp.down": RowwiseParallel(output_layouts=Shard(1)),
        }
        x = x.chunk(mesh.size(), 1)[mesh.get_rank()].contiguous()
    for block in model:
        parallelize_module(block, mesh, plan)
    with recording() as report:
        torch.compile(model, backend="coda")(x).float().square().sum().backward()
    assert_close_enough(gradients(model), *expected)
    assert len(fusions(report, "forward", "exp")) == 2


CASES = {
    "DDP with cuts": cut_ddp,
    "DDP": overlapping_ddp,
    "FSDP2": lambda mesh: data_parallel("FSDP2", mesh),
    "FSDP2, norm and head": lambda mesh: sharded_tail(mesh, lambda x: [[x.model.norm, x.lm_head]], True),
    "FSDP2, norm, head": lambda mesh: sharded_tail(mesh, lambda x: [x.model.norm, x.lm_head], False),
    "FSDP2, body": lambda mesh: sharded_tail(mesh, lambda x: [x.model], False),
    "Trainer": lambda mesh: sharding_trainer(mesh, tied=False),
    "Trainer, tied": lambda mesh: sharding_trainer(mesh, tied=True),
    "tensor parallel": lambda mesh: tensor_parallel(mesh, shards_sequence=False),
    "sequence parallel": lambda mesh: tensor_parallel(mesh, shards_sequence=True),
}
WITH_CODEGEN = ("FSDP2", "tensor parallel", "sequence parallel")


@contextlib.contextmanager
def without_codegen():
    with (
        mock.patch.object(backend, "compile_fx_inner", interpret),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield


if __name__ == "__main__":
    device, rank, ranks, store = sys.argv[1:]
    target = "sm90" if device == "cuda" else "reference"
    options.Options = lambda **given: SmallOptions(target=target, **given)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", f"file://{store}", rank=int(rank), world_size=int(ranks)
    )
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    mesh = init_device_mesh(device, (int(ranks),))
    for name, case in CASES.items():
        print(name, flush=True)
        torch.compiler.reset()
        torch.manual_seed(0)
        with contextlib.nullcontext() if device == "cuda" or name in WITH_CODEGEN else without_codegen():
            case(mesh)
    dist.destroy_process_group()
