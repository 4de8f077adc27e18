"""Time whole training steps of stock transformers models: forward and backward, or all that Trainer does."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from benchmarks.harness import training
from benchmarks.harness.command import make_parser, positive_int, recording, render_stored
from benchmarks.harness.compilers import BY_HAND, FP8, PORTABLE, PREPARED
from benchmarks.workloads.models import (
    LIGER_FAMILIES,
    OTHER_WORKLOADS,
    SETUPS,
    WORKLOADS,
    Workload,
    build_problem,
    may_be_prepared,
    why_not,
)


def main() -> None:
    parser = make_parser("step", __doc__)
    real_workloads = [name for name in WORKLOADS if name != "tiny"]
    known = WORKLOADS | OTHER_WORKLOADS
    parser.add_argument("--workloads", nargs="+", choices=known, default=real_workloads, help="models")
    parser.add_argument("--layers", type=positive_int, help="cut every model to at most this depth")
    parser.add_argument("--batch", type=positive_int, help="sequences per step, instead of the workload's")
    parser.add_argument("--sequence", type=positive_int, help="their length, instead of the workload's")
    parser.add_argument("--setups", nargs="+", choices=SETUPS, default=["plain"], help="ways to train each")
    contenders = ["eager", "inductor", "liger", "coda", "coda-low-memory"]
    others = [PREPARED, PORTABLE, "coda-no-masks", "coda-no-flash-4", BY_HAND, *FP8]
    training.add_arguments(parser, contenders, others)
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    workloads = {}
    for name in arguments.workloads:
        stock = known[name]
        workload = replace(
            stock,
            layers=min(stock.layers, arguments.layers or stock.layers),
            batch=arguments.batch or stock.batch,
            sequence=stock.sequence
            if stock.task == "ImageClassification"
            else arguments.sequence or stock.sequence,
        )
        # A changed workload must not pass for the standard one in a table.
        changes = "" if workload == stock else f", {workload.layers}L, {workload.batch} x {workload.sequence}"
        for setup in arguments.setups:
            workloads[name + changes + ("" if setup == "plain" else f", {setup}")] = replace(
                workload, setup=setup
            )
    for reason in filter(None, map(why_not, workloads.values())):
        parser.error(reason)
    measure(workloads, arguments)


def measure(workloads: Mapping[str, Workload], arguments: argparse.Namespace) -> None:
    builders = {case: partial(build_problem, w) for case, w in workloads.items()}
    with recording("step", arguments, workloads) as results:
        for case, workload in workloads.items():
            if "liger" in results.runnable(case) and workload.family not in LIGER_FAMILIES:
                results.skip("liger", f"it has no patch for {workload.family}", [case])
            for entry in results.runnable(case).values() if "experts" in str(workload.config) else ():
                entry["has_router"] = True
            if "liger" in results.runnable(case) and workload.setup == "grpo":
                results.cases[case]["liger"]["unchecked"] = "its loss has no entropy term"
            for entry in results.runnable(case).values() if "dropout" in workload.setup else ():
                entry["unchecked"] = "each contender draws its own dropout"
            if BY_HAND in results.runnable(case) and workload.setup != "trainer":
                results.skip(BY_HAND, "it differs from inductor only under Trainer", [case])
            if PREPARED in results.runnable(case) and not may_be_prepared(workload):
                results.skip(PREPARED, "this set-up does not just call a transformers model", [case])
            if "inductor-max-autotune" in results.runnable(case) and case != next(iter(workloads)):
                results.skip(
                    "inductor-max-autotune",
                    "it is slow to compile, so only the first workload has it",
                    [case],
                )
        training.run(builders, arguments, results)


if __name__ == "__main__":
    main()
