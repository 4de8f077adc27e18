"""The adjoint rule: for `z = n @ W`, `rowsum((dz @ W.T) * n) = rowsum(dz * z)`.

A norm's backward statistic is then known before its input gradient's GEMM starts, so the rest of the
norm's backward fits that GEMM's epilogue. The identity holds for any `dz`.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from torch.fx import Graph, Node

from coda_compile.ops.pin import pin
from coda_compile.passes.analysis.heads import feeds_softmax
from coda_compile.passes.graph import gemms, nodes, products, saving, tags
from coda_compile.passes.graph.broadcasts import Factor
from coda_compile.passes.graph.context import Context, Decline
from coda_compile.passes.graph.emit import Emitter, replace
from coda_compile.passes.graph.facts import Fact
from coda_compile.passes.graph.match import column, full
from coda_compile.passes.graph.nodes import arg, aten, is_op, shape
from coda_compile.passes.rules.adapters import Adapter, as_scaled
from coda_compile.passes.rules.norm import offsets, rotation, shift
from coda_compile.passes.rules.norm.learned_scales import sensitive_statistics
from coda_compile.passes.rules.norm.scale import Projection, ScaledNorm


@dataclass
class _Term:
    gradient: Node
    projection: Projection
    result: Node
    biases: list[Node]  # that are in the result
    rotated: rotation.Rotated | None = None


def move_statistics(graph: Graph, context: Context) -> None:
    norms: list[ScaledNorm] = context.notes.get(Fact.NORMS, [])
    by_factors = defaultdict(list)
    for norm in norms:
        by_factors[_signature(norm.unscaled)].append(norm)
    moved: dict[Node, Projection] = {}
    totals = [
        x
        for x in nodes.find(graph, aten.sum.dim_IntList)
        if nodes.is_backward(x) and nodes.reduces_last(x, aten.sum)
    ]
    sensitive = sensitive_statistics(graph, context)
    for total in totals:
        with context.attempt(total):
            parts = products.factors(arg(total, 0), products.is_more_than_a_scaled_stream, by_sample=True)
            for index, part in enumerate(parts):
                others = parts[:index] + parts[index + 1 :]
                if part.kind == "full" and part.power == 1 and (found := by_factors.get(_signature(others))):
                    if total in sensitive:
                        raise Decline(
                            "a learned scale on the stream would get a noisier gradient; "
                            "the norm's backward fuses if the stream and the GEMMs are both bfloat16"
                        )
                    # A trained head's gradient lies in a few columns, whose roundings do not average out.
                    if any(tags.ROUNDED_LOGITS in x.gemm.meta for norm in found for x in norm.projections):
                        raise Decline(
                            "the logits are stored in 16 bits, too coarse for the last norm's statistic"
                        )
                    moved |= _move_statistic(total, gemms.summands(part.value), others, found, context)
                    break
    for total in totals:
        if not total._erased:
            _move_plain_sum(total, moved, context)


def _move_plain_sum(total: Node, moved: dict[Node, Projection], context: Context) -> None:
    """LayerNorm's other statistic: `rowsum((dz @ W.T) * g) = rowsum(dz * (g @ W))`."""
    parts = products.factors(arg(total, 0), by_sample=True)
    matrices = [part for part in parts if part.kind == "full"]
    if len(matrices) != 1 or matrices[0].power != 1:
        return
    dgrads = gemms.summands(matrices[0].value)
    if not all(dgrad in moved for dgrad in dgrads):
        return
    emit, columns = Emitter(total), [part for part in parts if part.kind in ("column", "sample")]
    statistics = []
    for dgrad in dgrads:
        # Written as the forward pass writes it, so that the two are merged.
        projected = shift.project(emit, moved[dgrad].weight, columns)
        statistics.append(
            _tagged_sum(
                emit, products.with_vectors(emit, aten.mul.Tensor, emit.cast(arg(dgrad, 0)), projected)
            )
        )
    result = products.multiply(
        emit, emit.total(statistics), [x for x in parts if x.kind in ("row", "scalar")]
    )
    context.rewrote(total, "shift", "the norm's mean gradient comes from its projections' gradients")
    replace(total, emit.like(result, total))


def _signature(parts: list[Factor]) -> frozenset[Any]:
    return frozenset(
        Counter(
            products.identity(part) for part in parts if part.kind in ("full", "column", "sample")
        ).items()
    )


def _weight_key(node: Node, transposed: bool = False) -> tuple[Any, ...]:
    """Equal for two views of the same matrix."""
    node = nodes.origin(node)
    if gemms.is_transpose(node):
        return _weight_key(arg(node, 0), not transposed)
    if is_op(node, aten.slice) and len(shape(node)) == 2:
        return (*_weight_key(arg(node, 0), transposed), (arg(node, 1) % 2) ^ transposed, *node.args[2:])
    return node, transposed


def _move_statistic(
    total: Node, dgrads: list[Node], others: list[Factor], norms: list[ScaledNorm], context: Context
) -> dict[Node, Projection]:
    """Replace `total = rowsum(sum(dgrads) * others)`. Returns the projection that each dgrad belongs to."""
    wanted = [_weight_key(arg(node, 1), True) if node.target is gemms.MM else None for node in dgrads]
    for norm in norms:
        results = {_weight_key(projection.weight): projection for projection in norm.projections}
        if all(key in results for key in wanted):
            break
    else:
        raise Decline("the norm's backward fuses only if GEMMs are the sole users of its output")
    constants, others = _cancelled(norm.unscaled, others)
    if not all(_is_positive(part.value) for part in norm.scales + constants):
        raise Decline(
            "the row scale may be zero; the norm's backward fuses for a positive one, such as rsqrt"
        )
    projections = {node: results[key] for node, key in zip(dgrads, wanted) if key}
    dgrads = _without_adapters(dgrads, projections)
    terms = [_term(arg(node, 0), projections[node], context) for node in dgrads]
    if not context.cost.affords_statistic(sum(map(_extra_reads, terms)), shape(dgrads[0])[1]):
        raise Decline("fusing the norm's backward would read more than it saves; coda.min_rows = 0 forces it")
    statistics = [_statistic(term, node) for term, node in zip(terms, dgrads)]
    emit = Emitter(total)
    scaled = emit.total(statistics)
    # A scale is zero only if its sum of squares overflowed; then so is the result, and the gradient.
    unscaled = products.multiply(emit, scaled, norm.scales + constants, power=-1)
    unscaled = emit(aten.where.self, emit(aten.eq.Scalar, scaled, 0), scaled, unscaled)
    result = products.multiply(emit, unscaled, others)
    context.rewrote(total, "adjoint", "the norm's statistic comes from its projections' gradients")
    for term, node in zip(terms, dgrads):
        if term.rotated:
            context.rewrote(node, "rotation", "the statistic is taken after the rotation")
    replace(total, emit.like(result, total))
    return projections


def _cancelled(divisors: list[Factor], factors: list[Factor]) -> tuple[list[Factor], list[Factor]]:
    """The row and scalar factors of each, less those that both have, such as a padding mask."""
    kept, left = [], [part for part in factors if part.kind in ("row", "scalar")]
    for part in (part for part in divisors if part.kind in ("row", "scalar")):
        identities = list(map(products.identity, left))
        if products.identity(part) in identities:
            del left[identities.index(products.identity(part))]
        else:
            kept.append(part)
    return kept, left


def _without_adapters(dgrads: list[Node], projections: dict[Node, Projection]) -> list[Node]:
    """An adapted result holds both products, so its statistic already counts the adapter's dgrad."""
    left = list(dgrads)
    for base in dgrads:
        if adapter := projections[base].adapter:
            own = [x for x in left if projections[x].weight is adapter.first and _follows(x, base, adapter)]
            if not own:
                raise Decline("an adapter's gradient is not that of its projection")
            left.remove(own[0])
    return left


def _follows(dgrad: Node, base: Node, adapter: Adapter) -> bool:
    """Whether `dgrad` reads `scale * (dz @ second.T)`, for the `dz` that `base` reads."""
    gradient = nodes.origin(arg(dgrad, 0))
    product, scale = as_scaled(gradient) or (gradient, 1)
    return (
        product.target is gemms.MM
        and scale == adapter.scale
        and nodes.origin(arg(product, 0)) is nodes.origin(arg(base, 0))
        and _weight_key(arg(product, 1), True) == _weight_key(adapter.second)
    )


def _is_positive(value: Any) -> bool:
    """Whether a value is above zero wherever the function is finite and its gradient is too."""
    if (number := nodes.constant_of(value)) is not None:
        return number > 0
    if is_op(value, aten.rsqrt, aten.sqrt, aten.exp):
        return True
    if is_op(value, aten.pow):
        return arg(value, 1) in (0.5, -0.5) or _is_positive(arg(value, 0))
    if is_op(value, aten.clamp_min, aten.maximum):
        return any(map(_is_positive, value.args))
    if is_op(value, aten.add, aten.mul, aten.div) and not value.kwargs:
        return all(map(_is_positive, value.args))
    unchanged = isinstance(value, Node) and (
        is_op(value, aten.reciprocal, *nodes.VIEWS) or nodes.is_transparent(value)
    )
    return unchanged and _is_positive(arg(value, 0))


def _term(gradient: Node, projection: Projection, context: Context) -> _Term:
    """Find the form in which the backward pass keeps a projection's result: after its bias, and pinned."""
    result, biases = projection.result, [projection.offset] if projection.offset else []
    if (user := nodes.only_user(result)) and nodes.is_float_arithmetic(user, aten.add):
        if found := (full("result") + column("bias")).match(user):
            result, biases = user, [*biases, found["bias"]]
        elif len(nodes.tensor_inputs(user)) == 2 and not context.cost.allows_extra_passes:
            raise Decline("a projection's result is not kept on its own, and the statistic would need it")
    kept = user if (user := nodes.only_user(result)) and user.target is pin else result
    ends = list(nodes.users_through(kept, lambda user: nodes.is_light(user) and not nodes.is_backward(user)))
    if not any(map(nodes.is_backward, ends)):
        raise Decline(
            "the backward pass does not keep a projection's result, and the statistic would need it"
        )
    if feeds_softmax(projection.result):  # logits that are never stored, and so can be read unrounded
        return _Term(gradient, projection, projection.bare, [])
    if not biases:
        rotated = rotation.find(kept, gradient, context.target) if context.enabled("rotation") else None
        return _Term(gradient, projection, kept, [], rotated)
    is_saved_by_policy = saving.is_decided(kept) and not saving.is_recomputed(kept)
    is_stored = kept.target is pin or is_saved_by_policy or any(map(nodes.is_attention, ends))
    if is_stored and not context.cost.allows_extra_passes:
        raise Decline("a projection's result is kept with its bias, which could take the statistic's bits")
    return _Term(gradient, projection, result, biases)


def _extra_reads(term: _Term) -> int:
    """Columns that are read only for the statistic."""
    source = nodes.strip(term.gradient, lambda x: nodes.is_view(x) or nodes.is_transparent(x))
    matrices = 2 if not nodes.is_light(source) else 1 if term.rotated else 0
    return matrices * shape(term.gradient)[1]


def _statistic(term: _Term, dgrad: Node) -> Node:
    emit = Emitter(dgrad)
    if term.rotated:
        return _tagged_sum(emit, emit(aten.mul.Tensor, *map(emit.cast, term.rotated.matrices(emit))))
    saved, bias = term.result, None
    if term.biases:
        saved, bias = offsets.save_between(term.projection, term.biases, term.result)
    result = emit.cast(emit.matrix(saved))
    result = products.with_vectors(emit, aten.sub.Tensor, result, bias) if bias else result
    return _tagged_sum(emit, emit(aten.mul.Tensor, emit.cast(term.gradient), result))


def _tagged_sum(emit: Emitter, product: Node) -> Node:
    statistic = emit.row_sum(product)
    statistic.meta[tags.STATISTIC] = True
    return statistic
