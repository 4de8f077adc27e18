"""Every pass, in order. The names that `coda.disable` takes follow from this list."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import Graph

from coda_compile.passes.analysis import streams
from coda_compile.passes.fusion import centring, fuse, launches, skipping
from coda_compile.passes.graph import cleanup, grouped, nodes, phases
from coda_compile.passes.graph.context import Context
from coda_compile.passes.inductor import (
    attention_layouts,
    budget,
    combines,
    disguise,
    grouped_layouts,
    repeatable,
    short_sums,
)
from coda_compile.passes.patterns import replacement
from coda_compile.passes.reporting import ddp, expert_loops, labels, leftovers, obstacles
from coda_compile.passes.rules import (
    adapters,
    biases,
    choices,
    complex_numbers,
    embedding,
    merged,
    mutation,
    recompute,
    rounding,
)
from coda_compile.passes.rules.attention import block_lists, causal, masks
from coda_compile.passes.rules.experts import (
    bias_gradients,
    gates,
    interleaved,
    permutations,
    recomputed,
    routing_weights,
)
from coda_compile.passes.rules.fp8 import choice, operands, preactivations, saved
from coda_compile.passes.rules.loss import (
    chunked,
    closed_forms,
    divergence,
    entropy,
    exponent,
    logits,
    ranges,
    row_chunks,
    sliced,
    top_k,
    transposed,
    unlabelled,
)
from coda_compile.passes.rules.norm import adjoint, learned_scales, scale


class Stage(enum.Enum):
    """Each runs on the Inductor hook that its value names."""

    DYNAMO = "pre_grad_custom_pass"  # Python-level calls, before autograd
    JOINT = "joint_custom_pre_pass"  # ATen operators of the forward and backward pass together
    PARTITION = "joint_custom_post_pass"  # the same graph after Inductor's patterns, about to be cut in two
    FUSION = "post_grad_custom_pre_pass"  # the forward graph, and later the backward graph


@dataclass(frozen=True)
class Pass:
    stage: Stage
    run: Callable[[Graph, Context], None]
    rules: tuple[str, ...] = ()  # the first turns the pass off; the pass itself asks about any others
    needs_gemms: bool = True  # whether to skip a graph in which no GEMM is ours to take
    is_needed: bool = False  # for right results, so it also runs when its stage has failed or is left out

    @property
    def name(self) -> str:
        return self.run.__name__


PIPELINE = [
    Pass(Stage.DYNAMO, ddp.warn_of_cuts, needs_gemms=False),
    Pass(Stage.DYNAMO, expert_loops.warn_of_loops, needs_gemms=False),
    Pass(Stage.DYNAMO, replacement.apply_patterns, needs_gemms=False),
    Pass(Stage.DYNAMO, causal.drop_causal_masks, ("causal",), needs_gemms=False),
    Pass(Stage.DYNAMO, masks.choose_kernels, ("masks",), needs_gemms=False),
    Pass(Stage.JOINT, phases.tag_custom_backward),
    Pass(Stage.JOINT, budget.remember_original, needs_gemms=False),
    Pass(Stage.JOINT, mutation.note_what_eager_reads, needs_gemms=False),
    Pass(Stage.JOINT, complex_numbers.as_real_pairs),
    Pass(Stage.JOINT, cleanup.simplify),
    Pass(Stage.JOINT, merged.split_merged, ("merged",)),
    Pass(Stage.JOINT, biases.separate_biases),
    Pass(Stage.JOINT, labels.label_idioms, needs_gemms=False),
    Pass(Stage.JOINT, permutations.gather_instead, ("experts",)),
    Pass(Stage.JOINT, routing_weights.move_routing_weights, ("experts",)),
    Pass(Stage.JOINT, gates.split_gates, ("merged",)),
    Pass(Stage.JOINT, interleaved.pair_alternate_columns, ("merged",)),
    Pass(Stage.JOINT, bias_gradients.sum_by_expert, ("experts",)),
    Pass(Stage.JOINT, obstacles.report_returned_logits),
    Pass(Stage.JOINT, transposed.move_classes_last, ("loss",)),
    Pass(Stage.JOINT, sliced.slice_before_heads, ("loss",)),
    Pass(Stage.JOINT, choice.choose_precisions, needs_gemms=False),
    Pass(Stage.JOINT, rounding.pin_shared_values),
    Pass(Stage.JOINT, closed_forms.simplify_losses, ("loss",)),
    Pass(Stage.JOINT, top_k.patch_picked_columns, ("loss",)),
    Pass(Stage.JOINT, entropy.sum_before_normalising, ("loss",)),
    Pass(Stage.JOINT, divergence.sum_in_the_later_head, ("loss",)),
    Pass(Stage.JOINT, adapters.join_adapters, ("adapters",)),
    Pass(Stage.JOINT, scale.move_scales, ("scale", "shift")),
    Pass(Stage.JOINT, row_chunks.choose_row_chunks),
    Pass(Stage.JOINT, logits.tag_rounded_logits),
    Pass(Stage.JOINT, adjoint.move_statistics, ("adjoint", "rotation")),
    Pass(Stage.JOINT, learned_scales.pin_factors),
    Pass(Stage.JOINT, unlabelled.clear_unread_logits, ("skip",)),
    Pass(Stage.JOINT, chunked.warn_if_idle, needs_gemms=False),
    Pass(Stage.JOINT, chunked.chunk_losses),
    Pass(Stage.JOINT, exponent.store_exponentials, ("exponent",)),
    Pass(Stage.JOINT, row_chunks.chunk_rows),
    Pass(Stage.JOINT, ranges.keep_ranges),
    Pass(Stage.JOINT, embedding.sum_by_token, ("embedding",)),
    Pass(Stage.JOINT, logits.tag_stored_logits),
    Pass(Stage.JOINT, cleanup.merge_duplicates),
    Pass(Stage.JOINT, recomputed.recompute_operands, ("experts",)),
    Pass(Stage.JOINT, recompute.choose_saved_tensors, ("recompute",)),
    Pass(Stage.JOINT, saved.save_in_fp8),
    Pass(Stage.JOINT, preactivations.save_preactivations, ("preactivations",)),
    Pass(Stage.JOINT, disguise.hide_from_inductor),
    Pass(Stage.PARTITION, disguise.reveal, needs_gemms=False),
    Pass(Stage.PARTITION, block_lists.list_blocks, needs_gemms=False),
    Pass(Stage.PARTITION, mutation.protect_from_writes, needs_gemms=False),
    Pass(Stage.PARTITION, choices.leave_unrounded, needs_gemms=False),
    Pass(Stage.PARTITION, choices.save_choices, needs_gemms=False, is_needed=True),
    Pass(Stage.PARTITION, attention_layouts.mark_dropouts, needs_gemms=False, is_needed=True),
    Pass(Stage.FUSION, preactivations.spell_out_reads, needs_gemms=False),
    Pass(Stage.FUSION, leftovers.note_smallest_activation, ("fuse",), needs_gemms=False),
    Pass(Stage.FUSION, cleanup.simplify, ("fuse",)),
    Pass(Stage.FUSION, cleanup.detach_sizes, ("fuse",)),
    Pass(Stage.FUSION, skipping.find_zero_rows, ("fuse", "skip")),
    Pass(Stage.FUSION, operands.quantize_operands, ("fuse",), needs_gemms=False),
    Pass(Stage.FUSION, fuse.fuse, ("fuse",), needs_gemms=False),
    Pass(Stage.FUSION, rounding.drop_needless_pins, ("fuse",)),
    Pass(Stage.FUSION, centring.launch_centring, ("fuse",)),
    Pass(Stage.FUSION, cleanup.merge_duplicates, ("fuse",)),
    Pass(Stage.FUSION, launches.patch_results_in_place, ("fuse",)),
    Pass(Stage.FUSION, launches.spare_shared_operands, ("fuse",), needs_gemms=False),
    Pass(Stage.FUSION, launches.write_side_by_side, ("fuse",)),
    Pass(Stage.FUSION, obstacles.report_other_gemms, ("fuse",), needs_gemms=False),
    Pass(Stage.FUSION, leftovers.report_leftovers, ("fuse",), needs_gemms=False),
    Pass(Stage.FUSION, short_sums.keep_short_sums_whole, ("fuse",)),
    Pass(Stage.FUSION, combines.unroll_combines, ("experts",)),
    Pass(Stage.FUSION, repeatable.widen_sums, ("fuse",)),
    Pass(Stage.FUSION, repeatable.keep_roundings, ("fuse",)),
    Pass(Stage.FUSION, mutation.copy_vectors_together, ("fuse",)),
    Pass(Stage.FUSION, grouped_layouts.force_row_major_wgrad_operand, is_needed=True),
    Pass(Stage.FUSION, attention_layouts.fix_layouts, needs_gemms=False, is_needed=True),
]
RULES = tuple(dict.fromkeys(rule for step in PIPELINE for rule in step.rules))


def needed_passes(stage: Stage) -> list[Pass]:
    return [step for step in PIPELINE if step.stage is stage and step.is_needed]


def passes_for(stage: Stage, graph: Graph, context: Context) -> Iterator[Pass]:
    """The passes that apply to this graph. The caller runs each before it asks for the next."""
    if stage is Stage.FUSION:
        is_backward = any(map(nodes.is_tangent, graph.find_nodes(op="placeholder")))
        context.phase = "backward" if is_backward else "forward"
    if streams.declines(graph, context, is_reported=stage is Stage.FUSION):
        yield from needed_passes(stage)
        return
    has_gemms = grouped.has_our_gemms(graph, context)
    for step in PIPELINE:
        if (
            step.stage is stage
            and (has_gemms or not step.needs_gemms)
            and all(map(context.enabled, step.rules[:1]))
        ):
            yield step
            if stage is Stage.JOINT:
                graph.eliminate_dead_code()
