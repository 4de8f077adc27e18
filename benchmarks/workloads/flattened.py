"""What a user does by hand to make Inductor skip padding: flat batches, and flash-attn-4 as an operator."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.workloads.batches import LONGEST_DOCUMENT, Batch
from coda_compile.ops.documents import Documents
from coda_compile.ops.flash_kernels import Settings, kernel_for

ATTENTION = "by_document"


def flatten(batch: Batch) -> Batch:
    """As transformers' `DataCollatorWithFlattening` does."""
    is_token = batch["attention_mask"].bool()
    flat = {name: batch[name][is_token][None] for name in ("input_ids", "labels")}
    starts = F.pad(is_token.sum(1).cumsum(0), (1, 0)).int()
    return flat | {"position_ids": (is_token.cumsum(1) - 1)[is_token][None], "cu_seq_lens_q": starts}


def _settings(query: Tensor, starts: Tensor) -> Settings:
    documents = Documents(starts, starts, None, LONGEST_DOCUMENT + 2, None, 0, pairs=sys.maxsize)
    return Settings(None, documents, query.shape[-1] ** -0.5, 0.0, 0.0)


@torch.library.custom_op("benchmarks::flash_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor, starts: Tensor) -> list[Tensor]:
    settings = _settings(query, starts)
    return [x.contiguous() for x in kernel_for(query, settings).forward([query, key, value], settings)]


@torch.library.custom_op("benchmarks::flash_attention_backward", mutates_args=())
def _backward(tensors: list[Tensor], starts: Tensor) -> list[Tensor]:
    settings = _settings(tensors[0], starts)
    return [
        x.contiguous() for x in kernel_for(tensors[0], settings).backward(tensors[:3], settings, *tensors[3:])
    ]


@_forward.register_fake
def _results(query: Tensor, *unused: Tensor) -> list[Tensor]:
    totals = query.new_empty(query.shape[1], query.shape[0], dtype=torch.float32)
    return [query.new_empty(query.shape), totals, query.new_empty(2, dtype=torch.int64)]


def _gradients(ctx: Any, gradients: list[Tensor]) -> tuple[Tensor | None, ...]:
    starts, *saved = ctx.saved_tensors
    return *_backward([*saved, gradients[0].contiguous()], starts), None


def _save(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    ctx.save_for_backward(inputs[3], *inputs[:3], *output)


_backward.register_fake(lambda tensors, starts: [x.new_empty(x.shape) for x in tensors[:3]])
_forward.register_autograd(_gradients, setup_context=_save)


def attend(module: Any, *tensors: Tensor, cu_seq_lens_q: Tensor, **unused: Any) -> tuple[Tensor, None]:
    """For transformers' `AttentionInterface`."""
    operands = (x[0].transpose(0, 1).bfloat16().contiguous() for x in tensors[:3])
    return _forward(*operands, cu_seq_lens_q)[0][None], None
