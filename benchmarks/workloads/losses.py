"""Steps with the losses of post-training, computed from a language model's logits."""

from __future__ import annotations

import importlib
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.harness.trainer import Problem

_TEMPERATURE, _ENTROPY_BONUS = 0.7, 0.01


def policy_gradient(model: Any, ids: Tensor) -> Problem:
    """As in GRPO: each token's log-probability times an advantage, with a bonus for entropy."""

    def loss(ids: Tensor, advantages: Tensor) -> tuple[Tensor]:
        log_p = (model(ids).logits.float() / _TEMPERATURE).log_softmax(-1)
        chosen = log_p.gather(-1, ids.unsqueeze(-1)).squeeze(-1)
        entropy = -(log_p.exp() * log_p).sum(-1)
        return (-((chosen - chosen.detach()).exp() * advantages + _ENTROPY_BONUS * entropy).mean(),)

    return Problem(model, loss, (ids, ids % 3 - 1))


def distillation(model: Any, ids: Tensor) -> Problem:
    """Forward KL to a teacher, of which only the head runs."""

    def loss(ids: Tensor, stream: Tensor, head: Tensor) -> tuple[Tensor]:
        student, teacher = (x.float().log_softmax(-1) for x in (model(ids).logits, F.linear(stream, head)))
        return (F.kl_div(student, teacher, log_target=True, reduction="sum") / ids.numel(),)

    vocabulary, width = model.get_output_embeddings().weight.shape
    teacher = torch.randn(*ids.shape, width), 0.02 * torch.randn(vocabulary, width)
    return Problem(model, loss, (ids, *(x.to(ids.device, torch.bfloat16) for x in teacher)))


def _liger_policy_gradient(model: Any, ids: Tensor) -> Problem:
    """Liger's has no entropy term, and one advantage for each sequence."""
    settings = {"beta": 0.0, "use_ref_model": False, "loss_type": "bnpo", "temperature": _TEMPERATURE}
    chunked = importlib.import_module("liger_kernel.chunked_loss").LigerFusedLinearGRPOLoss(**settings)

    def loss(ids: Tensor, mask: Tensor, advantages: Tensor) -> tuple[Tensor]:
        return (chunked(model.model(ids).last_hidden_state, model.lm_head.weight, ids, mask, advantages)[0],)

    return Problem(model, loss, (ids, torch.ones_like(ids), (ids[:, 0] % 3 - 1).float()))


def _liger_distillation(model: Any, ids: Tensor) -> Problem:
    """Its Jensen-Shannon loss is the forward KL at a beta of 0."""
    settings = {"beta": 0.0, "weight_hard_loss": 0.0, "weight_soft_loss": 1.0}
    chunked = importlib.import_module("liger_kernel.chunked_loss").LigerFusedLinearJSDLoss(**settings)

    def loss(ids: Tensor, stream: Tensor, head: Tensor) -> tuple[Tensor]:
        own = model.model(ids).last_hidden_state.flatten(0, 1)
        return (chunked(own, model.lm_head.weight, stream.flatten(0, 1), head, ids.flatten()),)

    return replace(distillation(model, ids), forward=loss)


BY_NAME = {"grpo": policy_gradient, "kl": distillation}
LIGER_BY_NAME = {"grpo": _liger_policy_gradient, "kl": _liger_distillation}
