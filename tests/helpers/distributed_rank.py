"""One rank of `test_distributed.py`: `python distributed_rank.py DEVICE RANK RANKS STORE`."""

import copy
import sys
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from agreement import assert_close_enough, fusions, randomized, recording, rules
from documentation import SmallOptions, run_code
from language_models import Loss, causal_model, tokens
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from coda_compile import options


def gradients(model):
    found = {name: x.grad for name, x in model.named_parameters()}
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in found.items()}


def whole_runs(model, loss):
    """Eager's and float32's gradients, on one rank and on all of the data."""
    copies = copy.deepcopy(model), copy.deepcopy(model).float()
    for owner in copies:
        loss(owner).backward()
    return [gradients(owner) for owner in copies]


def data_parallel(heading, mesh):
    model = randomized(causal_model("Llama", num_hidden_layers=1)).to(mesh.device_type, torch.bfloat16)
    everything = tokens(4, 24).to(mesh.device_type)
    expected = whole_runs(model, lambda owner: owner(input_ids=everything, labels=everything).loss)
    own = everything.chunk(mesh.size())[mesh.get_rank()]
    with recording() as report:
        run_code(
            "recipes.md",
            heading,
            torch=torch,
            model=model,
            mesh=mesh,
            batch={"input_ids": own, "labels": own},
        )
    assert_close_enough(gradients(model), *expected)
    assert {"scale", "adjoint", "rotation"} <= set(rules(report))


def cut_ddp(mesh):
    model = nn.parallel.DistributedDataParallel(
        Loss(causal_model("Llama")).to(mesh.device_type), bucket_cap_mb=1
    )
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
    "DDP with cuts": cut_ddp,  # first, since the recipes turn the cuts off
    "DDP": lambda mesh: data_parallel("DDP", mesh),
    "FSDP2": lambda mesh: data_parallel("FSDP2", mesh),
    "tensor parallel": lambda mesh: tensor_parallel(mesh, shards_sequence=False),
    "sequence parallel": lambda mesh: tensor_parallel(mesh, shards_sequence=True),
}

if __name__ == "__main__":
    device, rank, ranks, store = sys.argv[1:]
    target = "sm90" if device == "cuda" else "reference"
    options.Options = lambda **given: SmallOptions(target=target, **given)
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", f"file://{store}", rank=int(rank), world_size=int(ranks)
    )
    mesh = init_device_mesh(device, (int(ranks),))
    for name, case in CASES.items():
        print(name, flush=True)
        torch.compiler.reset()
        torch.manual_seed(0)
        case(mesh)
    dist.destroy_process_group()
