"""A run's results, as stored in JSON: one entry for each case and contender."""

from __future__ import annotations

import importlib.metadata
import json
import os
import platform
import sys
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness.compilers import unavailable

Entry = dict[str, Any]
Cases = dict[str, dict[str, Entry]]
Record = dict[str, Any]

_LIBRARIES = (
    "coda-compile",
    "triton",
    "transformers",
    "nvidia-cutlass-dsl",
    "quack-kernels",
    "liger-kernel",
    "torchao",
    "trl",
    "unsloth",
)


def _environment(device: str) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for library in _LIBRARIES:
        try:
            versions[library] = importlib.metadata.version(library)
        except importlib.metadata.PackageNotFoundError:
            continue
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "cuda": torch.version.cuda,
        "cores": len(os.sched_getaffinity(0)),
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "versions": versions,
    }


class Results:
    def __init__(self, benchmark: str, path: Path, settings: dict[str, Any], cases: Iterable[str]) -> None:
        self._path = path
        self.cases: Cases = {case: {name: {} for name in settings["contenders"]} for case in cases}
        self.record: Record = {
            "benchmark": benchmark,
            "arguments": sys.argv[1:],
            "settings": settings,
            "environment": _environment(settings["device"]),
            "cases": self.cases,
        }
        for contender in settings["contenders"]:
            if reason := unavailable(contender, settings):
                self.skip(contender, reason, self.cases)

    def skip(self, contender: str, reason: str, cases: Iterable[str]) -> None:
        print(f"Skipping {contender}: {reason}", flush=True)
        for case in cases:
            self.cases[case][contender]["skipped"] = reason

    def runnable(self, case: str) -> dict[str, Entry]:
        return {name: entry for name, entry in self.cases[case].items() if "skipped" not in entry}

    def all_passed(self) -> bool:
        entries = [entry for row in self.cases.values() for entry in row.values()]
        return not any(entry.get("failure") or entry.get("mismatch") for entry in entries)

    def save(self) -> None:
        """Write through a rename, so that a killed run leaves its last complete file."""
        partial = self._path.with_suffix(".partial")
        partial.write_text(json.dumps(self.record, indent=1, default=str) + "\n")
        partial.replace(self._path)
