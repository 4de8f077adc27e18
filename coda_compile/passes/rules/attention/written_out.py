"""The attention rule: two products around a mask and a softmax become one kernel, which stores no scores."""

import math
import operator
from typing import Any

import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg

from coda_compile.ir.sizes import dtype_name
from coda_compile.passes.analysis import writes
from coda_compile.passes.analysis.masks.proofs import HIDING
from coda_compile.passes.graph import nodes
from coda_compile.passes.graph.context import Context, Decline, accepts
from coda_compile.passes.graph.dynamo_graphs import callable_of, example
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.guards import has_rows
from coda_compile.passes.graph.nodes import arg, op_name
from coda_compile.passes.rules.attention import masks, spellings
from coda_compile.passes.rules.attention.block_lists import Masking, masking_for
from coda_compile.passes.rules.attention.calls import OPERANDS, Call, places
from coda_compile.passes.rules.attention.spellings import Spelling, stays
from coda_compile.torch_internals import autocast_calls, set_grad_enabled

_NO_KEY = "a query could see no key, and would then average all values"


def fuse_attention(graph: Graph, context: Context) -> None:
    made: dict[Any, Masking] = {}
    for place in places(graph):
        if place.node._erased or not spellings.looks_like_attention(place.node):
            continue
        known = set(place.node.graph.nodes)
        with context.attempt(place.node):
            found = spellings.read(place.node)
            call = as_call(found, place)
            try:
                _check(found, call, context)
                _replace(found, call, context, made)
            finally:
                _erase_unread([x for x in call.node.graph.nodes if x not in known or x in found.steps])


def as_call(found: Spelling, place: Call) -> Call:
    first, last = found.steps[0], found.steps[-1]
    call = Call(last, place.outer, {}, place.kernels, place.is_transformed, place.graph)
    query, keys = arg(first, 0), arg(first, 1)
    is_turned = op_name(keys) == "transpose" and keys.args[1:] in [(2, 3), (3, 2), (-1, -2), (-2, -1)]
    call.arguments = {
        "query": query,
        "key": arg(keys, 0) if is_turned else _computed(call, "transpose", keys, 2, 3),
        "value": last.args[1],
        "attn_mask": _computed(call, operator.invert, found.hidden) if found.hidden else found.added,
        "dropout_p": found.dropout,
        "scale": found.scale,
    }
    if call.mask and (rank := example(call.mask).dim()) < 2:
        call.arguments["attn_mask"] = _computed(call, operator.getitem, call.mask, (None,) * (2 - rank))
    return call


def _computed(call: Call, target: Any, *args: Any) -> Node:
    node = call.emit(target, *args)
    with example(call.node).fake_mode:
        node.meta["example_value"] = callable_of(node)(*map_arg(args, example))  # type: ignore[misc]
    return node


def _check(found: Spelling, call: Call, context: Context) -> None:
    if found.softcap:
        raise stays("only flash-attn-4 has a softcap, and only for documents and windows")
    check_products(found, call, context)
    if call.mask:
        call.check_replaceable()
        _check_mask(found, call, context)


def check_products(found: Spelling, call: Call, context: Context) -> None:
    first, result = found.steps[0], example(call.node)
    start = keys if call.arguments["key"] in (keys := arg(first, 1)).all_input_nodes else first
    between = [x for x in first.graph.nodes if start < x < call.node and x not in found.steps]
    read = [x for x in (*first.args, found.added, found.hidden, found.sinks) if isinstance(x, Node)]
    if call.is_transformed or not call.has_plain_tensors:
        raise stays("the graph uses forward mode, torch.func or a tensor subclass")
    if context.target.device_type not in (None, result.device.type):
        raise stays(f"it runs on {result.device.type}")
    if example(first).dtype != result.dtype or dtype_name(result.dtype) not in context.target.gemm_dtypes:
        raise stays(f"its products are {dtype_name(example(first).dtype)} and {dtype_name(result.dtype)}")
    if any(map(_changes_setting, between)) or writes.first_write(between, read):
        raise stays("an operand or a setting changes between its two products")
    widths = [call.shape(name)[3] for name in OPERANDS]
    if not all(map(nodes.static, widths)) and not all(nodes.same(x, widths[0]) for x in widths):
        raise stays("its head sizes change between calls")
    if not has_rows(result.shape[0] * result.shape[2], context.options.min_rows):
        raise stays("there are fewer queries than coda.min_rows")


def _changes_setting(node: Node) -> bool:
    return node.target in (set_grad_enabled, *autocast_calls) or op_name(node) in (
        "detach_",
        "requires_grad_",
    )


def _check_mask(found: Spelling, call: Call, context: Context) -> None:
    formula = call.recipe(context.notes.setdefault(Fact.MASKS, {})).formula
    try:
        penalties = ({found.fill} if found.hidden else formula.numbers() - {0}) - {-math.inf}
    except Decline:
        raise stays("what is added to its scores may hold any number") from None
    if not all(penalty <= HIDING for penalty in penalties):
        raise stays("its mask does not just hide scores")
    # A sink takes all of such a query's weight.
    if penalties and not found.sinks and not formula.shows_diagonal():
        raise stays(_NO_KEY)


def _replace(found: Spelling, call: Call, context: Context, made: dict[Any, Masking]) -> None:
    if found.sinks:
        if not call.mask or not context.enabled("masks"):
            raise stays("only the masks rule's kernel takes sinks")
        masks.check_operands(call, context)
        masking = masking_for(call, call.recipe(context.notes[Fact.MASKS]), made)
        result, layout = masks.skipping_hidden_blocks(call, masking, found.sinks)
    elif (trial := call.try_with()) and trial.kernel:
        if call.mask and not _is_block_sparse(call, context):
            _fit_dense_mask(found, call, context)
        settings = {name: x for name, x in call.arguments.items() if name not in OPERANDS}
        result = call.emit(F.scaled_dot_product_attention, *map(call.arguments.get, OPERANDS), **settings)
        layout = trial.result
    else:
        raise stays("no attention kernel that is enabled on this device takes it")
    result.meta["example_value"] = layout
    context.rewrote(
        call.node, "attention", "two products and a softmax become one kernel, which stores no scores"
    )
    # The kernel saves its result, which the model was free to overwrite.
    call.replace_with(
        call.emit("clone", result), example(call.node) if _is_laid_out_anew(call.node) else layout
    )


def _is_block_sparse(call: Call, context: Context) -> bool:
    """Whether the masks rule will take it."""
    return context.enabled("masks") and accepts(
        lambda *unused: masks.check_operands(call, context), call.node, context
    )


def _fit_dense_mask(found: Spelling, call: Call, context: Context) -> None:
    is_dropped = context.enabled("causal") and call.recipe(context.notes[Fact.MASKS]).formula.is_causal()
    if found.hidden and not is_dropped:
        raise stays("a dense mask would be added, which does not hide a NaN as filling does")
    if found.added and example(call.mask).dtype != (dtype := example(call.node).dtype):
        call.arguments["attn_mask"] = _computed(call, "to", call.mask, dtype)


def _is_laid_out_anew(result: Node) -> bool:
    """Whether all that follows is the same for any strides of the result."""
    readers = list(nodes.users_through(result, lambda x: op_name(x) in ("transpose", "permute")))
    return list(map(op_name, readers)) == ["contiguous"]


def _erase_unread(calls: list[Node]) -> None:
    parts = (x for call in calls for x in call.users if nodes.is_getitem(x))
    turned = (x for call in calls for x in call.all_input_nodes if op_name(x) == "transpose")
    for node in sorted({*calls, *parts, *turned}, reverse=True):
        if not node.users and node.op != "placeholder":
            node.graph.erase_node(node)
    if calls:
        calls[0].graph.owning_module.recompile()
