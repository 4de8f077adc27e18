"""Time one GEMM on an idle GPU, and while other streams hold a few of its SMs, as NCCL's kernels do."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from benchmarks.harness.command import add_contenders, make_parser, positive_int, recording, render_stored
from benchmarks.harness.compilers import spin
from benchmarks.harness.kernel_runner import TOLERANCE, Launch, elapsed_ms, relative_error
from benchmarks.workloads.kernel_rows import ROWS, Size

CONTENDERS = ("cublas", "coda")

# Short bursts with pauses: on a throttled card, the SMs that are left would get a higher clock.
_UNTIMED, _TIMED = 5, 20
_PAUSE_S = 0.2
_CYCLES_PER_S = 2e9


def _bind(contender: str, x: torch.Tensor, weight: torch.Tensor) -> tuple[Launch, Callable[[], torch.Tensor]]:
    """The launch alone, and a call that returns the product."""
    if contender == "cublas":
        product = x.new_empty(len(x), len(weight))
        return lambda: torch.mm(x, weight.T, out=product), lambda: x @ weight.T

    from benchmarks.harness.standalone import fuse

    fused = fuse(ROWS["up"].function, x, weight)
    return fused.bind(x, weight), lambda: fused(x, weight)[0]


@contextmanager
def _holding(streams: list[torch.cuda.Stream]) -> Iterator[None]:
    """A kernel of one block spins on each stream for the length of a pause."""
    for stream in streams:
        with torch.cuda.stream(stream):
            spin(int(_PAUSE_S * _CYCLES_PER_S))
    yield
    for stream in streams:
        stream.synchronize()


def _burst_ms(launch: Launch, streams: list[torch.cuda.Stream], device: str) -> float | None:
    """None if an SM was let go before the burst ended."""
    time.sleep(_PAUSE_S)
    with _holding(streams):
        ms = elapsed_ms(launch, _UNTIMED, _TIMED, device)
        return None if any(stream.query() for stream in streams) else ms


def main() -> None:
    parser = make_parser("busy", __doc__)
    add = parser.add_argument
    add(
        "--shape",
        nargs=3,
        type=positive_int,
        default=[8192, 4096, 4096],
        metavar=("M", "N", "K"),
        help="GEMM",
    )
    add("--held", type=positive_int, default=4, help="SMs to hold; on the CPU nothing is held")
    add_contenders(parser, CONTENDERS, default=CONTENDERS)
    parser.set_defaults(rounds=9)
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    (m, n, k), device = arguments.shape, arguments.device
    idle, held = "idle", f"{arguments.held} SMs held"
    with recording("busy", arguments, [idle, held]) as results:
        x, weight = ROWS["up"].draw_inputs(Size(m, k, n, 0), device)
        expected = x.float() @ weight.float().T
        streams = {idle: [], held: [torch.cuda.Stream() for _ in range(arguments.held) if device == "cuda"]}
        turns = []
        for contender in results.runnable(idle):
            launch, product = _bind(contender, x, weight)
            for case in idle, held:
                with _holding(streams[case]):
                    launch()
                    error = relative_error(product(), expected)
                entry = results.cases[case][contender]
                entry.update(error=error, mismatch=error > TOLERANCE, times_ms=[])
                turns.append((entry, launch, streams[case]))
        for _ in range(arguments.rounds):
            for entry, launch, own in random.sample(turns, len(turns)):
                if ms := _burst_ms(launch, own, device):
                    entry["times_ms"].append(ms)
        for entry, _, _ in turns:
            if entry["times_ms"]:
                entry["ms"] = statistics.median(entry["times_ms"])
            else:
                entry["failure"] = "The SMs were let go before the GEMMs ended; try a smaller --shape."


if __name__ == "__main__":
    main()
