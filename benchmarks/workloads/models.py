"""The step benchmark's workloads: mostly stock transformers models, on random inputs."""

from __future__ import annotations

import importlib
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

import coda_compile
from benchmarks.harness.compilers import BY_HAND, PREPARED, convert_for
from benchmarks.harness.trainer import Problem
from benchmarks.workloads import batches, diffusion, flattened, losses
from benchmarks.workloads.loops import PreparedStep, ShardedStep, TrainerStep

# transformers builds no mask for an attention function that it does not know, so SDPA runs with is_causal.
_MASKLESS_ATTENTION = "causal_without_mask"


@dataclass(frozen=True)
class Workload:
    family: str
    config: dict[str, Any]
    layers: int
    batch: int
    sequence: int
    setup: str = "plain"
    task: str = "CausalLM"  # as in the name of transformers' `AutoModelFor...`


def _decoder(
    width: int, mlp: int, heads: int, kv_heads: int, head_size: int, vocabulary: int, tied: bool
) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_size,
        "vocab_size": vocabulary,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    }


_NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}

WORKLOADS = {
    "llama-1b": Workload("llama", _decoder(2048, 8192, 32, 8, 64, 128256, tied=True), 16, 8, 2048),
    "llama-8b-4l": Workload("llama", _decoder(4096, 14336, 32, 8, 128, 128256, tied=False), 4, 4, 4096),
    "qwen3-0.6b": Workload("qwen3", _decoder(1024, 3072, 16, 8, 128, 151936, tied=True), 28, 8, 2048),
    "smollm2-135m": Workload("llama", _decoder(576, 1536, 9, 3, 64, 49152, tied=True), 30, 8, 2048),
    "gpt2": Workload("gpt2", _NO_DROPOUT, 12, 16, 1024),
    # For trying the benchmark itself.
    "tiny": Workload("llama", _decoder(128, 256, 2, 1, 64, 512, tied=True), 2, 2, 64),
}
_GEMMA = _decoder(1152, 6912, 4, 1, 256, 65536, tied=True) | {"sliding_window": 512}
_NO_BERT_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
# transformers would fill in the problem type in the first step, and so cause a recompile.
_IMAGENET = {"num_labels": 1000, "problem_type": "single_label_classification"}
_QWEN3_MOE = _decoder(2048, 6144, 32, 4, 128, 16384, tied=False) | {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_OLMOE = _decoder(2048, 1024, 16, 16, 128, 16384, tied=False) | {"num_experts": 64, "num_experts_per_tok": 8}
_GPT_OSS = _decoder(2880, 2880, 64, 8, 64, 16384, tied=False) | {"num_local_experts": 32}
_QWEN3_5 = _decoder(2560, 9216, 16, 4, 256, 32768, tied=True)
_MOONLIGHT = _decoder(2048, 11264, 16, 16, 64, 16384, tied=False) | {
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1408,
    "first_k_dense_replace": 1,
    "q_lora_rank": None,
    "n_group": 1,
    "topk_group": 1,
}
# Timed only when they are named.
OTHER_WORKLOADS = {
    # With a small head, so that the layers weigh as they do in the whole model.
    "llama-8b-body": Workload("llama", _decoder(4096, 14336, 32, 8, 128, 16384, tied=False), 4, 4, 4096),
    "qwen3-8b": Workload("qwen3", _decoder(4096, 12288, 32, 8, 128, 151936, tied=False), 36, 8, 2048),
    "qwen3-moe-3l": Workload("qwen3_moe", _QWEN3_MOE, 3, 8, 2048),
    "olmoe-4l": Workload("olmoe", _OLMOE, 4, 8, 2048),
    "moonlight-3l": Workload("deepseek_v3", _MOONLIGHT, 3, 8, 2048),
    "gpt-oss-2l": Workload("gpt_oss", _GPT_OSS, 2, 4, 2048),
    "gemma3-1b-6l": Workload("gemma3_text", _GEMMA, 6, 8, 2048),
    "qwen3.5-4b-4l": Workload("qwen3_5_text", _QWEN3_5, 4, 8, 2048),
    "bert-base": Workload("bert", _NO_BERT_DROPOUT, 12, 32, 512, task="MaskedLM"),
    "dit-xl-12l": Workload("dit", {"width": 1152}, 12, 64, 256, task="Diffusion"),
    "vit-b": Workload("vit", _IMAGENET, 12, 128, 197, task="ImageClassification"),
}
SETUPS = (
    *(
        "plain",
        "logits",
        "dense-mask",
        "padded",
        "padded-dropout",
        "packed",
        "autocast",
        "lora",
        "checkpointing",
    ),
    *("lora-all", "per-layer", "fsdp2", "trainer", *losses.BY_NAME),
)
FLA_FAMILIES = ("qwen3_5_text",)
LIGER_FAMILIES = ("llama", "qwen3", "qwen3_moe")

_SETUPS_BY_TASK = {
    "MaskedLM": ("plain", "logits", "padded", "padded-dropout"),
    "ImageClassification": ("plain", "logits"),
    "Diffusion": ("plain",),
}
_ACCUMULATED_BATCHES = 4


def why_not(workload: Workload) -> str | None:
    """Why the model cannot be trained in this set-up, if it cannot."""
    if workload.setup not in (setups := _SETUPS_BY_TASK.get(workload.task, SETUPS)):
        return f"{workload.family} has only the set-ups {', '.join(setups)}"
    return None


def may_be_prepared(workload: Workload) -> bool:
    has_own_step = workload.setup in ("logits", "per-layer", "fsdp2", *losses.BY_NAME)
    return workload.task != "Diffusion" and not has_own_step


def build_model(workload: Workload, attention: str | None = None) -> Any:
    import transformers
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    transformers.AttentionInterface.register(_MASKLESS_ATTENTION, sdpa_attention_forward)
    transformers.AttentionInterface.register(flattened.ATTENTION, flattened.attend)
    sizes = {
        name: x for name, x in workload.config.items() if "drop" not in name or "drop" not in workload.setup
    }
    config = transformers.AutoConfig.for_model(
        workload.family, num_hidden_layers=workload.layers, use_cache=False, **sizes
    )
    is_stock = workload.task != "CausalLM" or workload.setup.startswith(
        ("dense-mask", "padded", "packed", "trainer")
    )
    model = getattr(transformers, f"AutoModelFor{workload.task}").from_config(
        config,
        dtype=torch.float32 if workload.setup in ("autocast", "trainer") else torch.bfloat16,
        attn_implementation=attention or (None if is_stock else _MASKLESS_ATTENTION),
    )
    # GPT-2's class name gives no loss type, and the warning about that would break the graph.
    model.loss_type = f"For{workload.task}"
    if workload.setup == "checkpointing":
        model.gradient_checkpointing_enable()
    if workload.setup.startswith("lora"):
        peft, is_all = importlib.import_module("peft"), workload.setup == "lora-all"
        adapters = peft.LoraConfig(r=16, target_modules="all-linear" if is_all else ["q_proj", "v_proj"])
        model = peft.get_peft_model(model, adapters, autocast_adapter_dtype=not is_all)
    return model.train()


def _make_fla_timeable() -> None:
    """Its autotuner takes minutes. Under Triton 3.6 it refuses Hopper, where one gradient is wrong."""
    from triton.runtime.autotuner import Autotuner

    def one_config(*given: Any) -> list[Any]:
        return [min(prune(*given), key=lambda x: (x.num_warps != 4, x.num_stages != 2))]

    vars(importlib.import_module("fla.ops.common.chunk_o"))["TRITON_ABOVE_3_7_1"] = True
    prune, Autotuner.prune_configs = Autotuner.prune_configs, one_config


def build_problem(workload: Workload, contender: str, device: str) -> Problem:
    if workload.task == "Diffusion":
        return diffusion.build_problem(
            workload.layers, workload.batch, workload.sequence, workload.config["width"], device
        )
    if contender == "liger":
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{workload.family}")()
    if workload.family in FLA_FAMILIES and device == "cuda":
        _make_fla_timeable()
    with torch.device(device):
        model = build_model(workload, flattened.ATTENTION if contender == BY_HAND else None)
    convert_for(contender, model, device)
    if workload.setup == "trainer":
        drawn = batches.instructions(
            model.config.vocab_size, workload.batch, workload.sequence, _ACCUMULATED_BATCHES
        )
        if contender == BY_HAND:
            model, drawn = coda_compile.drop_logits(model), list(map(flattened.flatten, drawn))
        own = [batches.on_device(x, device) for x in drawn]
        return TrainerStep(model, own, device, is_prepared=contender.startswith("coda"))

    batch = batches.on_device(_draw_batch(workload, model.config), device)
    if workload.setup in losses.BY_NAME:
        by_name = losses.LIGER_BY_NAME if contender == "liger" else losses.BY_NAME
        return by_name[workload.setup](model, batch["input_ids"])

    def loss(*inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.autocast(device, torch.bfloat16) if workload.setup == "autocast" else nullcontext():
            output = model(**dict(zip(names, inputs)))
            return (output.loss, output.logits) if workload.setup == "logits" else (output.loss,)

    names = tuple(batch)
    blocks = _layers(model) if workload.setup in ("per-layer", "fsdp2") else ()
    kind = ShardedStep if workload.setup == "fsdp2" else PreparedStep if contender == PREPARED else Problem
    return kind(model, loss, tuple(batch.values()), blocks=blocks)


def _draw_batch(workload: Workload, config: Any) -> batches.Batch:
    if workload.task == "ImageClassification":
        return batches.images(config.image_size, config.num_labels, workload.batch)
    sizes = config.vocab_size, workload.batch, workload.sequence
    return batches.text(*sizes, workload.setup, predicts_all=workload.task == "CausalLM")


def _layers(model: torch.nn.Module) -> tuple[torch.nn.Module, ...]:
    return tuple(next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList)))
