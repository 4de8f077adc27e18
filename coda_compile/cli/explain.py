"""`explain MODEL`: the plan for an H100, from any machine, without a model's weights."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from coda_compile.api.explaining import explain_without_running
from coda_compile.cli.loading import UsageError, load


def run(model: str, batch: int, sequence: int, html: str | None) -> None:
    function, inputs = _from_factory(model) if ".py:" in model else _from_transformers(model, batch, sequence)
    report = explain_without_running(function, {"coda.target": "reference"})(*inputs)
    print(report)
    if html:
        try:
            report.save(html)
        except OSError as error:
            raise UsageError(str(error)) from error


def _from_factory(reference: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    made = load(reference)()
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[1], (tuple, list))):
        raise UsageError(f"{reference} must return (model, inputs), with the inputs in a tuple")
    return made[0], tuple(made[1])


def _from_transformers(name: str, batch: int, sequence: int) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if not importlib.util.find_spec("transformers"):
        raise UsageError("a Hugging Face model needs transformers: pip install transformers")
    import transformers

    try:
        config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"cannot build a causal language model from {name}: {str(error).splitlines()[0]}"
        ) from error
    # Memory that is never touched costs nothing.
    model.to_empty(device="cpu").train().tie_weights()
    model.loss_type = "ForCausalLM"
    sequence = min(sequence, getattr(config, "max_position_embeddings", sequence))
    return lambda tokens: model(input_ids=tokens, labels=tokens).loss, (
        torch.zeros(batch, sequence, dtype=torch.long),
    )
