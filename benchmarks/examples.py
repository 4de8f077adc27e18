"""Time the examples, forward and backward: from plain PyTorch, and with their own epilogues."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.harness import training
from benchmarks.harness.command import make_parser, positive_int, recording, render_stored
from benchmarks.harness.compilers import WITH_EPILOGUE
from benchmarks.harness.trainer import Problem
from examples import retrieval, siglip

Drawn = tuple[list[Tensor], tuple[Tensor, ...]]  # weights, and other inputs


def _mask(texts: int, length: int) -> Tensor:
    return torch.arange(length) < torch.randint(length // 2, length + 1, (texts, 1))


def _pairs(batch: int) -> Drawn:
    return [*torch.empty(2, 64 * batch, 768).bfloat16(), torch.empty(()), torch.empty(())], ()


def _queries(batch: int) -> Drawn:
    sizes = (batch, 32, 128), (2 * batch, 192, 128)
    return [torch.empty(size).bfloat16() for size in sizes], (_mask(2 * batch, 192),)


def _texts(batch: int) -> Drawn:
    texts = max(batch // 4, 2)
    sizes = (texts, 256, 768), (30522, 768), (30522,)
    return [torch.empty(size).bfloat16() for size in sizes], (_mask(texts, 256),)


def _ranking_loss(scores: Tensor) -> Tensor:
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


Function = Callable[..., Tensor]
# How inputs are drawn, the plain form, the one with an epilogue, and the loss of their result.
EXAMPLES: dict[str, tuple[Callable[[int], Drawn], Function, Function, Function]] = {
    "siglip": (_pairs, siglip.plain_loss, siglip.EpilogueLoss.apply, torch.sum),
    "colbert": (_queries, retrieval.plain_max_sim, retrieval.max_sim, _ranking_loss),
    "splade": (_texts, retrieval.plain_pooling, retrieval.pooling, lambda x: x.float().square().mean()),
}


def build_problem(name: str, batch: int, contender: str, device: str) -> Problem:
    draw, plain, own, loss = EXAMPLES[name]
    with torch.device(device):
        weights, inputs = draw(batch)
    model, function = nn.ParameterList(weights), own if contender == WITH_EPILOGUE else plain
    return Problem(model, lambda *given: (loss(function(*given)),), (*model, *inputs))


def main() -> None:
    parser = make_parser("examples", __doc__)
    parser.add_argument(
        "--examples", nargs="+", choices=EXAMPLES, default=list(EXAMPLES), help="all by default"
    )
    parser.add_argument(
        "--batch",
        type=positive_int,
        default=256,
        help="ColBERT's queries, against twice as many documents; SigLIP has 64 times as many pairs, "
        "and SPLADE a quarter as many texts",
    )
    training.add_arguments(parser, ["inductor", "coda", WITH_EPILOGUE])
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    builders = {name: partial(build_problem, name, arguments.batch) for name in arguments.examples}
    with recording("examples", arguments, builders) as results:
        for name in builders.keys() - {"siglip"}:
            for entry in results.runnable(name).values():
                entry["has_router"] = True  # as there, a rounding can change a choice
        training.run(builders, arguments, results)


if __name__ == "__main__":
    main()
