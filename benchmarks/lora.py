"""Time LoRA fine-tuning through TRL: its start on empty caches and in a second process, and its steps."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness.command import add_contenders, make_parser, positive_int, recording, render_stored
from benchmarks.harness.workers import Pool, retire
from benchmarks.workloads.finetuning import FineTuning
from benchmarks.workloads.models import OTHER_WORKLOADS, WORKLOADS

_TOLERANCE = 0.02  # of the first contender's mean loss
_WORDS_FOR_A_LAYER = 4096  # so that the head of a cut model weighs as it does in the whole one
_OFFLINE = {"HF_HUB_OFFLINE": "1", "UNSLOTH_DISABLE_STATISTICS": "1"}


def main() -> None:
    parser = make_parser("lora", __doc__)
    known = {"qwen3-8b": OTHER_WORKLOADS["qwen3-8b"], "tiny": WORKLOADS["tiny"]}
    add = parser.add_argument
    add("--workload", choices=known, default="qwen3-8b", help="the model")
    add("--layers", type=positive_int, default=8, help="cut it to at most this depth")
    add("--accumulate", type=int, choices=(1, 2, 4), default=1, help="batches that share a step's rows")
    add("--nf4", action="store_true", help="QLoRA: a 4-bit base, through bitsandbytes")
    add("--steps", type=positive_int, default=8, help="timed steps, after the first six")
    add("--starts", type=int, choices=(1, 2), default=2, help="processes for each contender")
    add(
        "--unsloth", type=Path, metavar="FOLDER", help="from `pip install --target`, as it needs an older TRL"
    )
    add_contenders(parser, ["eager", "inductor", "liger", "unsloth", "coda"], ["eager", "unsloth", "coda"])
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)
    if arguments.unsloth and not (arguments.unsloth / "unsloth").is_dir():
        parser.error(f"{arguments.unsloth} has no package named unsloth")

    stock = known[arguments.workload]
    layers = min(stock.layers, arguments.layers)
    words = min(stock.config["vocab_size"], _WORDS_FOR_A_LAYER * layers)
    workload = replace(stock, layers=layers, config=stock.config | {"vocab_size": words})
    case = f"{arguments.workload}, {layers}L" + ", NF4" * arguments.nf4
    with (
        recording("lora", arguments, [case]) as results,
        Pool(arguments.time_limit, arguments.turn_limit) as pool,
    ):
        run = partial(
            FineTuning,
            workload,
            arguments.device,
            pool.scratch / "model",
            arguments.steps,
            arguments.accumulate,
            arguments.nf4,
        )
        (saver := pool.start("saving the model", run, _OFFLINE)).call("save_model")
        retire([saver])
        entries = results.runnable(case)
        for contender, entry in entries.items():
            caches = pool.empty_caches() | _OFFLINE
            packages = arguments.unsloth.resolve() if contender == "unsloth" and arguments.unsloth else None
            for start in ("cold_start_s", "warm_start_s")[: arguments.starts]:
                worker = pool.start(f"{case} / {contender}", run, caches)
                found = worker.call("train", contender, packages)
                retire([worker])
                if not found:
                    entry["failure"] = worker.failure
                    break
                entry[start] = found.pop("start_s")
                expected = next((x["loss"] for x in entries.values() if "loss" in x), found["loss"])
                entry |= found | {"mismatch": not abs(found["loss"] / expected - 1) <= _TOLERANCE}
            results.save()


if __name__ == "__main__":
    main()
