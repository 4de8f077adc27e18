"""One rank of torchtitan's own model under its FSDP2, with and without the recipe."""

import functools
import importlib
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from agreement import Errors, fusions, recording, rules
from documentation import SmallOptions, run_code
from interpreting import interpret
from torch.distributed.fsdp import FSDPModule
from torchtitan.tools import utils

from coda_compile import backend, options
from coda_compile.ops import accumulation
from coda_compile.passes import cost

utils.device_type, utils.device_module = "cpu", torch.cpu  # before the modules below read them

from torchtitan.config import TrainingConfig  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed.parallelism_context import DistributedTopology, ParallelismContext  # noqa: E402
from torchtitan.models.common import Linear  # noqa: E402
from torchtitan.models.common.attention import InnerAttention  # noqa: E402

FLAVORS = {
    "llama3": ("debugmodel", "Llama3TransformerBlock"),
    "qwen3": ("debugmodel_moe", "Qwen3TransformerBlock"),
}
TOKENS = 64


class Causal(InnerAttention):
    """torchtitan's own kernels have no backward pass on the CPU."""

    @dataclass(kw_only=True, slots=True)
    class Config(InnerAttention.Config):
        pass

    def __init__(self, config):
        super().__init__()

    def forward(self, *operands, scale, enable_gqa, **unused):
        heads = (x.transpose(0, 1)[None] for x in operands)
        result = F.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa)
        return result.squeeze(0).transpose(0, 1)


def gradients(name, context, dtype, is_compiled):
    (flavor, block), parallelism = FLAVORS[name], ParallelismConfig()
    flavors = importlib.import_module(f"torchtitan.models.{name}.flavors")
    config = flavors.build_model_config(flavor, parallelism=parallelism, seq_len=TOKENS)
    config.layers, config.local_compile_regions = config.layers[:1], []
    for layer in config.layers:
        layer.attention.inner_attention = Causal.Config()
    if is_compiled:
        config = run_code("recipes.md", "torchtitan")["UseCoda"](getattr(flavors, block)).transform(config)
    # Its own accumulation needs a GPU.
    for _, linear, _, _ in (config.lm_head if is_compiled else config).traverse(Linear.Config):
        linear.inplace_wgrad_accum = False
    config.lm_head.inplace_wgrad_accum = False
    with context.activate_spmd(), torch.device("meta"):
        model = config.build()
    model.parallelize(
        parallelism_context=context,
        training=TrainingConfig(mixed_precision_param=dtype),
        parallelism=parallelism,
        local_compile_regions=config.local_compile_regions,
        activation_remat=None,
        dump_folder="",
    )
    for unit in (x for x in model.modules() if isinstance(x, FSDPModule)):
        unit.set_force_sum_reduction_for_comms(True)  # gloo has no scaled sum
    with context.activate_spmd():
        torch.manual_seed(0)
        model.to_empty(device="cpu")
        with torch.no_grad():
            model.init_weights()
        torch.manual_seed(dist.get_rank())
        for is_last in (False, False, True):
            model.set_requires_gradient_sync(is_last)
            ids = torch.randint(config.vocab_size, (TOKENS,))
            logits = model(ids, torch.arange(TOKENS) % 40, aux_loss_denominators=torch.tensor([TOKENS]))
            F.cross_entropy(logits.float(), ids.roll(1)).backward()
    return {name: x.grad.full_tensor() for name, x in model.named_parameters()}


def main(device, rank, ranks, file, name):
    dist.init_process_group("gloo", f"file://{file}", rank=int(rank), world_size=int(ranks))
    context = ParallelismContext.from_config(
        ParallelismConfig(), DistributedTopology(int(ranks)), dump_folder=""
    )
    options.Options, backend.compile_fx_inner = functools.partial(SmallOptions, min_rows=1), interpret
    cost._LEAST_ACCUMULATED_BYTES, taken, take = 0, [], accumulation._take
    cost._LEAST_ROWS_PER_COPIED_DEPTH = 0
    accumulation._take = lambda *given: taken.append(take(*given)) or taken[-1]
    with recording() as report:
        actual = gradients(name, context, "bfloat16", True)
    errors = Errors()
    errors.add(actual, *(gradients(name, context, dtype, False) for dtype in ("bfloat16", "float32")))
    print(report)
    errors.assert_close_enough()
    assert sum(x is not None for x in taken) == len(taken) * 2 // 3 > 0  # in all batches but the first
    assert {"scale", "merged", "accumulate"} <= set(rules(report))
    assert any("RoPE" in x.idioms for x in fusions(report, "forward"))
    assert ("experts" in rules(report)) == (name == "qwen3")
    dist.destroy_process_group()


main(*sys.argv[1:])
