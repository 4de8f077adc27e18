"""Where one step's time goes, kernel by kernel."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

KINDS = ("gemm", "attention", "other", "idle")

# The first match wins: Inductor names a pointwise kernel after its neighbours, attention and mm included.
_KIND_BY_NAME = (
    ("attention", "^triton_tem.*(flex|masked)_attention"),
    ("gemm", "coda_gemm|^triton_tem.*(mm|convolution)_"),
    # The template of an attention that a pass has put in is named after its neighbours alone.
    ("attention", "^triton_tem"),
    ("other", "coda_pass|coda_sums|^triton_"),
    ("attention", "sdpa|flash|fmha|attention|cudnn"),
    ("gemm", "gemm|nvjet|cutlass|cublas"),
)


def kernel_kind(name: str) -> str:
    return next((kind for kind, pattern in _KIND_BY_NAME if re.search(pattern, name, re.I)), "other")


def profile_step(step: Callable[[], object], device: str) -> dict[str, Any]:
    """Profile `step`, which must wait for the device. Idle time is the gaps between its kernels."""
    on_gpu = device == "cuda"
    # Recording host events as well would slow the host, and show as idle time.
    activity = ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU
    with profile(activities=[activity], acc_events=True) as profiler:
        step()
    device_type = DeviceType.CUDA if on_gpu else DeviceType.CPU
    events = [e for e in profiler.events() or () if e.device_type == device_type and e.cpu_parent is None]
    totals = dict.fromkeys(KINDS, 0.0)
    kernels: dict[str, dict[str, Any]] = {}
    busy_until_us = min((event.time_range.start for event in events), default=0.0)
    for event in sorted(events, key=lambda event: event.time_range.start):
        # One of our kernels may start early, and wait for the one before it.
        started_us = max(event.time_range.start, busy_until_us)
        kind, ms = kernel_kind(event.name), max(0.0, event.time_range.end - started_us) / 1e3
        kernel = kernels.setdefault(event.name, {"name": event.name, "kind": kind, "count": 0, "ms": 0.0})
        kernel["count"] += 1
        kernel["ms"] += ms
        totals[kind] += ms
        totals["idle"] += (started_us - busy_until_us) / 1e3
        busy_until_us = max(busy_until_us, event.time_range.end)
    return {"totals_ms": totals, "kernels": sorted(kernels.values(), key=lambda kernel: -kernel["ms"])}
