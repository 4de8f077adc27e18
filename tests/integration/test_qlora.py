"""4-bit bases, through bitsandbytes and torchao themselves."""

import copy
import functools
import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from agreement import (
    Errors,
    QuickMatmuls,
    cast,
    fusions,
    options_for,
    randomized,
    recording,
    results,
    rules,
    saved_bytes,
)
from documentation import SmallOptions, run_code
from fake_cuda import build_triton_kernels, code_of
from language_models import Loss, causal_model, padded, tokens
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

import coda_compile
from coda_compile import options
from coda_compile.ops import unpack as unpacking
from coda_compile.ops.unpack import unpack
from coda_compile.passes.graph import nodes
from coda_compile.passes.hooks import FUSE, Hook

bnb, peft = map(pytest.importorskip, ("bitsandbytes", "peft"))
PROJECTIONS = 7


def to_nf4(weight):
    return pytest.importorskip("torchao.quantization.quantize_.workflows.nf4.nf4_tensor").to_nf4(weight)


def quantized(linear, library, **settings):
    """On the layer's device."""
    weight, layer = linear.weight.detach(), copy.deepcopy(linear)
    if library == "torchao":
        layer.weight = nn.Parameter(to_nf4(weight), requires_grad=False)
        return layer
    settings = {"compute_dtype": weight.dtype, "quant_type": "nf4"} | settings
    layer = bnb.nn.Linear4bit(*weight.T.shape, linear.bias is not None, **settings).to(weight.dtype)
    layer.load_state_dict(linear.state_dict())
    return layer.to(weight.device)


def in_float32(model):
    """A copy with plain layers that have the same weights."""
    plain = {}
    for layer in (x for x in model.modules() if isinstance(x, nn.Linear)):
        if isinstance(layer, bnb.nn.Linear4bit):
            weight = bnb.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        elif type(layer.weight) is not nn.Parameter:
            weight = layer.weight.get_original_weight()
        else:
            continue
        plain[id(layer)] = own = nn.Linear(*weight.T.shape, bias=False)
        own.weight, own.bias = nn.Parameter(weight, requires_grad=False), copy.deepcopy(layer.bias)
    return copy.deepcopy(model, plain).float()


def qwen(folder, device, library="bitsandbytes", layers=1):
    model = randomized(causal_model("Qwen3", num_hidden_layers=layers, intermediate_size=512, head_dim=64))
    model.bfloat16().save_pretrained(folder)
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype="bfloat16",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=device, quantization_config=four_bits if library == "bitsandbytes" else None
    )
    for layer in model.model.layers.modules() if library == "torchao" else ():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(to_nf4(layer.weight.detach()), requires_grad=False)
    return model


def adapted(model, **settings):
    config = peft.LoraConfig(lora_alpha=12, target_modules="all-linear", init_lora_weights=False, **settings)
    return peft.get_peft_model(model, config).train()


@pytest.fixture
def fused_graphs(monkeypatch):
    """The most unpacked weights that each graph holds at once, and whether it hands one on."""
    found, apply = [], Hook.__call__

    def watched(hook, graph, *given, **named):
        apply(hook, graph, *given, **named)
        if hook.stage.value == FUSE and (weights := nodes.find(graph, unpack)):
            ends = [max(nodes.consumers(x)) for x in weights]
            found.append(max(sum(a <= x < b for a, b in zip(weights, ends)) for x in weights))
            assert graph.output_node() not in ends

    monkeypatch.setattr(Hook, "__call__", watched)
    return found


@pytest.mark.usefixtures("without_codegen")
@pytest.mark.parametrize(
    ("library", "setup"),
    [("bitsandbytes", "checkpointed"), ("bitsandbytes", "kbit"), ("torchao", "checkpointed")],
)
def test_a_prepared_model_on_padded_batches(library, setup, device, tmp_path, fused_graphs):
    model = qwen(tmp_path, device, library)
    if setup == "kbit":
        peft.prepare_model_for_kbit_training(model)
    else:
        model.gradient_checkpointing_enable()
    eager = Loss(adapted(model))
    wide, ours, errors = in_float32(eager), copy.deepcopy(eager), Errors()
    coda_compile.prepare(ours.model, options_for(device, min_rows=1))
    with recording() as report:
        for size in (3, 72), (4, 50), (2, 131):
            inputs = cast([padded(tokens(*size))], device, None)
            with QuickMatmuls():
                expected = results(eager, eager, inputs, torch.bfloat16)
            errors.add(results(ours, ours, inputs, torch.bfloat16), expected, results(wide, wide, inputs))
    errors.assert_close_enough()
    assert [x.program.terms for x in fusions(report, "forward", module="base_layer")] == [2] * PROJECTIONS
    assert [rules(report).count(x) for x in ("4bit", "adjoint", "flash")] == [PROJECTIONS, 2, 1]
    assert any(x.rule == "padding" and "layernorm" in x.module for x in report.rewrites)
    assert fused_graphs == [1, 3]  # the dgrad of q, k and v is one GEMM


@pytest.mark.usefixtures("without_codegen")
def test_the_recipe_with_adapter_dropout(tmp_path, monkeypatch):
    monkeypatch.setattr(options, "Options", functools.partial(SmallOptions, min_rows=1))
    causal_model("Llama", num_hidden_layers=1).save_pretrained(tmp_path)
    with recording() as report:
        model = run_code("recipes.md", "QLoRA", torch=torch, name=tmp_path, batch=padded(tokens(3)))["model"]
    assert all(x.grad.any() for name, x in model.named_parameters() if "lora_B" in name)
    assert [x.program.terms for x in fusions(report, "forward", module="base_layer")] == [2] * PROJECTIONS
    assert "flash" in rules(report)


def block(library, device, dtype=torch.bfloat16, **settings):
    linears = [nn.Linear(*x).to(device, dtype) for x in ((128, 256), (256, 128))]
    first, second = (quantized(x, library, **settings) for x in linears)
    return nn.Sequential(nn.RMSNorm(128).to(device, dtype), first, nn.GELU(), second)


def agrees(model, compiled, device, dtype=torch.bfloat16, autocast=None):
    wide, errors = in_float32(model), Errors()
    with recording() as report:
        for rows in 40, 56, 24:
            x = torch.randn(2, rows, 128, device=device).to(dtype).requires_grad_()
            runs = [results(model, call, [x], autocast) for call in (compiled, model)]
            errors.add(*runs, results(wide, wide, [x.float()]))
    errors.assert_close_enough()
    return report


@pytest.mark.parametrize("library", ["bitsandbytes", "torchao"])
def test_through_inductor_with_biases(library, device):
    model = block(library, device)
    compiled = torch.compile(model, backend="coda", options=options_for(device), dynamic=True)
    report = agrees(model, compiled, device)
    assert fusions(report, "forward", "erf") and "scale" in rules(report)
    x = torch.randn(2, 8, 128, device=device).bfloat16().requires_grad_()
    assert saved_bytes(nn.Linear(1, 1), compiled, x) < 2 * 128 * 256 * 2


@pytest.mark.usefixtures("without_codegen")
@pytest.mark.parametrize(
    "settings", [{"quant_type": "fp4", "compress_statistics": False}, {"quant_storage": torch.bfloat16}]
)
def test_other_forms(settings, device):
    model = block("bitsandbytes", device, **settings)
    compiled = torch.compile(model, backend="coda", options=options_for(device), dynamic=True)
    assert fusions(agrees(model, compiled, device), "forward", "erf")


@pytest.mark.usefixtures("without_codegen")
def test_a_float32_layer_under_autocast():
    """float32 is the default of `bnb_4bit_compute_dtype`."""
    model = block("bitsandbytes", "cpu", torch.float32)
    compiled = torch.compile(model, backend="coda", options=options_for("cpu"), dynamic=True)
    report = agrees(model, compiled, "cpu", torch.float32, torch.bfloat16)
    assert fusions(report, "forward", "erf")
    assert {x.ops for x in report.leftovers if "unpack" in x.ops} == {("unpack",)}


def test_inside_inductor():
    model = block("bitsandbytes", "cpu")
    compiled = torch.compile(model, options=coda_compile.inductor_options(options_for("cpu")), dynamic=True)
    report = agrees(model, compiled, "cpu")
    assert fusions(report, "forward", "erf") and rules(report).count("4bit") == 2


@pytest.mark.usefixtures("without_codegen")
def test_decoding_keeps_the_librarys_kernel():
    model = block("bitsandbytes", "cpu")
    explained = coda_compile.explain(model, options_for("cpu", min_rows=64))
    with torch.no_grad():
        found = ["4bit" in rules(explained(torch.randn(rows, 128).bfloat16())) for rows in (8, 64)]
    assert found == [False, True]


@pytest.mark.usefixtures("without_codegen")
@pytest.mark.parametrize("change", ["none", "scaled", "another weight", "no gradient"])
def test_a_function_with_another_backward_stays(change):
    own, other = (quantized(nn.Linear(128, 128).bfloat16(), "bitsandbytes").weight for _ in range(2))

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return bnb.matmul_4bit(x, own, own.quant_state)

        @staticmethod
        def backward(ctx, gradient):
            weight = other if change == "another weight" else own
            matrix = bnb.functional.dequantize_4bit(weight, weight.quant_state)
            gradient = 2 * gradient if change == "scaled" else gradient
            return None if change == "no gradient" else gradient @ matrix

    def step(x):
        return Product.apply(x) + x

    x, model = torch.randn(32, 128).bfloat16().requires_grad_(), nn.Linear(1, 1)
    with recording() as report:
        actual = results(
            model, torch.compile(step, backend="coda", options=options_for("cpu"), dynamic=True), [x]
        )
    torch.testing.assert_close(actual, results(model, step, [x]), rtol=0.02, atol=0.02)
    assert ("4bit" in rules(report)) == (change == "none")
    assert any("does more than" in x.reason for x in report.declined) == (change != "none")


def forms_of_weights(device):
    """The arguments of `unpack`, and what the library makes of each."""
    weight = torch.randn(384, 128, device=device).bfloat16()
    for form, is_nested, own in [
        ("nf4", True, weight),
        ("nf4", True, weight[:131, :126].float()),
        ("fp4", False, weight),
    ]:
        packed, state = bnb.functional.quantize_4bit(
            own.contiguous(), blocksize=64, quant_type=form, compress_statistics=is_nested
        )
        more = [state.state2.absmax, state.state2.code, state.offset] if is_nested else []
        arguments = packed, [state.absmax, *more], form, own.shape, [64, 256], own.dtype
        yield arguments, bnb.functional.dequantize_4bit(packed, state)
    own = to_nf4(weight)
    statistics = [own.quantized_scalers, own.quantization_factor, own.nf4, own.scaler_mean]
    yield (
        (own.quantized_data, statistics, "torchao", own.shape, [64, 256], own.dtype),
        own.get_original_weight(),
    )


def test_unpacking_has_the_librarys_bits(device):
    arguments, expected = zip(*forms_of_weights(device))

    def unpack_all():
        return tuple(unpack(*x) for x in arguments)

    for call in unpack_all, torch.compile(unpack_all):
        with recording():  # which turns off the caches
            torch.testing.assert_close(call(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["nf4", "torchao"])
def test_each_unpacking_is_one_triton_kernel(form, monkeypatch):
    def step(x, packed, *statistics):
        for _ in range(2):
            x = F.linear(x, unpack(packed, statistics, form, [4096, 4096], [64, 256], torch.bfloat16))
        return [x]

    kind = torch.float32 if form == "nf4" else torch.bfloat16
    forms = [
        ((64, 4096), torch.bfloat16),
        (2**23, torch.uint8),
        (2**18, torch.uint8 if form == "nf4" else torch.int8),
    ]
    forms += [(2**10, kind), (256 if form == "nf4" else 16, kind), ((), kind)]
    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True) as mode:
        given = [torch.empty(size, dtype=dtype, device="cuda:0") for size, dtype in forms]
        levels = torch.empty(16, device="cuda:0")
    monkeypatch.setattr(unpacking, "_levels", lambda *unused: levels)
    code = code_of(step, given, mode)
    assert build_triton_kernels(code) == 1
    assert re.findall(r"\.(run|mm)\(", code[code.index("def call") :]) == ["run", "mm"] * 2
