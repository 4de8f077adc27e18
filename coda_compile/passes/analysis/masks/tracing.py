"""The calls in Dynamo's graph that make a mask, as ATen operators from which its formula can be read."""

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from coda_compile.passes.analysis import writes
from coda_compile.passes.analysis.masks.proofs import Mask, cannot_follow
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.dynamo_graphs import Outer, callable_of, example, in_order
from coda_compile.passes.graph.nodes import aten
from coda_compile.torch_internals import HigherOrderOperator, enable_python_dispatcher, select_decomp_table

_FROM_INPUTS = "the attention mask depends on an input's values, so it stays"
CHANGED = "the attention mask is changed in place, so it stays"
_OUT_OF_PLACE = {operator.iand: operator.and_, operator.ior: operator.or_, operator.ixor: operator.xor}
# Beside light ones, the operators that are cheap, and give the same when they run again.
_FOLLOWED = (*nodes.CONSTANTS, nodes.prims.iota, nodes.prims.device_put, aten.cumsum, aten.index, aten.repeat)


def to_aten(function: Callable[..., Any], inputs: Sequence[Any], like: torch.Tensor) -> Graph:
    with like.fake_mode, enable_python_dispatcher(), torch.no_grad():  # type: ignore[attr-defined]
        return make_fx(lambda given: function(*given), select_decomp_table())(list(inputs)).graph


class Recipe:
    """How `steps` make a mask from `inputs`, which are sizes, and tensors that may hold anything."""

    def __init__(self, mask: Node, outer: Outer, graph: Graph) -> None:
        """With no steps, the mask is its own input."""
        self.mask, self._outer = mask, outer
        self._opaque: dict[Node, str] = {}
        for follows_booleans in (True, False):
            traced = self._trace(follows_booleans)
            if not self._is_written(graph):
                break
        else:
            self._opaque[mask] = CHANGED
            traced = self._trace(False)
        # Whether every attention that takes it sees the same values.
        self.is_constant = bool(self.steps) or not writes.first_write(graph.nodes, [mask])
        reasons = (self._unknown.get(node, _FROM_INPUTS) for node in self.inputs)
        result = traced.output_node().all_input_nodes[0]
        self.formula = Mask(result, dict(zip(traced.find_nodes(op="placeholder"), reasons)))

    def replay(self, *given: Any) -> Any:
        """Under `to_aten`. A call that fails, or does more than a formula can, is noted as opaque."""
        values, traced = dict(zip(self.inputs, given)), get_proxy_mode().tracer.graph  # type: ignore[union-attr]
        for node in self.steps:
            count = len(traced.nodes)
            try:
                values[node] = self._call(node, values)
            except Exception:
                self._opaque[node] = str(cannot_follow(nodes.op_name(node)))
                return ()
            made = itertools.islice(reversed(traced.nodes), len(traced.nodes) - count)
            if odd := next(filter(_is_beyond_a_formula, made), None):
                self._opaque[node] = (
                    CHANGED if nodes.is_mutation(odd) else str(cannot_follow(nodes.op_name(node)))
                )
        return values[self.mask]

    def _call(self, node: Node, values: dict[Node, Any]) -> Any:
        if node in self._outer:
            return values[self._outer[node]]
        arguments: Any = map_arg((node.args, node.kwargs), values.__getitem__)
        (args, kwargs), like = arguments, example(node)
        if node.target is torch.tensor and isinstance(args[0], (int, float)):
            return torch.full((), args[0], dtype=like.dtype, device=like.device)
        copying = _out_of_place(node)
        return copying(*args, **kwargs).to(like.dtype) if copying else callable_of(node)(*args, **kwargs)

    def _trace(self, follows_booleans: bool) -> Graph:
        while True:
            self._find_steps(follows_booleans)
            known = len(self._opaque)
            traced = to_aten(self.replay, list(map(example, self.inputs)), example(self.mask))
            if len(self._opaque) == known:
                return traced

    def _sources(self, node: Node) -> list[Node]:
        """The nodes whose values, and not only their sizes, a node is made from."""
        if node in self._outer:
            return [self._outer[node]]
        name = nodes.op_name(node)
        inputs = node.all_input_nodes[name.startswith("new_") or name.endswith("_like") :]
        return [x for x in inputs if not isinstance(example(x), (int, torch.SymInt))]

    def _obstacle(self, node: Node, follows_booleans: bool) -> str | None:
        if node not in self._outer and node.op not in ("call_function", "call_method"):
            return _FROM_INPUTS
        if isinstance(node.target, HigherOrderOperator) or "unbacked_bindings" in node.meta:
            return str(cannot_follow(nodes.op_name(node)))
        is_changed = _is_in_place(node) and not _out_of_place(node)
        return (
            CHANGED if is_changed or (_is_boolean(node) and not follows_booleans) else self._opaque.get(node)
        )

    def _find_steps(self, follows_booleans: bool) -> None:
        """What is small and follows from unknown numbers is an input. An unknown boolean is still 0 or 1."""
        done: dict[Node, None] = {}
        unknown: dict[Node, str] = {}
        pending = [self.mask]
        while pending:
            node = pending[-1]
            if obstacle := self._obstacle(node, follows_booleans):
                unknown[node] = obstacle
            elif waiting := [x for x in self._sources(node) if x not in done]:
                pending += waiting
                continue
            elif causes := [unknown[x] for x in self._sources(node) if x in unknown and not _is_boolean(x)]:
                unknown |= {} if self._is_dense(node) else {node: causes[0]}
            done[pending.pop()] = None
        needed = nodes.reach([self.mask], lambda node: () if node in unknown else self._sources(node))
        self.steps, self._unknown = [node for node in done if node in needed and node not in unknown], unknown
        read = (
            x
            for step in self.steps
            for x in ([self._outer[step]] if step in self._outer else step.all_input_nodes)
        )
        self.inputs = (
            list(dict.fromkeys(x for x in read if x not in self.steps)) if self.steps else [self.mask]
        )

    def _is_dense(self, node: Node) -> bool:
        sizes = getattr(example(node), "shape", ())
        return len(sizes) >= 2 and nodes.same_shape(sizes[-2:], example(self.mask).shape[-2:])

    def _is_written(self, graph: Graph) -> bool:
        """Whether a call may change what a step has made, or has read."""
        order = [node for node, _ in in_order(graph)]
        first = next((index for index, node in enumerate(order) if node in self.steps), len(order))
        read = [*self.steps, *(x for x in self.inputs if x in self._unknown)]
        return bool(
            self.steps and writes.first_write((x for x in order[first:] if x not in self.steps), read)
        )


def _is_boolean(node: Node) -> bool:
    return getattr(example(node), "dtype", None) == torch.bool


def _is_beyond_a_formula(node: Node) -> bool:
    if node.op == "placeholder" or isinstance(node.meta.get("val"), (int, torch.SymInt, torch.SymBool)):
        return False
    return nodes.is_mutation(node) or not (
        nodes.is_light(node) or nodes.is_op(node, *_FOLLOWED, *nodes.COPIES)
    )


def _is_in_place(node: Node) -> bool:
    first = node.args[0] if node.args else None
    name = nodes.op_name(node)
    is_named_so = (name.endswith("_") and name not in ("and_", "or_", "not_") and "__" not in name) or (
        getattr(node.target, "__module__", "") == "_operator" and name.startswith("i") and name != "invert"
    )
    return isinstance(first, Node) and node.op.startswith("call") and is_named_so


def _out_of_place(node: Node) -> Any:
    """For a call that writes to a new tensor which nothing else reads: the same without the write."""
    if not _is_in_place(node) or len((written := nodes.arg(node, 0)).users) > 1:
        return None
    sources = [example(x) for x in written.all_input_nodes]
    is_new = written.op != "placeholder" and writes.storages(example(written)).isdisjoint(
        writes.storages(sources)
    )
    if not (is_new or _out_of_place(written)):
        return None
    is_method = node.op == "call_method"
    return getattr(torch.Tensor, str(node.target)[:-1], None) if is_method else _OUT_OF_PLACE.get(node.target)  # type: ignore[arg-type]
