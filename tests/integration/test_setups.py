"""Ways to train and run a model, none of which the user changes for us."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    Function,
    assert_close_enough,
    check,
    fusions,
    options_for,
    randomized,
    recording,
    results,
    rules,
    saved_bytes,
    weight,
)
from language_models import LAYERS, Loss, causal_model, padded, tokens
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

import coda_compile


def runs(model, compiled, *inputs):
    """The compiled, eager and float32 results."""
    wide = copy.deepcopy(model).float()
    actual = {name: x.clone() for name, x in results(model, compiled, inputs).items()}
    return actual, results(model, model, inputs), results(wide, wide, inputs)


def llama(device, **changes):
    return randomized(Loss(causal_model("Llama", **changes))).to(device, torch.bfloat16)


def test_llama_under_autocast(device):
    report = check(Loss(causal_model("Llama")), tokens(), device=device, autocast=True, min_rows=1)
    assert {"scale", "adjoint", "rotation", "exponent"} <= set(rules(report))
    assert len(fusions(report, "forward", "cat", module="q_proj")) == LAYERS


def test_padded_batches_under_an_autocast_inside_the_graph(without_codegen, without_flash):
    """As Trainer has it. Queries and keys are then float32, and the head's weight is a copy worth freeing."""
    model = causal_model("Llama", num_hidden_layers=1, attn_implementation="sdpa")
    step = torch.autocast("cpu", torch.bfloat16)(Loss(model).forward)
    keys = []

    def note_keys(graph):
        found = graph.find_nodes(op="call_function", target=torch.ops.coda.masked_attention.default)
        keys.extend(node.args[1].meta["val"] for node in found)

    options = options_for("cpu", min_rows=1) | {"joint_custom_pre_pass": note_keys}
    report = coda_compile.explain(step, options)(padded(tokens(2, 24)))
    assert [key.shape[1] for key in keys] == [model.config.num_key_value_heads]
    assert len(fusions(report, "forward", module="lm_head")) == 1
    assert fusions(report, "backward", "sum", module="lm_head")[0].program.skips == "rows"


def test_plain_inductor_caches_the_graphs_that_we_fuse(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    x, counts = torch.randn(64, 64).bfloat16(), torch._dynamo.utils.counters
    hits = []
    for _ in range(2):
        torch.compiler.reset()
        counts.clear()
        torch.compile(lambda x: (x @ x).relu(), options=coda_compile.inductor_options(options_for("cpu")))(x)
        hits.append(counts["inductor"]["fxgraph_cache_hit"])
    assert hits == [0, 1]


def test_a_model_that_returns_its_logits_and_its_cache(device):
    report = check(Loss(causal_model("Llama", use_cache=True), with_logits=True), tokens(), device=device)
    assert fusions(report, "forward", "amax", module="lm_head")


def save_every_gemm(context, op, *args, **kwargs):
    return (
        CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE
    )


@pytest.mark.parametrize("selective", [False, True])
def test_checkpointing_is_respected(selective, device, without_codegen):
    model = Loss(causal_model("Llama"))
    policy = (
        {"context_fn": lambda: create_selective_checkpoint_contexts(save_every_gemm)} if selective else {}
    )
    model.model.gradient_checkpointing_enable({"use_reentrant": False, **policy})
    model.model.disable_input_require_grads()
    batch = tokens().to(device)
    report = check(model.train(), batch, device=device, min_rows=1)
    assert len(fusions(report, "forward", "exp", module="up_proj")) == LAYERS
    # Only a GEMM that is not saved runs again.
    assert len(fusions(report, "backward", "exp", module="up_proj")) == (0 if selective else LAYERS)
    compiled = torch.compile(model, backend="coda", options=options_for(device, min_rows=1))
    ours = saved_bytes(model, compiled, batch)
    # Plain Inductor would leave the layers to eager, for the context variable of the `kernels` package.
    with torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True):
        assert ours <= 1.01 * saved_bytes(model, torch.compile(model, fullgraph=True), batch)


def test_gradient_accumulation(device, without_codegen):
    model, batches = llama(device), [tokens().to(device) for _ in range(2)]
    wide = copy.deepcopy(model).float()
    compiled = torch.compile(model, backend="coda", options=options_for(device))

    def accumulated(owner, call):
        owner.zero_grad()
        for batch in batches:
            call(batch).backward()
        return {name: x.grad for name, x in owner.named_parameters()}

    with recording() as report:
        assert_close_enough(accumulated(model, compiled), accumulated(model, model), accumulated(wide, wide))
    assert report.fusions


def test_changing_sizes_compile_no_new_kernel(device):
    model = llama(device)
    compiled = torch.compile(model, backend="coda", options=options_for(device, min_rows=1), dynamic=True)
    with recording() as report:
        assert_close_enough(*runs(model, compiled, tokens(3, 72).to(device)))
    assert {"scale", "adjoint", "rotation"} <= set(rules(report))
    assert len(report.leftovers) == 2 + LAYERS
    with torch.compiler.set_stance("fail_on_recompile"):
        for size in ((2, 129), (5, 33)):
            assert_close_enough(*runs(model, compiled, tokens(*size).to(device)))


def test_compiling_each_layer(device):
    model = llama(device)
    compiled = copy.deepcopy(model)
    for layer in compiled.model.model.layers:
        layer.compile(backend="coda", options=options_for(device, min_rows=1))
    batch = [tokens().to(device)]
    with recording() as report:
        actual = results(compiled, compiled, batch)
    assert_close_enough(actual, *runs(model, model, *batch)[1:])
    assert [len(fusions(report, phase)) for phase in ("forward", "backward")] == [4, 3]


@pytest.mark.gpu
def test_cuda_graphs():
    model = llama("cuda")
    compiled = torch.compile(model, backend="coda", options=options_for("cuda") | {"triton.cudagraphs": True})
    with recording() as report:
        for _ in range(4):
            assert_close_enough(*runs(model, compiled, tokens().cuda()))
    assert report.fusions
    model.zero_grad()
    with torch.profiler.profile() as profiler:
        compiled(tokens().cuda()).backward()
    calls = [event.name for event in profiler.events()]
    assert calls.count("cudaGraphLaunch") == 2
    assert not any("LaunchKernelEx" in name for name in calls)


def test_prefill_and_generate(device, without_codegen):
    model = randomized(causal_model("Llama", use_cache=True, attn_implementation="sdpa")).to(
        device, torch.bfloat16
    )
    prompt = tokens(2, 40).to(device)
    settings = {
        "max_new_tokens": 3,
        "output_logits": True,
        "return_dict_in_generate": True,
        "pad_token_id": 0,
    }
    # The same tokens are forced in every run, so that a close call cannot send two runs apart.
    settings["prefix_allowed_tokens_fn"] = lambda batch, so_far: [len(so_far)]

    def logits(owner):
        return dict(enumerate(owner.eval().generate(prompt, **settings).logits))

    eager, exact = logits(model), logits(copy.deepcopy(model).float())
    model.forward = torch.compile(model.forward, backend="coda", options=options_for(device, min_rows=16))
    with recording() as report:
        assert_close_enough(logits(model), eager, exact)
    assert len(fusions(report, "forward", "exp", module="up_proj")) == LAYERS
    assert any("coda.min_rows" in declined.reason for declined in report.declined)


def test_dropout_before_a_residual_has_one_mask_both_ways(device):
    model = Function(lambda w, x, residual: residual + F.dropout(F.linear(x, w), 0.25), torch.eye(64))
    model = model.to(device, torch.bfloat16)
    x = torch.ones(512, 64, device=device, dtype=torch.bfloat16, requires_grad=True)
    compiled = torch.compile(model, backend="coda", options=options_for(device))
    with recording() as report:
        first = compiled(x, torch.zeros_like(x))
        first.sum().backward()
    assert fusions(report, "forward", "mul", "add")
    assert first.unique().tolist() == [0, torch.tensor(4 / 3).bfloat16().item()]
    assert abs((first == 0).float().mean().item() - 0.25) < 0.015
    assert torch.equal(x.grad, first)
    assert not torch.equal(compiled(x, torch.zeros_like(x)), first)


def test_float32_gemms_go_to_inductor(device):
    model = Function(lambda w, x: F.silu(F.linear(x, w)), weight(64, 64))
    report = check(model, torch.randn(48, 64), device=device, dtype=torch.float32)
    assert not report.fusions
    assert "float32" in report.declined[0].reason
