"""Tiny stock transformers models."""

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
