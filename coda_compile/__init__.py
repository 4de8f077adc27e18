"""A torch.compile backend that fuses a Transformer's memory-bound work into GEMM epilogues."""

from __future__ import annotations

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from coda_compile.api.epilogues import EpilogueError, gemm_epilogue
    from coda_compile.api.explaining import explain
    from coda_compile.api.integration import disable, enable, inductor_options
    from coda_compile.api.patterns import register_pattern
    from coda_compile.api.training.preparing import compile_layers, drop_logits, prepare
    from coda_compile.passes.patterns.proofs.numeric import PatternError
    from coda_compile.report.report import Report

__all__ = [
    "EpilogueError",
    "PatternError",
    "Report",
    "compile_layers",
    "disable",
    "drop_logits",
    "enable",
    "explain",
    "gemm_epilogue",
    "inductor_options",
    "prepare",
    "register_pattern",
]

# Resolved on first use: kernel compile workers import this package and must not pay for torch.
_HOMES = {
    "EpilogueError": "api.epilogues",
    "PatternError": "passes.patterns.proofs.numeric",
    "Report": "report",
    "compile_layers": "api.training.preparing",
    "disable": "api.integration",
    "drop_logits": "api.training.preparing",
    "enable": "api.integration",
    "explain": "api.explaining",
    "gemm_epilogue": "api.epilogues",
    "inductor_options": "api.integration",
    "prepare": "api.training.preparing",
    "register_pattern": "api.patterns",
}
_NVML_CHECK = "PYTORCH_NVML_BASED_CUDA_CHECK"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Importing Inductor asks whether there is a GPU. Unless NVML answers, the process can no longer fork.
    is_ours = _NVML_CHECK not in os.environ
    os.environ.setdefault(_NVML_CHECK, "1")
    try:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    finally:
        if is_ours:
            os.environ.pop(_NVML_CHECK, None)
