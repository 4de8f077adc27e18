"""Models whose layers transformers has swapped for Hub kernels."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import check, fusions, in_float32, planned, randomized, recording, results, rules
from hub_kernels import Norm, Repository, as_defaults, calls, kernel
from language_models import LAYERS, Loss, causal_model, padded, tokens
from torch import nn

import coda_compile
from benchmarks.harness.compilers import backend_outside_turn

kernels = pytest.importorskip("kernels", "0.19")


@pytest.fixture
def load(tmp_path):
    def load(family="Llama", device="cpu", **settings):
        randomized(causal_model(family)).save_pretrained(tmp_path)
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **settings).to(device).train()
        assert kernels.get_kernelized_layers(model).layers
        return model

    return load


def kernels_run_by(call, *inputs, **named):
    calls.clear()
    call(*inputs, **named)
    return set(calls)


def launches(report):
    return sorted((x.phase, x.modules, x.ops) for x in report.fusions)


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_a_checkpoint_fuses_as_without_them(family, load, device, without_codegen):
    with as_defaults(device):
        model, batch = Loss(load(family, device)), padded(tokens(4, 48))
        report = check(model, batch, device=device)
        assert {"hub", "padding", "scale", "adjoint"} <= set(rules(report))
        assert rules(report).count("hub") == LAYERS * (6 if family == "Qwen3" else 4) + 1
        assert kernels_run_by(model, tokens().to(device)) == {"norm", "silu", "rope"}
        if device == "cpu":
            with_kernels = planned(model, batch)
            model.model.use_kernels = False
            assert launches(with_kernels) == launches(planned(model, batch))


@pytest.mark.parametrize("way", ["backend", "options", "enable", "prepare", "compile_layers"])
@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_every_way_in(way, is_checkpointed, load, request):
    with as_defaults("cpu"):
        model, ids = Loss(load(attn_implementation="unmasked")), tokens()
        if is_checkpointed:
            model.model.gradient_checkpointing_enable({"use_reentrant": False})
        expected, compiled = results(model, model, [ids]), model
        if way == "backend":
            compiled = torch.compile(model, backend="coda", options=in_float32(), fullgraph=True)
        elif way == "options":
            compiled = torch.compile(
                model, options=coda_compile.inductor_options(in_float32()), fullgraph=True
            )
        elif way == "enable":
            request.addfinalizer(coda_compile.disable)
            coda_compile.enable(in_float32())
            compiled = torch.compile(model, fullgraph=True)
        else:
            getattr(coda_compile, way)(model.model, in_float32())
        if way not in ("options", "enable"):
            request.getfixturevalue("without_codegen")
        calls.clear()
        with recording() as report:
            torch.testing.assert_close(results(model, compiled, [ids]), expected, atol=1e-5, rtol=1e-3)
    assert not calls
    assert fusions(report, "forward", "exp", module="gate_proj")


def test_evaluating_between_steps_compiles_nothing_more(load, without_codegen):
    with as_defaults("cpu"):
        model, ids = Loss(load()), tokens()
        compiled = torch.compile(model, backend="coda", options=in_float32())
        compiled(ids)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert kernels_run_by(model.eval(), ids)
            model.train()
            assert not kernels_run_by(compiled, ids)


@pytest.mark.parametrize(
    "how", [{"backend": "aot_eager"}, {"backend": "coda", "options": in_float32(disable=["hub"])}]
)
def test_they_stay_for_other_backends_and_on_request(how, load, without_codegen):
    with as_defaults("cpu"):
        assert kernels_run_by(torch.compile(Loss(load()), **how), tokens()) == {"norm", "silu", "rope"}


class Tanh(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return x.tanh()


@pytest.mark.parametrize(
    "change",
    ["a mapping", "another layer's default", "a forward", "a wrapper", "a subclass", "a patched class"],
)
def test_eager_decides_what_a_changed_layer_means(change, load, without_codegen, monkeypatch):
    with as_defaults("cpu", **{"GeLU": Tanh} if change == "another layer's default" else {}):
        model, ids = Loss(load()), tokens()
        activation = model.model.model.layers[0].mlp.act_fn
        if change in ("a mapping", "another layer's default"):
            with kernels.use_kernel_mapping({"SiLU": {"cpu": Repository(Tanh)}}):
                kernels.kernelize(model, mode=kernels.Mode.TRAINING)
        elif change == "a subclass":
            activation.__class__ = type("Own", (type(activation),), {"forward": Tanh.forward})
        elif change == "a patched class":
            monkeypatch.setattr(type(activation), "forward", Tanh.forward)
        else:
            inner = activation.forward if change == "a wrapper" else torch.sin
            activation.forward = lambda x: 2 * inner(x)
        compiled = torch.compile(model, backend="coda", options=in_float32())
        torch.testing.assert_close(
            results(model, compiled, [ids]), results(model, model, [ids]), atol=1e-5, rtol=1e-3
        )


def scan(x):
    for _ in range(100):
        x = x * 0.9 + 0.1
    return x


@pytest.mark.parametrize(
    ("function", "is_kept"),
    [
        (lambda x: F.gelu(x, approximate="tanh"), False),
        (lambda x: x @ x.T, True),
        (lambda x: F.conv1d(x[None], x[:, None, :3], groups=len(x)), True),
        (scan, True),
        (lambda x: x * x.sum().item(), True),
    ],
    ids=["gelu", "product", "convolution", "loop", "a value"],
)
def test_only_memory_passes_are_opened(function, is_kept, without_codegen):
    @kernels.use_kernel_forward_from_hub("Unseen")
    class Layer(nn.Module):
        def forward(self, x):
            return function(x)

    class Kernel(nn.Module):
        def forward(self, x):
            return function(kernel(x, "unseen"))

    with as_defaults("cpu", Unseen=Kernel):
        layer, x = kernels.kernelize(Layer(), mode=kernels.Mode.TRAINING, device="cpu"), torch.randn(8, 16)
        compiled = torch.compile(lambda x: layer(x), backend="coda", options=in_float32())
        assert bool(kernels_run_by(compiled, x)) == is_kept
        torch.testing.assert_close(compiled(x), function(x))


@pytest.mark.parametrize("patch", ["wraps", "disable"])
def test_a_patch_that_takes_the_name_of_the_forward_is_not_run(patch, load, without_codegen, monkeypatch):
    with as_defaults("cpu"):
        mlp, x = load().model.layers[0].mlp, torch.randn(8, 128)
        own = type(mlp.act_fn).forward
        patched = torch.compiler.disable(own) if patch == "disable" else functools.wraps(own)(lambda _, x: x)
        monkeypatch.setattr(type(mlp.act_fn), "forward", patched)
        compiled = torch.compile(mlp, backend="coda", options=in_float32(), fullgraph=True)
        torch.testing.assert_close(compiled(x), mlp(x))


class NormInTheInputsType(nn.Module):
    can_torch_compile = True

    def forward(self, x):
        return Norm.forward(self, x).to(x.dtype)


@pytest.mark.parametrize("is_autocast", [False, True])
def test_a_float32_norm_among_bfloat16_layers(is_autocast, load, without_codegen):
    with as_defaults("cpu", RMSNorm=NormInTheInputsType), torch.autocast("cpu", enabled=is_autocast):
        layer, x = load(dtype=torch.bfloat16).model.layers[0], torch.randn(8, 128).bfloat16()
        block = nn.Sequential(layer.post_attention_layernorm.float(), layer.mlp)
        compiled = torch.compile(block, backend="coda", options=in_float32())
        assert kernels_run_by(compiled, x) == (set() if is_autocast else {"norm"})
        assert compiled(x).dtype == block(x).dtype


def test_no_hook_of_an_inner_layer_sees_the_trial_run(without_codegen):
    @kernels.use_kernel_forward_from_hub("Unseen")
    class Layer(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    with as_defaults("cpu", Unseen=Tanh):
        layer, seen = kernels.kernelize(Layer(nn.Tanh()), mode=kernels.Mode.TRAINING, device="cpu"), []
        layer[0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
        torch.compile(lambda x: layer(x), backend="coda", options=in_float32())(torch.randn(8))
    assert not seen


def test_a_patched_helper_is_ignored_as_in_eager(load, without_codegen, monkeypatch):
    monkeypatch.setattr("transformers.models.llama.modeling_llama.rotate_half", lambda x: x)
    with as_defaults("cpu"):
        model, ids = Loss(load()), tokens()
        compiled = torch.compile(model, backend="coda", options=in_float32())
        assert kernels_run_by(compiled, ids) == {"rope"}
        torch.testing.assert_close(compiled(ids), model(ids))


def test_the_benchmarks_backend_opens_them_too(load, without_codegen, one_process):
    with as_defaults("cpu"):
        backend = backend_outside_turn("coda", "cpu", mock.Mock(), {})
        assert not kernels_run_by(torch.compile(Loss(load()), backend=backend), tokens())
