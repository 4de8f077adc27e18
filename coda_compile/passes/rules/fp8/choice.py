"""Which projections run in FP8: their dgrads and wgrads, and on request their forward GEMMs."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch.fx import Graph, Node

from coda_compile.notices import warn_once
from coda_compile.passes import cost
from coda_compile.passes.analysis.heads import has_row_maxima, returned_results, widens_like_a_head
from coda_compile.passes.graph import gemms, grouped, nodes, tags
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.gemms import is_product
from coda_compile.passes.graph.names import is_named, module_of
from coda_compile.passes.graph.nodes import arg, aten, fake, shape
from coda_compile.passes.rules.fp8 import experts

HEAD = "it is a head, or feeds a softmax, which magnifies rounding"
NAMED = "coda.keep_bfloat16 names it"
LOW_RANK = "one side is too short to gain"
FORWARD = "FP8 in the forward pass raises the loss; coda.fp8_forward allows it"
_FORCED = " to gain; coda.min_rows = 0 forces it"


def choose_precisions(graph: Graph, context: Context) -> None:
    options = context.options
    if options.precision != "fp8":
        for name in ("keep_bfloat16", "fp8_forward", "fp8_preactivations"):
            if getattr(options, name):
                warn_once(f'coda.{name} does nothing without coda.precision="fp8"')
        return
    products = list(filter(is_product, nodes.find(graph, gemms.MM, aten.addmm.default, grouped.GROUPED_MM)))
    forward = [gemm for gemm in products if not nodes.is_backward(gemm)]
    reasons = _judge(forward, set(filter(widens_like_a_head, returned_results(graph))), context)
    by_call = defaultdict(list)
    for gemm, reason in reasons.items():
        gemm.meta[tags.WHY_NOT_FP8] = reason or ("" if options.fp8_forward else FORWARD)
        by_call[gemm.meta.get("seq_nr")].append(reason)
    for gemm in filter(nodes.is_backward, products):
        if own := by_call.get(gemm.meta.get("seq_nr", -1)):
            gemm.meta[tags.WHY_NOT_FP8] = max(own)
    if len(forward) == len(products):
        reasons = {gemm: gemm.meta[tags.WHY_NOT_FP8] for gemm in forward}
    _warn_of_idle_options(reasons, options.keep_bfloat16)


def is_chosen(gemm: Node, context: Context, *but_for: str) -> bool:
    """Whether a plain GEMM runs in FP8, or would but for these reasons."""
    is_meant = gemm.target is gemms.MM and gemm.meta.get(tags.WHY_NOT_FP8) in ("", *but_for)
    return is_meant and not why_illegal(gemm, context)


def _judge(forward: list[Node], logits: set[Node], context: Context) -> dict[Node, str]:
    """Projections of one input are judged by their joint width, so that they can still share a launch."""
    reasons = {gemm: _obstacle(gemm, logits, context) for gemm in forward}
    by_input = defaultdict(list)
    for gemm in forward:
        if not reasons[gemm]:
            by_input[nodes.origin(arg(gemm, 0))].append(gemm)
    for siblings in by_input.values():
        depth, width = shape(arg(siblings[0], 0))[1], sum(shape(gemm)[1] for gemm in siblings)
        offsets = grouped.offsets_of(siblings[0])
        each = shape(siblings[0])[0] // nodes.numel(offsets) if offsets else None
        if not context.cost.gains_from_fp8(depth, width):
            reasons |= dict.fromkeys(
                siblings,
                f"from {cost.in_words(depth)} to {cost.in_words(width)} columns is too small{_FORCED}",
            )
        elif each is not None and not context.cost.gains_from_fp8_experts(each):
            reasons |= dict.fromkeys(
                siblings, f"{cost.in_words(each)} tokens for each expert are too few{_FORCED}"
            )
    return reasons


def _obstacle(gemm: Node, logits: set[Node], context: Context) -> str:
    if any(is_named(gemm, pattern) for pattern in context.options.keep_bfloat16):
        return NAMED
    if gemm in logits or has_row_maxima(gemm):
        return HEAD
    is_thin = gemms.is_thin(gemm) and not grouped.offsets_of(gemm)
    return why_illegal(gemm, context) or (LOW_RANK if is_thin else "")


def why_illegal(gemm: Node, context: Context) -> str:
    if not context.enabled("fuse"):
        return 'coda.disable has "fuse", so none of our kernels runs'
    try:
        (experts.check if gemm.target is grouped.GROUPED_MM else gemms.check)(gemm, context)
    except Decline as decline:
        return str(decline)
    if fake(gemm).dtype != torch.bfloat16:
        return "FP8 replaces only bfloat16 GEMMs"
    return "addmm has a scale of its own" if gemm.target is aten.addmm.default else ""


def _warn_of_idle_options(reasons: dict[Node, str], patterns: Sequence[str]) -> None:
    for pattern in patterns if reasons else ():
        if not any(is_named(gemm, pattern) for gemm in reasons):
            example = module_of(min(reasons))
            known = f"names such as {example!r}" if example else "no names"
            warn_once(
                f"{pattern!r} in coda.keep_bfloat16 matches no GEMM of a graph whose modules have {known}"
            )
    unwanted = [reason for reason in reasons.values() if reason not in (HEAD, NAMED, LOW_RANK)]
    if unwanted and all(unwanted):
        warn_once(f'coda.precision="fp8" changes no GEMM of a graph: {unwanted[0]}')
