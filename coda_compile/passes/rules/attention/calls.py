"""Calls of `scaled_dot_product_attention` in Dynamo's graph, and their replacement.

The rules run there, before attention has picked a kernel, so that the backward pass follows.
"""

import operator
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg
from torch.nn.attention import SDPBackend

from coda_compile.ir.sizes import dtype_name
from coda_compile.passes.analysis import writes
from coda_compile.passes.analysis.masks.tracing import Recipe
from coda_compile.passes.graph import dynamo_graphs, nodes
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import Outer, example
from coda_compile.passes.graph.frames import inverse
from coda_compile.passes.graph.guards import fixed, has_rows, holds
from coda_compile.passes.graph.nodes import aten, same, same_shape
from coda_compile.torch_internals import (
    FakeTensor,
    TorchDispatchMode,
    attention_kernels,
    by_priority,
    is_checkpointed_block,
    set_attention_kernels,
    using_attention_kernels,
)

OPERANDS = ("query", "key", "value")
_PARAMETERS = (*OPERANDS, "attn_mask", "dropout_p", "is_causal")
_HEAD_SIZES = range(16, 257)
_LARGEST_BATCH = 2**16 - 1  # it is the second dimension of the kernels' grid


class Trial(NamedTuple):
    """What a call does on fake tensors."""

    result: torch.Tensor
    kernel: tuple[Any, Any, Any] | None  # the operator and its arguments, or None for plain math


class _FindKernel(TorchDispatchMode):
    found: tuple[Any, Any, Any] | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten.scaled_dot_product_attention.default:  # as in inference mode
            with self:
                return op.decompose(*args, **kwargs)
        if "attention" in op.name() and "math" not in op.name():
            self.found = op, args, kwargs
        return op(*args, **kwargs)


@dataclass
class Call:
    node: Node
    outer: Outer
    arguments: dict[str, Any]
    kernels: list[SDPBackend]  # that the user allows here, best first
    is_transformed: bool
    graph: Graph  # the outermost

    @property
    def mask(self) -> Node:
        return self.arguments["attn_mask"]

    @property
    def has_plain_tensors(self) -> bool:
        tensors = filter(None, map(self.arguments.get, (*OPERANDS, "attn_mask")))
        return all(type(example(x)) is FakeTensor for x in tensors)

    def shape(self, name: str) -> tuple[nodes.Size, ...]:
        return tuple(example(self.arguments[name]).shape)

    @property
    def scale(self) -> float:
        given = self.arguments.get("scale")
        return fixed(self.shape("query")[3]) ** -0.5 if given is None else float(given)

    def why_no_tiles(self, context: Context) -> str | None:
        """What keeps the operands from our choice of kernel, be it block-sparse or flash."""
        result, target = example(self.node), context.target
        query, key, value = map(self.shape, OPERANDS)
        if not self.has_plain_tensors:
            return "attention gets a tensor subclass"
        # Both are flash kernels. torch itself puts cuDNN's first on Hopper.
        if [x for x in self.kernels if x != SDPBackend.CUDNN_ATTENTION][:1] != [SDPBackend.FLASH_ATTENTION]:
            return "sdpa_kernel asks for another kernel than flash attention"
        if target.device_type not in (None, result.device.type):
            return f"attention runs on {result.device.type}"
        if dtype_name(result.dtype) not in target.gemm_dtypes:
            return f"attention is {dtype_name(result.dtype)}"
        if isinstance(self.arguments.get("scale"), Node):
            return "attention's scale changes between calls"
        if (
            not len(query) == len(key) == 4
            or not same_shape(key[:3], value[:3])
            or not same(query[0], key[0])
        ):
            return "attention's operands are not all [batch, heads, length, size]"
        heads, key_heads, *sizes = map(nodes.static, (query[1], key[1], query[3], value[3]))
        if not heads or not key_heads or heads % key_heads or not all(size in _HEAD_SIZES for size in sizes):
            return "attention needs a fixed number of heads, of a fixed size from 16 to 256"
        if not (holds(query[2] >= 2) and holds(key[2] >= 2)):
            return "attention has a single query or key"
        if not holds(query[0] <= _LARGEST_BATCH):
            return f"attention has a batch of more than {_LARGEST_BATCH}"
        if not has_rows(query[0] * query[2], context.options.min_rows):
            return "attention has fewer queries than coda.min_rows"
        return None

    @property
    def blocks(self) -> list[Node]:
        return dynamo_graphs.blocks_around(self.graph, self.node.graph) or []

    def recipe(self, known: dict[Node, Recipe]) -> Recipe:
        """Layers share a mask, so it is read once."""
        mask = self.mask
        while mask in self.outer:
            mask = self.outer[mask]
        if mask not in known:
            known[mask] = Recipe(mask, self.outer, self.graph)
        return known[mask]

    def check_replaceable(self) -> None:
        if self.is_transformed:
            raise Decline("the graph uses forward mode or torch.func, so the attention mask stays")
        # A mask with more batches or heads than the query would also widen the result.
        mask, query = self.shape("attn_mask"), self.shape("query")
        pairs = zip(reversed(mask[:-2]), reversed(query[:-2]))
        if len(mask) > len(query) or not all(same(own, 1) or same(own, other) for own, other in pairs):
            raise Decline("the attention mask is larger than the query, so it stays")

    def try_with(self, **changes: Any) -> Trial | None:
        """None if no kernel that the user allows takes these arguments."""
        original = example(self.node)

        def operand(node: Node) -> Any:
            """With autocast's casts."""
            value = example(node)
            return value.to(original.dtype) if torch.is_tensor(value) and value.is_floating_point() else value

        with (
            original.fake_mode,
            torch.autocast(original.device.type, enabled=False),
            using_attention_kernels(self.kernels),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            arguments: Any = map_arg(self.arguments | changes, operand)
            try:
                with _FindKernel() as finder:
                    return Trial(F.scaled_dot_product_attention(**arguments), finder.found)
            except RuntimeError:
                return None

    def drop_mask(self, is_causal: bool) -> None:
        changes: dict[str, Any] = {"attn_mask": None, "is_causal": is_causal}
        trial = None
        if self.has_plain_tensors:
            groups = self.without_repeats()
            if groups and (trial := self.try_with(**changes, **groups)) and trial.kernel:
                changes |= groups
            elif not (trial := self.try_with(**changes)):
                raise Decline("no attention kernel that is enabled would take the call without its mask")
        arguments = self.arguments | changes
        operands = [arguments.pop(name) for name in OPERANDS]
        result = self.emit(F.scaled_dot_product_attention, *operands, **arguments)
        result.meta["example_value"] = trial.result if trial else example(self.node)  # later rules read it
        self.replace_with(result, example(result))

    def without_repeats(self) -> dict[str, Any]:
        """A dense mask also makes callers copy each key and value head for its group of queries."""
        key, value = (_before_repeat(self.arguments[name]) for name in ("key", "value"))
        # A query with one head is broadcast over the keys' heads, which groups cannot express.
        is_grouped = same_shape(self.shape("query")[:-2], self.shape("value")[:-2])
        if is_grouped and key and value and same_shape(example(key).shape[:2], example(value).shape[:2]):
            return {"key": key, "value": value, "enable_gqa": True}
        return {}

    def emit(self, target: Any, *args: Any, **kwargs: Any) -> Node:
        graph = self.node.graph
        with graph.inserting_before(self.node):
            node = (graph.call_method if isinstance(target, str) else graph.call_function)(
                target, args, kwargs
            )
        node.meta |= {key: x for key, x in self.node.meta.items() if key != "example_value"}
        return node

    def replace_with(self, result: Node, laid_out_as: torch.Tensor) -> None:
        """The result gets the original's strides, on which the model's views may count."""
        original, graph = example(self.node), self.node.graph
        blocks = self.blocks[1:]
        strides = zip(original.shape, original.stride(), laid_out_as.stride())
        if not all(same(size, 1) or same(old, new) for size, old, new in strides):
            order = nodes.memory_order(original)
            result = self.emit(
                "permute", self.emit("contiguous", self.emit("permute", result, order)), inverse(order)
            )
        result.meta["example_value"] = original
        self.node.replace_all_uses_with(result)
        graph.erase_node(self.node)
        for own in (graph, *(x.graph for x in blocks)):
            own.owning_module.recompile()


def places(graph: Graph) -> Iterator[Call]:
    """Each node, with the settings under which attention would run there, and no arguments."""
    # Inductor first shows each block on its own, where nothing is known about a mask from outside.
    if is_checkpointed_block(graph):
        return
    kernels, is_transformed = attention_kernels(), dynamo_graphs.is_transformed(graph)
    for node, outer in list(dynamo_graphs.in_order(graph)):
        if node.target is set_attention_kernels:
            chosen = [getattr(SDPBackend, nodes.arg(name, 0)) for name in nodes.arg(node, 0)]
            has_priority = nodes.arg(node, 1)
            kernels = chosen if has_priority else by_priority(chosen)
        yield Call(node, outer, {}, kernels, is_transformed, graph)


def attention_calls(graph: Graph) -> Iterator[Call]:
    for call in places(graph):
        if call.node.target is F.scaled_dot_product_attention:
            arguments: dict[str, Any] = dict(zip(_PARAMETERS, call.node.args)) | call.node.kwargs
            arguments |= {
                name: _as_number(arguments[name]) for name in ("dropout_p", "scale") if name in arguments
            }
            yield replace(call, arguments=arguments)


def masked_calls(graph: Graph) -> Iterator[Call]:
    for call in attention_calls(graph):
        given = call.arguments.get
        if isinstance(given("attn_mask"), Node) and given("is_causal", False) is False:
            yield call


def _as_number(argument: Any) -> Any:
    """Under `dynamic=True` a float is a node, although the call has a guard on its value."""
    value = example(argument) if isinstance(argument, Node) else argument
    is_known = isinstance(value, float) or (isinstance(value, torch.SymFloat) and value.node.has_hint())
    return float(value) if is_known else argument


def _before_repeat(node: Node) -> Node | None:
    """The x of `x[:, :, None].expand(b, h, n, s, d).reshape(b, h * n, s, d)`."""
    chain = [node]
    for names in (("reshape",), ("expand",), (operator.getitem,)):
        readers = [x for x in chain[-1].users if not isinstance(example(x), (int, torch.SymInt, torch.Size))]
        if chain[-1].target not in names or len(readers) != 1:
            return None
        chain.append(chain[-1].all_input_nodes[0])
    whole = slice(None)
    repeated, expanded, _, source = map(example, chain)
    is_inserted = chain[2].args[1] in ((whole, whole, None, whole, whole), (whole, whole, None))
    if not is_inserted or source.dim() != 4 or writes.first_write(node.graph.nodes, chain):
        return None
    batch, heads, length, size = source.shape
    copies = expanded.shape[2]
    is_repeat = same_shape(expanded.shape, (batch, heads, copies, length, size))
    return (
        chain[3] if is_repeat and same_shape(repeated.shape, (batch, heads * copies, length, size)) else None
    )
