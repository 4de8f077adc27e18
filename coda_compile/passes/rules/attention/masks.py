"""The masks rule: a mask that hides nothing is dropped; under any other, attention skips hidden blocks."""

import contextlib
import math
import operator
from typing import Any

import torch
from torch.fx import Graph, Node

from coda_compile.ops.masked_attention import laid_out_like, masked_attention
from coda_compile.ops.sinks import attention_with_sinks
from coda_compile.passes.analysis.masks.proofs import HIDING
from coda_compile.passes.analysis.masks.tracing import CHANGED, Recipe
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.dynamo_graphs import drop_unread_inputs, example
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.guards import fixed
from coda_compile.passes.graph.nodes import static
from coda_compile.passes.rules.attention.block_lists import Masking, masking_for
from coda_compile.passes.rules.attention.calls import OPERANDS, Call, masked_calls
from coda_compile.passes.rules.attention.checkpoint_policies import keep_policy


def choose_kernels(graph: Graph, context: Context) -> None:
    known, made = context.notes.setdefault(Fact.MASKS, {}), dict[Any, Masking]()
    for call in masked_calls(graph):
        with context.attempt(call.node):
            call.check_replaceable()
            if _shows_all(call, known):
                call.drop_mask(is_causal=False)
                context.rewrote(call.node, "masks", "the mask hides nothing, so attention takes no mask")
            else:
                check_operands(call, context)
                _check_only_hides(call, known)
                context.rewrote(call.node, "masks", "attention skips the blocks that its mask hides")
                keep_policy(call, masked_attention)
                masking = masking_for(call, call.recipe(known), made)
                for maker in masking.obstacles:
                    context.declined(call.node, f"the attention mask {maker}, so it is read from memory")
                call.replace_with(*skipping_hidden_blocks(call, masking))


def drop_unread_masks(graph: Graph, context: Context) -> None:
    """Or they would be built, only to cross a cut."""
    steps = [step for recipe in context.notes.get(Fact.MASKS, {}).values() for step in reversed(recipe.steps)]
    for _ in range(2 * bool(steps)):  # inside checkpointed blocks, and then before them
        for step in steps:
            if not (step.users or step._erased or step.op == "placeholder"):
                step.graph.erase_node(step)
        drop_unread_inputs(graph)
        graph.owning_module.recompile()


def _shows_all(call: Call, known: dict[Node, Recipe]) -> bool:
    with contextlib.suppress(Decline):
        return call.recipe(known).formula.shows_all()
    return False


def _stays(cause: str) -> Decline:
    return Decline(f"{cause}, so the attention mask stays dense")


def check_operands(call: Call, context: Context) -> None:
    if obstacle := call.why_no_tiles(context):
        raise _stays(obstacle)
    if call.arguments.get("dropout_p", 0) != 0:
        raise _stays("attention has dropout, which the block-sparse kernels lack")
    if fixed(call.shape("value")[3]) > fixed(call.shape("key")[3]):
        raise _stays("attention's values are wider than its keys, by which the kernels' tiles are chosen")


def _check_only_hides(call: Call, known: dict[Node, Recipe]) -> None:
    if example(call.mask).dtype == torch.bool:
        return
    try:
        penalties = call.recipe(known).formula.numbers() - {0, -math.inf}
    except Decline as decline:
        cause = " and changed in place" if str(decline) == CHANGED else ", and may hold any number"
        raise Decline(
            f"the attention mask is added to the scores{cause}, so it stays; make it boolean"
        ) from None
    if not all(penalty <= HIDING for penalty in penalties):
        raise _stays("the mask adds numbers that do not just hide a score")
    if penalties and not call.recipe(known).formula.shows_diagonal():
        raise _stays("a query could see no key, and would then average all values; hide with -inf")


def _is_dynamic_broadcast(operand: Node) -> bool:
    """Inductor may save one with other strides, which the backward pass then takes to be fixed numbers."""
    strides = [static(stride) for stride in example(operand).stride()]
    return 0 in strides and None in strides


def skipping_hidden_blocks(
    call: Call, masking: Masking, sinks: Node | None = None
) -> tuple[Node, torch.Tensor]:
    """The result, and a tensor that is laid out as it is."""
    arguments, original, emit = call.arguments | call.without_repeats(), example(call.node), call.emit
    # The casts are autocast's.
    operands = [emit("to", arguments[name], original.dtype) for name in OPERANDS]
    with original.fake_mode:
        query = example(arguments["query"]).to(original.dtype)
        query = query.contiguous() if _is_dynamic_broadcast(arguments["query"]) else query
        layout = laid_out_like(query, original.shape[-1])
    for position, name in enumerate(OPERANDS):
        if _is_dynamic_broadcast(arguments[name]):
            operands[position] = emit("contiguous", operands[position])
    if sinks:
        return emit(attention_with_sinks, sinks, *operands, *masking[:3], call.scale), layout
    return emit(operator.getitem, emit(masked_attention, *operands, *masking[:3], call.scale), 0), layout
