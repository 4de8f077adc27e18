"""The step benchmark's workloads: stock transformers models on random tokens."""

from __future__ import annotations

import importlib
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.trainer import Problem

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
SETUPS = ("plain", "logits", "dense-mask", "autocast", "lora", "checkpointing", "per-layer")
LIGER_FAMILIES = ("llama", "qwen3")


def build_model(workload: Workload) -> Any:
    from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    AttentionInterface.register(_MASKLESS_ATTENTION, sdpa_attention_forward)
    config = AutoConfig.for_model(
        workload.family, num_hidden_layers=workload.layers, use_cache=False, **workload.config
    )
    attention = "sdpa" if workload.setup == "dense-mask" else _MASKLESS_ATTENTION
    dtype = torch.float32 if workload.setup == "autocast" else torch.bfloat16
    model = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)
    # GPT-2's class name gives no loss type, and the warning about that would break the graph.
    model.loss_type = "ForCausalLM"
    if workload.setup == "checkpointing":
        model.gradient_checkpointing_enable()
    if workload.setup == "lora":
        peft = importlib.import_module("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=["q_proj", "v_proj"]))
    return model.train()


def build_problem(workload: Workload, contender: str, device: str) -> Problem:
    if contender == "liger":
        liger = importlib.import_module("liger_kernel.transformers")
        getattr(liger, f"apply_liger_kernel_to_{workload.family}")()
    with torch.device(device):
        model = build_model(workload)
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(model.config.vocab_size, (workload.batch, workload.sequence), generator=generator)

    def loss(ids: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with torch.autocast(device, torch.bfloat16) if workload.setup == "autocast" else nullcontext():
            output = model(input_ids=ids, labels=ids)
            return (output.loss, output.logits) if workload.setup == "logits" else (output.loss,)

    blocks = tuple(model.model.layers) if workload.setup == "per-layer" else ()
    return Problem(model, loss, (ids.to(device),), blocks=blocks)
