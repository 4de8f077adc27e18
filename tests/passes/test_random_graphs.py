"""Random models against eager, each at three sizes, of which one is an edge case.

Most run in float32 on the reference target, where any wrong rewrite stands far out of the rounding. The rest
run as users do: in bfloat16, with default options, and unwatched. Some of both go through real Inductor.
`CODA_RANDOM_GRAPHS` sets how many, and `CODA_RANDOM_SEED` which. The default draw uses every table's entries.
"""

import copy
import functools
import os
import random
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from agreement import Errors, Function, QuickMatmuls, in_float32, recording, results, rules
from four_bit_parts import NEAR_MISSES, OPENED
from graph_parts import (
    ENDS,
    GEMMS,
    MASKS,
    MAXIMA,
    NEAR_MAXIMA,
    NORMS,
    ODD_BLOCKS,
    OTHERS,
    ROUTERS,
    SLICES,
    SOFTMAXES,
    SQUARE,
    WIDTH,
    finer,
    masked_attention,
    routed,
    written_out_attention,
)
from interpreting import interpret
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from coda_compile import backend
from coda_compile.ops.launch import run
from coda_compile.options import Options

CASES = int(os.environ.get("CODA_RANDOM_GRAPHS", "36"))
SEED = int(os.environ.get("CODA_RANDOM_SEED", "0"))
SETUPS = (
    *("thrifty", "checkpointed", "selective", "budget", "frozen", "updated vectors", "low memory"),
    *("confident", "matrix", "default options"),
)
DYNAMISMS = ("automatic", "marked", "declared range")
# Samples, their length, and the number that a slice takes.
USUAL, SQUARES = [(3, 40, 12), (4, 23, 9), (2, 72, 20)], [(2, 16, 5), (3, 32, 31), (4, 24, 7)]
EDGES = {"a slice from 0": (3, 24, 23), "one block": (2, 16, 8), "one row": (1, 2, 1)}
RANKINGS = torch.ops.aten.topk.default, torch.ops.aten.argmax.default


@dataclass
class Case:
    blocks: list  # each has a norm, a GEMM, further steps, and which earlier value they read
    head: str | None  # the norm before a GEMM that gives the logits
    slice: str | None
    end: str
    setups: set
    dynamism: str
    edge: tuple  # its name, and in which of the three calls it comes
    has_codegen: bool

    @property
    def parts(self):
        return {self.end, self.head}.union(*([norm, *others] for norm, _, others, _ in self.blocks))

    @property
    def is_bfloat16(self):
        """Grouped GEMMs take nothing else."""
        return "default options" in self.setups or any("sorted tokens" in str(name) for name in self.parts)

    @property
    def sizes(self):
        name, place = self.edge
        sizes = list(SQUARES if self.parts & SQUARE else USUAL)
        sizes[place] = sizes[place] if self.parts & SQUARE else EDGES[name]
        if "matrix" in self.setups:
            return [((samples * length,), samples * length - length + n) for samples, length, n in sizes]
        factor = Options().min_rows // 64 if "default options" in self.setups else 1
        return [((samples * factor if samples > 1 else 1, length), n) for samples, length, n in sizes]


STEPS = (
    {name: lambda x, y, w, g, b, real, step=step: step(x, y, w, g, b) for name, step in OTHERS.items()}
    | {
        f"mask: {name}": lambda x, y, w, g, b, real, mask=mask: masked_attention(mask, x, w, real)
        for name, mask in MASKS.items()
    }
    | {
        f"softmax: {name}": lambda x, y, w, g, b, real, own=softmax: written_out_attention(own, x, w, g)
        for name, softmax in SOFTMAXES.items()
    }
    | {
        f"router: {name}": lambda x, y, w, g, b, real, router=router: routed(router, x, w)
        for name, router in ROUTERS.items()
    }
)


def dealt(table, pick):
    """Entries of a table, which repeat only when all have been used."""
    while True:
        yield from pick.sample(list(table), len(table))


def draw_cases():
    pick = random.Random(SEED)
    edges = [(name, place) for name in EDGES for place in range(3)]
    tables = (1, 1, 2, 3), NORMS, GEMMS, STEPS, [*SLICES, *[None] * 5], ENDS, SETUPS, DYNAMISMS, edges
    depths, norms, gemms, steps, slices, ends, setups, dynamisms, edges = (dealt(x, pick) for x in tables)
    for number in range(CASES):
        blocks = [
            (next(norms), next(gemms), [next(steps) for _ in range(pick.randint(0, 2))], pick.randrange(10))
            for _ in range(next(depths))
        ]
        head = pick.choice(["rms", "layer", "none", next(iter(pick.sample(list(NORMS), 1))), None])
        own = {next(setups) for _ in range(pick.randint(0, 3))}
        has_codegen = number % 12 == 11
        yield Case(blocks, head, next(slices), next(ends), own, next(dynamisms), next(edges), has_codegen)


DRAWN = list(draw_cases())


def model_of(case):
    setups = case.setups
    saving = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    policy = {"context_fn": saving} if "selective" in setups else {}

    def block(index, values, matrix, vectors, real):
        norm, gemm, others, earlier = case.blocks[index]
        for step in (NORMS[norm], GEMMS[gemm]):
            values = [*values, step(values[-1], values[earlier % len(values)], matrix, *vectors)]
        for name in others:
            values = [*values, STEPS[name](values[-1], values[earlier % len(values)], matrix, *vectors, real)]
        return values

    def function(matrices, vectors, x, labels, real, taken, state):
        values = [x]
        for index in range(len(case.blocks)):
            own = state[index].clone() if "updated vectors" in setups else vectors[index]
            arguments = index, values, matrices[index], own, real
            is_checkpointed = ("checkpointed" in setups or "selective" in setups) and index != 1
            values = (
                checkpoint(block, *arguments, use_reentrant=False, **policy)
                if is_checkpointed
                else block(*arguments)
            )
        if "updated vectors" in setups:
            state.mul_(2)
        logits, earlier = values[-1], values[len(values) // 2]
        if case.head:
            logits = F.linear(NORMS[case.head](logits, earlier, matrices[3], *vectors[3]), matrices[3])
        if labels is None:
            return logits
        tensors = finer(logits), finer(earlier), labels[..., None]
        if case.slice and case.end not in SQUARE:
            tensors = [SLICES[case.slice](tensor, len(taken)) for tensor in tensors]
        return ENDS[case.end](tensors[0], tensors[1], tensors[2].squeeze(-1))

    matrices = torch.randn(4, WIDTH, WIDTH) * WIDTH**-0.5
    matrices[3] *= 12 if "confident" in setups else 1
    model = Function(function, matrices, vectors_of_blocks())
    model.weights[0].requires_grad_("frozen" not in setups)
    return model.to(torch.bfloat16 if case.is_bfloat16 else torch.float32)


def vectors_of_blocks():
    return torch.randn(4, 2, WIDTH) * 0.3 + 0.7


def inputs_for(case, model, rows, taken):
    x, state = (y.to(model.weights[0].dtype) for y in (torch.randn(*rows, WIDTH), vectors_of_blocks()))
    real = torch.arange(rows[-1]) < torch.randint(1, rows[-1] + 1, (*rows[:-1], 1))
    labels, rest = torch.randint(WIDTH, rows), [real, torch.empty(taken, dtype=torch.bool), state]
    if "confident" in case.setups:
        with torch.no_grad():
            likeliest = model(x, None, *copy.deepcopy(rest)).argmax(-1)
        labels = likeliest.where(torch.rand(rows) < 0.9, labels)
    return [x.requires_grad_(), labels, *rest]


def compiled_for(case, model):
    if "default options" in case.setups:
        options = {"coda.target": "reference"}
    else:
        options = in_float32(min_rows=int("thrifty" in case.setups))
    options["coda.low_memory_loss"] = "low memory" in case.setups
    compiled = torch.compile(model, backend="coda", options=options)

    def call(*inputs):
        for tensor in inputs[:4] if case.dynamism != "automatic" else ():
            for dim in range(tensor.dim() - tensor.is_floating_point()):
                torch._dynamo.maybe_mark_dynamic(tensor, dim)
        # torch itself adds guards on the length for a slice, a chunk, a remainder or a rolled row.
        if case.dynamism == "declared range" and inputs[1].dim() == 2 and len(inputs[1]) > 1 and is_plain:
            for tensor in inputs[:3]:
                torch._dynamo.mark_dynamic(tensor, 0, min=2, max=1024)
        return compiled(*inputs)

    is_plain = case.parts.isdisjoint({*SQUARE, "in chunks"}) and case.slice != "last sample"
    is_plain &= not any("convolved" in str(name) for name in case.parts)  # the CPU picks by batch size
    return call


@pytest.fixture
def graphs(request, monkeypatch):
    """What the passes leave, each with whether it is a backward graph."""
    seen = []
    compile_graph = (
        backend.compile_fx_inner if DRAWN[request.node.callspec.params["number"]].has_codegen else interpret
    )

    def remembering(graph, inputs, **settings):
        seen.append((graph.graph, settings.get("is_backward", False)))
        return compile_graph(graph, inputs, **settings)

    monkeypatch.setattr(backend, "compile_fx_inner", remembering)
    with (
        torch._functorch.config.patch(enable_autograd_cache=False),
        torch._inductor.config.patch(fx_graph_cache=False),
    ):
        yield seen


@pytest.mark.quick
def test_the_draws_use_every_entry():
    blocks = [block for case in DRAWN for block in case.blocks]
    assert {block[0] for block in blocks} == NORMS.keys()
    assert {block[1] for block in blocks} == GEMMS.keys()
    assert {name for block in blocks for name in block[2]} == STEPS.keys()
    assert {case.slice for case in DRAWN} == {*SLICES, None}
    assert {case.end for case in DRAWN} == ENDS.keys()
    assert set().union(*(case.setups for case in DRAWN)) == set(SETUPS)
    assert len({case.edge for case in DRAWN}) == 3 * len(EDGES)


def errors_at_each_size(case, model, compiled):
    exact_type = torch.float32 if case.is_bfloat16 else torch.float64
    wide, errors = copy.deepcopy(model).to(exact_type), Errors()
    for rows, taken in case.sizes:
        inputs = inputs_for(case, model, rows, taken)
        exact = results(
            wide, wide, [x.to(exact_type, copy=True) if x.is_floating_point() else x for x in inputs]
        )
        with QuickMatmuls():
            eager = results(model, model, copy.deepcopy(inputs))
        actual = results(model, compiled, copy.deepcopy(inputs))
        errors.add(actual, eager, exact)
        for name, truth in exact.items():
            ours, theirs = ((own[name] - truth).norm() for own in (actual, eager))
            # The slack is for a single rounding that decides a small tensor's error.
            slack = 2**-4 if case.is_bfloat16 else 1e-4
            assert ours <= 20 * theirs + slack * truth.norm() + 1e-6, f"{name} at {rows}, taking {taken}"
    return errors


def assert_agrees(case, graphs):
    model = model_of(case)
    compiled = compiled_for(case, model)
    with torch._functorch.config.patch(activation_memory_budget=0.3 if "budget" in case.setups else 1.0):
        errors = errors_at_each_size(case, model, compiled)
        try:
            if case.is_bfloat16:
                errors.assert_close_enough()
        except AssertionError:
            # Some of these models are so ill-conditioned that one row decides the error. A fault repeats.
            for _ in range(2):
                errors_at_each_size(case, model, compiled).assert_close_enough()
    rankings = [
        x for graph, is_backward in graphs if is_backward for x in graph.nodes if x.target in RANKINGS
    ]
    assert not any(node.args[0].meta["val"].is_floating_point() for node in rankings), (
        "a choice is made again"
    )
    targets = {node.target for graph, _ in graphs for node in graph.nodes}
    # With a threshold, a GEMM with nothing to gain stays with cuBLAS.
    assert run in targets or case.setups & {"thrifty", "default options"}


@pytest.mark.filterwarnings("error:coda. .* failed with")
@pytest.mark.parametrize(
    "number", [pytest.param(x, marks=[pytest.mark.quick] * (x < 8)) for x in range(CASES)]
)
def test_a_random_model_agrees_with_eager(number, graphs):
    print(DRAWN[number])
    torch.manual_seed(SEED + number)
    assert_agrees(DRAWN[number], graphs)


def stack_of(odd, pick, depth=9):
    """Blocks of one random kind around attention, of which one is a near miss."""
    norm, gemm, step = (
        table[pick.choice(sorted(table.keys() - SQUARE - {"half in place"}))]
        for table in (NORMS, GEMMS, OTHERS)
    )
    mask, place = MASKS[pick.choice(list(MASKS))], pick.randrange(1, depth - 1)

    def function(vectors, *rest):
        *matrices, x, labels, real = rest

        def block(x, w, share):
            y = masked_attention(mask, F.rms_norm(x, (WIDTH,)), w, real)
            for part in (norm, gemm, step):
                y = part(y, x, w, *vectors)
            return x + share * (y / 4).tanh()

        for index, w in enumerate(matrices):
            x = ODD_BLOCKS[odd](block, x, w) if index == place else block(x, w, 0.5)
        return ENDS["cross-entropy"](F.linear(x, matrices[0]), x, labels)

    return Function(function, vectors_of_blocks()[0], *torch.randn(depth, WIDTH, WIDTH) * WIDTH**-0.5)


def rules_where_it_agrees(model):
    wide, compiled = copy.deepcopy(model).double(), torch.compile(model, backend="coda", options=in_float32())
    x, labels, real = torch.randn(3, 24, WIDTH), torch.randint(WIDTH, (3, 24)), torch.rand(3, 24) < 0.8
    exact, eager = results(wide, wide, [x.double(), labels, real]), results(model, model, [x, labels, real])
    with recording() as report:
        actual = results(model, compiled, [x, labels, real])
    assert actual.keys() == exact.keys()
    for name, truth in exact.items():
        assert (actual[name] - truth).norm() <= 20 * (eager[name] - truth).norm() + 1e-4 * truth.norm(), name
    return rules(report)


@pytest.mark.parametrize("odd", ODD_BLOCKS)
def test_a_random_stack_with_one_odd_block_agrees_with_eager(odd, without_codegen):
    assert "repeats" in rules_where_it_agrees(stack_of(odd, random.Random(f"{SEED} {odd}")))


@pytest.mark.parametrize("name", OPENED | NEAR_MISSES)
def test_a_random_block_around_a_4_bit_gemm_agrees_with_eager(name, without_codegen):
    pick = random.Random(f"{SEED} {name}")
    norm, step = (table[pick.choice(sorted(table.keys() - SQUARE))] for table in (NORMS, OTHERS))
    matrices = torch.randn(2, WIDTH, WIDTH) * WIDTH**-0.5
    gemm, is_checkpointed = (OPENED | NEAR_MISSES)[name](matrices[0], pick), pick.random() < 0.5

    def function(vectors, w, x, labels, real):
        def block(x):
            y = gemm(norm(x * vectors[0], x, w, *vectors).float(), vectors[1].float())
            return x + step(y.to(x.dtype).sin(), x, w, *vectors)

        y = checkpoint(block, x, use_reentrant=False) if is_checkpointed else block(x)
        return ENDS["cross-entropy"](F.linear(y, w), y, labels)

    found = rules_where_it_agrees(Function(function, vectors_of_blocks()[0], matrices[1].clone()))
    assert ("4bit" in found) == (name in OPENED)


@pytest.mark.parametrize("name", MAXIMA)
def test_a_random_block_around_a_maximum_agrees_with_eager(name, without_codegen):
    pick, (kind, pool) = random.Random(f"{SEED} {name}"), MAXIMA[name]
    norm, step = (table[pick.choice(sorted(table.keys() - SQUARE))] for table in (NORMS, OTHERS))

    def function(vectors, first, second, x, labels, real):
        y = step(pool(norm(x * vectors[0], x, first, *vectors), first), x, second, *vectors)
        return ENDS["cross-entropy"](F.linear(y, second), y, labels)

    with recording() as report:
        rules_where_it_agrees(Function(function, vectors_of_blocks()[0], *torch.randn(2, WIDTH, WIDTH) / 6))
    kinds = {x.kind for fusion in report.fusions for x in fusion.program.outputs if "argmax" in x.kind}
    assert kind in kinds if kind else kinds <= {"row_argmax"}
    assert ("maxima" in rules(report)) == (name not in NEAR_MAXIMA)
