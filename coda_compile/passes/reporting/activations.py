"""Recognise an activation function by its values, however it is written."""

import contextlib
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.nodes import arg, aten
from coda_compile.torch_internals import real_tensors

# The last one saturates a softcap.
_SAMPLES = (-6.0, -3.0, -1.5, -0.5, 0.3, 1.0, 2.5, 5.0, 20.0, 1e6)
_TOLERANCE = 0.03  # GELU's approximations by tanh and by a sigmoid are within this
_MOST_STEPS = 16
# Each with its name when another tensor multiplies it.
_KNOWN: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    ("SiLU", "SwiGLU"): F.silu,
    ("GELU", "GeGLU"): F.gelu,
    ("ReLU", "ReGLU"): F.relu,
    ("squared ReLU", "gated squared ReLU"): lambda x: F.relu(x).square(),
    ("Mish", "gated Mish"): F.mish,
    ("softplus", "gated softplus"): F.softplus,
    ("sigmoid", "sigmoid gate"): torch.sigmoid,
    ("tanh", "tanh gate"): torch.tanh,
}
_CURVED = (aten.exp, aten.sigmoid, aten.tanh, aten.erf, aten.relu, aten.clamp_min, aten.maximum, aten.where)


def find_activations(source: Node) -> Iterator[tuple[str, set[Node]]]:
    """The known functions that the graph computes of `source`, each with its nodes."""
    steps = _functions_of(source)
    if not any(nodes.is_op(step, *_CURVED) for step in steps):
        return
    found = {}
    # Steps that fail on real numbers, such as those on masks and indices, are no activation.
    with real_tensors(), contextlib.suppress(RuntimeError):
        values = {source: torch.tensor(_SAMPLES, dtype=torch.float64, device="cpu")}
        for step in steps:
            values[step] = _evaluate(step, values)
            if values[step].is_floating_point() and (names := _recognise(values[source], values[step])):
                found[step] = names
    for step, (plain, gated) in found.items():
        own = nodes.ancestors_after([step], source).intersection(steps)
        gates = [x for x in nodes.users_through(step, nodes.is_transparent) if _is_gate(x, steps)]
        yield gated if gates else plain, own.union(gates)


def _functions_of(source: Node) -> list[Node]:
    """The elementwise nodes that depend on nothing but `source` and constants, in order."""
    known, pending = [source], list(source.users)
    while pending and len(known) <= _MOST_STEPS:
        node = pending.pop(0)
        if node in known or nodes.is_backward(node) or not nodes.is_pointwise(node):
            continue
        is_closed = all(x in known or nodes.constant_of(x) is not None for x in node.all_input_nodes)
        if is_closed and nodes.is_tensor(node) and getattr(node.target, "namespace", "") in ("aten", "prims"):
            known.append(node)
            pending += node.users
    return sorted(known[1:])


def _evaluate(step: Node, values: dict[Node, Tensor]) -> Tensor:
    def value(x: Node) -> Tensor:
        return values[x] if x in values else torch.tensor(nodes.constant_of(x), device="cpu")

    if nodes.is_transparent(step):
        return value(arg(step, 0))
    args, kwargs = map_arg((step.args, step.kwargs), value)
    return step.target(*args, **kwargs)  # type: ignore[operator]


def _recognise(x: Tensor, y: Tensor) -> tuple[str, str] | None:
    def is_close(expected: Tensor) -> bool:
        return bool(((y - expected).abs() <= _TOLERANCE).all())

    names = next((names for names, function in _KNOWN.items() if is_close(function(x))), None)
    cap = float(y.flatten()[-1])
    return names or (("softcap", "softcap") if 1 < cap < 1e4 and is_close(cap * (x / cap).tanh()) else None)


def _is_gate(node: Node, steps: list[Node]) -> bool:
    """Whether a node multiplies by another activation, and not by a scale or a dropout mask."""
    if node in steps or nodes.is_backward(node) or not nodes.is_op(node, aten.mul):
        return False
    factors = nodes.tensor_arguments(node)
    return len(factors) == 2 and all(
        nodes.same_shape(nodes.shape(x), nodes.shape(node))
        and nodes.fake(nodes.origin(x)).is_floating_point()
        and nodes.origin(x).target is not nodes.CAST
        for x in factors
    )
