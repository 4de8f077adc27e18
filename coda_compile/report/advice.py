"""The few things in a report that cost most, each with what to change."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from coda_compile.report import reasons
from coda_compile.report.entries import Declined, Entries, GraphBreak
from coda_compile.report.formats import folded

_LEAST_SHARE = 0.02  # of the memory traffic outside GEMMs, below which a decline gets no advice
_MOST_PLACES, _MOST_BREAKS = 3, 8


@dataclass(frozen=True)
class Advice:
    problem: str
    change: str
    places: tuple[str, ...]  # modules or lines

    def __str__(self) -> str:
        return "\n".join([self.problem, *(f"  at {place}" for place in self.places), self.change])


@dataclass(frozen=True)
class _Remedy:
    """For the declines whose reason contains `cue`. A `problem` of "" is that reason itself."""

    cue: str
    problem: str
    change: str
    weight: float = 1  # about how many times the bytes of a declined result are moved because of it


_SLOWER = "`python -m coda_compile compare` tells what coda still gains."
_REMEDIES = (
    _Remedy(
        "Hopper GPU",
        "",
        'To see the plan for an H100 on this machine, pass the option {"coda.target": "reference"}.',
    ),
    _Remedy(
        "the GEMM is float32",
        "GEMMs run in float32, where nothing fuses.",
        'Cast their weights to bfloat16, or call the model under torch.autocast("cuda", torch.bfloat16).',
        weight=8,
    ),
    _Remedy(
        reasons.LOGITS_RETURNED,
        "The logits are returned beside the loss, so they are stored and their gradient takes a pass.",
        "Return only the loss, or call coda_compile.prepare(model), which drops them from a named output.",
        weight=4,
    ),
    _Remedy(
        reasons.LOGITS_CROSS_A_BREAK,
        "A graph break has the logits stored, although you do not return them.",
        "Call coda_compile.prepare(model) in place of torch.compile: it fuses the loss after a break.",
        weight=4,
    ),
    _Remedy(
        reasons.LOSS_OUTSIDE,
        "What looks like logits leaves the graph, so the loss cannot fuse into the head.",
        "Compute the loss inside the compiled function, and return only the loss.",
        weight=6,
    ),
    _Remedy(
        "attention has dropout",
        "An attention mask stays dense, since the kernels that skip hidden blocks have no dropout.",
        "Set attention's dropout to 0, or pass no mask for batches without padding.",
        weight=4,
    ),
    _Remedy(
        "so it is read from memory",
        "",
        "Build the mask inside the compiled function, from positions and from [batch, length] tensors.",
    ),
    _Remedy(
        "attention mask",
        "",
        "Use is_causal=True where that is all it says. Otherwise make it boolean, and build it inside the "
        "compiled function.",
        weight=4,
    ),
    _Remedy(
        reasons.UNFUSED_ATTENTION,
        "",
        "Give attention bfloat16 operands, heads of at most 256, and a mask that takes no gradient.",
        weight=4,
    ),
    _Remedy(
        reasons.BATCHED,
        "Batched GEMMs go to Inductor, with the work around them.",
        "If they are attention, use F.scaled_dot_product_attention (in transformers, "
        'attn_implementation="sdpa"). If the batch shares one weight, use F.linear.',
        weight=2,
    ),
    _Remedy(
        reasons.GROUPED,
        "Grouped GEMMs, as of experts, run on torch's kernel, so their activations take passes of their own.",
        "Leave coda.fuse_experts at its default, which fuses those.",
        weight=2,
    ),
    _Remedy(
        reasons.LOOPED_EXPERTS,
        "Experts run in a Python loop, as they do in a compiled transformers model unless they are bfloat16.",
        "Load the model with dtype=torch.bfloat16. Autocast does not reach the experts.",
        weight=8,
    ),
    _Remedy(
        reasons.SCALED,
        "FP8 GEMMs, as of torchao's float8 training, go to Inductor, with the work around them.",
        'Leave the model unconverted, and pass the option {"coda.precision": "fp8"}, under which they fuse.',
        weight=4,
    ),
    _Remedy(
        reasons.QUANTIZED,
        "Quantized GEMMs, as after torchao's quantize_, go to Inductor, with the work around them.",
        f"Layers that stay in bfloat16 fuse. {_SLOWER}",
        weight=2,
    ),
    _Remedy(
        "fewer than coda.min_rows",
        "GEMMs have fewer rows than coda.min_rows. A step so small waits for the host, and not for memory.",
        "Use a larger batch, or lower coda.min_rows.",
        weight=2,
    ),
)
_EXPERTS = (
    "The graph breaks on what look like experts in a Python loop. Nothing fuses across a break.",
    'In transformers, load the model with experts_implementation="grouped_mm". Elsewhere, sort the tokens '
    "by expert and use F.grouped_mm.",
)
_LOGGING = (
    "The graph breaks on a call to a logger. Nothing fuses across a break.",
    "Remove the call.",
)
_LIBRARY_WARNS = (
    _LOGGING[0],
    "Change the setting that the library warns of, or call coda_compile.prepare(model).",
)
_IN_A_LIBRARY = (
    "The graph breaks inside a library. Nothing fuses across a break.",
    "Call coda_compile.prepare(model) in place of torch.compile: it compiles the layers, and the head with "
    "its loss, around such a break.",
)
_ANY_BREAK = (
    "The graph breaks. Nothing fuses across a break, and one in a loop leaves the loop in Python.",
    "Move these lines out of the compiled function, or write them with tensor operations. "
    "torch.compile(fullgraph=True) gives Dynamo's own hints.",
)


def advise(report: Entries) -> list[Advice]:
    """Graph breaks come first, and the rest by the memory traffic that it concerns."""
    groups: dict[tuple[str, str], list[Declined]] = defaultdict(list)
    traffic: dict[tuple[str, str], float] = defaultdict(float)
    for declined in report.declined:
        if remedy := _remedy_for(declined.reason):
            key = remedy.problem or _sentence(declined.reason), remedy.change
            groups[key].append(declined)
            # One with no size concerns a whole graph.
            traffic[key] += remedy.weight * declined.bytes or float("inf")
    total = sum(x.removed_bytes for x in report.fusions) + sum(x.bytes for x in report.leftovers)
    worst = sorted((key for key in groups if traffic[key] >= _LEAST_SHARE * total), key=lambda x: -traffic[x])
    return [*_on_graph_breaks(report.graph_breaks), *(Advice(*key, _places(groups[key])) for key in worst)]


def _remedy_for(reason: str) -> _Remedy | None:
    if reason == reasons.ATTENTION_OFF_GPU:
        return None
    # Many reasons end with their own cure.
    own = re.fullmatch(r"(.*); ((?:use|make|pad|fix|turn|return|compile|hide) .*)", reason)
    fallback = own and _Remedy("", _sentence(own[1]), _sentence(own[2]), weight=2)
    known = next((remedy for remedy in _REMEDIES if remedy.cue in reason), None)
    return known if known and known.problem else fallback or known


def _sentence(text: str) -> str:
    return (text if text.startswith("coda.") else text[0].upper() + text[1:]) + "."


def _places(entries: Sequence[Declined]) -> tuple[str, ...]:
    largest_first = sorted(entries, key=lambda entry: -entry.bytes)
    return _at_most(
        _MOST_PLACES, [f"{folded(x.module)} ({x.source})" if x.module else x.source for x in largest_first]
    )


def _at_most(count: int, places: list[str]) -> tuple[str, ...]:
    distinct = list(dict.fromkeys(places))
    return (*distinct[:count], *[f"{len(distinct) - count} more"] * (len(distinct) > count))


def _on_graph_breaks(breaks: Sequence[GraphBreak]) -> list[Advice]:
    lines: dict[tuple[str, str], list[str]] = defaultdict(list)
    for entry in breaks:
        of_logging, other = (_LIBRARY_WARNS, _IN_A_LIBRARY) if entry.is_in_library else (_LOGGING, _ANY_BREAK)
        kind = _EXPERTS if entry.follows_routing else of_logging if "logging" in entry.reason else other
        lines[kind].append(f"{entry.source}: {entry.code}  [{entry.reason}]")
    return [Advice(*kind, _at_most(_MOST_BREAKS, places)) for kind, places in lines.items()]
