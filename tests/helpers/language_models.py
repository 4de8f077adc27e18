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

    def forward(self, tokens):
        output = self.model(input_ids=tokens, labels=tokens)
        return (output.loss, output.logits) if self.with_logits else output.loss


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
    config = getattr(transformers, f"{family}Config")(**(settings | changes))
    return transformers.AutoModelForCausalLM.from_config(config)


def tokens(batch=2, sequence=72, vocabulary=VOCABULARY):
    return torch.randint(vocabulary, (batch, sequence))


def predictable_tokens(batch=2, sequence=24, kinds=24):
    """Each token follows from the one before it."""
    return 3 + (torch.randint(kinds, (batch, 1)) + 7 * torch.arange(sequence)) % kinds


def with_outlier_tokens(model):
    """The weights with which two tokens put a few huge elements into the stream, as in large models."""
    changed = copy.deepcopy(model)
    with torch.no_grad():
        table = changed.model.get_input_embeddings().weight
        table[[3, 10], :3] = table.std() * torch.tensor([300.0, -100.0, 50.0])
    return changed.state_dict()
