"""Timing one of our programs on random operands, in turns with its peers."""

from __future__ import annotations

import argparse
import random
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from benchmarks.harness.kernel_runner import TOLERANCE, Launch, relative_error, sustained_ms
from benchmarks.harness.results import Entry
from coda_compile.ir.program import Problem, Program
from coda_compile.kernels import reference
from coda_compile.kernels.target import TARGETS
from coda_compile.kernels.tensors import allocate_outputs, random_operands

_TUNING_S = 0.03


def bind_program(
    program: Program, problem: Problem, device: str, offsets: Tensor | None = None
) -> tuple[Launch, float]:
    """The launch with its default tiling, and its largest error against the reference target."""
    target = TARGETS["sm90" if device == "cuda" else "reference"]
    tiling = target.choose_tiling(program.sections, problem)
    assert tiling
    program = replace(program, tiling=tiling)
    operands = random_operands(program, problem, device)
    if offsets is not None:
        program.group(operands).offsets[0].copy_(offsets)
    outputs, expected = (allocate_outputs(program, operands) for _ in range(2))
    launch = partial(target.launcher(program, target.band(program, problem)), *operands, *outputs)
    launch()
    reference.run(program, [*operands, *expected])
    # Bytes have no distance, but their scales do.
    pairs = [(x.float(), y.float()) for x, y in zip(outputs, expected) if x.is_floating_point()]
    return launch, max(relative_error(*pair) for pair in pairs)


def fastest(launches: Sequence[Launch], device: str) -> Launch:
    for launch in launches:
        launch()  # compiles it
    return min(launches, key=lambda launch: sustained_ms(launch, _TUNING_S, device))


def time_in_turns(
    entries: Mapping[str, Entry], bind: Callable[[str], tuple[Launch, float]], arguments: argparse.Namespace
) -> None:
    """`bind` gives a contender's launch and its error."""
    turns = []
    for contender, entry in entries.items():
        launch, error = bind(contender)
        entry.update(error=error, mismatch=error > TOLERANCE, times_ms=[])
        turns.append((entry, launch))
    for _ in range(arguments.rounds):
        for entry, launch in random.sample(turns, len(turns)):
            entry["times_ms"].append(sustained_ms(launch, arguments.seconds, arguments.device))
            entry["ms"] = statistics.median(entry["times_ms"])
