"""Time torchtitan's Llama 3 over accumulated batches: as it comes, and with each block compiled.

"eager" is its default: a few small compiled regions, and wgrads that add into `.grad`. Weights are bfloat16
and gradients float32, as under its FSDP2. The vocabulary is cut in proportion to the layers.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.harness import training
from benchmarks.harness.command import make_parser, positive_int, recording, render_stored
from benchmarks.harness.trainer import Problem

_BATCHES = 4


class Accumulated(Problem):
    def step(self) -> tuple[Tensor, ...]:
        losses = []
        for ids in self.inputs:
            (loss,) = self.forward(ids)
            loss.backward()
            losses.append(loss.detach())
        return (torch.stack(losses).mean(),)


def _recipe() -> dict[str, Any]:
    """The names that the manual's recipe defines."""
    page, names = Path(__file__).parents[1] / "docs/recipes.md", {"__name__": __name__}
    exec(re.findall(r"## torchtitan.*?```python\n(.*?)```", page.read_text(), re.S)[0], names)
    return names


def _model(flavor: str, layers: int, tokens: int, contender: str) -> Any:
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.config.transform import convert_config_type
    from torchtitan.distributed.local_compile import apply_local_compile
    from torchtitan.models.common import Linear
    from torchtitan.models.common.attention import InnerAttention
    from torchtitan.models.llama3.flavors import build_model_config

    class Causal(InnerAttention):
        """The same kernel for every contender."""

        @dataclass(kw_only=True, slots=True)
        class Config(InnerAttention.Config):
            pass

        def __init__(self, config: Config) -> None:
            super().__init__()

        def forward(self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, **unused: Any) -> Tensor:
            q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
            heads = nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=True, scale=scale, enable_gqa=True
            )
            return heads.squeeze(0).transpose(0, 1)

    config = build_model_config(flavor, parallelism=ParallelismConfig(), seq_len=tokens)
    config.vocab_size = config.vocab_size * min(layers, len(config.layers)) // len(config.layers) // 128 * 128
    config.tok_embeddings.num_embeddings = config.lm_head.out_features = config.vocab_size
    config.layers = config.layers[:layers]
    for layer in config.layers:
        layer.attention.inner_attention = Causal.Config()
        for _, linear, _, _ in layer.traverse(Linear.Config):
            linear.inplace_wgrad_accum = contender == "eager"
        if contender.startswith("coda"):
            layer.attention.rope = convert_config_type(layer.attention.rope, _recipe()["PlainRoPE"])
    apply_local_compile(config.local_compile_regions if contender == "eager" else ["loss"])
    return config.build()


def build_problem(flavor: str, layers: int, tokens: int, contender: str, device: str) -> Problem:
    from torchtitan.components.loss import cross_entropy_loss

    with torch.device(device):
        model, positions = _model(flavor, layers, tokens, contender), torch.arange(tokens)
    for weight in model.parameters():
        weight.data = weight.data.bfloat16()
        # The CPU has no GEMM that widens its result, which torchtitan's own wgrad needs.
        weight.grad_dtype = torch.float32 if device == "cuda" else torch.bfloat16

    def loss(ids: Tensor) -> tuple[Tensor, ...]:
        return (cross_entropy_loss(model(ids, positions), ids.roll(-1)) / tokens,)

    drawn = torch.randint(
        model.config.vocab_size, (_BATCHES, tokens), generator=torch.Generator().manual_seed(0)
    )
    return Accumulated(model, loss, tuple(drawn.to(device)), blocks=tuple(model.layers.values()))


def main() -> None:
    parser = make_parser("titan", __doc__)
    parser.add_argument("--flavors", nargs="+", default=["1B", "8B"], help="of torchtitan's Llama 3")
    parser.add_argument("--layers", type=positive_int, default=4, help="cut every model to this depth")
    parser.add_argument("--tokens", type=positive_int, default=8192, help="in each batch")
    training.add_arguments(parser, ["eager", "inductor", "coda"])
    arguments = parser.parse_args()
    if arguments.render:
        return render_stored(arguments)

    layers, tokens = arguments.layers, arguments.tokens
    builders = {
        f"{flavor}, {layers}L, {_BATCHES} x {tokens}": partial(build_problem, flavor, layers, tokens)
        for flavor in arguments.flavors
    }
    with recording("titan", arguments, builders) as results:
        training.run(builders, arguments, results)


if __name__ == "__main__":
    main()
