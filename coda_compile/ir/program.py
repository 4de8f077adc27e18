"""The description of one launch: GEMMs, their epilogues, and how the work is cut into tiles."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from coda_compile.ir import fp8
from coda_compile.ir.gemm import Side, Tokens
from coda_compile.ir.kinds import ROW_BLOCK, SAMPLE_ALIGNMENT, Extents
from coda_compile.ir.sections import Input, Op, Output, Section
from coda_compile.ir.sizes import aligned_strides, ceil_div

T = TypeVar("T")
Shape = tuple[Any, ...]
_GemmRole = Literal["left", "weight", "left_scales", "weight_scales"]
_ControlRole = Literal["live", "flag", "offsets", "indices"]
LIVE_BLOCK = 64  # the rows, or the steps of K, that share one live flag
# For operands that we make up. Real ones bring their own number of samples, and of a table's tokens.
_TRIAL_SAMPLE_ROWS, _TRIAL_CHOICES = 40, 8
_PLAIN, _DENSE = Side(), Tokens()
_EXPERT_WGRAD_SIDES = [
    (Side("fp8-blocks"), Side("fp8-blocks")),
    *((Side("mn-major", side == 0), Side("mn-major", side == 1)) for side in (None, 0, 1)),
]


@dataclass(frozen=True)
class Problem:
    """The sizes of one call. They may be symbolic. A kernel serves any, but may count on fixed widths."""

    rows: Any  # M
    widths: tuple[Any, ...]  # N, of each section
    depths: tuple[Any, ...]  # K, of each term
    is_fixed: bool = True
    is_fp8: bool = False
    experts: Any = 0
    is_wgrad: bool = False  # the experts share out K, and not M
    is_forward: bool = False  # its results must not depend on what else is stored for the backward pass

    @property
    def tokens(self) -> Any:
        return self.depths[0] if self.is_wgrad else self.rows


@dataclass(frozen=True)
class Tiling:
    """A tile's `columns` cover all accumulators of a section. An epilogue moves `box` columns at a time.

    Without `ragged`, every N is a multiple of `box`, and reductions mask boxes instead of elements.
    """

    rows: int
    columns: int
    schedule: Literal["pingpong", "cooperative", "pass"]
    cluster: tuple[int, int] = (1, 1)
    box: int = 32
    stages: int = 0
    load_slots: int = 0
    store_slots: int = 1
    ragged: bool = True

    @property
    def warps(self) -> int:
        """How many warps share one tile."""
        return {"pingpong": 4, "cooperative": 8, "pass": self.rows // ROW_BLOCK}[self.schedule]


@dataclass(frozen=True)
class Argument:
    """One tensor of a launch."""

    role: Literal[_GemmRole, _ControlRole, "input", "output"]
    dtype: str
    section: int = 0
    index: int = 0  # of a weight's accumulator, or of an input or output within its section
    term: int = 0
    spec: Input | Output | None = None
    contiguous_axis: int | None = None  # of a matrix: the axis that must have stride 1

    @property
    def name(self) -> str:
        return f"{self.role}_{self.section}_{self.index}_{self.term}"


@dataclass
class SectionArguments(Generic[T]):
    weights: list[list[T]]  # by accumulator, then term
    inputs: list[T]
    outputs: list[T]
    weight_scales: list[list[T]] = dataclasses.field(default_factory=list)


@dataclass
class Grouped(Generic[T]):
    """Something for each argument, sorted by role."""

    lefts: list[T]
    sections: list[SectionArguments[T]]
    live: list[T] = dataclasses.field(default_factory=list)
    flags: list[T] = dataclasses.field(default_factory=list)
    left_scales: list[T] = dataclasses.field(default_factory=list)
    offsets: list[T] = dataclasses.field(default_factory=list)
    indices: list[T] = dataclasses.field(default_factory=list)

    def list_of(self, argument: Argument) -> list[T]:
        section = self.sections[argument.section]
        if argument.role in ("weight", "weight_scales"):
            return (section.weights if argument.role == "weight" else section.weight_scales)[argument.index]
        shared = {"left": self.lefts, "left_scales": self.left_scales, "live": self.live, "flag": self.flags}
        own = {"input": section.inputs, "output": section.outputs}
        return (shared | own | {"offsets": self.offsets, "indices": self.indices})[argument.role]


@dataclass(frozen=True)
class Program:
    """Each accumulator of each section is `sum(left[t] @ weight[t] for t in range(terms))`, as [M, N].

    With no terms there is no GEMM, and the program is a memory pass over its tile inputs. If it has only one
    input, `left` may say that this is gathered.

    A conditional GEMM has one flag, and leaves its outputs as they are unless that is set. A conditional
    memory pass has a flag for each row, and runs on each block of 16 rows in which one is set.
    """

    dtype: str
    terms: int
    sections: tuple[Section, ...]
    tiling: Tiling
    left: Side = _PLAIN
    weight: Side = _PLAIN
    tokens: Tokens = _DENSE
    is_conditional: bool = False

    def __post_init__(self) -> None:
        left, weight, products = self.left, self.weight, sum(x.accumulators for x in self.sections)
        kinds = [x.kind for section in self.sections for x in section.inputs]
        may_gather = self.terms == 1 if self.by_expert else not self.terms and kinds == ["tile"]
        needs = {
            "FP8 has weights in blocks, and both operands in FP8": (
                weight.format != "fp8-rows" and bool(self.scaling) == (weight.format == "fp8-blocks")
            ),
            "only experts gather, and then one operand of one term, or a pass its only input": (
                left.is_gathered + weight.is_gathered <= may_gather
            ),
            "tokens along K are those of one term": self.tokens.axis == "rows" or self.terms == 1,
            "an expert's rows are those of a K-major left operand, with no scales across them": (
                self.by_expert != "rows"
                or (left.format in ("k-major", "fp8-rows") and not weight.is_gathered)
            ),
            "a wgrad by expert is one product, of whole tokens or of FP8 blocks that are not gathered": (
                self.by_expert != "depth" or (products == 1 and (left, weight) in _EXPERT_WGRAD_SIDES)
            ),
        }
        if unmet := [need for need, is_met in needs.items() if not is_met]:
            raise ValueError(unmet[0])

    @property
    def skips(self) -> str:
        return self.tokens.axis if self.tokens.schedule == "live" else ""

    @property
    def by_expert(self) -> str:
        return self.tokens.axis if self.tokens.schedule == "grouped" else ""

    @property
    def scaling(self) -> str:
        """The left operand's form of FP8, if any."""
        return self.left.format.partition("fp8-")[2]

    @property
    def gathers(self) -> str:
        """The role of the table, if any."""
        if self.left.is_gathered:
            return "left" if self.terms else "input"
        return "weight" * self.weight.is_gathered

    def gathering(self, role: str) -> Program:
        left = self.left._replace(is_gathered=role in ("left", "input"))
        return dataclasses.replace(self, left=left, weight=self.weight._replace(is_gathered=role == "weight"))

    @property
    def operand_dtype(self) -> str:
        return fp8.BYTES if self.scaling else self.dtype

    @functools.cached_property
    def arguments(self) -> tuple[Argument, ...]:
        """The one order in which every caller passes a launch's tensors: operands, then outputs."""
        terms, left_axis = range(self.terms), int(self.left.is_k_major)
        weight_axis = (self.by_expert == "rows") + (not self.weight.is_k_major)
        dtype, scaled = self.operand_dtype, terms if self.scaling else ()
        found = [Argument("left", dtype, term=term, contiguous_axis=left_axis) for term in terms]
        found += [Argument("left_scales", "float32", term=term) for term in scaled]
        for number, section in enumerate(self.sections):
            for index in range(section.accumulators):
                found += [Argument("weight", dtype, number, index, t, None, weight_axis) for t in terms]
                found += [Argument("weight_scales", "float32", number, index, t) for t in scaled]
            found += _epilogue_arguments("input", number, section.inputs)
        if self.skips:
            found.append(Argument("live", "bool", spec=Input("row", "bool")))
        if self.by_expert:
            found.append(Argument("offsets", "int32"))
        if self.gathers:
            found.append(Argument("indices", "int32"))
        if self.is_conditional:
            found.append(Argument("flag", "bool", spec=Input("scalar" if self.terms else "row", "bool")))
        for number, section in enumerate(self.sections):
            found += _epilogue_arguments("output", number, section.outputs)
        return tuple(found)

    @property
    def operands(self) -> list[Argument]:
        return [argument for argument in self.arguments if argument.role != "output"]

    @property
    def outputs(self) -> list[Output]:
        return [output for section in self.sections for output in section.outputs]

    @functools.cached_property
    def name(self) -> str:
        """The kernel's name, as a profiler shows it."""
        digest = hashlib.sha256(self.to_json().encode()).hexdigest()
        return f"coda_{'gemm' if self.terms else 'pass'}_{digest[:10]}"

    def group(self, values: Sequence[T]) -> Grouped[T]:
        """Sort values that are in the order of `arguments`. The outputs may be left out."""
        counts = [range(section.accumulators) for section in self.sections]
        sections = [SectionArguments[T]([[] for _ in x], [], [], [[] for _ in x]) for x in counts]
        grouped = Grouped[T]([], sections)
        for argument, value in zip(self.arguments, values):
            grouped.list_of(argument).append(value)
        return grouped

    def flatten(self, grouped: Grouped[T]) -> list[T]:
        """The operands, in the order of `arguments`."""
        return [grouped.list_of(x)[x.index if x.spec else x.term] for x in self.operands]

    def problem(self, shapes: Sequence[Sequence[Any]]) -> Problem:
        """The sizes, from the operands' shapes."""
        grouped = self.group(shapes)
        if self.terms:
            widths = tuple(section.weights[0][0][-1] for section in grouped.sections)
            depths = tuple(left[1] for left in grouped.lefts)
            rows, experts = grouped.lefts[0][0], grouped.offsets[0][0] if self.by_expert else 0
            if is_wgrad := self.by_expert == "depth":
                rows, depths = rows * experts, tuple(grouped.indices[0]) if self.gathers else depths
            elif self.gathers:
                (rows,) = grouped.indices[0]
            return Problem(
                rows, widths, depths, is_fp8=bool(self.scaling), experts=experts, is_wgrad=is_wgrad
            )
        tiles = [
            next(shape for shape, operand in zip(own.inputs, section.inputs) if operand.kind == "tile")
            for own, section in zip(grouped.sections, self.sections)
        ]
        return Problem((grouped.indices or tiles)[0][0], tuple(shape[1] for shape in tiles), ())

    def tile_width(self, section: Section) -> int:
        """The width of one tile of a section's outputs."""
        return self.tiling.columns // max(section.accumulators, 1)

    def shape_of(self, argument: Argument, problem: Problem, divide: Callable[..., Any] = ceil_div) -> Shape:
        rows, width, spec = problem.rows, problem.widths[argument.section], argument.spec
        if argument.role == "live":
            return (divide(rows if self.skips == "rows" else problem.depths[0], LIVE_BLOCK),)
        if argument.role in ("left_scales", "weight_scales"):
            steps = divide(problem.depths[argument.term], fp8.BLOCK)
            if argument.role == "weight_scales":
                return *self._stack(problem), steps, divide(width, fp8.BLOCK)
            rows = divide(rows, problem.experts) if self.by_expert == "depth" else rows
            return steps, rows if self.scaling == "rows" else divide(rows, fp8.BLOCK)
        if argument.role == "offsets":
            return (problem.experts,)
        if argument.role == "indices":
            return (problem.tokens,)
        if spec is None:
            return self._shape_of_operand(argument, problem, divide)
        if argument.role == self.gathers:
            return divide(rows, _TRIAL_CHOICES), width
        groups, tiles = (
            divide(width, n) for n in (spec.period or 1, self.tile_width(self.sections[argument.section]))
        )
        runs = (divide(rows, n) for n in (_TRIAL_SAMPLE_ROWS, 2 * SAMPLE_ALIGNMENT, ROW_BLOCK, fp8.BLOCK))
        extents = (rows, width, spec.period or width, groups, tiles, *runs, problem.experts)
        return spec.traits.shape(Extents(*extents))

    def _shape_of_operand(self, argument: Argument, problem: Problem, divide: Callable[..., Any]) -> Shape:
        rows, depth = problem.rows, problem.depths[argument.term]
        tokens = divide(problem.tokens, _TRIAL_CHOICES) if self.gathers == argument.role else problem.tokens
        if self.by_expert == "rows":
            rows = tokens
        elif self.by_expert == "depth":
            rows, depth = divide(rows, problem.experts), tokens
        width = problem.widths[argument.section]
        return (rows, depth) if argument.role == "left" else (*self._stack(problem), depth, width)

    def _stack(self, problem: Problem) -> Shape:
        return (problem.experts,) * (self.by_expert == "rows")

    def layout_of(self, argument: Argument, problem: Problem) -> tuple[Shape, Shape]:
        """The shape and strides with which we allocate an argument."""
        shape, axis = self.shape_of(argument, problem), argument.contiguous_axis
        dense = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return shape, dense if axis is None else aligned_strides(shape, axis, argument.dtype)

    def without_gemm(self) -> Program:
        """The same epilogues as a memory pass, with each accumulator as an input. Choose a new tiling."""
        sections = []
        for section in self.sections:
            first = len(section.inputs)
            ops = [
                Op("load", (), (first + op.attrs[0],)) if op.name == "accumulator" else op
                for op in section.ops
            ]
            inputs = section.inputs + (Input("tile", self.dtype),) * section.accumulators
            sections.append(Section(0, inputs, tuple(ops), section.outputs))
        return Program(self.dtype, 0, tuple(sections), self.tiling, is_conditional=self.is_conditional)

    def to_json(self) -> str:
        return json.dumps(dataclasses.astuple(self), separators=(",", ":"))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def from_json(text: str) -> Program:
        dtype, terms, sections, tiling, left, weight, tokens, flag = _as_tuples(json.loads(text))
        parsed = tuple(
            Section(
                accumulators,
                tuple(Input(*fields) for fields in inputs),
                tuple(Op(*fields) for fields in ops),
                tuple(Output(*fields) for fields in outputs),
            )
            for accumulators, inputs, ops, outputs in sections
        )
        return Program(
            dtype, terms, parsed, Tiling(*tiling), Side(*left), Side(*weight), Tokens(*tokens), flag
        )


def _epilogue_arguments(role: Any, section: int, specs: Sequence[Input | Output]) -> list[Argument]:
    return [
        Argument(role, spec.dtype, section, index, spec=spec, contiguous_axis=spec.traits.contiguous_axis)
        for index, spec in enumerate(specs)
    ]


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value
