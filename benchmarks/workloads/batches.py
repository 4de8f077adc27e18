"""Random batches in the shapes that real data has. Every process draws the same ones."""

from __future__ import annotations

import torch
from torch import Tensor

Batch = dict[str, Tensor]

_IGNORED = -100
LONGEST_DOCUMENT = 2048
_PROMPT_SHARE = 0.4
_MASKED_SHARE = 0.15


def _document_length(generator: torch.Generator, sequence: int) -> int:
    """Log-normal with a median of 400, as in instruction data, and scaled down for shorter sequences."""
    length = int(torch.empty(1).log_normal_(6.0, 0.8, generator=generator).clamp(16, LONGEST_DOCUMENT))
    return max(1, length * min(sequence, LONGEST_DOCUMENT) // LONGEST_DOCUMENT)


def _positions_in_documents(generator: torch.Generator, sequence: int) -> Tensor:
    positions: list[int] = []
    while len(positions) < sequence:
        positions += range(_document_length(generator, sequence))
    return torch.tensor(positions[:sequence])


def text(vocabulary: int, batch: int, sequence: int, setup: str, predicts_all: bool) -> Batch:
    """Padded rows have from an eighth of the length to all of it, so 44% of the batch is padding."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (batch, sequence), generator=generator)
    inputs = {"input_ids": ids, "labels": ids}
    if not predicts_all:
        inputs["labels"] = ids.masked_fill(
            torch.rand(ids.shape, generator=generator) > _MASKED_SHARE, _IGNORED
        )
    if setup.startswith("padded"):
        is_token = torch.arange(sequence) < torch.linspace(sequence / 8, sequence, batch)[:, None]
        inputs |= {"attention_mask": is_token.long(), "labels": inputs["labels"].where(is_token, _IGNORED)}
    if setup == "packed":
        inputs["position_ids"] = torch.stack([_positions_in_documents(generator, sequence) for _ in ids])
    return inputs


def images(size: int, classes: int, batch: int) -> Batch:
    pixels = torch.randn(batch, 3, size, size, generator=torch.Generator().manual_seed(0))
    return {"pixel_values": pixels.bfloat16(), "labels": torch.arange(batch) % classes}


def instructions(vocabulary: int, batch: int, sequence: int, count: int) -> list[Batch]:
    """Each batch is padded on the right to its longest document. Prompts have no labels."""
    generator = torch.Generator().manual_seed(0)
    # Two more for the tokens that start and end a document.
    lengths = torch.tensor([_document_length(generator, sequence) + 2 for _ in range(count * batch)])
    batches = []
    for own in lengths.view(count, batch, 1):
        columns = torch.arange(int(own.max()))
        ids = torch.randint(vocabulary, (batch, len(columns)), generator=generator)
        is_token, is_answer = columns < own, columns >= _PROMPT_SHARE * own
        labels = ids.where(is_token & is_answer, _IGNORED)
        batches.append({"input_ids": ids * is_token, "attention_mask": is_token.long(), "labels": labels})
    return batches


def completions(vocabulary: int, count: int, sequence: int) -> list[dict[str, list[int]]]:
    """The same documents as rows of a data set, for a trainer that pads them itself."""
    generator = torch.Generator().manual_seed(0)
    lengths = [min(_document_length(generator, sequence) + 2, sequence) for _ in range(count)]
    return [
        {
            "input_ids": torch.randint(3, vocabulary, (length,), generator=generator).tolist(),
            "completion_mask": [int(place >= _PROMPT_SHARE * length) for place in range(length)],
        }
        for length in lengths
    ]


def on_device(batch: Batch, device: str) -> Batch:
    """A tensor under two names stays one tensor."""
    moved = {tensor: tensor.to(device) for tensor in batch.values()}
    return {name: moved[tensor] for name, tensor in batch.items()}
