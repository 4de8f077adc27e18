"""The causal rule: a dense mask that is always exactly causal becomes `is_causal=True`."""

from torch.fx import Graph

from coda_compile.passes.analysis.masks.proofs import NOT_CAUSAL
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.nodes import same_shape
from coda_compile.passes.rules.attention.calls import masked_calls


def drop_causal_masks(graph: Graph, context: Context) -> None:
    known = context.notes.setdefault(Fact.MASKS, {})
    for call in masked_calls(graph):
        try:
            call.check_replaceable()
            if not (mask := call.recipe(known).formula).is_causal():
                raise Decline(next(iter(mask.doubts), NOT_CAUSAL))
            if not same_shape(call.shape("attn_mask")[-2:], [call.shape(x)[-2] for x in ("query", "key")]):
                raise Decline("the attention mask is broadcast, so it stays")
            call.drop_mask(is_causal=True)
        except Decline as decline:
            # Otherwise the next rule has the last word.
            if not context.enabled("masks"):
                context.declined(call.node, str(decline))
        else:
            context.rewrote(call.node, "causal", "the mask is exactly causal, so attention takes no mask")
