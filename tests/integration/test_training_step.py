"""Stock language models: what fuses, what is left, and what is saved."""

import copy
import dataclasses
import itertools
from collections import Counter
from pydoc_data.topics import topics

import pretrained
import pytest
import torch
import transformers
from agreement import (
    Errors,
    QuickMatmuls,
    check,
    fusions,
    launched_kernels,
    options_for,
    recording,
    results,
    rules,
    saved_bytes,
)
from language_models import LAYERS, Loss, causal_model, tokens

from benchmarks.workloads.models import WORKLOADS, build_model
from coda_compile.kernels.sm90 import binary
from coda_compile.options import Options

FAMILIES = ["Llama", "Qwen3"]
TEXTS = 32  # out of Python's own manual


@pytest.mark.parametrize("family", FAMILIES)
def test_only_the_embedding_and_rope_backward_are_left(family, device):
    report = check(Loss(causal_model(family)), tokens(), device=device, min_rows=1)
    for module, ops in {
        "q_proj": ["cat"],
        "o_proj": ["add", "mean"],
        "up_proj": ["exp"],
        "down_proj": ["add", "mean"],
    }.items():
        assert len(fusions(report, "forward", *ops, module=module)) == LAYERS
    for module in ("down_proj", "up_proj", "q_proj"):
        assert len(fusions(report, "backward", "sum", module=module)) == LAYERS
    left = Counter((leftover.phase, leftover.module.rpartition(".")[2]) for leftover in report.leftovers)
    expected = {("forward", "embed_tokens"): 1, ("backward", "embed_tokens"): 1}
    assert left == expected | {("backward", "self_attn"): LAYERS}


@pytest.mark.parametrize(("head", "holds_the_norm"), [(128, True), (256, False)])
def test_a_wide_heads_backward_pass_does_not_spill(head, holds_the_norm, device, without_codegen):
    model = causal_model("Qwen3", head_dim=head, hidden_size=2 * head)
    report = check(Loss(model), tokens(), device=device, min_rows=1)
    passes = [left.program for left in report.leftovers if left.module.endswith("self_attn")]
    assert [program.tiling.columns for program in passes] == [head] * LAYERS
    for program in set(passes):
        assert any(op.name == "group_sum" for op in program.sections[0].ops) == holds_the_norm
        assert binary.inspect(program).spilled_bytes == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_saves_less_than_inductor(family, device):
    model = Loss(causal_model(family, num_hidden_layers=4)).to(device, torch.bfloat16)
    batch = tokens().to(device)
    ours = saved_bytes(model, torch.compile(model, backend="coda", options=options_for(device)), batch)
    assert ours <= 0.85 * saved_bytes(model, torch.compile(model), batch)


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_the_profiler_shows_the_plan(family):
    """With the default options. Each kernel that Inductor made besides ours is small."""
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128, "num_attention_heads": 8}
    model, batch = Loss(causal_model(family, **sizes, initializer_range=0.02)), tokens(8, 1024).cuda()
    defaults = {"min_rows": Options().min_rows}
    report = check(model, batch, device="cuda", **defaults)
    compiled = torch.compile(model, backend="coda", options=options_for("cuda", **defaults))
    compiled(batch).backward()
    launched = launched_kernels(lambda: compiled(batch).backward())
    planned = Counter(entry.kernel for entry in (*report.fusions, *report.leftovers) if entry.kernel)
    assert {kernel: sum(kernel in name for name in launched) for kernel in planned} == planned
    for module in ("o_proj", "up_proj", "down_proj"):
        assert len(fusions(report, "forward", module=module)) == LAYERS
    assert len(report.leftovers) == 2 + LAYERS


@pytest.mark.gpu
def test_layer_norms_and_biases_take_fewer_launches_than_inductors():
    """A small step waits for the host, so the calls from Python decide its time."""
    model = Loss(build_model(dataclasses.replace(WORKLOADS["gpt2"], layers=3))).cuda()
    batch = tokens(1, 1024).cuda()

    def launches(compiled):
        compiled(batch).backward()
        model.zero_grad()
        return [name for name in launched_kernels(lambda: compiled(batch).backward()) if "Memset" not in name]

    ours = launches(torch.compile(model, backend="coda", options={"coda.strict": True}))
    calls = [name for name in ours if "coda_sums" not in name]
    assert len(calls) < len(ours)
    assert len(calls) < len(launches(torch.compile(model)))


@pytest.mark.download
def test_a_pretrained_model_on_real_text(without_codegen):
    """Its residual stream reaches 2e4 at one element, whose rounding decides some gradients' error.

    On a single text, that error is one random draw for eager and another for any compiler, Inductor
    included. So each gradient's error is taken over many texts together.
    """
    name = "HuggingFaceTB/SmolLM2-135M"
    settings = {"use_cache": False, "attn_implementation": "unmasked", "dtype": torch.bfloat16}
    model = Loss(transformers.AutoModelForCausalLM.from_pretrained(name, **settings).train())
    wide = copy.deepcopy(model).float()
    compiled = torch.compile(model, backend="coda", options=options_for("cpu"))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    errors = Errors()
    with recording() as report:
        for text in sorted(topics.values(), key=len)[-TEXTS:]:
            batch = [torch.tensor([tokenizer(" ".join(text[:4000].split())).input_ids[:32]])]
            exact, actual = results(wide, wide, batch), results(model, compiled, batch)
            with QuickMatmuls():
                eager = results(model, model, batch)
            errors.add(actual, eager, exact)
    errors.assert_close_enough()
    fused = {fusion.module for fusion in fusions(report, "backward", "sum", module="up_proj")}
    assert len(fused) == 2  # in the repeated block, and in the last layer
    (repeated,) = [x.detail for x in report.rewrites if x.rule == "repeats"]
    assert repeated.startswith(f"{model.model.config.num_hidden_layers - 1} blocks")


@pytest.mark.download
@pytest.mark.gpu
def test_a_pretrained_model_on_padded_text_on_the_real_kernels(monkeypatch):
    """As a user runs it: default options, autocast, and accumulated batches of several sizes."""
    monkeypatch.setattr("coda_compile.passes.cost._LEAST_ACCUMULATED_BYTES", 0)  # as in a wider model
    stock, tokenizer = pretrained.load("cuda")
    model, errors = Loss(stock), Errors()
    compiled = torch.compile(model, backend="coda")
    texts = pretrained.padded_texts(tokenizer, itertools.cycle([(16, 256), (12, 200), (24, 136)]), "cuda")
    with recording() as report:
        for _ in range(6):
            batches = list(itertools.islice(texts, 3))
            runs = (compiled, True), (model, True), (model, False)
            errors.add(*(pretrained.accumulated(model, call, batches, is_narrow) for call, is_narrow in runs))
    errors.assert_close_enough()
    assert rules(report).count("flash") == stock.config.num_hidden_layers
    assert {"scale", "adjoint", "exponent", "padding", "accumulate"} <= set(rules(report))
    assert not [entry.reason for entry in report.declined if "failed" in entry.reason]


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.quick
def test_the_default_options(family, device, without_codegen):
    report = check(Loss(causal_model(family)), tokens(8, 128), device=device, min_rows=Options().min_rows)
    assert {"scale", "adjoint", "exponent", "skip"} <= set(rules(report))
    # Qwen3 normalises q and k before it rotates them, and keeps them for that.
    assert ("rotation" in rules(report)) == (family != "Qwen3")
    assert len(fusions(report, "backward", "sum", module="up_proj")) == LAYERS
