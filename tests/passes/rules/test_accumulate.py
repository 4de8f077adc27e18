"""Gradients add up in place over micro-batches, and no caller of autograd can tell."""

import copy

import pytest
import torch
import torch.nn.functional as F
from agreement import (
    BF16_ROUNDING,
    Errors,
    Function,
    QuickMatmuls,
    cast,
    options_for,
    recording,
    rules,
    weight,
)
from experts import WIDTH, SortedTokens, empty_is_nan, routing
from language_models import Loss, causal_model, padded, tokens

from coda_compile.ops import accumulation

# With the rows left as they are, cuBLAS keeps the wgrads, as it does under default options.
OPTIONS = {"min_rows": 1, "disable": ["skip"]}


@pytest.fixture
def taken(monkeypatch):
    """The gradients that were added to in place."""
    found, take = [], accumulation._take

    def watched(*given):
        found.extend(held := [x for x in [take(*given)] if x is not None])
        return held[0] if held else None

    monkeypatch.setattr(accumulation, "_take", watched)
    monkeypatch.setattr("coda_compile.passes.cost._LEAST_ACCUMULATED_BYTES", 0)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield found


@pytest.mark.parametrize(("layers", "autocast"), [(1, True), (1, False), (7, True)])
def test_micro_batches_of_a_tied_model(layers, autocast, taken, device, request):
    if layers > 1 or not autocast:
        request.getfixturevalue("without_codegen")
    model = causal_model(
        "Llama", attn_implementation="sdpa", tie_word_embeddings=True, num_hidden_layers=layers
    )
    model = Loss(model).to(device, torch.float32 if autocast else torch.bfloat16)
    batches = [{name: x.to(device) for name, x in padded(tokens(3, 72)).items()} for _ in range(3)]

    def gradients(own, call, is_narrow):
        own.zero_grad()
        for batch in batches:
            with torch.autocast(device, torch.bfloat16, is_narrow):
                loss = call(batch)
            loss.backward()
        return {name: x.grad for name, x in own.named_parameters()}

    with pytest.MonkeyPatch.context() as patch, recording() as report:
        patch.setattr("coda_compile.passes.cost._FLOPS_THAT_HIDE_A_CUT", 0)
        compiled = torch.compile(model, backend="coda", options=options_for(device, **OPTIONS))
        actual = gradients(model, compiled, autocast)
    assert "accumulate" in rules(report) and ("repeats" in rules(report)) == (layers > 1)
    places = {x.data_ptr() for x in taken}
    assert all(x.data_ptr() in places for x in actual.values() if x.dim() == 2)
    wide, errors = copy.deepcopy(model).float(), Errors()
    with QuickMatmuls():
        errors.add(actual, gradients(model, model, autocast), gradients(wide, wide, False))
    errors.assert_close_enough()


def with_a_head(reduction, operator):
    def loss(body, head, x, labels):
        return F.cross_entropy(F.linear(F.linear(x, body).sin(), head).float(), labels, reduction=reduction)

    inputs = [torch.randn(150, 128), torch.randint(256, (150,))]
    return Function(loss, weight(128, 128), weight(256, 128)), inputs, {"low_memory_loss": True}, operator


def swiglu(gate, up, down, x):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down).float().square().mean()


def head_by_head(merged, x):
    gate, up = F.linear(x, merged).unflatten(1, (2, 2, 64)).unbind(2)
    return F.silu(gate) * up


# The model, its inputs, options, and the operator that adds to a gradient.
OWN_KERNELS = {
    "experts": lambda: (SortedTokens(), [torch.randn(150, WIDTH), routing("even", 150)], {}, "add_launch"),
    "dense": lambda: (
        Function(swiglu, weight(256, 128), weight(256, 128), weight(128, 256)),
        [torch.randn(150, 128)],
        {},
        "add_launch",
    ),
    "fp8": lambda: (*OWN_KERNELS["dense"]()[:2], {"precision": "fp8"}, "add_launch"),
    "regrouped": lambda: (
        Function(head_by_head, weight(256, 64)),
        [torch.randn(150, 64, requires_grad=True)],
        OPTIONS,
        "add_into",
    ),
    "chunks of rows": lambda: with_a_head("mean", "add_into"),
    "chunks of the vocabulary": lambda: with_a_head("none", "add_launch"),
}


@pytest.mark.parametrize(("name", "autocast"), [*((x, False) for x in OWN_KERNELS), ("experts", True)])
def test_our_own_wgrads_add_in_their_epilogues(name, autocast, taken, device, monkeypatch):
    model, inputs, options, operator = OWN_KERNELS[name]()
    dtype, graphs, finish = torch.float32 if autocast else torch.bfloat16, [], accumulation._Ledger.__call__

    def without_copies(ledger, gradients, unused):
        assert all(gradients[place].data_ptr() == held.data_ptr() for place, held in ledger.taken.items())
        return finish(ledger, gradients, unused)

    monkeypatch.setattr(accumulation._Ledger, "__call__", without_copies)
    settings = options_for(device, **options) | {
        "post_grad_custom_post_pass": lambda x: graphs.append(str(x))
    }
    model, inputs = model.to(device, dtype), cast(inputs, device, dtype)
    compiled = torch.compile(model, backend="coda", options=settings)

    def gradients(*scales):
        model.zero_grad()
        for scale in scales:
            with torch.autocast(device, torch.bfloat16, autocast):
                output = compiled(inputs[0] * scale, *inputs[1:])
            output.float().square().mean().backward()
        return [x.grad.float() for x in model.parameters() if x.grad is not None and x.dim() > 1]

    with empty_is_nan():
        together, apart = gradients(1, 0.7), (gradients(1), gradients(0.7))
    assert f"coda.{operator}" in graphs[-1] and len(taken) == len(together)
    for total, first, second in zip(together, *apart):
        assert (total - first - second).norm() <= BF16_ROUNDING * total.norm()


def twice(model, call, x):
    for _ in range(2):
        call(x).backward()


def with_a_hook(register):
    def use(model, call, x):
        seen = []
        getattr(model.weights[0], register)(
            lambda x: seen.append(x.clone() if x.grad is None else x.grad.clone())
        )
        twice(model, call, x)
        return seen

    return use


def asked_apart(model, call, x):
    call(x).backward()
    found = torch.autograd.grad(call(x), list(model.weights))
    call(x).backward(inputs=[model.weights[1]])
    call(x).backward(inputs=[x])
    return found


def retained(model, call, x):
    call(x).backward()
    loss = call(x)
    for _ in range(3):
        loss.backward(retain_graph=True)


def zeroed(model, call, x):
    for set_to_none in (False, True):
        loss = call(x) + call(x * 2) + model.weights[0].float().square().sum()
        model.zero_grad(set_to_none)
        loss.backward()
        call(x).backward()


def in_one_buffer(model, call, x):
    buffer = x.new_zeros(2, 64, 64)
    model.weights[0].grad, model.weights[1].grad = buffer[0], buffer[1].T
    twice(model, call, x)
    return buffer


def frozen_meanwhile(model, call, x):
    call(x).backward()
    loss = call(x)
    model.weights[0].requires_grad_(False)
    loss.backward()


def hook_on_the_accumulator(model, call, x):
    node = torch.autograd.graph.get_gradient_edge(model.weights[0]).node
    node.register_prehook(lambda gradients: (gradients[0] * 0.5,))
    twice(model, call, x)


def watched_for_anomalies(model, call, x):
    twice(model, call, x)
    with torch.autograd.set_detect_anomaly(True), pytest.raises(RuntimeError, match="nan values"):
        call(x * torch.nan).backward()
    model.zero_grad()
    x.grad = None


def scaled(model, call, x):
    scaler = torch.amp.GradScaler(x.device.type, init_scale=4)
    twice(model, lambda x: scaler.scale(call(x)), x)


USES = {
    "tensor hook": with_a_hook("register_hook"),
    "hook after accumulation": with_a_hook("register_post_accumulate_grad_hook"),
    **{x.__name__: x for x in (asked_apart, retained, zeroed, in_one_buffer, scaled)},
    **{x.__name__: x for x in (frozen_meanwhile, hook_on_the_accumulator, watched_for_anomalies)},
}


@pytest.mark.usefixtures("without_codegen")
@pytest.mark.parametrize("name", USES)
def test_as_in_eager(name, taken):
    model = Function(
        lambda a, b, x: F.linear(F.silu(F.linear(x, a)), b).square().mean(), weight(64, 64), weight(64, 64)
    )
    options = options_for("cpu", target="reference-float32", **OPTIONS)
    found, drawn = [], torch.randn(32, 64)
    for own, is_compiled in ((copy.deepcopy(model), False), (model, True)):
        x = drawn.clone().requires_grad_()
        seen = USES[name](own, torch.compile(own, backend="coda", options=options) if is_compiled else own, x)
        found.append([seen, x.grad, [w.grad for w in own.weights]])
    torch.testing.assert_close(*found)
    assert taken


def test_a_narrow_table_is_not_rounded_once_for_each_token(taken, without_codegen):
    model = Function(lambda table, w, ids: F.linear(table[ids], w), weight(8, 64), torch.eye(64)).bfloat16()
    compiled = torch.compile(model, backend="coda", options=options_for("cpu", **OPTIONS))
    for _ in range(16):
        compiled(torch.zeros(64, dtype=torch.int64)).backward(torch.ones(64, 64).bfloat16())
    assert taken and (model.weights[0].grad[0] == 16 * 64).all()


def test_a_weight_that_is_stored_transposed_is_left_to_autograd(device):
    model = Function(lambda a, b, x: F.linear(F.linear(x, a), b), weight(128, 128).T, weight(128, 128))
    model, x = model.to(device, torch.bfloat16), torch.randn(150, 128).to(device, torch.bfloat16)
    graphs = []
    options = options_for(device) | {"post_grad_custom_post_pass": lambda x: graphs.append(str(x))}
    torch.compile(model, backend="coda", options=options)(x).backward(x)
    assert graphs[-1].count("coda.gradient_so_far") == 1 and "coda.add_into" not in graphs[-1]
