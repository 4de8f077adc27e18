"""Every pass in order, with its names in `coda.disable`, and what it needs, gives and ends."""

from torch.fx import Graph

from coda_compile.passes.analysis import heads, streams
from coda_compile.passes.fusion import centring, fuse, launches, skipping
from coda_compile.passes.graph import cleanup, grouped, nodes, phases, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.inductor import (
    attention_layouts,
    budget,
    casts,
    combines,
    disguise,
    grouped_layouts,
    input_tags,
    pitches,
    random_sizes,
    repeatable,
    short_sums,
)
from coda_compile.passes.patterns import replacement
from coda_compile.passes.reporting import ddp, expert_loops, labels, leftovers, obstacles
from coda_compile.passes.rules import (
    accumulate,
    adapters,
    biases,
    choices,
    complex_numbers,
    convolution,
    copies,
    embedding,
    filled,
    folded_heads,
    hub_layers,
    merged,
    mutation,
    picks,
    recompute,
    rounding,
    single_products,
)
from coda_compile.passes.rules.attention import causal, flash, joined_queries, masks, pair_order, written_out
from coda_compile.passes.rules.experts import (
    bias_gradients,
    gates,
    interleaved,
    permutations,
    recomputed,
    routers,
    routing_weights,
    unsorted,
)
from coda_compile.passes.rules.four_bit import calls, lifetimes
from coda_compile.passes.rules.fp8 import choice, operands, preactivations, saved
from coda_compile.passes.rules.loss import (
    chunked,
    closed_forms,
    divergence,
    entropy,
    exponent,
    planning,
    ranges,
    row_chunks,
    shares,
    sliced,
    top_k,
    transposed,
    unlabelled,
)
from coda_compile.passes.rules.norm import adjoint, learned_scales, scale
from coda_compile.passes.stages import Pass, Stage, check_order

DYNAMO, JOINT, PARTITION, FUSION = Stage
_HEADS, _PLANS = [Fact.HEADS, Fact.PINNED], [Fact.HEAD_PLANS]
_FUSED = [Fact.LAUNCHES]

PIPELINE = [
    Pass(DYNAMO, ddp.warn_of_cuts, any_graph=True),
    Pass(DYNAMO, expert_loops.warn_of_loops, any_graph=True),
    Pass(DYNAMO, hub_layers.report_layers, ("hub",), any_graph=True),
    Pass(DYNAMO, calls.open_linears, ("4bit",), any_graph=True),
    Pass(DYNAMO, replacement.apply_patterns, any_graph=True),
    Pass(DYNAMO, filled.as_concatenations, any_graph=True),
    Pass(DYNAMO, written_out.fuse_attention, ("attention",), gives=[Fact.MASKS], any_graph=True),
    Pass(DYNAMO, causal.drop_causal_masks, ("causal",), [Fact.MASKS], [Fact.MASKS], any_graph=True),
    Pass(DYNAMO, masks.choose_kernels, ("masks",), [Fact.MASKS], [Fact.MASKS], any_graph=True),
    Pass(DYNAMO, flash.take_flash_4, ("flash",), [Fact.MASKS], any_graph=True),
    Pass(DYNAMO, joined_queries.join_by_token, any_graph=True),
    Pass(DYNAMO, masks.drop_unread_masks, needs=[Fact.MASKS], any_graph=True),
    Pass(DYNAMO, convolution.shift_instead, ("convolution",), any_graph=True),
    # Remember what eager does.
    Pass(JOINT, phases.tag_custom_backward, gives=[Fact.PHASES]),
    Pass(JOINT, budget.remember_original, (), [Fact.AS_TRACED], [tags.ORIGINAL_GRAPH], any_graph=True),
    Pass(
        JOINT,
        mutation.note_eager_reads,
        (),
        [Fact.AS_TRACED, Fact.PHASES],
        [tags.READ_BY_EAGER],
        any_graph=True,
    ),
    # Bring spellings to one form.
    Pass(JOINT, complex_numbers.as_real_pairs, gives=[tags.IDIOM], ends=[Fact.AS_TRACED]),
    Pass(JOINT, single_products.as_matrices),
    Pass(JOINT, cleanup.simplify, gives=[Fact.TIDY]),
    Pass(JOINT, lifetimes.unpack_in_the_gemms_type, any_graph=True),
    Pass(JOINT, copies.skip_inner_copies, needs=[Fact.TIDY]),
    Pass(JOINT, picks.compare_with_winners, ("maxima",), needs=[Fact.TIDY]),
    Pass(JOINT, pair_order.keep_pairs_adjacent, ("pairs",), needs=[Fact.TIDY]),
    Pass(JOINT, merged.split_merged, ("merged",), needs=[Fact.TIDY, Fact.PHASES]),
    Pass(JOINT, folded_heads.unfold_heads, ("merged",), needs=[Fact.TIDY, Fact.PHASES]),
    Pass(JOINT, biases.separate_biases, gives=[Fact.PLAIN_GEMMS]),
    Pass(JOINT, labels.label_idioms, (), [Fact.PLAIN_GEMMS, Fact.IDIOMS_WHOLE], [tags.IDIOM], any_graph=True),
    Pass(JOINT, routers.multiply_in_parts, ("experts",), needs=[Fact.PLAIN_GEMMS]),
    Pass(JOINT, permutations.gather_instead, ("experts",), needs=[Fact.TIDY]),
    Pass(JOINT, unsorted.sort_weighted_gradients, ("experts",), needs=[Fact.TIDY]),
    Pass(JOINT, routing_weights.move_routing_weights, ("experts",), needs=[Fact.IDIOMS_WHOLE]),
    Pass(JOINT, gates.split_gates, ("merged",), needs=[Fact.TIDY]),
    Pass(JOINT, interleaved.pair_alternate_columns, ("merged",), needs=[Fact.TIDY]),
    Pass(JOINT, bias_gradients.sum_by_expert, ("experts",), needs=[Fact.TIDY]),
    Pass(JOINT, obstacles.report_returned_logits, needs=[tags.IDIOM, Fact.IDIOMS_WHOLE]),
    Pass(JOINT, transposed.move_classes_last, ("loss",), [Fact.PLAIN_GEMMS], ends=[Fact.IDIOMS_WHOLE]),
    Pass(JOINT, sliced.slice_before_heads, ("loss",), [Fact.PLAIN_GEMMS], [Fact.PLAIN_HEADS, tags.SHARE]),
    # Decide precisions, before any arithmetic moves.
    Pass(JOINT, choice.choose_precisions, (), [Fact.PLAIN_HEADS], [tags.WHY_NOT_FP8], any_graph=True),
    Pass(JOINT, rounding.pin_shared_values, (), [Fact.PLAIN_HEADS], [Fact.PINNED, tags.PRECISE]),
    # Rewrite.
    Pass(JOINT, heads.note_heads, (), [Fact.PLAIN_HEADS], [Fact.HEADS]),
    Pass(JOINT, closed_forms.simplify_losses, ("loss",), _HEADS, [tags.ONE_HOT, tags.ROW_SUM_OF]),
    Pass(
        JOINT, top_k.patch_picked_columns, ("loss",), [*_HEADS, tags.ONE_HOT], [tags.IN_PLACE, tags.ADVISED]
    ),
    Pass(JOINT, entropy.sum_before_normalising, ("loss",), [*_HEADS, tags.ROW_SUM_OF]),
    Pass(JOINT, divergence.sum_in_the_later_head, ("loss",), [*_HEADS, tags.ROW_SUM_OF]),
    Pass(JOINT, adapters.join_adapters, ("adapters",), [Fact.PLAIN_GEMMS], [Fact.ADAPTERS], [Fact.HEADS]),
    Pass(
        JOINT,
        scale.move_scales,
        ("scale", "shift"),
        [Fact.ADAPTERS, Fact.PINNED],
        [Fact.NORMS, tags.GEMM_RESULT],
    ),
    Pass(JOINT, planning.plan_heads, (), [tags.ONE_HOT, tags.GEMM_RESULT], [*_PLANS, tags.ROUNDED_LOGITS]),
    Pass(
        JOINT,
        adjoint.move_statistics,
        ("adjoint", "rotation"),
        [Fact.NORMS, tags.ROUNDED_LOGITS],
        [tags.STATISTIC],
    ),
    Pass(JOINT, learned_scales.pin_factors, needs=[tags.STATISTIC]),
    Pass(JOINT, unlabelled.clear_unread_logits, ("skip",), [*_PLANS, tags.STATISTIC]),
    Pass(JOINT, chunked.chunk_losses, (), [*_PLANS, tags.STATISTIC], [tags.KEEP_APART, tags.ADVISED]),
    Pass(
        JOINT,
        exponent.store_exponentials,
        ("exponent",),
        [*_PLANS, tags.STATISTIC],
        [tags.LIKELY_FALSE, tags.IN_PLACE],
    ),
    Pass(
        JOINT,
        row_chunks.chunk_rows,
        needs=[*_PLANS, tags.LIKELY_FALSE, tags.IN_PLACE, tags.SHARE],
        gives=[tags.KEEP_APART, tags.EARLY_WEIGHT_GRADIENT, tags.NEEDS_OUR_KERNEL, tags.ADVISED],
        ends=_PLANS,
    ),
    Pass(JOINT, ranges.keep_ranges, needs=[tags.KEEP_APART]),
    Pass(JOINT, embedding.sum_by_token, ("embedding",), gives=[Fact.SETTLED, tags.SUMMED_BY_ENTRY]),
    # Choose what is saved.
    Pass(JOINT, planning.tag_stored_logits, (), [Fact.SETTLED], [tags.LOGITS]),
    Pass(JOINT, cleanup.merge_duplicates, (), [Fact.SETTLED], [Fact.TIDY]),
    Pass(JOINT, recomputed.recompute_operands, ("experts",), [Fact.SETTLED], [tags.ADVISED]),
    Pass(
        JOINT, recompute.choose_saved_tensors, ("recompute",), [Fact.SETTLED], [Fact.POLICIES, tags.ADVISED]
    ),
    Pass(JOINT, saved.save_in_fp8, (), [Fact.POLICIES, tags.WHY_NOT_FP8]),
    Pass(JOINT, preactivations.save_preactivations, ("preactivations",), [Fact.POLICIES, tags.WHY_NOT_FP8]),
    Pass(JOINT, random_sizes.keep_tags_from_spreading, any_graph=True, is_vital=True),
    Pass(JOINT, disguise.hide_from_inductor, (), [Fact.POLICIES], [tags.HIDDEN]),
    Pass(JOINT, disguise.hide_other_softmaxes, gives=[tags.HIDDEN], any_graph=True),
    Pass(PARTITION, disguise.reveal, needs=[tags.HIDDEN], ends=[tags.HIDDEN], any_graph=True),
    Pass(PARTITION, random_sizes.untag_inputs, any_graph=True, is_vital=True),
    # Inductor's joint patterns would drop these copies.
    Pass(PARTITION, mutation.protect_from_writes, (), [tags.READ_BY_EAGER], [tags.REASON], any_graph=True),
    Pass(PARTITION, choices.leave_unrounded, gives=[tags.PRECISE], any_graph=True),
    Pass(PARTITION, choices.save_choices, needs=[Fact.POLICIES], any_graph=True, is_vital=True),
    Pass(PARTITION, lifetimes.never_save, gives=[tags.REASON], any_graph=True, is_vital=True),
    Pass(PARTITION, attention_layouts.mark_dropouts, any_graph=True, is_vital=True),
    Pass(PARTITION, input_tags.forget_recomputed_inputs, any_graph=True, is_vital=True),
    Pass(FUSION, preactivations.spell_out_reads, needs=[Fact.UNFUSED], any_graph=True),
    Pass(
        FUSION, leftovers.note_smallest_activation, ("fuse",), [Fact.UNFUSED], [Fact.SMALLEST], any_graph=True
    ),
    Pass(FUSION, cleanup.simplify, ("fuse",), [Fact.UNFUSED]),
    Pass(FUSION, cleanup.detach_sizes, ("fuse",), [Fact.UNFUSED]),
    Pass(FUSION, skipping.find_zero_rows, ("fuse", "skip"), [Fact.UNFUSED, tags.LOGITS], [Fact.SKIPS]),
    Pass(
        FUSION, operands.quantize_operands, ("fuse",), [Fact.SKIPS], [tags.NEEDS_OUR_KERNEL], any_graph=True
    ),
    Pass(
        FUSION,
        fuse.fuse,
        ("fuse",),
        needs=[Fact.SKIPS, tags.NEEDS_OUR_KERNEL, tags.STATISTIC, tags.LOGITS, tags.LIKELY_FALSE],
        gives=[Fact.LAUNCHES, tags.REASON, tags.PASS_OPS],
        ends=[Fact.UNFUSED],
        any_graph=True,
    ),
    Pass(FUSION, rounding.drop_needless_pins, ("fuse",), _FUSED),
    Pass(FUSION, centring.launch_centring, ("fuse",), _FUSED),
    Pass(FUSION, cleanup.merge_duplicates, ("fuse",), _FUSED),
    # What overwrites a tensor comes last, since it counts that tensor's readers.
    Pass(FUSION, launches.patch_results_in_place, ("fuse",), [*_FUSED, tags.IN_PLACE]),
    Pass(FUSION, launches.overwrite_dead_inputs, ("fuse",), _FUSED),
    Pass(FUSION, launches.spare_shared_operands, ("fuse",), _FUSED, any_graph=True),
    Pass(FUSION, launches.write_side_by_side, ("fuse",), _FUSED),
    Pass(FUSION, obstacles.report_other_gemms, ("fuse",), any_graph=True),
    Pass(
        FUSION, leftovers.report_leftovers, ("fuse",), [*_FUSED, Fact.SMALLEST, tags.REASON], any_graph=True
    ),
    Pass(FUSION, shares.leave_shares_unrounded, needs=[tags.SHARE, tags.EARLY_WEIGHT_GRADIENT]),
    Pass(FUSION, pitches.pad_operand_rows, ("fuse",), _FUSED),
    Pass(FUSION, accumulate.add_into_gradients, ("accumulate",), [*_FUSED, tags.SUMMED_BY_ENTRY]),
    # Steer Inductor's own kernels.
    Pass(FUSION, short_sums.keep_short_sums_whole, ("fuse",), _FUSED),
    Pass(FUSION, combines.unroll_combines, ("experts",), _FUSED),
    Pass(FUSION, repeatable.widen_sums, ("fuse",), _FUSED),
    Pass(FUSION, repeatable.keep_roundings, ("fuse",), [*_FUSED, tags.PRECISE]),
    Pass(FUSION, mutation.copy_vectors_together, ("fuse",), _FUSED),
    Pass(FUSION, casts.cast_together, ("fuse",), _FUSED),
    Pass(FUSION, lifetimes.unpack_for_each_reader, any_graph=True, is_vital=True),
    Pass(FUSION, grouped_layouts.force_row_major_wgrad_operand, is_vital=True),
    Pass(FUSION, attention_layouts.fix_layouts, any_graph=True, is_vital=True),
]
RULES = ("padding", "repeats", *dict.fromkeys(rule for step in PIPELINE for rule in step.rules))
check_order(PIPELINE)


def vital_passes(stage: Stage) -> list[Pass]:
    return [step for step in PIPELINE if step.stage is stage and step.is_vital]


def passes_for(stage: Stage, graph: Graph, context: Context) -> list[Pass]:
    """The passes that apply to this graph."""
    if stage is FUSION:
        is_backward = any(map(nodes.is_tangent, graph.find_nodes(op="placeholder")))
        context.phase = "backward" if is_backward else "forward"
    if streams.declines(graph, context, is_reported=stage is FUSION):
        return vital_passes(stage)
    has_gemms = grouped.has_our_gemms(graph, context)
    own = [step for step in PIPELINE if step.stage is stage and (has_gemms or step.any_graph)]
    return [step for step in own if all(map(context.enabled, step.rules[:1]))]
