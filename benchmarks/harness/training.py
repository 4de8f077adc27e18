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
from benchmarks.harness.fp8_yardstick import Yardstick
from benchmarks.harness.results import Entry, Results
from benchmarks.harness.trainer import Builder, Samples, Trainer
from benchmarks.harness.workers import Pool, Worker, call_together, retire, shuffled_rounds

# Two right bf16 runs differ by a few percent in the gradients of a deep model, but far less in outputs.
_OUTPUT_TOLERANCE = 0.02
_GRADIENT_TOLERANCE = 0.1
_ROUTED_GRADIENT_TOLERANCE = 0.3  # a rounding can send a token to another expert
# FP8's noise grows with a model's depth, so each gradient's tolerance comes from a run of the yardstick.
_OVER_YARDSTICK = 1.5
_LOOSEST_TOLERANCE = 1.0  # A gradient that has nothing to do with the right one is 1.4 away.
_SIZE_TOLERANCE = 2**0.5  # Under that much noise, only its size shows that a gradient is halved.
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
        yardsticks = {
            case: pool.start(f"{case} / FP8 yardstick", partial(Yardstick, build, arguments.device), {})
            for case, build in builders.items()
            if any(name in FP8 for name in teams[case])
        }
        print(f"Building and compiling in {len(pool.workers)} workers", flush=True)
        # Eager needs the most memory and no compiler, so it waits until the others have freed their weights.
        early = [worker for team in teams.values() for name, worker in team.items() if name != "eager"]
        first_steps = call_together(early, "first_step")
        for case, team in teams.items():
            if "eager" in team:
                first_steps |= call_together([team["eager"]], "first_step")
            entries = results.runnable(case)
            samples = {name: first_steps[w][1] for name, w in team.items() if w in first_steps}
            check_samples(samples, entries, _run_once(yardsticks[case]) if case in yardsticks else None)
            _measure(team, entries, arguments)
            results.save()
            retire(team.values())


def _compile_threads(compiling_workers: int) -> str:
    """Pools idle while their worker traces, so together they may have more threads than there are cores."""
    cores = len(os.sched_getaffinity(0))
    share = min(cores, max(4, 2 * cores // max(1, compiling_workers)))
    return os.environ.get("TORCHINDUCTOR_COMPILE_THREADS", str(share))


def _run_once(worker: Worker) -> Samples | None:
    reply = worker.call("first_step")
    retire([worker])
    return reply[1] if reply else None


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


def _size(values: np.ndarray) -> float:
    return float(np.sqrt(np.mean(values**2)))


def _without_noise(actual: Samples, expected: Samples) -> Samples:
    """`expected`, less the gradients that are next to zero in both."""
    gradients = [name for name in expected if not name.startswith("output ")]
    limit = _NOISE_LEVEL * statistics.median(_size(expected[name]) for name in gradients)
    noise = {name for name in gradients if _size(expected[name]) < limit and _size(actual[name]) < limit}
    return {name: values for name, values in expected.items() if name not in noise}


def _is_within_fp8_noise(actual: np.ndarray, expected: np.ndarray, rounded: np.ndarray | None) -> bool:
    noise = np.inf if rounded is None else _relative_error(rounded, expected)
    smaller, larger = sorted(map(_size, (actual, expected)))
    is_near = _relative_error(actual, expected) <= min(_OVER_YARDSTICK * noise, _LOOSEST_TOLERANCE)
    return is_near and larger <= _SIZE_TOLERANCE * smaller


def check_samples(
    samples: Mapping[str, Samples], entries: Mapping[str, Entry], yardstick: Samples | None = None
) -> None:
    """`yardstick` holds the results of eager with operands that are rounded to FP8."""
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
        tolerance = _ROUTED_GRADIENT_TOLERANCE if entry.get("has_router") else _GRADIENT_TOLERANCE
        wrong = [name for name, error in errors.items() if error > tolerance]
        if contender in FP8:
            rounded = yardstick or {}
            wrong = [x for x in wrong if not _is_within_fp8_noise(actual[x], expected[x], rounded.get(x))]
        worst = max(wrong or errors, key=errors.__getitem__)
        if contender in FP8 and yardstick:
            entry["yardstick_error"] = _relative_error(yardstick[worst], expected[worst])
        entry.update(
            checked_against=reference,
            output_error=output_error,
            gradient_error=errors[worst],
            median_gradient_error=statistics.median(errors.values()),
            worst_gradient=worst,
            mismatch=output_error > _OUTPUT_TOLERANCE or bool(wrong),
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
