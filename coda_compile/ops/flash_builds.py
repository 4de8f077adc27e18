"""Has flash-attn-4 build its kernels in another process while the graph compiles.

It would build them in their first call, one after the other. It now finds them in its cache on disk.
"""

import functools
import json
import os
import subprocess
import sys
from typing import NamedTuple

import torch
from torch import Tensor

from coda_compile.kernels.builder import search_path
from coda_compile.ops.documents import Documents
from coda_compile.ops.flash_kernels import Flash4, Settings, kernel_for_all
from coda_compile.torch_internals import FakeTensorMode

_BATCH, _LENGTH = 8, 2048  # its kernels serve any
_WITHOUT_A_GPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "CUTE_DSL_ARCH": "sm_90a",
    "FLASH_ATTENTION_ARCH": "sm_90",
    "FLASH_ATTENTION_NUM_SMS": "132",
}


class Variant(NamedTuple):
    """What picks its kernels."""

    dtype: str
    heads: list[list[int]]  # the count and the size, of queries, keys and values
    has_sinks: bool
    softcap: float
    window: list[int | None] | None  # of documents
    is_deterministic: bool
    has_backward: bool


def start(operands: list[Tensor], settings: Settings) -> None:
    """For a call with such operands, which may be fake. If this fails, that call builds them as ever."""
    heads = [list(x.shape[-2:]) for x in operands]
    if (
        all(isinstance(size, int) for own in heads for size in own)
        and kernel_for_all(operands, settings) is Flash4
    ):
        documents, dtype = settings.documents, str(operands[0].dtype).removeprefix("torch.")
        window = documents and [documents.left, documents.right]
        modes = torch.are_deterministic_algorithms_enabled(), any(x.requires_grad for x in operands)
        _started(
            json.dumps(Variant(dtype, heads, settings.sinks is not None, settings.softcap, window, *modes))
        )


@functools.cache
def _started(variant: str) -> subprocess.Popen[bytes] | None:
    environment, quiet = os.environ | _WITHOUT_A_GPU | {"PYTHONPATH": search_path()}, subprocess.DEVNULL
    command = [sys.executable, "-m", __name__, variant]
    try:
        return subprocess.Popen(command, cwd="/", env=environment, stdin=quiet, stdout=quiet, stderr=quiet)
    except OSError:
        return None


def _build(variant: Variant) -> None:
    """On fake tensors, it builds its kernels and launches none."""
    rows, documents = [_BATCH, _LENGTH], None
    if variant.window:
        rows, starts = [_BATCH * _LENGTH], torch.empty(_BATCH + 1, dtype=torch.int32, device="cuda")
        documents = Documents(starts, starts, None, _LENGTH, variant.window[0], variant.window[1], 0)
    operands = [
        torch.empty(*rows, *x, dtype=getattr(torch, variant.dtype), device="cuda") for x in variant.heads
    ]
    sinks = torch.empty(variant.heads[0][0], device="cuda") if variant.has_sinks else None
    settings = Settings(sinks, documents, 1.0, variant.softcap, 0.0)
    result, *saved = Flash4.forward(operands, settings)
    if variant.has_backward:
        torch.use_deterministic_algorithms(variant.is_deterministic)
        Flash4.backward(operands, settings, result, *saved, torch.empty_like(result))


if __name__ == "__main__":
    with FakeTensorMode():
        _build(Variant(*json.loads(sys.argv[1])))
