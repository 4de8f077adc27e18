"""Stand-ins for the Hub kernels of transformers, loaded through the real `kernels` package."""

import contextlib
import dataclasses
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

calls = []


@torch.library.custom_op("hub_stand_in::kernel", mutates_args=())
def kernel(x: Tensor, name: str) -> Tensor:
    """A copy that no rule can see through."""
    calls.append(name)
    return x.clone()


kernel.register_fake(lambda x, name: torch.empty_like(x))
kernel.register_autograd(lambda context, gradient: (gradient, None))


class Norm(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        normed = F.rms_norm(kernel(x, "norm").float(), x.shape[-1:], eps=self.variance_epsilon)
        return self.weight * normed.to(x.dtype)


class Silu(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return F.silu(kernel(x, "silu"))


class Rope(nn.Module):
    can_torch_compile = True

    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        def rotated(x):
            first, second = x.chunk(2, -1)
            return x * cos.unsqueeze(unsqueeze_dim) + torch.cat([-second, first], -1) * sin.unsqueeze(
                unsqueeze_dim
            )

        return rotated(kernel(q, "rope")), rotated(kernel(k, "rope"))


@dataclasses.dataclass(frozen=True)
class Repository:
    layer: type

    def load(self):
        return self.layer


@contextlib.contextmanager
def as_defaults(device, **layers):
    """Meanwhile `from_pretrained` takes these kernels, and no others, without being asked."""
    import kernels
    from transformers.integrations import hub_kernels

    layers = {"RMSNorm": Norm, "SiLU": Silu, "rotary_pos_emb": Rope} | layers
    mapping = {name: {device: Repository(layer)} for name, layer in layers.items()}
    calls.clear()
    with (
        mock.patch.object(hub_kernels, "_KERNEL_MAPPING_CACHE", mapping),
        kernels.use_kernel_mapping(mapping, inherit_mapping=False),
    ):
        yield
