"""Whether a rewrite or a fusion that is legal also pays. The thresholds are fits to timings on an H100.

With `coda.min_rows = 0` nothing is judged, and whatever is legal is done. Sizes may be symbolic, and are
judged as they are in the call that is being compiled.
"""

import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from torch import Tensor
from torch.fx import Node

from coda_compile.ir.program import Problem
from coda_compile.ir.target import Target
from coda_compile.passes.hints import hint
from coda_compile.torch_internals import tree_map

# A small step waits for the host. Splitting a merged projection spares it one copy for several more
# launches: on GPT-2 that gains about 1% at 8,192 tokens, and loses 20% at 4,096.
_CHEAP_COPY_ELEMENTS = 2**25
_NORM_BACKWARD_MATRICES = 4  # that a norm's backward moves when it is a memory pass of its own
_LEAST_ENTRIES_PER_TOKEN = 2
_FEWEST_TOKENS_TO_TRANSPOSE = 8192
_SHORT_SUM_TERMS, _SHORT_SUM_ELEMENTS = 2048, 2**22  # for each result, and in all
# Each piece of a cut graph costs the host a fifth of a millisecond or more. A block's kernels hide that
# only if they take about 2 ms: GPT-2's, with 2.3e11 FLOPs forward, lose 5%.
_FLOPS_THAT_HIDE_A_CUT, _SHORT_BLOCKS_PER_PIECE = 4e11, 6
# After a wait the host has no lead to spend. Packed blocks of 4.6e11 FLOPs lose 17% when each is a piece.
_LONGER_AFTER_A_WAIT = 4
# flash-attn-4 costs the host more than cuDNN does. GPT-2, with 1.3e10, gains nothing from it.
_PRODUCTS_THAT_HIDE_FLASH_4 = 4e10
# The rest are not fitted. They follow from bytes moved, and from losing under 1% with nothing to skip.
_LEAST_ROWS_PER_COPIED_DEPTH = 2
_FLOPS_PER_BYTE = 230
_LEAST_BUSY_SHARE = 0.9
_LEAST_ACCUMULATED_BYTES, _FEW_ELEMENTS = 2**23, 2**19
_FLOPS_PER_SCANNED_ELEMENT = 50_000
_COMPARISONS_PER_LOGIT = 8
_ROWS_PER_CHUNK = 4096  # enough for a wgrad to hide that it reads and writes the sum so far
_UNROLLED_CHOICES = range(8, 17)
_FEWEST_CHUNK_ROWS, _MOST_CHUNKS = 1024, 16  # each chunk rounds the weight gradient once more
_LEAST_FP8_SIDE = 1024  # below it, making the operands costs about what the faster products save
_SAVED_WEIGHT_SHARE = 1 / 16
_THINNESS, _THICKEST = 4, 128

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def _at_this_size(judge: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    @functools.wraps(judge)
    def with_hints(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        return judge(*tree_map(hint, args), **kwargs)

    return with_hints


@_at_this_size
def is_smaller(first: int, second: int) -> bool:
    return first < second


@_at_this_size
def largest_first(sizes: Sequence[int]) -> list[int]:
    """Their positions."""
    return sorted(range(len(sizes)), key=lambda index: -sizes[index])


@_at_this_size
def is_thin(sides: Sequence[int]) -> bool:
    shortest, middle, _ = sorted(sides)
    return shortest <= min(middle // _THINNESS, _THICKEST)


def in_words(size: Any) -> str:
    """For a message."""
    return str(hint(size))


def element_count(node: Node) -> int:
    return hint(math.prod(node.meta["val"].shape))


def byte_count(value: Node | Tensor) -> int:
    tensor = value.meta["val"] if isinstance(value, Node) else value
    return hint(math.prod(tensor.shape)) * tensor.element_size()


def stored_bytes(node: Node) -> int:
    """Of all the memory that a tensor keeps alive."""
    return hint(node.meta["val"].untyped_storage().nbytes())


def to_tile(problem: Problem) -> Problem:
    """The sizes for which a tiling is chosen. Its kernel serves any."""
    return Problem(**tree_map(hint, {x.name: getattr(problem, x.name) for x in dataclasses.fields(problem)}))


@dataclass(frozen=True)
class CostModel:
    target: Target
    min_rows: int

    @property
    def has_epilogues(self) -> bool:
        """Whether work that is moved next to a GEMM then costs no pass."""
        return self.target.has_kernels

    def rewrites_heads(self, saves_memory: bool) -> bool:
        """Without epilogues, Inductor's own loss is as fast as ours."""
        return self.has_epilogues or saves_memory

    @property
    def allows_extra_passes(self) -> bool:
        """Whether a rewrite may make the graph store, copy or read an activation that it otherwise
        would not.
        """
        return self.min_rows == 0

    @_at_this_size
    def blocks_per_piece(self, flops: Sequence[int], follows_a_wait: bool) -> int:
        """How many blocks lie between two cuts of a graph, given each one's forward GEMM work."""
        least = _FLOPS_THAT_HIDE_A_CUT * (_LONGER_AFTER_A_WAIT if follows_a_wait else 1)
        is_hidden = self.min_rows == 0 or statistics.median(flops) >= least
        return 1 if is_hidden else _SHORT_BLOCKS_PER_PIECE

    @_at_this_size
    def splits_projection(self, elements: int) -> bool:
        """For a merged projection whose parts have no epilogues."""
        return self.allows_extra_passes or elements > _CHEAP_COPY_ELEMENTS

    @_at_this_size
    def copies_weight(self, rows: int, depth: int) -> bool:
        """Whether three copies of a weight cost less than the passes over its result that they save."""
        return self.allows_extra_passes or rows >= _LEAST_ROWS_PER_COPIED_DEPTH * depth

    @_at_this_size
    def makes_room(self, depth: int, columns: int, extra_columns: int) -> bool:
        """Whether multiplying by extra columns of zeros costs less than writing and reading the others."""
        return self.allows_extra_passes or 2 * depth * extra_columns <= 4 * columns * _FLOPS_PER_BYTE

    @_at_this_size
    def affords_statistic(self, extra_columns: int, width: int) -> bool:
        """Whether reading so many columns for a norm's statistic costs less than the memory pass
        that it saves.
        """
        return self.allows_extra_passes or extra_columns <= _NORM_BACKWARD_MATRICES * width

    @_at_this_size
    def sums_by_token(self, entries: int, tokens: int) -> bool:
        return self.allows_extra_passes or entries >= _LEAST_ENTRIES_PER_TOKEN * tokens

    @_at_this_size
    def splits_head(self, parts: int, tokens: int, width: int) -> bool:
        """Each part writes a weight gradient, which must cost less than the passes over the logits."""
        return self.allows_extra_passes or parts == 1 or parts * width <= 2 * tokens

    @_at_this_size
    def compares_picks(self, picks: int, width: int) -> bool:
        """Whether comparing a row's picked columns with each other costs less than passes over the row."""
        return picks * picks <= _COMPARISONS_PER_LOGIT * width

    @_at_this_size
    def row_chunks(self, rows: int, depth: int, logits: int, activations: int) -> int:
        """Into how many chunks `coda.low_memory_loss` cuts a head's rows, given two counts of elements.

        Each costs time, so there are more only while one is large beside the other GEMMs' results.
        """
        count, least = 8 if rows >= 8 * _ROWS_PER_CHUNK else 4, max(depth, self.min_rows, _FEWEST_CHUNK_ROWS)
        while count < _MOST_CHUNKS and rows >= 2 * count * least and 2 * logits > count * activations:
            count *= 2
        return count

    def runs_bare_gemm(self, problem: Problem) -> bool:
        """Whether our kernel should run a GEMM that has no epilogue."""
        return self.allows_extra_passes or self.target.beats_cublas(problem)

    @_at_this_size
    def gains_from_fp8(self, depth: int, width: int) -> bool:
        """Whether FP8 pays. `width` is the siblings' total N."""
        return self.allows_extra_passes or min(depth, width) >= _LEAST_FP8_SIDE

    @_at_this_size
    def gains_from_fp8_experts(self, tokens: int) -> bool:
        """Whether FP8 pays for a pass over the weights before each GEMM. `tokens` are those of one expert."""
        return self.allows_extra_passes or tokens >= _LEAST_FP8_SIDE

    @_at_this_size
    def saves_fp8_weight(self, tokens: int, outputs: int, inputs: int) -> bool:
        """Whether its bytes are few beside those of its GEMM's input and result."""
        return outputs * inputs <= _SAVED_WEIGHT_SHARE * 2 * tokens * (outputs + inputs)

    @_at_this_size
    def joins_fp8_weight_gradients(self, inputs: int, outputs: Sequence[int]) -> bool:
        """For those of one input, of which some cannot fill the GPU."""
        return (
            len(outputs) > 1
            and min(self.target.waves(width, inputs) for width in outputs) < _LEAST_BUSY_SHARE
        )

    def may_stay_alive(self, elements: int) -> bool:
        """Whether a tensor is so small that a launch saved is worth making it early, or freeing it late."""
        return elements <= _FEW_ELEMENTS

    @_at_this_size
    def gains_from_flash_4(self, products: int) -> bool:
        """Over cuDNN, for causal attention with so many queries times keys times their width."""
        return self.allows_extra_passes or products >= _PRODUCTS_THAT_HIDE_FLASH_4

    def accumulates_in_place(self, size: int, spares_a_cast: bool) -> bool:
        """Whether a gradient of so many bytes saves more time than asking for it costs the host."""
        return self.allows_extra_passes or size * (1 + spares_a_cast) >= _LEAST_ACCUMULATED_BYTES

    def runs_weight_gradients(self) -> bool:
        """They have no epilogue, and cuBLAS can split their long sums."""
        return self.allows_extra_passes

    @_at_this_size
    def runs_to_skip(self, rows: int, width: int) -> bool:
        """Whether our kernel should take a result of this size from cuBLAS, for the rows it may skip."""
        waves = self.target.waves(rows, width)
        return waves >= _LEAST_BUSY_SHARE * math.ceil(waves)

    @_at_this_size
    def scannable_elements(self, flops: int) -> float:
        """How many gradients a graph with so much GEMM work may read, just to find rows of zeros."""
        return math.inf if self.allows_extra_passes else flops / _FLOPS_PER_SCANNED_ELEMENT

    @_at_this_size
    def joins_weight_gradients(self, tokens: int, inputs: int, outputs: Sequence[int]) -> bool:
        """For siblings that each leave half of the GPU idle, and together fill it once."""
        waves = [self.target.waves(inputs, width) for width in outputs]
        is_large = tokens >= _FEWEST_TOKENS_TO_TRANSPOSE and inputs >= self.min_rows
        return is_large and max(waves) <= 0.5 and 0.9 <= sum(waves) <= 1

    def unrolls_combine(self, choices: int) -> bool:
        """Inductor unrolls shorter sums by itself."""
        return choices in _UNROLLED_CHOICES

    @_at_this_size
    def is_short_sum(self, elements: int, results: int) -> bool:
        """Whether one kernel should do a sum that Inductor would split in two."""
        return elements <= min(_SHORT_SUM_TERMS * results, _SHORT_SUM_ELEMENTS)
