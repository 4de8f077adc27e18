"""One rank of `test_distributed.py`: `python distributed_rank.py DEVICE RANK RANKS STORE [CASE...]`."""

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
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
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
    return {name: whole(x) if isinstance(x, DTensor) else x for name, x in found.items()}


def whole(x):
    """gloo has no functional collectives for tensors on a GPU."""
    if x.is_cpu or x.device_mesh.size() == 1:
        return x.full_tensor()
    parts = [None] * x.device_mesh.size()
    dist.all_gather_object(parts, x.to_local().cpu())
    return torch.cat(parts).to(x.device)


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


def assert_fused(report, graphs_of_layers=1):
    assert {"scale", "adjoint", "rotation", "exponent"} <= set(rules(report))
    assert len(fusions(report, "forward", "exp", module="up_proj")) == graphs_of_layers
    assert len(fusions(report, "forward", "exp", module="lm_head")) == 1


def data_parallel(heading, mesh, layers=2, graphs_of_layers=1):
    model, _, batch, expected = llama(mesh, tie_word_embeddings=True, num_hidden_layers=layers)
    with recording() as report:
        wrapped = run_code("recipes.md", heading, model=model, mesh=mesh, batch=batch)["model"]
    assert_close_enough(gradients(model), *expected)
    assert_fused(report, graphs_of_layers)
    model.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):
        wrapped(**batch).loss.backward()
    assert_close_enough(gradients(model), *expected)
    return wrapped, batch


def overlapping_ddp(mesh):
    """With buckets so small that Dynamo would cut each layer."""
    with mock.patch.object(DDP, "__init__", functools.partialmethod(DDP.__init__, bucket_cap_mb=0.1)):
        model, batch = data_parallel("DDP", mesh, layers=6, graphs_of_layers=2)
    events = []

    def reduce(state, bucket):
        events.append("reduce")
        return allreduce_hook(state, bucket)

    model.register_comm_hook(None, reduce)
    model.module.model.layers[0].mlp.up_proj.weight.register_hook(lambda _: events.append("first layer"))
    model(**batch).loss.backward()
    assert events.index("reduce") < events.index("first layer")


def sharded_tail(mesh, units, apply=coda_compile.prepare):
    """The tail's weights are in units of their own, which free them after the forward pass."""
    model, _, batch, expected = llama(mesh)
    apply(model)
    for unit in (*model.model.layers, *units(model), model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)
    with recording() as report:
        for stance in ("default", "fail_on_recompile"):
            with torch.compiler.set_stance(stance):
                (model(**batch).loss / 2).backward()
    assert_close_enough(gradients(model), *expected)
    assert_fused(report)


def precision_policies(mesh):
    """Float32 weights that run in bfloat16, but for a head that asks for float32."""
    model, _, batch, (_, exact) = llama(mesh)
    found = []
    for owner in coda_compile.prepare(copy.deepcopy(model).float()), model.float():
        for unit in (*owner.model.layers, owner.lm_head, owner):
            narrow = torch.float32 if unit is owner.lm_head else torch.bfloat16
            fully_shard(unit, mesh=mesh, mp_policy=MixedPrecisionPolicy(narrow, torch.float32))
        with recording() as report:
            owner(**batch).loss.backward()
        found.append((gradients(owner), report))
    (actual, report), (eager, _) = found
    assert fusions(report, "forward", "exp", module="up_proj")
    assert any("lm_head" in x.module and "float32" in x.reason for x in report.declined)
    assert_close_enough(actual, eager, exact)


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
    "FSDP2, norm and head": lambda mesh: sharded_tail(mesh, lambda x: [[x.model.norm, x.lm_head]]),
    "FSDP2, norm, head": lambda mesh: sharded_tail(mesh, lambda x: [x.model.norm, x.lm_head]),
    "FSDP2, body": lambda mesh: sharded_tail(mesh, lambda x: [x.model]),
    "FSDP2, with the parts of prepare": lambda mesh: sharded_tail(
        mesh, lambda x: [], lambda x: coda_compile.compile_layers(coda_compile.drop_logits(x))
    ),
    "FSDP2, precision policies": precision_policies,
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
    device, rank, ranks, store, *chosen = sys.argv[1:]
    target = "sm90" if device == "cuda" else "reference"
    options.Options = lambda **given: SmallOptions(target=target, **given)
    collectives = "nccl" if device == "cuda" and ranks == "1" else "gloo"  # NCCL wants a GPU for each rank
    dist.init_process_group(collectives, f"file://{store}", rank=int(rank), world_size=int(ranks))
    local_rank = "0" if device == "cuda" else rank
    os.environ.update(RANK=rank, LOCAL_RANK=local_rank, WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    mesh = init_device_mesh(device, (int(ranks),))
    for name in chosen or CASES:
        print(name, flush=True)
        torch.compiler.reset()
        torch.manual_seed(0)
        with contextlib.nullcontext() if device == "cuda" or name in WITH_CODEGEN else without_codegen():
            CASES[name](mesh)
    dist.destroy_process_group()
