"""Fine-tune a pretrained model through Trainer on padded text, and compare each contender's losses."""

from __future__ import annotations

import argparse
import random
import tempfile
from contextlib import ExitStack
from typing import Any

import torch

import coda_compile
from benchmarks.harness.command import add_contenders, make_parser, positive_int, recording, render_stored
from benchmarks.harness.compilers import QuickProducts, strict_options
from benchmarks.workloads.finetuning import nf4_config
from benchmarks.workloads.text import add_model_and_text, read_paragraphs

CONTENDERS = ("float32", "eager", "inductor", "coda")

_TOLERANCE = 0.02  # of eager's loss, at any step


def _dataset(paragraphs: list[str], arguments: argparse.Namespace) -> list[dict[str, torch.Tensor]]:
    """Every row is padded to one length, so that one compile serves all steps."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(arguments.model, padding_side="right")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    rows = tokenizer(
        paragraphs, padding="max_length", truncation=True, max_length=arguments.sequence, return_tensors="pt"
    )
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        for ids, mask in zip(rows.input_ids, rows.attention_mask)
    ]


def _model(contender: str, arguments: argparse.Namespace) -> Any:
    from transformers import AutoModelForCausalLM

    if not arguments.nf4:
        return AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    import peft

    four_bits = nf4_config(torch.float32 if contender == "float32" else torch.bfloat16)
    base = AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=torch.float32, device_map=arguments.device, quantization_config=four_bits
    )
    torch.manual_seed(0)
    return peft.get_peft_model(
        base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    )


def _losses(contender: str, dataset: Any, arguments: argparse.Namespace) -> list[float]:
    """The Trainer recipe of the docs. Every contender but float32 has `bf16=True`."""
    from accelerate.state import AcceleratorState
    from transformers import Trainer, TrainingArguments

    model = _model(contender, arguments)
    with ExitStack() as undo:
        undo.callback(AcceleratorState._reset_state, reset_partial_state=True)
        undo.callback(torch.compiler.reset)
        if contender == "coda" and arguments.nf4:  # Trainer refuses to compile a quantised model itself
            coda_compile.prepare(model, strict_options(arguments.device))
        elif contender == "coda":
            coda_compile.enable(strict_options(arguments.device))
            undo.callback(coda_compile.disable)
            coda_compile.drop_logits(model)
        if contender == "eager" and arguments.device == "cpu":
            undo.enter_context(QuickProducts())
        settings = TrainingArguments(
            undo.enter_context(tempfile.TemporaryDirectory()),
            use_cpu=arguments.device == "cpu",
            bf16=contender != "float32",
            tf32=False,
            torch_compile=contender in ("inductor", "coda") and not arguments.nf4,
            max_steps=arguments.steps,
            per_device_train_batch_size=arguments.batch,
            logging_steps=1,
            logging_nan_inf_filter=False,
            save_strategy="no",
            disable_tqdm=True,
        )
        trainer = Trainer(model, settings, train_dataset=dataset)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def main() -> None:
    parser = make_parser("finetune", __doc__)
    add_model_and_text(parser)
    add = parser.add_argument
    add("--steps", type=positive_int, default=100, help="optimizer steps")
    add("--batch", type=positive_int, default=16, help="paragraphs per step")
    add("--sequence", type=positive_int, default=256, help="the length to which each is padded")
    add("--nf4", action="store_true", help="QLoRA: train adapters on a 4-bit base, through bitsandbytes")
    add_contenders(parser, CONTENDERS, default=["float32", "eager", "coda"])
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)
    if arguments.nf4 and "inductor" in arguments.contenders:
        parser.error("--nf4 has no inductor contender")

    paragraphs = read_paragraphs(arguments.text)
    if len(paragraphs) < arguments.batch:
        parser.error(f"the text has {len(paragraphs)} paragraphs, but one step takes {arguments.batch}")
    steps = min(arguments.steps, len(paragraphs) // arguments.batch)
    dataset = _dataset(random.Random(0).sample(paragraphs, steps * arguments.batch), arguments)
    padding = 1 - torch.stack([row["attention_mask"] for row in dataset]).float().mean()
    case = f"{arguments.model}, {arguments.batch} x {arguments.sequence}, {padding:.0%} padding"
    case += ", NF4" * arguments.nf4
    # Eager comes first, since the others are checked against it.
    arguments.contenders = list(dict.fromkeys(["eager", *arguments.contenders]))
    with recording("finetune", arguments, [case]) as results:
        entries = results.cases[case]
        for contender, entry in entries.items():
            entry["losses"] = _losses(contender, dataset, arguments)
            errors = (torch.tensor(entry["losses"]) / torch.tensor(entries["eager"]["losses"]) - 1).abs()
            # The float32 run only shows how much bfloat16 itself changes.
            entry["mismatch"] = contender != "float32" and not errors.max() <= _TOLERANCE
            results.save()


if __name__ == "__main__":
    main()
