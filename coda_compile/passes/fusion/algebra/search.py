"""The shortest form of an epilogue that a few identities lead to."""

import dataclasses
import functools
import heapq
import itertools
from collections.abc import Collection, Iterator, Sequence

from coda_compile.ir.primitives import PRIMITIVES
from coda_compile.ir.sections import Op, Section
from coda_compile.passes.fusion.algebra.identities import Identities
from coda_compile.passes.fusion.algebra.terms import Term, readers, steps, substituted

Results = tuple[Term, ...]
_INSTRUCTIONS = {"neg": 0, "abs": 0, "exp": 2, "erf": 17}  # for each element, where that is not one
_ROUNDINGS = ("round", "floor", "nearest")
_PATIENCE = 12  # how many forms that are no shorter are followed up
_MOST_STEPS = 40_000  # in all forms together, so that a long epilogue does not hold up the compile


def simplified(section: Section, pinned: Collection[int], is_forward: bool) -> Section:
    """The ops numbered in `pinned` keep their bits, and so does all that is rounded, compared or maximized.

    In a forward pass each output is simplified by itself, since the others depend on what is saved.
    """
    terms = terms_of(section)
    peaks = [x.value for x in section.outputs if x.traits.reduces and x.traits.operator != "sum"]
    kept = frozenset(terms[x] for x in (*pinned, *peaks))
    given = tuple(terms[x.value] for x in section.outputs)
    groups = [(result,) for result in given] if is_forward else [given]
    results = tuple(x for group in groups for x in _shortest(group, kept, is_forward))
    return section if results == given else with_results(section, results)


def with_results(section: Section, results: Results) -> Section:
    numbers = {term: number for number, term in enumerate(steps(results))}
    ops = [Op(x.name, tuple(map(numbers.__getitem__, x.args)), x.attrs) for x in numbers]
    outputs = [dataclasses.replace(x, value=numbers[result]) for x, result in zip(section.outputs, results)]
    return dataclasses.replace(section, ops=tuple(ops), outputs=tuple(outputs))


def terms_of(section: Section) -> list[Term]:
    terms: list[Term] = []
    for op in section.ops:
        kind = section.inputs[op.attrs[0]].kind if op.name == "load" else ""
        terms.append(Term(op.name, *(terms[x] for x in op.args), attrs=op.attrs, kind=kind))
    return terms


@functools.lru_cache(maxsize=1024)
def _shortest(given: Results, pinned: frozenset[Term], is_forward: bool) -> Results:
    """Best first. One rewrite often gains nothing until another removes a step's last reader."""
    fixed = set(steps(x for x in steps(given) if x in pinned or _magnifies(x)))
    best, least, seen, arrivals = given, length(given), {given}, itertools.count()
    pending: list[tuple[int, list[int], int, Results]] = [(least, [], 0, given)]
    patience, most_forms = _PATIENCE, _MOST_STEPS // max(len(steps(given)), 1)
    while pending and patience:
        cost, *_, results = heapq.heappop(pending)
        best, least, patience = (results, cost, _PATIENCE) if cost < least else (best, least, patience - 1)
        for other in _neighbours(results, fixed) if len(seen) < most_forms else ():
            if other not in seen and not (is_forward and _open_sums(other) > _open_sums(given)):
                seen.add(other)
                heapq.heappush(pending, (length(other), [x.outline for x in other], next(arrivals), other))
    return best


def _magnifies(term: Term) -> bool:
    """Whether an operand's last bit matters: it is rounded, compared or meets a statistic."""
    if term.name == "sub":
        return not term.args[1].varies and term.args[1].name != "constant"
    return term.name in _ROUNDINGS or PRIMITIVES[term.name].compares


def _neighbours(results: Results, fixed: set[Term]) -> Iterator[Results]:
    counts = readers(results)
    identities = Identities({term for term, count in counts.items() if count == 1} - fixed)
    for term in counts:
        if term.varies and term not in fixed:
            yield from (substituted(results, term, form) for form in identities.forms(term))


def length(results: Sequence[Term]) -> int:
    """About how many instructions each element takes. A sum takes in one product for nothing."""
    counts, needed, total = readers(results), set(results), 0
    for term in reversed(steps(results)):
        if term in needed and term.varies and term.args:
            total += _INSTRUCTIONS.get(term.name, 1)
            operands = list(term.args)
            if products := _products_in(term):
                operands.remove(fused := min(products, key=counts.__getitem__))
                operands += fused.args
            needed.update(operands)
    return total


def _products_in(term: Term) -> list[Term]:
    return [x for x in term.args if x.name == "mul" and x.varies] if term.name in ("add", "sub") else []


def _open_sums(results: Results) -> int:
    """Those that the assembler fuses, and so rounds, according to what else reads a product."""
    return sum(len(_products_in(term)) > (term.name == "add") for term in steps(results))
