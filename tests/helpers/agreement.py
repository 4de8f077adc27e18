"""Compiling a model, and comparing it with eager against a float32 run."""

import contextlib
import copy
import logging
from collections import defaultdict

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from coda_compile import Report
from coda_compile.api.explaining import explain_without_running

BF16_ROUNDING = 2**-8


def options_for(device, **changes):
    target = "sm90" if device == "cuda" else "reference"
    chosen = {"target": target, "min_rows": 0, "strict": True} | changes
    return {f"coda.{name}": value for name, value in chosen.items()}


def in_float32(**changes):
    """Options that also fuse float32 GEMMs, where any wrong rewrite stands far out of the rounding."""
    return options_for("cpu", target="reference-float32", **changes)


def planned(function, *inputs, **changes):
    """The report of a call that is compiled but not run."""
    return explain_without_running(function, options_for("cpu", **{"min_rows": 1} | changes))(*inputs)


class Function(nn.Module):
    """`function(*parameters, *inputs)` as a model."""

    def __init__(self, function, *parameters):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(parameters)

    def forward(self, *inputs):
        return self.function(*list(self.weights), *inputs)


def weight(rows, columns):
    return torch.randn(rows, columns) * columns**-0.5


def randomized(model):
    """Norm weights of one and biases of zero would hide a rule that drops them."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def jittered(model):
    """Nearly the same weights, with which every value is rounded anew."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1 + 0.01 * torch.randn(parameter.shape, device=parameter.device))
    return model


@contextlib.contextmanager
def recording():
    """The report of what really gets compiled inside the block."""
    report = Report()
    handler = logging.Handler()
    handler.emit = lambda record: isinstance(record.args[0], str) or report.add(record.args[0])
    logger = logging.getLogger("coda_compile")
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        # A cached graph would skip the passes.
        with (
            torch._inductor.config.patch(fx_graph_cache=False),
            torch._functorch.config.patch(enable_autograd_cache=False),
        ):
            yield report
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def results(model, call, inputs, autocast=None, seeded=None):
    """The outputs and every gradient, by name. Gradients flow from the first `seeded` outputs, or all."""
    inputs = tree_map(
        lambda x: x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x, inputs
    )
    model.zero_grad(set_to_none=True)
    with torch.autocast(next(model.parameters()).device.type, autocast, enabled=autocast is not None):
        outputs = [x for x in tree_leaves(call(*inputs)) if torch.is_tensor(x) and x.is_floating_point()]
    found = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    if differentiable := [output for output in outputs[:seeded] if output.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        seeds = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in differentiable]
        torch.autograd.backward(differentiable, seeds)
    leaves = dict(model.named_parameters()) | {
        f"input {i}": x for i, x in enumerate(inputs) if torch.is_tensor(x)
    }
    return found | {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}


class QuickMatmuls(TorchDispatchMode):
    """Most CPUs multiply 16-bit matrices very slowly. This has the same float32 sum and one rounding."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        is_matmul = op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
        if is_matmul and args[0].is_cpu and args[0].element_size() == 2:
            return op(*(x.float() for x in args), **(kwargs or {})).to(args[0].dtype)
        return op(*args, **(kwargs or {}))


def _sum_of_squares(x):
    quick = torch.dot(x.flatten(), x.flatten()) if x.numel() > 2**16 else None
    return quick.double() if quick is not None and 1e-20 < quick < 1e30 else x.double().square().sum()


class Errors:
    """Each result's distance from a float32 run, in L2 norm over all the runs that are added.

    One rounding can decide the error of a scalar's or a bias's gradient. A single run then compares
    one random number with another, so such tests add several.
    """

    def __init__(self):
        self._squares = defaultdict(lambda: torch.zeros(3, dtype=torch.float64))

    def add(self, actual, eager, exact):
        assert actual.keys() == eager.keys()
        for name, truth in exact.items():
            assert (actual[name].dtype, actual[name].shape) == (eager[name].dtype, eager[name].shape), name
            parts = actual[name].float() - truth, eager[name].float() - truth, truth
            self._squares[name] += torch.stack(list(map(_sum_of_squares, parts))).cpu()

    def assert_close_enough(self, where=""):
        """At most 1.5 times as far as eager is, plus one bf16 rounding."""
        failures = []
        for name, squares in self._squares.items():
            ours, theirs, size = squares.sqrt().tolist()
            if not ours <= 1.5 * theirs + BF16_ROUNDING * size:
                failures.append(f"{name}: off by {ours:.3g}, eager by {theirs:.3g}, of {size:.3g}")
        assert not failures, where + "\n".join(failures)


def assert_close_enough(actual, eager, exact):
    errors = Errors()
    errors.add(actual, eager, exact)
    errors.assert_close_enough()


def cast(inputs, device, dtype):
    def move(x):
        if not torch.is_tensor(x):
            return x
        moved = x.detach().to(device, dtype if x.is_floating_point() else x.dtype)
        return moved.requires_grad_(x.requires_grad)

    return tree_map(move, list(inputs))


def check(
    model,
    *inputs,
    device="cpu",
    dtype=torch.bfloat16,
    autocast=False,
    draws=1,
    states=(),
    compile=None,
    yardstick=None,
    **options,
):
    """Asserts that the compiled model agrees, and returns the report of that compile.

    Each draw has other norm weights and biases, and other inputs where those are given as functions.
    `states` are further weights, by name, on each of which the model must agree too.
    `yardstick` is a context manager that each eager run enters.
    """
    stored, narrow = (torch.float32, dtype) if autocast else (dtype, None)
    model, given = model.to(device, stored), inputs
    initial = copy.deepcopy(model.state_dict())
    compiled = torch.compile(model, backend="coda", options=options_for(device, **options), **(compile or {}))
    with recording() as report:
        for name, state in (dict(states) | {"random": initial}).items():
            # A gradient through the logits would drown a trained model's own.
            errors, seeded = Errors(), 1 if name == "trained" else None
            for _ in range(draws):
                model.load_state_dict(state)
                inputs = cast([x() if callable(x) else x for x in given], device, stored)
                wide = copy.deepcopy(randomized(model) if state is initial else jittered(model)).float()
                exact = results(wide, wide, cast(inputs, device, torch.float32), None, seeded)
                with yardstick or QuickMatmuls():
                    eager = results(model, model, inputs, narrow, seeded)
                errors.add(results(model, compiled, inputs, narrow, seeded), eager, exact)
            errors.assert_close_enough(f"on {name} weights: ")
    return report


def trained(model, *inputs, loss=lambda output: output, until=0.002, rate=1e-2):
    """The weights of a model that has learned its task, so that a label's `p - 1` nearly cancels."""
    student = copy.deepcopy(model).float()
    optimizer = torch.optim.Adam(student.parameters(), rate)
    for _ in range(2000):
        value = loss(student(*(x() if callable(x) else x for x in inputs)))
        if value < until:
            return student.state_dict()
        optimizer.zero_grad()
        value.backward()
        optimizer.step()
    raise AssertionError(f"the loss stays at {value:.3g}")


def rules(report):
    return [rewrite.rule for rewrite in report.rewrites]


def fusions(report, phase, *ops, module=""):
    """The launches of a phase that took over all of these operations."""
    return [
        fusion
        for fusion in report.fusions
        if fusion.phase == phase
        and set(ops) <= set(fusion.ops)
        and any(module in name for name in fusion.modules)
    ]


def saved_bytes(model, call, *inputs):
    """What one forward pass keeps for the backward pass, weights aside."""
    weights = {x.untyped_storage().data_ptr() for x in model.parameters()}
    kept = {}

    def pack(tensor):
        if (memory := tensor.untyped_storage()).data_ptr() not in weights:
            kept[memory.data_ptr()] = memory.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        call(*inputs)
    return sum(kept.values())


def launched_kernels(step):
    """The names of the GPU kernels that `step()` runs, in order."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        step()
        torch.cuda.synchronize()
    events = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    return [event.name for event in sorted(events, key=lambda event: event.time_range.start)]
