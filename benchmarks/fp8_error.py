"""How far each FP8 recipe's gradient is from float32's, on a pretrained model and real text."""

from __future__ import annotations

import argparse
import random
from contextlib import nullcontext

import torch

from benchmarks.harness.command import add_contenders, make_parser, positive_int, recording, render_stored
from benchmarks.harness.compilers import FP8, QuickProducts, convert_for, fp8_options, strict_options
from benchmarks.workloads.text import add_model_and_text, read_paragraphs


def _gradients(contender: str, batches: torch.Tensor, arguments: argparse.Namespace) -> list[torch.Tensor]:
    """For each batch, those of all weights as one vector."""
    from transformers import AutoModelForCausalLM

    device = arguments.device
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16, use_cache=False)
    model.to(device, torch.float32 if contender == "float32" else torch.bfloat16)
    convert_for(contender, model, device)

    def loss(ids: torch.Tensor) -> torch.Tensor:
        return model(input_ids=ids, labels=ids).loss

    if contender.startswith("coda"):
        # So that the layers of a small model are FP8 too.
        options = strict_options(device) | fp8_options(contender) | {"coda.min_rows": 0}
        loss = torch.compile(loss, backend="coda", options=options)  # type: ignore[assignment]
    found = []
    for ids in batches.to(device):
        with QuickProducts() if (contender, device) == ("eager", "cpu") else nullcontext():
            gradients = torch.autograd.grad(loss(ids), list(model.parameters()))
        found.append(torch.cat([gradient.flatten() for gradient in gradients]).cpu())
    return found


def _distance(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return float((actual - exact).square().sum().sqrt() / exact.square().sum().sqrt())


def main() -> None:
    parser = make_parser("fp8_error", __doc__)
    add_model_and_text(parser)
    add = parser.add_argument
    add("--batches", type=positive_int, default=8, help="each gets a gradient of its own")
    add("--batch", type=positive_int, default=2, help="sequences in each")
    add("--sequence", type=positive_int, default=256, help="their length")
    add_contenders(parser, ["eager", *FP8], default=["eager", *FP8])
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    from transformers import AutoTokenizer

    paragraphs = read_paragraphs(arguments.text)
    random.Random(0).shuffle(paragraphs)
    ids = torch.tensor(
        AutoTokenizer.from_pretrained(arguments.model)("\n\n".join(paragraphs), verbose=False).input_ids
    )
    sizes = torch.Size([arguments.batches, arguments.batch, arguments.sequence])
    if len(ids) < sizes.numel():
        parser.error(f"the text has {len(ids):,} tokens, but these batches take {sizes.numel():,}")
    batches = ids[: sizes.numel()].view(sizes)
    case = f"{arguments.model}, {arguments.batches} batches of {arguments.batch} x {arguments.sequence}"
    with recording("fp8_error", arguments, [case]) as results:
        exact = _gradients("float32", batches, arguments)
        for contender, entry in results.runnable(case).items():
            entry["errors"] = list(map(_distance, _gradients(contender, batches, arguments), exact))
            print(f"{contender}: {' '.join(f'{error:.3f}' for error in entry['errors'])}", flush=True)
            results.save()


if __name__ == "__main__":
    main()
