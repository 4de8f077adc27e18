"""Models and operator samples that no rule was written for."""

import contextlib
import copy
import math

import pytest
import torch
import transformers
from agreement import Errors, check, fusions, options_for, recording, trained
from language_models import Loss, predictable_tokens, with_outlier_tokens
from torch.utils._pytree import tree_leaves, tree_map_only

pytest.importorskip("expecttest")  # torch's operator database imports it
from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.usefixtures("without_codegen")
ARCHITECTURES = [
    "apertus",
    "arcee",
    "biogpt",
    "bitnet",
    "bloom",
    "codegen",
    "cohere",
    "cohere2",
    "ernie4_5",
    "exaone4",
    "falcon",
    "gemma",
    "glm",
    "glm4",
    "gpt_bigcode",
    "gptj",
    "helium",
    "hunyuan_v1_dense",
    "lfm2",
    "ministral",
    "mpt",
    "nemotron",
    "olmo",
    "olmo3",
    "opt",
    "persimmon",
    "phi",
    "roberta",
    "seed_oss",
    "smollm3",
    "stablelm",
    "starcoder2",
    "vaultgemma",
    "xglm",
]
SIZES = {
    **dict.fromkeys(("hidden_size", "word_embed_proj_dim"), 128),
    **dict.fromkeys(("intermediate_size", "ffn_dim", "ffn_hidden_size"), 320),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 4),
    "num_hidden_layers": 1,
    "head_dim": 32,
    "rotary_dim": 16,
    "vocab_size": 200,
    "pad_token_id": 1,
    "use_cache": False,
}
OPERATORS = [
    "matmul",
    "mm",
    "addmm",
    "bmm",
    "einsum",
    "nn.functional.linear",
    "nn.functional.rms_norm",
    "nn.functional.layer_norm",
    "native_layer_norm",
    "nn.functional.cross_entropy",
    "nn.functional.nll_loss",
    "log_softmax",
    "logsumexp",
]


def tiny(name):
    config = transformers.AutoConfig.for_model(name)
    for key, value in SIZES.items():
        with contextlib.suppress(AttributeError):  # some are derived from others
            if hasattr(config, key):
                setattr(config, key, value)
    for key in ("layer_types", "no_rope_layers"):
        if getattr(config, key, None):
            setattr(config, key, getattr(config, key)[:1])
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architectures(name):
    if name == "gpt_bigcode" and not hasattr(torch.jit, "script"):
        pytest.skip("transformers cannot import this model on a torch without torch.jit.script")
    model = Loss(tiny(name))
    # A high rate saturates most models' attention, where any rounding is amplified. Cohere's logits are
    # scaled down, and it then grows an MLP that all but fills the stream.
    learned = trained(model, predictable_tokens, rate=1e-2 if "cohere" in name else 2e-3)
    states = {"trained": learned, "outlier": with_outlier_tokens(model)}
    for with_logits in (False, True):
        report = check(
            Loss(copy.deepcopy(model.model), with_logits), predictable_tokens, draws=10, states=states
        )
        assert fusions(report, "forward", "add")
        assert fusions(report, "backward", "mul")


def run_sample(call, arguments, dtype):
    def moved(x):
        return x.detach().to(dtype).requires_grad_(x.requires_grad) if x.is_floating_point() else x

    given = tree_map_only(torch.Tensor, moved, arguments)
    output = tree_leaves(call(*given))[0]
    leaves = [x for x in tree_leaves(given) if torch.is_tensor(x) and x.requires_grad]
    gradients = torch.autograd.grad(output.sum() + output.float().square().sum(), leaves, allow_unused=True)
    return {index: x.detach() for index, x in enumerate((output, *gradients)) if x is not None}


@pytest.mark.parametrize("operator", [x for x in op_db if x.name in OPERATORS], ids=lambda x: x.full_name)
def test_opinfo_samples(operator):
    """A matrix product comes first, so that each operator meets a GEMM."""
    errors, ran, fused = Errors(), 0, 0
    samples = list(operator.sample_inputs("cpu", torch.bfloat16, requires_grad=True))
    for sample in samples[:: max(len(samples) // 8, 1)]:
        # The samples' own sizes are too odd for TMA, so the product has rows and a depth of its own.
        shape = sample.input.shape if torch.is_tensor(sample.input) else ()
        rows, width = math.prod(shape[:-1]), math.prod(shape[-1:])

        def function(x, w, args, kwargs, sample=sample, rows=rows, width=width):
            product = (x @ w.T * 3)[:rows, :width]
            # Two elements are kept apart: a norm divides by their distance, and any rounding with it.
            product = product + torch.tensor([-12, 12]).to(product) if width == 2 else product
            if torch.is_tensor(sample.input):
                return operator.op(product.reshape(sample.input.shape), *args, **kwargs)
            return operator.op([x.to(product) * product[0, 0] for x in sample.input], *args, **kwargs)

        torch.compiler.reset()
        compiled = torch.compile(function, backend="coda", options=options_for("cpu"))
        with recording() as report:
            # Many samples have only a few elements, whose roundings would decide a single run.
            for _ in range(16):
                given = torch.randn(rows + 2, 16), torch.randn(width + 2, 16) / 4
                arguments = (*(x.bfloat16().requires_grad_() for x in given), sample.args, sample.kwargs)
                exact = run_sample(function, arguments, torch.float32)
                if not all(x.isfinite().all() for x in exact.values()):
                    break
                try:
                    runs = [run_sample(call, arguments, torch.bfloat16) for call in (compiled, function)]
                except RuntimeError:
                    with pytest.raises(RuntimeError):  # it is no fault of ours only if Inductor fails too
                        run_sample(torch.compile(function), arguments, torch.bfloat16)
                    break
                # One name for all samples would let a large one hide a small one.
                errors.add(*({(ran, key): x for key, x in run.items()} for run in (*runs, exact)))
            else:
                ran += 1
                fused += bool(fusions(report, "forward"))
    assert fused > ran / 2
    errors.assert_close_enough()
