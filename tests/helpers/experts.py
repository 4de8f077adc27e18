"""Mixtures of experts, with a routing that no rounding can change."""

import contextlib

import torch
import torch.nn.functional as F
from agreement import weight
from language_models import causal_model
from torch import nn

EXPERTS, CHOICES, WIDTH, HIDDEN = 8, 2, 128, 96
_SETTINGS = {
    "Qwen3Moe": {"num_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "norm_topk_prob": True},
    "Mixtral": {"num_local_experts": EXPERTS, "intermediate_size": HIDDEN},
    "Olmoe": {"num_experts": EXPERTS, "intermediate_size": HIDDEN},
    "GptOss": {"num_local_experts": EXPERTS, "intermediate_size": HIDDEN, "attn_implementation": "eager"},
    "DeepseekV3": {
        **{"n_routed_experts": EXPERTS, "moe_intermediate_size": HIDDEN, "first_k_dense_replace": 0},
        **{"n_group": 2, "topk_group": 2, "num_key_value_heads": 4, "head_dim": 16},
        **{"q_lora_rank": 64, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16},
        "v_head_dim": 32,
    },
}
FAMILIES = list(_SETTINGS)


def stock_model(family, **changes):
    settings = {"num_hidden_layers": 1, "num_experts_per_tok": CHOICES} | _SETTINGS.get(family, {})
    return causal_model(family, **settings | changes)


def routers(model):
    return [module for module in model.modules() if type(module).__name__.endswith("Router")]


def _follow_the_tokens(router, inputs, outputs):
    chosen = router.chosen.flatten(0, -2)
    scores = outputs[0].float().softmax(-1).gather(1, chosen.clamp(max=EXPERTS - 1))
    scores = scores / scores.sum(-1, keepdim=True) if router.normalises else scores
    return outputs[0], scores.to(outputs[1].dtype), chosen


class Routed(nn.Module):
    """A stock model's loss, where the caller says which experts each token gets."""

    def __init__(self, model, normalises=True):
        super().__init__()
        self.model = model
        for router in routers(model):
            router.normalises = normalises
            router.register_forward_hook(_follow_the_tokens)
        for module in model.modules():
            if hasattr(module, "_is_expert_parallel"):  # which then expects experts that another rank holds
                module._is_expert_parallel = True

    def forward(self, ids, chosen=None):
        if chosen is None:
            chosen = (ids[..., None] + 3 * torch.arange(CHOICES, device=ids.device)) % EXPERTS
        for router in routers(self.model):
            router.chosen = chosen
        return self.model(input_ids=ids, labels=ids).loss


def routing(name, tokens):
    """Experts [tokens, CHOICES]. The number `EXPERTS` marks one that another rank holds."""
    chosen = torch.randint(EXPERTS, (tokens, CHOICES))
    if name == "one takes all":
        chosen[:] = 5
    elif name == "none and one":
        chosen = chosen.clamp(3, 5)
        chosen[0] = torch.tensor([0, 7])
    elif name == "some elsewhere":
        chosen[torch.rand(chosen.shape) < 0.6] = EXPERTS
    return chosen


ROUTINGS = ("even", "one takes all", "none and one", "some elsewhere")


@contextlib.contextmanager
def empty_is_nan():
    """Torch then fills what it leaves uninitialised with NaN."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


class SortedTokens(nn.Module):
    """Three grouped GEMMs on sorted tokens, as torchtitan has them."""

    def __init__(self, combine="scatter_add", weigh_first=False, hidden=HIDDEN):
        super().__init__()
        self.combine, self.weigh_first = combine, weigh_first
        self.router = nn.Parameter(weight(EXPERTS, WIDTH))
        sizes = (hidden, WIDTH), (hidden, WIDTH), (WIDTH, hidden)
        self.gate, self.up, self.down = (
            nn.Parameter(weight(EXPERTS * rows, columns).unflatten(0, (EXPERTS, rows)))
            for rows, columns in sizes
        )

    def forward(self, x, chosen):
        by_token = F.linear(x, self.router).float().sigmoid().gather(1, chosen)
        order = chosen.flatten().argsort(stable=True)
        counts = (chosen.flatten()[:, None] == torch.arange(EXPERTS, device=x.device)).sum(0)
        offsets, scores = counts.cumsum(0, dtype=torch.int32), by_token.flatten()[order, None]
        index = (order // CHOICES)[:, None].expand(-1, WIDTH)
        dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype

        def project(rows, weights):
            return F.grouped_mm(rows.to(dtype), weights.to(dtype).mT, offs=offsets)

        rows = x.gather(0, index)
        rows = (rows.float() * scores).to(x.dtype) if self.weigh_first else rows
        rows = project(F.silu(project(rows, self.gate)) * project(rows, self.up), self.down)
        if self.combine == "weigh last":
            unsorted = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, (-1, CHOICES))
            return x + (unsorted * by_token[..., None]).sum(1).to(x.dtype)
        rows = (rows if self.weigh_first else rows.float() * scores).to(x.dtype)
        if self.combine == "scatter_add":
            return x.scatter_add(0, index, rows)
        if self.combine == "index_add":
            return x.index_add(0, order // CHOICES, rows)
        unsorted = torch.zeros_like(rows)
        unsorted[order] = rows
        return x + unsorted.unflatten(0, (-1, CHOICES)).sum(1)
