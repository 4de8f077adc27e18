"""Which GEMMs share a launch: sums of GEMMs along K, and siblings with one left operand along N."""

import itertools
from dataclasses import dataclass

from torch.fx import Node

from coda_compile.passes.fusion import experts
from coda_compile.passes.graph import gemms, grouped, nodes, quantized, tags
from coda_compile.passes.graph.context import Context
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.nodes import arg, fake, shape

_LONGEST_WAIT = 8  # GEMMs, other than thin ones, between the first and last term of a sum


@dataclass(frozen=True)
class GemmSum:
    """The GEMM, or the sum of GEMMs, that one accumulator holds."""

    node: Node
    terms: tuple[Node, ...]

    @property
    def lefts(self) -> list[Node]:
        return [arg(term, 0) for term in self.terms]

    @property
    def weights(self) -> list[Node]:
        return [arg(term, 1) for term in self.terms]


def layout(gemm: Node) -> tuple[object, ...]:
    """What two GEMMs must have in common to share a kernel."""
    if scaling := quantized.scaling_of(gemm):
        return scaling, grouped.offsets_of(gemm)
    axes = (gemms.contiguous_axis(arg(gemm, side)) for side in (0, 1))
    return fake(gemm).dtype, *axes, grouped.offsets_of(gemm)


def _can_share(gemm: Node, other: Node, context: Context) -> bool:
    if other.target is not gemm.target or tags.KEEP_APART in other.meta or tags.KEEP_APART in gemm.meta:
        return False
    if grouped.is_weight_gradient(gemm):
        return False
    is_eligible = gemms.is_eligible if gemm.target is gemms.MM else experts.is_eligible
    return is_eligible(other, context) and layout(other) == layout(gemm)


def as_sum(gemm: Node, context: Context) -> GemmSum:
    """Match `gemm + other GEMMs + rest`, and regroup it so that one node is the sum of the GEMMs alone."""
    last_sum = gemms.outermost_sum(gemm)
    parts = gemms.summands(last_sum, shared=False)
    terms = sorted(
        part
        for part in parts
        if len(part.users) == 1
        and parts.count(part) == 1
        and _can_share(gemm, part, context)
        and nodes.same_shape(shape(part), shape(gemm))
        and not part < gemm
        and _is_near(gemm, part)
    )[: context.target.most_terms]
    if len(terms) < 2 or terms[0] is not gemm:
        return GemmSum(gemm, (gemm,))
    total = Emitter(terms[-1].next, gemm).total(terms)
    emit = Emitter(last_sum)
    rest = [part for part in parts if part not in terms]
    replace(last_sum, emit.total([emit.like(part, last_sum) for part in (total, *rest)]))
    return GemmSum(total, tuple(terms))


def _is_near(first: Node, last: Node) -> bool:
    node, between = first, 0
    while node is not last and between <= _LONGEST_WAIT:
        node = node.next
        between += node.target is gemms.MM and not gemms.is_thin(node)
        if nodes.is_mutation(node):
            return False
    return node is last


def siblings(gemm: Node, context: Context) -> list[Node]:
    """The GEMM and later ones with the same left operand."""
    others = [
        user
        for user in arg(gemm, 0).users
        if gemm < user
        and _can_share(gemm, user, context)
        and arg(user, 0) is arg(gemm, 0)
        and _is_near(gemm, user)
        and not _has_thin_term(user)
    ]
    return [gemm, *sorted(others)][: context.target.most_siblings]


def _has_thin_term(gemm: Node) -> bool:
    """Such a sum gains more from a launch of its own, since siblings cannot have terms."""
    terms = gemms.summands(gemms.outermost_sum(gemm), shared=False)
    return any(term is not gemm and term.target is gemms.MM and gemms.is_thin(term) for term in terms)


def in_sections(gemm_sums: list[GemmSum]) -> list[list[GemmSum]]:
    """Two siblings whose results meet element by element share their tiles; others get tiles of their own."""
    sections, left = [], list(gemm_sums)
    reach = {gemm_sum: _elementwise_users(gemm_sum.node) for gemm_sum in gemm_sums if len(gemm_sums) > 1}
    for first, second in itertools.combinations(gemm_sums, 2):
        is_free = first in left and second in left and nodes.same_shape(shape(first.node), shape(second.node))
        if is_free and reach[first] & reach[second]:
            sections.append([first, second])
            left.remove(first)
            left.remove(second)
    return sorted(sections + [[gemm_sum] for gemm_sum in left], key=lambda accumulators: accumulators[0].node)


def _elementwise_users(node: Node) -> set[Node]:
    found: set[Node] = set()

    def follows(user: Node) -> bool:
        return len(found) < 64 and nodes.is_elementwise(user)

    list(nodes.users_through(node, follows, found))
    return found
