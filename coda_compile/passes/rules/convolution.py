"""The convolution rule: a short depthwise convolution over positions becomes a sum of shifted products.

`conv1d` wants positions last, so a Transformer transposes its activations there and back, in both passes.
The sum keeps channels last, and is elementwise work that joins its neighbours in one kernel.
"""

import re
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.proxy import GraphAppendingTracer

from coda_compile.ops.shifted_products import shifted_products
from coda_compile.passes.graph import dynamo_graphs, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import callable_of, example
from coda_compile.torch_internals import enable_python_dispatcher, is_written, tree_leaves

_MOST_TAPS = 8
_DEFAULTS = {
    "input": None,
    "weight": None,
    "bias": None,
    "stride": 1,
    "padding": 0,
    "dilation": 1,
    "groups": 1,
}
_PLACE = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")
_ALL = slice(None)
# Triton kernels, checkpointed blocks and a library's operators may count on eager's strides.
_OPAQUE_MODULES = re.compile(r"torch\._?ops\.(?!(aten|coda)$)")


def shift_instead(graph: Graph, context: Context) -> None:
    if dynamo_graphs.is_transformed(graph):
        return
    for block, _ in dynamo_graphs.with_blocks(graph):
        for call in block.find_nodes(op="call_function", target=torch.conv1d):
            given: dict[str, Any] = _DEFAULTS | dict(zip(_DEFAULTS, call.args)) | call.kwargs
            given = {name: x[0] if isinstance(x, (tuple, list)) else x for name, x in given.items()}
            if _is_short_and_depthwise(call, given):
                with context.attempt(call):
                    _rewrite(call, given, context)


def _is_short_and_depthwise(call: Node, given: dict[str, Any]) -> bool:
    x, weight = example(given["input"]), example(given["weight"])
    return (
        all(type(given[name]) is int for name in ("stride", "padding", "dilation"))
        and given["stride"] == 1
        and x.dim() == 3
        and x.dtype in (torch.bfloat16, torch.float16, torch.float32)
        and nodes.same(x.stride(1), 1)
        and nodes.same_shape(weight.shape[:2], (x.shape[1], 1))
        and 0 < (taps := nodes.static(weight.shape[2]) or 0) <= _MOST_TAPS
        and given["padding"] <= (taps - 1) * given["dilation"]
    )


def _dropped_end(call: Node, padding: int) -> tuple[Node, int]:
    """Match `conv(...)[..., :length]`, which makes it causal. Returns the slice and how much it drops."""
    user = next(iter(call.users), call)
    if len(call.users) == 1 and nodes.is_getitem(user) and isinstance(index := user.args[1], tuple):
        part: Any = index[-1]
        if index[:-1] in ((...,), (_ALL, _ALL)) and isinstance(part, slice) and not (part.start or part.step):
            dropped = nodes.static(example(call).shape[2] - example(user).shape[2])
            if dropped is not None and dropped <= padding:
                return user, dropped
    return call, 0


def _rewrite(call: Node, given: dict[str, Any], context: Context) -> None:
    result, dropped = _dropped_end(call, given["padding"])
    _check_layout_is_free(result)
    graph, like, before = call.graph, example(call), call.prev
    proxy = GraphAppendingTracer(graph).proxy
    with graph.inserting_before(call):
        # Autocast has chosen the type.
        x, weight, bias = (given[x] and proxy(given[x]).to(like.dtype) for x in ("input", "weight", "bias"))
        ends = [given["padding"], given["padding"] - dropped]
        summed = shifted_products(x.transpose(1, 2), weight.squeeze(1), bias, ends, given["dilation"])
        new = summed.transpose(1, 2).node
    with like.fake_mode, enable_python_dispatcher(), torch.set_grad_enabled(like.requires_grad):
        while (before := before.next) is not call:
            before.meta |= {key: call.meta[key] for key in _PLACE if key in call.meta}
            before.meta["example_value"] = _again(before, {})
    context.rewrote(call, "convolution", "shifted products with channels last, and no transposed copy")
    result.replace_all_uses_with(new)
    for node in dict.fromkeys([result, call]):
        graph.erase_node(node)
    graph.owning_module.recompile()


def _again(call: Node, changed: dict[Node, Any]) -> Any:
    args, kwargs = map_arg((call.args, call.kwargs), lambda x: changed.get(x, example(x)))
    return callable_of(call)(*args, **kwargs)


def _check_layout_is_free(result: Node) -> None:
    """Follows the new strides through the calls after it, until they are as they were."""
    like, outputs = example(result), list(map(example, result.graph.output_node().all_input_nodes))
    with like.fake_mode, enable_python_dispatcher(), torch.no_grad():
        changed = {result: torch.empty_permuted(like.shape, (0, 2, 1), dtype=like.dtype, device=like.device)}
        for node in result.graph.nodes:
            read = [x for x in node.all_input_nodes if x in changed]
            if not read or nodes.op_name(node) in ("linear", "opaque"):
                continue
            is_opaque = _OPAQUE_MODULES.match(getattr(node.target, "__module__", None) or "")
            is_seen = node.op == "output" or is_opaque or "stride" in nodes.op_name(node)
            if is_seen or any(map(is_written, _tensors([example(x) for x in (node, *read)]))):
                raise Decline("the convolution stays: its result is returned, overwritten or read by strides")
            try:
                value = _again(node, changed)
            except Exception:
                raise Decline("the convolution stays: what follows needs its positions last") from None
            if not all(map(_has_same_strides, _tensors(value), _tensors(example(node)))):
                changed[node] = value
            elif _share_memory(value, [changed[x] for x in read]) and _share_memory(example(node), outputs):
                raise Decline("the convolution stays: a copy that is returned would become a view")


def _tensors(values: Any) -> list[Tensor]:
    return list(filter(torch.is_tensor, tree_leaves(values)))


def _share_memory(these: Any, those: Any) -> bool:
    return any(x.untyped_storage() is y.untyped_storage() for x in _tensors(these) for y in _tensors(those))


def _has_same_strides(x: Tensor, y: Tensor) -> bool:
    return all(nodes.same(size, 1) or nodes.same(a, b) for size, a, b in zip(x.shape, x.stride(), y.stride()))
