"""The parent's side of a training benchmark: compile in parallel, check, then time in turns."""

from __future__ import annotations

import argparse
import json
import os
import statistics
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness.command import add_contenders, positive_int
from benchmarks.harness.compilers import COMPILED, FP8
from benchmarks.harness.results import Entry, Results
from benchmarks.harness.trainer import Builder, Samples, Trainer
from benchmarks.harness.workers import Pool, Worker, call_together, retire, shuffled_rounds

# Two right bf16 runs differ by a few percent in the gradients of a deep model, but far less in outputs.
_OUTPUT_TOLERANCE = 0.02
_GRADIENT_TOLERANCE = 0.1
_FP8_GRADIENT_TOLERANCE = 0.5  # three bits of mantissa, against seven
_ROUTED_GRADIENT_TOLERANCE = 0.3  # a rounding can send a token to another expert
# A key bias has a gradient of zero, since softmax ignores it. Two runs then share no digit of their noise.
_NOISE_LEVEL = 0.03  # of the median gradient


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected KEY=VALUE, got {text!r}")
    try:
        return key, json.loads(value.lower() if value in ("True", "False") else value)
    except json.JSONDecodeError:
        return key, value


def add_arguments(
    parser: argparse.ArgumentParser, contenders: Sequence[str], others: Sequence[str] = ()
) -> None:
    add_contenders(parser, [*contenders, *others, "inductor-max-autotune"], default=contenders)
    parser.add_argument("--steps", type=positive_int, default=5, help="timed steps per round")
    parser.add_argument("--warm-steps", type=positive_int, default=2, help="untimed steps per round")
    parser.add_argument(
        "--coda-options", type=_option, nargs="+", default=[], metavar="KEY=VALUE", help="for torch.compile"
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--profile", action="store_true", help="profile one step of each compiled contender")
    mode.add_argument("--cold-start", action="store_true", help="time only the first step, on empty caches")


def run(builders: Mapping[str, Builder], arguments: argparse.Namespace, results: Results) -> None:
    """Fill in every entry of `results` that is not skipped."""
    with Pool(arguments.time_limit, arguments.turn_limit) as pool:

        def start(case: str, contender: str, environment: Mapping[str, str]) -> Worker:
            options = dict(arguments.coda_options)
            trainer = partial(Trainer, builders[case], contender, arguments.device, options)
            return pool.start(f"{case} / {contender}", trainer, environment)

        if arguments.cold_start:
            for case in builders:
                for contender, entry in results.runnable(case).items():
                    _measure_cold_start(start(case, contender, pool.empty_caches()), entry)
                    results.save()
            return

        compiling = sum(name in COMPILED for case in builders for name in results.runnable(case))
        environment = {"TORCHINDUCTOR_COMPILE_THREADS": _compile_threads(compiling)}
        teams = {
            case: {name: start(case, name, environment) for name in results.runnable(case)}
            for case in builders
        }
        print(f"Building and compiling in {len(pool.workers)} workers", flush=True)
        # Eager needs the most memory and no compiler, so it waits until the others have freed their weights.
        early = [worker for team in teams.values() for name, worker in team.items() if name != "eager"]
        first_steps = call_together(early, "first_step")
        for case, team in teams.items():
            if "eager" in team:
                first_steps |= call_together([team["eager"]], "first_step")
            entries = results.runnable(case)
            check_samples({name: first_steps[w][1] for name, w in team.items() if w in first_steps}, entries)
            _measure(team, entries, arguments)
            results.save()
            retire(team.values())


def _compile_threads(compiling_workers: int) -> str:
    """Pools idle while their worker traces, so together they may have more threads than there are cores."""
    cores = len(os.sched_getaffinity(0))
    share = min(cores, max(4, 2 * cores // max(1, compiling_workers)))
    return os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", str(share))


def _measure_cold_start(worker: Worker, entry: Entry) -> None:
    print(f"{worker.name}: first step on empty caches", flush=True)
    if reply := worker.call("first_step"):
        entry["first_step_s"] = reply[0]
        print(f"{worker.name}: {reply[0]:.1f} s", flush=True)
    else:
        entry["failure"] = worker.failure
    retire([worker])


def _relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    error = np.linalg.norm(actual - expected) / max(float(np.linalg.norm(expected)), 1e-30)
    return float(error) if np.isfinite(error) else float("inf")


def _without_noise(actual: Samples, expected: Samples) -> Samples:
    """`expected`, less the gradients that are next to zero in both."""

    def size(values: np.ndarray) -> float:
        return float(np.sqrt(np.mean(values**2)))

    gradients = [name for name in expected if not name.startswith("output ")]
    limit = _NOISE_LEVEL * statistics.median(size(expected[name]) for name in gradients)
    noise = {name for name in gradients if size(expected[name]) < limit and size(actual[name]) < limit}
    return {name: values for name, values in expected.items() if name not in noise}


def check_samples(samples: Mapping[str, Samples], entries: Mapping[str, Entry]) -> None:
    reference = next((name for name in ("eager", "inductor") if name in samples), None)
    for contender, actual in samples.items():
        entry = entries[contender]
        if actual["output 0"].size == 1:
            entry["loss"] = actual["output 0"].item()
        if not all(np.isfinite(values).all() for values in actual.values()):
            entry["mismatch"] = True
        if reference is None or contender == reference or "unchecked" in entry:
            continue
        expected = _without_noise(actual, samples[reference])
        errors = {name: _relative_error(actual[name], values) for name, values in expected.items()}
        output_error = max(errors.pop(name) for name in list(errors) if name.startswith("output "))
        worst = max(errors, key=errors.__getitem__)
        tolerance = _ROUTED_GRADIENT_TOLERANCE if entry.get("has_router") else _GRADIENT_TOLERANCE
        tolerance = _FP8_GRADIENT_TOLERANCE if contender in FP8 else tolerance
        entry.update(
            checked_against=reference,
            output_error=output_error,
            gradient_error=errors[worst],
            median_gradient_error=statistics.median(errors.values()),
            worst_gradient=worst,
            mismatch=output_error > _OUTPUT_TOLERANCE or errors[worst] > tolerance,
        )
        print(
            f"  {contender} against {reference}: output error {output_error:.1e}, gradient error up to "
            f"{errors[worst]:.1e} ({worst}){': MISMATCH' if entry['mismatch'] else ''}",
            flush=True,
        )


def _measure(team: Mapping[str, Worker], entries: Mapping[str, Entry], arguments: argparse.Namespace) -> None:
    for contender, worker in shuffled_rounds(team, arguments.rounds):
        if reply := worker.call("time_steps", arguments.warm_steps, arguments.steps):
            times_ms, peak_bytes = reply
            entry = entries[contender]
            entry.setdefault("times_ms", []).extend(times_ms)
            entry["ms"] = statistics.median(entry["times_ms"])
            if peak_bytes is not None:
                entry["peak_gib"] = max(entry.get("peak_gib", 0.0), peak_bytes / 2**30)
            print(f"{worker.name}: {statistics.median(times_ms):.2f} ms", flush=True)
    for contender, worker in team.items():
        # Last, because a process stays slower once the profiler has attached to it.
        if arguments.profile and contender in COMPILED:
            entries[contender]["profile"] = worker.call("profile", arguments.warm_steps)
        if worker.failure:
            entries[contender]["failure"] = worker.failure
