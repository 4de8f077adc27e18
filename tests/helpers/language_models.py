"""Tiny stock transformers models."""

import copy

import torch
import transformers
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

LAYERS = 2
VOCABULARY = 1000
# transformers builds no mask for an attention function that it does not know.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


class Loss(nn.Module):
    def __init__(self, model, with_logits=False):
        super().__init__()
        self.model, self.with_logits = model, with_logits

    def forward(self, batch):
        output = self.model(**(batch if isinstance(batch, dict) else {"input_ids": batch, "labels": batch}))
        return (output.loss, output.logits) if self.with_logits else output.loss


def builds_masks_that_hide_nothing():
    """Some releases of transformers do that for an encoder without padding, while it is compiled."""
    from transformers.masking_utils import create_bidirectional_mask

    config = transformers.BertConfig(attn_implementation="sdpa")
    build = torch.compile(lambda x: create_bidirectional_mask(config, x, None), backend="eager")
    return build(torch.zeros(2, 4, 8)) is not None


def causal_model(family, **changes):
    settings = {
        "hidden_size": 128,
        "intermediate_size": 448,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "vocab_size": VOCABULARY,
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
        "use_cache": False,
        "initializer_range": 0.05,
        "attn_implementation": "unmasked",
    }
    if family == "Gemma2":  # sdpa has no softcap: transformers 5.17 ignores it, and later releases raise
        settings["attn_logit_softcapping"] = None
    config = getattr(transformers, f"{family}Config")(**(settings | changes))
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(batch=2, sequence=72, vocabulary=VOCABULARY):
    return torch.randint(vocabulary, (batch, sequence))


def padded(ids, where="right"):
    """A batch whose first row is whole, and whose others have from a sixth to half of their tokens."""
    batch, length = ids.shape
    lengths = torch.randint(length // 6, length // 2, (batch, 1)).index_fill(0, torch.tensor(0), length)
    right = torch.arange(length) < lengths
    holes = (torch.rand(batch, length) < 0.7).index_fill(1, torch.tensor(0), True)
    mask = {"right": right, "left": right.flip(1), "holes": holes, "nowhere": torch.ones_like(right)}[where]
    # A label is predicted from the position before it, which must be a token too.
    labels = ids.masked_fill(~(mask & mask.roll(1, 1)), -100)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}


def packed(ids):
    """Each row holds several documents, which only their positions tell apart."""
    steps = torch.arange(ids.shape[1])
    starts = (steps * (torch.rand(ids.shape) < 4 / len(steps))).cummax(1).values
    return {"input_ids": ids, "position_ids": steps - starts, "labels": ids}


def predictable_tokens(batch=2, sequence=24, kinds=24):
    """Each token follows from the one before it."""
    return 3 + (torch.randint(kinds, (batch, 1)) + 7 * torch.arange(sequence)) % kinds


def with_outlier_tokens(model):
    """The weights with which three tokens put a few huge elements into the stream, as in large models."""
    changed = copy.deepcopy(model)
    with torch.no_grad():
        table = changed.model.get_input_embeddings().weight
        # A rounding's relative size depends on where in an octave the number lies, so they spread over one.
        sizes = 2 ** (torch.arange(3)[:, None] / 3)
        table[[3, 10, 17], :3] = table.std() * sizes * torch.tensor([300.0, -100.0, 50.0])
    return changed.state_dict()
