"""A pretrained language model, and padded batches of real text."""

import itertools
import os
import random
from pydoc_data.topics import topics

import torch
import transformers

NAME = os.environ.get("CODA_PRETRAINED_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


def load(device, **settings):
    stock = transformers.AutoModelForCausalLM.from_pretrained(
        NAME, use_cache=False, dtype=torch.float32, **settings
    )
    return stock.to(device).train(), transformers.AutoTokenizer.from_pretrained(NAME)


def padded_texts(tokenizer, sizes, device):
    """A batch for each pair of a count and a length."""
    words, pick = " ".join(topics.values()).split(), random.Random(0)
    for count, longest in sizes:
        starts = pick.sample(range(len(words) - longest), count)
        texts = [" ".join(words[start : start + pick.randint(8, longest)]) for start in starts]
        padding = {"padding": "max_length", "truncation": True, "max_length": longest}
        batch = dict(tokenizer(texts, **padding, return_tensors="pt").to(device))
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        for tensor, dim in itertools.product(batch.values(), (0, 1)):
            torch._dynamo.maybe_mark_dynamic(tensor, dim)
        yield batch


def accumulated(model, call, batches, is_narrow=True):
    """Each batch's loss, and the sum of their gradients."""
    model.zero_grad()
    losses = {}
    for index, batch in enumerate(batches):
        with torch.autocast(batch["labels"].device.type, torch.bfloat16, is_narrow):
            loss = call(batch)
        loss.backward()
        losses[f"loss {index}"] = loss.detach()
    return losses | {name: x.grad for name, x in model.named_parameters()}
