"""Whether this machine can run our kernels."""

from __future__ import annotations

import functools
import importlib.metadata
import sys
from collections.abc import Collection

import torch

HOPPER, _AMPERE = (9, 0), (8, 0)
_DSL_SERIES = ("4.8.", "4.9.")
_INSTALL = "pip install 'nvidia-cutlass-dsl>=4.8,<4.10' apache-tvm-ffi"


def why_no_hopper(devices: Collection[torch.device] = ()) -> str | None:
    """What keeps a graph with inputs on these devices from our kernels, if anything does."""
    if not torch.cuda.is_available():
        return "there is no CUDA device, and the kernels need a Hopper GPU (H100, H200)"
    for device in _gpus(devices):
        # ROCm reports gfx90a as capability 9.0.
        if torch.version.hip or torch.cuda.get_device_capability(device) != HOPPER:
            return f"{torch.cuda.get_device_name(device)} is not a Hopper GPU (H100, H200)"
    return why_no_compiler()


def why_no_flash_attention(devices: Collection[torch.device] = ()) -> str | None:
    if not torch.cuda.is_available():
        return "there is no CUDA device"
    for device in _gpus(devices):
        if torch.version.hip or torch.cuda.get_device_capability(device) < _AMPERE:
            return f"{torch.cuda.get_device_name(device)} is not an NVIDIA GPU from Ampere on"
    return None


def _gpus(devices: Collection[torch.device]) -> list[torch.device]:
    """A graph with no input on a GPU may still move its data to the current one."""
    return [device for device in devices if device.type == "cuda"] or [torch.device("cuda")]


@functools.cache
def why_no_compiler() -> str | None:
    if sys.platform != "linux":
        return "CuTeDSL runs only on Linux"
    try:
        importlib.metadata.version("apache-tvm-ffi")
        version = importlib.metadata.version("nvidia-cutlass-dsl")
    except importlib.metadata.PackageNotFoundError as missing:
        return f"{missing.name} is not installed ({_INSTALL})"
    return None if version.startswith(_DSL_SERIES) else f"CuTeDSL {version} is not supported ({_INSTALL})"
