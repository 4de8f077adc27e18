"""Record each workload's launches and saved bytes, to show that a change to the compiler changes no plan.

It plans two layers for an H100 on any machine, and runs nothing. Compare two records with `diff`.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from benchmarks.workloads.models import (
    FLA_FAMILIES,
    OTHER_WORKLOADS,
    SETUPS,
    WORKLOADS,
    Workload,
    build_problem,
)
from coda_compile.api.explaining import explain_without_running

_LAYERS = 2
_LOOPS = ("per-layer", "fsdp2", "trainer")  # they compile the graphs of other set-ups
_FP8, _LOW_MEMORY = {"coda.precision": "fp8", "coda.fp8_forward": True}, {"coda.low_memory_loss": True}


def _cases() -> dict[str, tuple[Workload, dict[str, Any]]]:
    known = WORKLOADS | OTHER_WORKLOADS
    names = [name for name in known if known[name].family not in FLA_FAMILIES]  # they need `prepare`
    cases: dict[str, tuple[Workload, dict[str, Any]]] = {name: (known[name], {}) for name in names}
    for setup in (x for x in SETUPS[1:] if x not in _LOOPS):
        cases[f"llama-1b+{setup}"] = replace(known["llama-1b"], setup=setup), {}
    cases |= {f"{name}+fp8": (known[name], _FP8) for name in ("llama-1b", "qwen3-moe-3l")}
    for setup in ("plain", "kl"):
        cases[f"llama-1b+{setup}+low-memory"] = replace(known["llama-1b"], setup=setup), _LOW_MEMORY
    return cases


def plan_of(workload: Workload, options: dict[str, Any]) -> Iterator[str]:
    """A kernel's name is a hash of its whole program."""
    from transformers.initialization import no_init_weights

    torch.compiler.reset()
    with no_init_weights():
        problem = build_problem(replace(workload, layers=min(workload.layers, _LAYERS)), "coda", "cpu")
    settings = {"coda.target": "reference", "coda.strict": True} | options
    report = explain_without_running(problem.forward, settings, counts_saved=True)(*problem.inputs)
    yield from (f"saves {saved.bytes} bytes" for saved in report.saved)
    yield from (f"{fusion.phase} {fusion.module}: {fusion.kernel}" for fusion in report.fusions)
    for leftover in report.leftovers:
        yield f"{leftover.phase} {leftover.module}: {leftover.kernel or 'Inductor'}, {leftover.bytes} bytes"


def main() -> None:
    cases = _cases()
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plans", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases), help="all by default")
    for name in parser.parse_args().cases:
        print(*(f"{name}: {line}" for line in plan_of(*cases[name])), sep="\n", flush=True)


if __name__ == "__main__":
    main()
