"""The flash rule: causal attention takes flash-attn-4, where that is installed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.ops import flash_builds
from coda_compile.ops.flash_attention import attention_by_flash, flash_attention
from coda_compile.ops.flash_kernels import Settings, flash_4_takes, has_flash_4, version
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import example
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import same
from coda_compile.passes.rules.attention.calls import OPERANDS, Call, attention_calls
from coda_compile.passes.rules.attention.checkpoint_policies import keep_policy

_HEAD_ALIGNMENT = 8
_LARGEST_HEAD_ANYWHERE = 192  # torch's backward kernel needs more shared memory than an RTX card has


def take_flash_4(graph: Graph, context: Context) -> None:
    for call in attention_calls(graph):
        result, given = example(call.node), call.arguments.get
        is_plain = given("attn_mask") is None and given("is_causal") is True and given("dropout_p", 0) == 0
        if not is_plain or call.is_transformed:
            continue
        stands_in = _lacks_a_cpu_kernel(call) and not why_no_flash(call, context)
        if not (stands_in or _gains(call, context)):
            continue
        with context.attempt(call.node):
            if obstacle := why_no_flash(call, context) or (not stands_in and _why_padded(call)):
                raise Decline(f"{obstacle}, so attention keeps torch's kernel")
            kernel = "one operator, as on a GPU" if stands_in else "flash-attn-4"
            context.rewrote(call.node, "flash", f"causal attention takes {kernel}")
            keep_policy(call, flash_attention)
            arguments = call.arguments | call.without_repeats()
            attended = attend(call.emit, [arguments[name] for name in OPERANDS], result.dtype, call.scale)
            with result.fake_mode:
                layout = result.transpose(1, 2).contiguous().transpose(1, 2)
            call.replace_with(attended, layout)
            if not context.is_explained:
                settings = Settings(None, None, call.scale, 0.0, 0.0)
                flash_builds.start(examples(arguments, result.dtype), settings)


def examples(arguments: Mapping[str, Any], dtype: torch.dtype) -> list[torch.Tensor]:
    """Fake operands, as `coda::flash_attention` gets them."""
    given = [example(arguments[name]) for name in OPERANDS]
    with given[0].fake_mode:
        return [x.transpose(1, 2).to(dtype) for x in given]


def _gains(call: Call, context: Context) -> bool:
    result = example(call.node)
    is_long = bool(version()) and context.cost.gains_from_flash_4(result.numel() * result.shape[-2])
    return is_long and has_flash_4(result.device)


def _lacks_a_cpu_kernel(call: Call) -> bool:
    """torch would write the scores out, and the reference target's plan would not be the GPU's."""
    return example(call.node).is_cpu and not same(call.shape("key")[-1], call.shape("value")[-1])


def _why_padded(call: Call) -> str | None:
    arguments = call.arguments | call.without_repeats()
    query, key, value = (example(arguments[name]).shape for name in OPERANDS)
    is_taken = flash_4_takes(*map(fixed, (query[1], key[1], key[3], value[3])))
    return None if is_taken else "flash-attn-4 would need the values padded to the keys' size"


def why_no_flash(call: Call, context: Context, has_extras: bool = False) -> str | None:
    """`has_extras` tells of sinks or a softcap."""
    if obstacle := call.why_no_tiles(context):
        return obstacle
    query, key, value = map(call.shape, OPERANDS)
    device, dropout = example(call.node).device, call.arguments.get("dropout_p", 0)
    if isinstance(dropout, Node) or dropout >= 1:
        return "attention's dropout changes between calls, or drops everything"
    if not same(query[2], key[2]):
        return "attention has other numbers of queries and keys"
    if fixed(key[3]) % _HEAD_ALIGNMENT or fixed(value[3]) % _HEAD_ALIGNMENT:
        return f"the size of attention's keys or values is no multiple of {_HEAD_ALIGNMENT}"
    if fixed(value[3]) > fixed(key[3]):
        return "attention's values are wider than its keys"
    if device.type == "cuda" and fixed(key[3]) > _LARGEST_HEAD_ANYWHERE and not context.target.has_kernels:
        return f"not every GPU has a flash kernel for heads larger than {_LARGEST_HEAD_ANYWHERE}"
    if has_extras and device.type == "cuda" and (dropout or not has_flash_4(device)):
        return "only flash-attn-4 takes sinks or a softcap, and it has no dropout"
    return None


def attend(
    emit: Any,
    operands: list[Node],
    dtype: torch.dtype,
    scale: float,
    sinks: Node | None = None,
    documents: tuple[Any, Any] = (None, None),
    softcap: float = 0.0,
    dropout: float = 0.0,
) -> Node:
    """On operands [B, H, S, D]. The casts are autocast's."""
    by_row = [emit("transpose", emit("to", x, dtype), 1, 2) for x in operands]
    result = emit(attention_by_flash, *by_row, sinks, *documents, scale, softcap, float(dropout))
    return emit("transpose", result, 1, 2)
